"""Under a limit, on a full or restricted disk, or as another user, a program runs as it would."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from cli.support import linux_only, write_script


@pytest.fixture
def run_with_tmpfs(cli):
    """Runs shell lines in which the command's home is a 4 MiB tmpfs that they may remount."""
    unshare = ["unshare", "--mount"] + ["--map-root-user"] * (os.geteuid() != 0)
    mount = 'mkdir -p "$XDG_DATA_HOME" && mount -t tmpfs -o size=4m,mode=755 none "$XDG_DATA_HOME"'

    def run(*lines):
        arguments = [
            *unshare,
            write_script(cli.directory / "confined.sh", "set -e", mount, *lines),
            cli.path,
        ]
        return subprocess.run(
            arguments,
            cwd=cli.directory,
            env=cli.environment,
            capture_output=True,
            text=True,
            check=False,
        )

    if not shutil.which("unshare") or run().returncode:
        pytest.skip("this user cannot mount a tmpfs")
    return run


@pytest.mark.parametrize("flags", [[], ["--count"], ["--require=scripted_game"]])
@pytest.mark.parametrize("blocks", [0, 1, 8])
def test_a_file_size_limit_terminates_no_child(cli, scripted_game, game, flags, blocks):
    script = f'ulimit -f {blocks}; (launch "$0"); (echo forked)'
    result = cli("run", *flags, scripted_game, script, game)
    assert (result.returncode, result.stdout, result.stderr) == (0, "ready\nforked\n", "")


@linux_only
def test_a_file_size_limit_does_not_end_the_command_and_still_binds_the_program(cli, game):
    cli("run", game)
    lines = ["ulimit -f 0", '"$1" run /bin/echo hi', '"$1" run sh -c "echo x >file"', "echo $?"]
    arguments = [write_script(cli.directory / "limited.sh", *lines), cli.path]
    redirections = {"stderr": subprocess.DEVNULL, "text": True}
    assert (
        subprocess.check_output(arguments, env=cli.environment, cwd=cli.directory, **redirections)
        == "hi\n153\n"
    )


def test_statistics_that_cannot_be_written_end_no_program(cli, scripted_game, game):
    result = cli("run", "--stats=s.json", scripted_game, 'ulimit -f 0; launch "$0"', game)
    assert (result.returncode, result.stdout) == (0, "ready\n")
    assert "cannot write" in result.stderr


@pytest.mark.parametrize("flag", ["--stats", "--library=gone"])
def test_a_stderr_that_nobody_reads_ends_no_program(cli, game, flag):
    unread, stderr = os.pipe()
    os.close(unread)
    output = subprocess.check_output(
        cli.build_command("run", flag, game), env=cli.environment, stderr=stderr
    )
    os.close(stderr)
    assert output == b"ready\n"


@linux_only
def test_a_child_that_may_create_no_file_is_pooled_without_a_record(cli, sandbox, game):
    result = cli("run", "--stats", sandbox, "kill", game)
    assert (result.returncode, result.stdout) == (0, "ready\n") and "pooled" in result.stderr
    assert "not seen to be pooled" in cli("status").stdout


@linux_only
def test_no_record_is_attempted_in_a_directory_that_a_sandbox_hides(cli, sandbox, game):
    result = cli("run", "env", "TINYMEMMGR_RECORD=/hidden", sandbox, "kill", game)
    assert (result.returncode, result.stdout, result.stderr) == (0, "ready\n", "")


@linux_only
def test_a_filter_that_the_command_has_too_does_not_prevent_a_record(cli, sandbox, game):
    subprocess.run([sandbox, "allow", cli.path, "run", game], env=cli.environment, check=True)
    assert cli.list_pooled() == ["game"]


@linux_only
def test_a_requirement_can_be_met_under_a_childs_own_filter(cli, sandbox, game):
    assert cli("run", "--require=game", sandbox, "allow", game).returncode == 0


@linux_only
def test_a_disk_that_fills_changes_no_output(run_with_tmpfs, game):
    fill = 'cat /dev/zero >"$XDG_DATA_HOME/big" 2>/dev/null; echo "[$(/bin/echo hi 2>&1)]"'
    result = run_with_tmpfs(
        f"\"$1\" run sh -c '{fill}'", f'"$1" run {game}', f'"$1" run --require {game}'
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "[hi]\nready\nready\n", "")


@linux_only
def test_a_home_that_has_turned_read_only_keeps_its_launches_and_takes_more(run_with_tmpfs, game):
    result = run_with_tmpfs(
        '"$1" run cat /dev/null',
        'mount -o remount,ro "$XDG_DATA_HOME"',
        f'"$1" run --require {game} >/dev/null',
        '"$1" status --json --last=99',
    )
    assert (result.returncode, result.stderr) == (0, "")
    pooled = {
        Path(it["program"]).name for it in json.loads(result.stdout)["launches"] if it["is_pooled"]
    }
    assert {"cat", "game"} <= pooled


@linux_only
@pytest.mark.parametrize("before", ["true", '"$1" run true'], ids=["from the start", "later"])
def test_a_home_that_is_mounted_noexec_is_skipped(run_with_tmpfs, game, before):
    result = run_with_tmpfs(
        before,
        'mount -o remount,noexec "$XDG_DATA_HOME"',
        f'"$1" run --require {game}',
        f'LD_PRELOAD=$("$1" library-path) {game}',
        f'"$1" doctor {game} >/dev/null',
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "ready\nready\n", "")


@linux_only
def test_the_doctor_knows_that_a_game_on_a_noexec_disk_cannot_start(run_with_tmpfs, game):
    result = run_with_tmpfs(
        f'cp {game} "$XDG_DATA_HOME"',
        'mount -o remount,noexec "$XDG_DATA_HOME"',
        '"$1" doctor "$XDG_DATA_HOME/game"',
    )
    assert result.returncode == 1 and "Starts:  no" in result.stdout and "noexec" in result.stdout


@linux_only
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_child_that_becomes_another_user_is_pooled(cli, game):
    cli.directory.chmod(0o700)
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o755)
        arguments = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        arguments.append(shutil.copy(game, directory))
        for flags in ([], ["--require=game"]):
            result = cli("run", *flags, *arguments, umask=0o077)
            assert (result.returncode, result.stdout, result.stderr) == (0, "ready\n", "")
    assert cli.list_pooled() == ["game"]
