"""What the command says of changed files, and `diff` and `undo`."""

import subprocess

import pytest

from tests.support.model_server import Reply
from tests.support.repositories import contents_of, put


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


def test_a_run_says_what_changed_and_diff_gives_a_patch_of_it(cli, ran):
    folder, said = ran
    assert "changed 1 file: alpha.txt" in said.stderr
    assert "diff r task-2" in said.stderr
    patch = cli("diff", "r").stdout
    assert cli("undo", "r").returncode == 0
    assert contents_of(folder) == {"alpha.txt": b"old\n"}
    subprocess.run(["git", "apply"], cwd=folder, input=patch.encode(), check=True)
    assert contents_of(folder) == {"alpha.txt": b"good\n"}


def test_diff_shows_each_attempt_at_a_task(cli, ran):
    lines = cli("diff", "r", "task-1").stdout.splitlines()
    assert [line for line in lines if line.startswith(("#", "+b", "+g"))] == [
        "# attempt 1: rejected: bad text",
        "+bad",
        "# attempt 2: approved",
        "+good",
    ]
    assert 'did you mean "task-' in cli("diff", "r", "task2").stderr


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
