import signal

import pytest
import targets

# A background job and `nohup` ignore these, and so would every program that a test starts.
for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(signal_number) == signal.SIG_IGN:
        signal.signal(signal_number, lambda *_: None)


def get_target_name(target):
    return target.name


@pytest.fixture(params=targets.ALL, ids=get_target_name)
def target(request):
    """Each system in turn."""
    return request.param


@pytest.fixture(params=targets.LINUX, ids=get_target_name)
def linux(request):
    """Each Linux architecture in turn."""
    return request.param


@pytest.fixture(params=targets.MEASURED, ids=get_target_name)
def measured_target(request):
    """Each system whose memory, faults and system calls a program can measure."""
    return request.param


@pytest.fixture(params=targets.GLIBC, ids=get_target_name)
def glibc_target(request):
    """The system's glibc, and then a newer one."""
    return request.param


@pytest.fixture
def darwin():
    return targets.DARWIN


@pytest.fixture
def native():
    return targets.NATIVE
