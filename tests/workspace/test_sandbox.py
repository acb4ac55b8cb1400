import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import anyio
import pytest
from blockbuster import blockbuster_ctx

from teamrunner.workspace.process import StartError, run_process
from teamrunner.workspace.sandbox import find_sandbox, private_paths

pytestmark = pytest.mark.anyio


def put(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


@pytest.fixture
def home(tmp_path, monkeypatch):
    put(tmp_path / "home/.ssh/id_ed25519", "private")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", os.defpath)
    return tmp_path / "home"


@pytest.fixture
def sh(workspace, home, require):
    async def run(command, **options):
        sandbox = await find_sandbox()
        require(sandbox, "bubblewrap")
        return await sandbox.run(["sh", "-c", command], **{"workspace": workspace, **options})

    return run


async def git(folder, command):
    identity = "git -c user.name=Test -c user.email=test@example.invalid"
    finished = await run_process(["sh", "-ec", command.replace("GIT", identity)], cwd=folder)
    assert finished.status == 0, finished.stderr


async def test_a_command_writes_to_the_workspace_and_a_temp_folder_of_its_own(sh, workspace):
    finished = await sh('t=$(mktemp); cat > "$t"; cp "$t" made; echo "$t"', stdin="text")
    assert (workspace / "made").read_text() == "text"
    assert not await anyio.Path(finished.stdout.strip()).exists()


async def test_a_command_changes_nothing_outside_the_workspace(sh, workspace, home, tmp_path):
    outside = put(tmp_path / "outside", "kept")
    (workspace / "link").symlink_to(outside)
    await sh(f"for to in ../outside {outside} link ../new ~/new; do echo changed > $to; done")
    assert outside.read_text() == "kept"
    assert not (tmp_path / "new").exists()
    assert not (home / "new").exists()


async def test_system_folders_are_read_only_and_there_are_no_capabilities(sh):
    finished = await sh(
        "for p in / /usr /etc ~ /proc/sys/kernel/hostname .; do test -w $p && echo $p; done; "
        "grep CapEff /proc/self/status"
    )
    assert finished.stdout.split() == [".", "CapEff:", "0" * 16]


async def test_a_listener_is_reached_only_with_the_network_on(sh):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = f"bash -c ': > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}'"
        listener.setblocking(False)
        assert (await sh(command)).status == 1
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert (await sh(command, network=True)).status == 0
        listener.accept()[0].close()


async def test_a_socket_file_outside_the_workspace_is_out_of_reach(sh):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/agent")
        listener.listen()
        code = f'import socket as s; s.socket(s.AF_UNIX).connect("{folder}/agent")'
        command = f"{sys.executable} -c '{code}'"
        assert (await run_process(["sh", "-c", command])).status == 0
        assert "FileNotFoundError" in (await sh(command, network=True)).stderr


async def test_keys_reach_a_command_only_through_env(sh, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "inherited-key")
    command = f"env; cat /proc/1/environ; test -e /proc/{os.getpid()}/stat || echo alone"
    finished = await sh(command, env={"GIVEN_KEY": "given"})
    assert "inherited-key" not in finished.stdout
    assert "GIVEN_KEY=given" in finished.stdout
    assert finished.stdout.endswith("alone\n")


@pytest.mark.slow
async def test_toolchains_under_home_run_and_the_logins_beside_them_are_hidden(
    sh, home, monkeypatch
):
    for name in (".cargo/credentials.toml", ".local/share/keyrings/login", ".netrc", "lib/notes"):
        put(home / name, "private")
    folders = [".cargo/bin", ".nvm/versions/node/v22/bin", ".local/bin", "bin", ""]
    monkeypatch.setenv("PATH", ":".join([*(str(home / name) for name in folders), os.defpath]))
    put(home / ".rustup/toolchains/stable/name", "cargo\n")
    put(home / ".cargo/bin/cargo", "#!/bin/sh\ncat ~/.rustup/toolchains/stable/name", 0o755)
    put(home / ".nvm/versions/node/v22/lib/npm/cli.js", "#!/bin/sh\necho npm", 0o755)
    put(home / ".local/share/pipx/venvs/lint/bin/lint", "#!/bin/sh\necho lint", 0o755)
    for link, target in [
        (".nvm/versions/node/v22/bin/npm", "../lib/npm/cli.js"),
        (".local/bin/lint", home / ".local/share/pipx/venvs/lint/bin/lint"),
    ]:
        (home / link).parent.mkdir()
        (home / link).symlink_to(target)
    put(home / "bin/own", "#!/bin/sh\necho own", 0o755)
    finished = await sh("cargo; npm; lint; own; grep -rl private ~")
    assert (finished.stdout.split(), finished.stderr) == (["cargo", "npm", "lint", "own"], "")


@pytest.mark.slow
async def test_the_running_python_and_its_packages_work(sh):
    finished = await sh(f"{sys.executable} -c 'import anyio, ssl; print(anyio.__name__)'")
    assert finished.stdout == "anyio\n", finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize("link", ["venv/bin", "venv/lib", "venv/bin/key", "guarded", ".git"])
async def test_a_link_left_in_the_workspace_reveals_nothing(sh, workspace, home, monkeypatch, link):
    (workspace / link).parent.mkdir(parents=True, exist_ok=True)
    (workspace / link).symlink_to(home / (".ssh/id_ed25519" if "key" in link else ".ssh"))
    (workspace / "venv/bin").mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("PATH", f"{workspace}/venv/bin:{os.defpath}")
    finished = await sh("cat ~/.ssh/id_ed25519; echo ran", read_only=[Path("guarded")])
    assert finished.stdout == "ran\n"


def test_files_that_not_everybody_may_read_are_picked_out(tmp_path):
    put(tmp_path / "public", "")
    private = put(tmp_path / "service/key", "", 0o600)
    private.parent.chmod(0o755)
    assert list(private_paths(tmp_path)) == [private]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["repository", "worktree"])
async def test_git_can_read_but_not_change_the_repository(sh, workspace, tmp_path, layout):
    main = workspace if layout == "repository" else tmp_path / "main"
    put(main / "a.txt", "one\n")
    await git(main, "git init; git add .; GIT commit -m First")
    if layout == "worktree":
        await git(main, f"git worktree add {workspace}")

    def snapshot():
        paths = [workspace / ".git", *(main / ".git").rglob("*")]
        return {path: path.read_bytes() for path in paths if path.is_file()}

    before = snapshot()
    finished = await sh("echo two > a.txt; git status -s; git diff | tail -1; git log --format=%s")
    assert (finished.stdout, finished.stderr) == (" M a.txt\n+two\nFirst\n", "")
    await sh("git add a.txt; git config a.b c; echo > .git; mv .git old; rm -rf .git")
    assert snapshot() == before


async def test_a_git_file_reveals_no_repository_that_does_not_know_it(sh, workspace, tmp_path):
    put(tmp_path / "other/a.txt", "")
    await git(tmp_path / "other", "git init; git add .; GIT commit -m A; git worktree add ../tree")
    shutil.copy(tmp_path / "tree/.git", workspace / ".git")
    assert (await sh(f"ls {tmp_path}")).stdout.split() == ["home", "workspace"]


async def test_read_only_paths_can_be_read_and_not_written(sh, workspace, tmp_path):
    shared = put(tmp_path / "shared/module", "shared\n")
    protected = put(workspace / "tests/test", "protected\n")
    (workspace / "modules").symlink_to(shared.parent)
    finished = await sh(
        "echo > test; echo > ../modules/module; echo > ../new; cat test ../modules/module",
        cwd=Path("tests"),
        read_only=[tmp_path / "shared", Path("tests"), tmp_path / "missing"],
    )
    assert finished.stdout == "protected\nshared\n" == protected.read_text() + shared.read_text()
    assert (workspace / "new").exists()


async def test_a_workspace_is_writable_under_home_a_read_only_path_or_a_link(sh, home, tmp_path):
    put(home / "code/project/old", "")
    (tmp_path / "link").symlink_to(home / "code/project")
    await sh("touch new", workspace=tmp_path / "link", read_only=[home / "code"])
    assert (home / "code/project/new").exists()


async def test_a_missing_folder_is_an_error_of_set_up(sh):
    with pytest.raises(StartError, match="nowhere: there is no such folder"):
        await sh("true", cwd=Path("nowhere"))


@pytest.mark.parametrize(("ending", "status"), [("wait", None), ("true", 0)])
async def test_not_even_a_daemon_outlives_its_command(sh, lifeline, ending, status):
    running = sh(f"exec 3> lifeline; setsid sh -c 'echo >&3; sleep 60' & {ending}", seconds=200)
    finished = await (lifeline.time_out(200, running) if status is None else running)
    assert finished.status == status
    assert lifeline.released()


async def test_cancellation_leaves_no_process(sh, lifeline):
    async with anyio.create_task_group() as tasks:
        await sh("true")
        tasks.start_soon(sh, f"{lifeline.hold} setsid sleep 60 & wait")
        await lifeline.held()
        tasks.cancel_scope.cancel()
    assert lifeline.released()


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_command_dies_with_the_program_that_started_it(sh, workspace, lifeline):
    await sh("true")
    code = f"""
import anyio, pathlib, teamrunner.workspace.sandbox as s
async def main():
    box = await s.find_sandbox()
    await box.run(["sh", "-c", "{lifeline.hold} wait"], workspace=pathlib.Path("{workspace}"))
anyio.run(main)
"""
    async with await anyio.open_process([sys.executable, "-c", code]) as program:
        await lifeline.held()
        program.kill()
    assert lifeline.released()


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_command_outlives_trios_idle_threads(sh, monkeypatch):
    monkeypatch.setattr("trio._core._thread_cache.IDLE_TIMEOUT", 0.01)
    assert (await sh("sleep 0.3; echo alive")).stdout == "alive\n"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_event_loop_is_never_blocked(sh):
    await sh("true")
    with blockbuster_ctx("teamrunner"):
        assert (await sh("true")).status == 0


@pytest.mark.parametrize("program", [None, "#!/bin/sh\necho no namespaces >&2; exit 1", "junk"])
async def test_there_is_no_sandbox_unless_bubblewrap_works(tmp_path, monkeypatch, program):
    found = program and str(put(tmp_path / "bwrap", program, 0o755))
    monkeypatch.setattr(shutil, "which", lambda *_, **__: found)
    assert await find_sandbox() is None


async def test_other_systems_have_no_sandbox(monkeypatch):
    monkeypatch.setattr("teamrunner.workspace.sandbox.sys", type("sys", (), {"platform": "darwin"}))
    assert await find_sandbox() is None
