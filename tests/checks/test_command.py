import sys
from contextlib import suppress

import pytest
from blockbuster import blockbuster_ctx

from teamrunner.checks import CheckSetupError, CommandCheck
from teamrunner.checks.command import command_of, programs
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.tasks import Verdict
from teamrunner.workspace.git import GitWorktrees, open_repository
from teamrunner.workspace.process import MAX_OUTPUT_BYTES
from teamrunner.workspace.sandbox import find_sandbox
from tests.support.repositories import isolate, make_repository, put

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["sandbox", "bare"])
async def sandbox(request, require):
    found = await find_sandbox() if request.param == "sandbox" else None
    require(found or request.param == "bare", "bubblewrap")
    return found


@pytest.fixture
def run(tmp_path, sandbox):
    return lambda command, **options: command_of(CommandCheck(command, **options)).run(
        tmp_path, sandbox, "hi"
    )


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_check_reads_the_result_and_its_output_is_the_feedback(run):
    with blockbuster_ctx("teamrunner"):
        assert await run("cat") == Verdict(True, "`cat` passed\nhi")
    assert (await run(["printf", "%s", "$HOME *"])).feedback.endswith("\n$HOME *")
    failed = await run("echo out; echo err >&2; exit 4")
    assert not failed.approved
    assert failed.feedback.endswith("exit status 4\nout\nerr")


@pytest.mark.slow
async def test_feedback_is_mostly_the_end_without_terminal_codes(run):
    code = r"print('first'); print('x\n' * 999_999, '10%\r\x1b[31mlast\x1b[0m\r'); exit(1)"
    feedback = (await run([sys.executable, "-c", code])).feedback
    assert "\nfirst\n" in feedback
    assert feedback.endswith("x\nlast")
    assert "bytes cut" in feedback
    assert len(feedback) < MAX_OUTPUT_BYTES + 400


@pytest.mark.parametrize("status", [0, 1])
async def test_output_within_the_limit_is_kept_whole(run, status):
    feedback = (await run(f"seq 30000; exit {status}")).feedback
    assert feedback.splitlines()[1:] == [str(n) for n in range(1, 30_001)]


@pytest.mark.parametrize("command", ["PART | tail -1", "PART; true", ["sh", "-c", "PART | cat"]])
async def test_a_check_fails_with_any_part_of_it(run, command):
    for part in ("true", "false"):
        words = command if isinstance(command, list) else [command]
        words = [word.replace("PART", part) for word in words]
        verdict = await run(words if len(words) > 1 else words[0])
        assert verdict.approved == (part == "true"), verdict


async def test_a_command_of_several_lines_fails_with_any_of_them(run):
    assert not (await run("false\necho passed")).approved
    assert (await run("false || true\necho passed")).approved


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_time_out_is_a_failure(run):
    verdict = await run("sleep 60", timeout=0.1)
    assert verdict == Verdict(False, "`sleep 60` failed: it did not end within 0.1 seconds")


async def test_a_check_gets_its_folder_and_variables_but_no_keys(run, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "secret")
    put(tmp_path, {"web/file": "in web "})
    verdict = await run("cat file; echo $A$SOME_API_KEY", cwd="web", env={"A": "a"})
    assert verdict.feedback.endswith("\nin web a")


@pytest.mark.parametrize(
    "command",
    [
        *("no-such-tool -q", ["no-such-tool"], "A=1 true && no-such-tool", "/bin/no-such-tool"),
        *("no-such-tool | tail", "(cd . && no-such-tool)", "no-such-tool || exit 1"),
        ["sh", "-c", "no-such-tool # why"],
    ],
)
async def test_a_missing_program_is_an_error_of_set_up(run, tmp_path, sandbox, command):
    with pytest.raises(TeamConfigError, match=r"no program .*no-such-tool"):
        await command_of(CommandCheck(command)).probe(tmp_path, sandbox)
    with pytest.raises(CheckSetupError, match="no-such-tool"):
        await run(command)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["./unwritten.sh", ["./unwritten.sh"], ["./broken.sh"], "sh broken.sh", "exit 127"]
)
async def test_a_missing_or_broken_script_is_the_workers_failure(run, tmp_path, sandbox, command):
    put(tmp_path, {"broken.sh": "no-such-tool"})
    await command_of(CommandCheck(command)).probe(tmp_path, sandbox)
    assert not (await run(command)).approved


async def test_a_missing_folder_is_refused_before_work_and_fails_after_it(run, tmp_path, sandbox):
    with pytest.raises(TeamConfigError, match="no folder"):
        await command_of(CommandCheck("true", cwd="web")).probe(tmp_path, sandbox)
    assert not (await run("true", cwd="web")).approved
    with pytest.raises(CheckSetupError, match="no folder"):
        await run("true", cwd="/no/such/folder")


@pytest.mark.slow
async def test_a_probe_finds_bad_syntax_and_runs_nothing(tmp_path, sandbox):
    with pytest.raises(TeamConfigError, match="unexpected"):
        await command_of(CommandCheck("echo 'open")).probe(tmp_path, sandbox)
    await command_of(CommandCheck("touch ran")).probe(tmp_path, sandbox)
    put(tmp_path, {"python": "#!/bin/sh\ntouch ran", "importlib.py": "open('ran', 'w')"})
    (tmp_path / "python").chmod(0o755)
    for line in ("./python -m pytest", "python3 -m pytest"):
        with suppress(TeamConfigError):
            await command_of(CommandCheck(line)).probe(tmp_path, sandbox)
    assert not (tmp_path / "ran").exists()


async def test_with_no_workspace_it_runs_in_the_current_folder(tmp_path, sandbox, monkeypatch):
    put(tmp_path, {"file": "here"})
    monkeypatch.chdir(tmp_path)
    assert (await command_of(CommandCheck("cat file")).run(None, sandbox, "")).feedback.endswith(
        "here"
    )
    assert (await command_of(CommandCheck("touch new")).run(None, sandbox, "")).approved == (
        sandbox is None
    )
    with pytest.raises(CheckSetupError):
        await command_of(CommandCheck("./missing.sh")).run(None, sandbox, "")


@pytest.mark.slow
async def test_in_a_worktree_the_checkouts_paths_mean_the_worktrees(tmp_path, sandbox, monkeypatch):
    isolate(monkeypatch, tmp_path)
    repo = make_repository(tmp_path / "repo", {"web/who": "user", ".gitignore": ".venv"})
    put(repo, {".venv/bin/pytest": ""})
    async with open_repository(GitWorktrees(repo), "run") as run:
        path = await run.workspace("a")
        put(path, {"web/who": "worker"})
        verdict = await command_of(CommandCheck("cat who", cwd=repo / "web")).run(path, sandbox, "")
        assert verdict.feedback.endswith("worker")
        with pytest.raises(TeamConfigError, match="share"):
            await command_of(CommandCheck(".venv/bin/pytest")).probe(path, sandbox)


@pytest.mark.slow
async def test_a_check_that_would_look_past_the_worktree_is_refused(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    repo = make_repository(tmp_path / "home/app", {"a b/who": "", ".gitignore": "deps"})
    put(repo, {"deps/tool": "", "untracked": ""})
    (tmp_path / "link").symlink_to(repo)
    async with open_repository(GitWorktrees(repo, share=["deps"]), "run") as run:
        path = await run.head_workspace()
        for command in (
            f"cd {repo} && ls",
            "cd ~/app; ls",
            f"cat '{tmp_path}/link/a b/who'",
            f"sh -c 'ls --hide={repo}'",
            ["cat", repo / "a b/who"],
            f"ls {path}",
        ):
            with pytest.raises(TeamConfigError, match="not in the task's copy; write"):
                await command_of(CommandCheck(command)).probe(path, None)
        await command_of(CommandCheck(f"ls {repo}/deps/tool {repo}/untracked .{repo} /")).probe(
            path, None
        )


@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ("CI=1 ruff check . && pytest -q 2>&1 | tail", ["ruff", "pytest", "tail"]),
        ("cd web\nnpm test", ["cd", "npm"]),
        ('grep "a ; b" x', ["grep"]),
        ("grep -e';' x", ["grep"]),
        ("test -f x &&\n  make", ["test", "make"]),
        ('A="b c" make', ["make"]),
        ("pip install tool && tool", ["pip"]),
        ("make --x='a ; b c'", ["make"]),
        ("source .venv/bin/activate && pytest", []),
        ("PATH=bin:$PATH tool", []),
        ("optional || true", []),
        ("$TOOL x", []),
        ("if a; then b; fi", []),
    ],
)
def test_only_programs_that_are_plainly_needed_are_looked_for(line, needed):
    assert programs(line) == needed


@pytest.mark.parametrize(
    "options",
    [
        {"command": " "},
        {"command": []},
        {"command": ["a", 1]},
        {"command": "a\0"},
        {"command": None},
        {"timeout": 0},
        {"cwd": 3},
        {"env": {"A": None}},
        {"network": "no"},
    ],
)
def test_a_wrong_argument_is_refused(options):
    with pytest.raises(TeamConfigError):
        CommandCheck(**{"command": "true", **options})


async def test_a_line_that_cannot_be_followed_neither_starts_a_run_nor_passes(tmp_path):
    check = command_of(CommandCheck("coproc true; false && true; true"))
    with pytest.raises(TeamConfigError, match="could fail unnoticed"):
        await check.probe(tmp_path, None)
    with pytest.raises(CheckSetupError, match="could fail unnoticed"):
        await check.run(tmp_path, None, "")
