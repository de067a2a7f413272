import shutil

import pytest
from cli.conftest import cli
from heap_profile.support import read_profile

__all__ = ["cli"]


@pytest.fixture
def sample(cli, tmp_path):
    """Runs a program on any target with the profile on, and reads it with the native command."""

    def sample(target, program, *arguments, status=0, env=None):
        directory = tmp_path / "records"
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        env = {"TINYMEMMGR_RECORD": directory, "TINYMEMMGR_PROFILE": 1} | (env or {})
        result = target.run(program, *map(str, arguments), env=env)
        assert result.returncode == status, result.stderr
        return read_profile(cli, directory)

    return sample
