import re
import shutil
import subprocess

import pytest
from cli.support import REAL_MAC_PROGRAMS
from targets import IS_MAC

# A code directory's magic number, length and version, and then its flags.
SIGNATURE_FLAGS = re.compile(rb"(\xfa\xde\x0c\x02.{8}).{4}", re.DOTALL)


def remove_hardened_runtime(path):
    if IS_MAC:
        subprocess.run(["codesign", "--force", "--sign", "-", path], check=True)
    else:
        path.write_bytes(SIGNATURE_FLAGS.sub(rb"\1\0\0\0\0", path.read_bytes()))


@pytest.fixture(scope="session")
def real_programs(tmp_path_factory):
    """The paths of copies of the macOS builds of cmake and ninja that accept injection."""
    prefix = tmp_path_factory.mktemp("programs")
    (prefix / "bin").mkdir()
    (prefix / "share").symlink_to(REAL_MAC_PROGRAMS / "cmake/data/share")
    for source in "cmake/data/bin/cmake", "bin/ninja":
        shutil.copy(REAL_MAC_PROGRAMS / source, prefix / "bin")
    paths = {path.name: path for path in (prefix / "bin").iterdir()}
    for path in paths.values():
        remove_hardened_runtime(path)
    return paths
