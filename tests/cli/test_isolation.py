"""Where tasks work, as flags and team files choose it."""

import pytest

from tests.autoteam.rosters import agent, roster
from tests.support.model_server import Failure

ONCE = ("--max-rounds", "1", "--max-replans", "0")


@pytest.fixture
def run(cli, model, repo, tmp_path):
    """Run tasks that write a.txt, which is approved, and b.txt, which is rejected."""
    approve = model.review
    model.review = lambda r: "REJECTED: no" if "b.txt" in model.task_of(r) else approve(r)

    def run(keys, *flags):
        (tmp_path / "team.yaml").write_text(f"members: [{{id: w}}, {{role: reviewer}}]\n{keys}")
        team = () if keys is None else ("--team", "team.yaml")
        return cli("run", "Go", "--workspace", repo, *ONCE, *team, *flags)

    return run


@pytest.mark.parametrize(
    ("keys", "flags", "files"),
    [
        (None, (), "a"),
        (None, ("--in-place",), "ab"),
        (None, ("--protect", "a.*"), ""),
        ("", (), "a"),
        ("in_place: true", (), "ab"),
        ("protect: a.*", (), ""),
        ("protect: c.*", ("--protect", "a.*"), ""),
        ("worktrees: true", ("--in-place",), "ab"),
        ("in_place: true", ("--worktrees",), ""),
    ],
)
def test_only_what_was_asked_for_reaches_the_folder(run, repo, keys, flags, files):
    assert run(keys, *flags).returncode == 1
    assert "".join(sorted(file.stem for file in repo.glob("*.txt"))) == files


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        (None, ("--in-place", "--protect", "a")),
        (None, ("--in-place", "--worktrees")),
        ("in_place: true\nworktrees: true", ()),
        ("in_place: true", ("--protect", "a")),
        ("protect: a", ("--in-place",)),
        ("worktrees: {protect: a}", ("--in-place",)),
    ],
)
def test_working_in_place_never_drops_a_protection(run, model, keys, flags):
    ran = run(keys, *flags)
    assert (ran.returncode, "place" in ran.stderr, model.server.requests) == (2, True, [])


@pytest.mark.parametrize(
    ("flags", "files"), [(("--in-place",), ["a", "b"]), (("--protect", "b.*"), ["a"])]
)
def test_a_resumed_run_works_as_it_began(cli, model, repo, flags, files):
    write, model.work = model.work, Failure(401, "no")
    cli("run", "Go", "--workspace", repo, "--run-id", "job", *ONCE, *flags)
    model.work = write
    assert "stored run" not in cli("resume", "job").stderr
    assert sorted(file.stem for file in repo.glob("*.txt")) == files


@pytest.mark.parametrize(
    ("flags", "saved"), [(("--in-place",), "in_place: true"), (("--protect", "a"), "protect:")]
)
def test_plan_saves_where_tasks_work(cli, model, tmp_path, flags, saved):
    model.json = roster(agent("writer", system_prompt="You rhyme."))
    assert cli("plan", "Go", "--workspace", ".", "-o", "team.yaml", *flags).returncode == 0
    assert f"\n{saved}" in (tmp_path / "team.yaml").read_text()
