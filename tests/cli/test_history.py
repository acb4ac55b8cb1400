"""The commands about stored runs: `runs`, `show`, `delete`, `diff` and `undo`."""

import json
import os
import stat
import subprocess
import sys

import anyio
import pytest
from anyio.from_thread import start_blocking_portal

from teamrunner import AgentTeam, FatalError, SQLiteStore, TeamRunner
from teamrunner.cli.journal import default_path
from tests.support.model_server import Reply
from tests.support.repositories import contents_of, put


def run_in_python(metadata=None):
    async def work(prompt):
        raise FatalError("stop")

    team = AgentTeam("t")
    team.add_member("worker", "worker")
    runner = TeamRunner(team, store=SQLiteStore(default_path()))
    runner.bind_session("worker", work)
    anyio.run(lambda: runner.run_until_done("Go", tasks=["x"], run_id="job", metadata=metadata))


def test_runs_go_to_a_private_journal_and_are_listed_and_shown(cli, model):
    assert cli("runs") == (0, "", f"there are no runs in {default_path()}\n")
    first = json.loads(cli("run", "First\n\x1b[2Jgoal", "--json").stdout)
    model.review = '{"feedback": "no", "approved": false}'
    cli("run", "Second", "--run-id", "two", "--max-rounds", "1", "--max-replans", "0")
    model.server.requests.clear()

    assert default_path().is_relative_to(os.environ["XDG_DATA_HOME"])
    if sys.platform != "win32":
        modes = {stat.S_IMODE(file.stat().st_mode) for file in default_path().parent.iterdir()}
        assert modes == {0o600}
    rows = [line.split() for line in cli("runs").stdout.splitlines()]
    assert [row[:2] + row[4:] for row in rows] == [
        ["two", "max_rounds", "Second"],
        [first["run_id"], "done", "First", r"\x1b[2Jgoal"],
    ]
    assert json.loads(cli("runs", "--json").stdout)[0]["status"] == "ended"
    assert json.loads(cli("show", first["run_id"], "--json").stdout) == first
    assert cli("show", "two").returncode == cli("resume", "two").returncode == 1
    assert model.server.requests == []


@pytest.mark.slow
def test_runs_are_deleted_together_or_not_at_all(cli):
    for name in ("one", "two", "three"):
        assert cli("run", "Go", "--run-id", name).returncode == 0
    ran = cli("delete", "one", "thre", "two")
    assert (ran.returncode, "deleted" in ran.stderr) == (2, False)
    assert 'did you mean "three"?' in ran.stderr
    assert cli("delete", "three", "one", "three").returncode == 0
    assert [run["run_id"] for run in json.loads(cli("runs", "--json").stdout)] == ["two"]


def test_a_run_that_is_going_on_is_not_deleted(cli):
    run_in_python()
    with start_blocking_portal() as portal:
        with portal.wrap_async_context_manager(SQLiteStore(default_path()).take("job")):
            ran = cli("delete", "job")
        assert (ran.returncode, "is running in another process" in ran.stderr) == (2, True)
    assert cli("runs").stdout.startswith("job ")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metadata", "arguments", "advice"),
    [
        (None, ["resume", "job"], 'resume it there with runner.resume("job")'),
        (None, ["run", "Go", "--run-id", "job"], "was started from Python"),
        ({"command_line": {"version": 3}}, ["resume", "job"], "upgrade teamrunner"),
        ({"command_line": {"version": 1}}, ["resume", "job"], "has damaged flags"),
        (None, ["resume", "jbo"], 'did you mean "job"?'),
        (None, ["show", "other"], "teamrunner runs)"),
        (None, ["show", "job", "--store", "absent.db"], "there is no journal at"),
        *(
            (None, [*command, "--store", "notes.txt"], "journal; name another with --store")
            for command in (
                ["run", "Go"],
                ["resume", "job"],
                ["runs"],
                ["show", "job"],
                ["delete", "job"],
            )
        ),
        (None, ["run", "Go", "--store", "notes.txt/j.db"], "name another with --store"),
    ],
)
def test_what_cannot_be_done_gets_one_line(cli, model, tmp_path, metadata, arguments, advice):
    run_in_python(metadata)
    (notes := tmp_path / "notes.txt").write_text("my notes\n" * 100)
    ran = cli(*arguments)
    assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (2, "", 1)
    assert advice in ran.stderr
    assert (notes.read_text(), model.server.requests) == ("my notes\n" * 100, [])


def test_a_run_from_python_is_shown_with_no_offer_to_resume_it(cli):
    run_in_python()
    ran = cli("show", "job")
    assert (ran.returncode, "not done" in ran.stderr, "to resume" in ran.stderr) == (1, True, False)


@pytest.fixture
def ran(cli, model, tmp_path):
    """A run whose first task lands at its second attempt, and whose other task never does."""

    def work(request):
        if request.tool_results:
            return "Done."
        name = model.task_of(request).split()[0]
        content = "good\n" if "<feedback>" in request.prompt and name == "alpha" else "bad\n"
        return Reply(tool_calls=[("write", {"path": f"{name}.txt", "content": content})])

    model.work = work
    model.review = lambda request: "APPROVED" if "+good" in request.prompt else "REJECTED: bad text"
    put(folder := tmp_path / "project", {"alpha.txt": "old\n"})
    options = ("--max-rounds", "2", "--max-replans", "0", "--run-id", "r")
    return folder, cli("run", "Goal", "--workspace", str(folder), *options)


@pytest.mark.slow
def test_a_run_says_what_changed_and_diff_gives_a_patch_of_it(cli, ran):
    folder, said = ran
    assert "changed 1 file: alpha.txt" in said.stderr
    assert "diff r task-2" in said.stderr
    patch = cli("diff", "r").stdout
    assert cli("undo", "r").returncode == 0
    assert contents_of(folder) == {"alpha.txt": b"old\n"}
    subprocess.run(["git", "apply"], cwd=folder, input=patch.encode(), check=True)
    assert contents_of(folder) == {"alpha.txt": b"good\n"}


@pytest.mark.slow
def test_diff_shows_each_attempt_at_a_task(cli, ran):
    lines = cli("diff", "r", "task-1").stdout.splitlines()
    assert [line for line in lines if line.startswith(("#", "+b", "+g"))] == [
        "# attempt 1: rejected: bad text",
        "+bad",
        "# attempt 2: approved",
        "+good",
    ]
    assert 'did you mean "task-' in cli("diff", "r", "task2").stderr


@pytest.mark.slow
def test_an_undone_run_does_not_pass_for_done_work(cli, ran):
    cli("undo", "r")
    again, shown = cli("resume", "r"), cli("show", "r").stderr
    assert (again.returncode, "with another --run-id" in again.stderr) == (2, True)
    assert ("was undone" in shown, "to take them back" in shown) == (True, False)


@pytest.mark.slow
def test_undo_names_a_file_that_was_edited_since_and_leaves_it(cli, ran):
    put(ran[0], {"alpha.txt": "mine\n"})
    undone = cli("undo", "r")
    assert (undone.returncode, "edited since: alpha.txt" in undone.stderr) == (1, True)
    assert contents_of(ran[0]) == {"alpha.txt": b"mine\n"}


@pytest.mark.parametrize("command", ["diff", "undo"])
def test_a_run_with_no_copies_has_nothing_to_show_or_undo(cli, command):
    cli("run", "Goal", "--run-id", "r")
    refused = cli(command, "r")
    assert (refused.returncode, "no change to a file was recorded" in refused.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "-wal", "-shm", "-lock", "-new", "-journal"])
def test_no_output_file_replaces_a_file_of_the_journal(cli, model, ending):
    run_in_python()
    name = f"{default_path()}{ending}"
    for command in (["report", "job"], ["report", "job", "--store", "other.db"], ["plan", "Go"]):
        ran = cli(*command, "-o", name, "--force")
        assert (ran.returncode, "is the journal itself" in ran.stderr) == (2, True)
    assert cli("runs").stdout.startswith("job ")
