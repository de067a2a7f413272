import pytest
from darwin.macho import ARCHITECTURES
from emulator.process import Process


@pytest.fixture(params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture
def process(architecture):
    return Process(architecture).initialize()
