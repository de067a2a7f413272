"""The macOS builds of cmake and ninja give the same output on the pool."""

import json

import pytest
from cli.support import list_pooled_programs
from targets import ROOT

BUILD_STEPS = 2000


@pytest.fixture
def compare_runs(darwin, tmp_path):
    """Runs a program without the library, with it, and with statistics. Returns the pooled count."""

    def compare_runs(program, *arguments):
        def run(**options):
            result = darwin.run(program, *arguments, cwd=tmp_path, **options)
            return result.returncode, result.stdout, result.stderr

        expected = run(inject=False)
        assert expected[0] == 0 and expected[1] + expected[2]
        (records := tmp_path / "records").mkdir()
        assert run(env={"TINYMEMMGR_RECORD": records}) == expected
        assert list_pooled_programs(records) == [program.name]
        stats = tmp_path / "stats.json"
        assert run(env={"TINYMEMMGR_STATS": stats}) == expected
        return json.loads(stats.read_text())["pooled_allocations"]

    return compare_runs


def test_cmake(compare_runs, real_programs):
    script = ROOT / "bench" / "programs" / "assets.cmake"
    arguments = "-DSEED=1", "-DROUNDS=2000", "-P", script
    assert compare_runs(real_programs["cmake"], *arguments) > 1_000_000


def test_ninja(compare_runs, real_programs, tmp_path):
    lines = ["rule cook", "  command = cook $in -o $out", "build asset0: phony"]
    lines += [f"build asset{step}: cook asset{step // 2}" for step in range(1, BUILD_STEPS)]
    (tmp_path / "build.ninja").write_text("\n".join(lines) + "\n")
    assert compare_runs(real_programs["ninja"], "-t", "commands") > BUILD_STEPS
