"""`--store` and its variable: a file or a Postgres address, whose password goes nowhere."""

import json

import pytest

from tests.support.model_server import Reply
from tests.support.postgres import PASSWORD


@pytest.mark.slow
def test_a_run_moves_between_machines_and_every_command_keeps_the_password(
    cli, model, repo, postgres_dsn, monkeypatch, tmp_path
):
    printed, write = [], model.work

    def run(*arguments, status=0):
        printed.append(ran := cli(*arguments))
        assert ran.returncode == status, ran.stderr
        return ran

    env = Reply(tool_calls=[("bash", {"command": "env"})])
    model.tasks = ["a.txt=one", "env"]
    model.work = lambda r: env if model.task_of(r) == "env" and not r.tool_results else write(r)
    flags = ("--run-id", "job", "--workspace", repo, "--allow", "bash", "--approve-plan", "--json")
    first = run("run", "Go", *flags, "--store", postgres_dsn, status=3)
    assert "PGPASSWORD" in first.stderr

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another machine"))
    monkeypatch.setenv("TEAMRUNNER_STORE", postgres_dsn)
    assert run("runs", "--status", "waiting").stdout.startswith("job ")
    approve = first.after("to approve")
    run(*approve[approve.index("answer") :])
    run("tell", "job", "Be brief")
    repo = repo.rename(tmp_path / "elsewhere")
    assert "--workspace" in run(*first.resume_command, status=2).stderr
    resumed = run(*first.resume_command, "--workspace", repo)
    assert json.loads(resumed.stdout)["changed_files"] == ["a.txt"]
    model.tasks = [{"id": "more", "description": "b.txt=two"}]
    approve = run("resume", "job", "--message", "Add b", status=3).after("to approve")
    run(*approve[approve.index("answer") :])
    run("resume", "job")
    assert (repo / "b.txt").exists()
    assert "+one" in run("diff", "job").stdout
    run("show", "job")
    run("report", "job", "-o", "-")
    run("runs", "--json")
    run("undo", "job")
    assert not (repo / "a.txt").exists()
    run("cancel", "jb", status=2)
    run("delete", "job")
    assert "no runs in postgres" in run("runs").stderr

    sent = repr([request.body for request in model.server.requests])
    assert "PATH=" in sent
    assert PASSWORD not in repr(printed) + sent


@pytest.mark.parametrize(
    "arguments",
    [
        ("runs", "--store", f"postgresql+psycopg://me:{PASSWORD}@db/runs"),
        ("runs", "--store", f"postgresql:/me:{PASSWORD}@db/runs"),
        ("runs", "--store", f"host=db password={PASSWORD}"),
        ("runs", "--store", f"postgresql://me:{PASSWORD}%zz@[db/runs"),
        ("runs", f"postgresql://me:{PASSWORD}@db/runs"),
        ("show", f"postgresql://db/runs?password={PASSWORD}"),
    ],
)
def test_a_mistyped_or_misplaced_address_is_refused_without_its_password(cli, tmp_path, arguments):
    ran = cli(*arguments)
    assert (ran.returncode, PASSWORD in ran.stderr) == (2, False)
    assert not list(tmp_path.iterdir())


def test_without_the_extra_it_says_what_to_install(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("teamrunner.store.postgres._LACKING", ImportError("no psycopg"))
    ran = cli("runs", "--store", f"postgresql:///runs?host={tmp_path}")
    assert (ran.returncode, "the extra `postgres`" in ran.stderr) == (2, True)


def test_the_variable_names_the_store_unless_the_flag_does(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TEAMRUNNER_STORE", "mine.db")
    assert str(tmp_path / "mine.db") in cli("run", "Go", "--approve-plan").resume_command
    assert "waiting" in cli("runs").stdout
    assert cli("runs", "--store", "other.db").stdout == ""


def test_runs_come_in_pages(cli):
    for name in ("a", "-b", "c"):
        cli("run", "Go", f"--run-id={name}", "--approve-plan")
    cli("run", "Go")
    first = cli("runs", "--status", "waiting", "--limit", "2")
    more = first.after("for more")
    second = cli(*more[more.index("runs") :])
    pages = [[row.split()[0] for row in ran.stdout.splitlines()] for ran in (first, second)]
    assert (pages, second.stderr) == ([["c", "-b"], ["a"]], "")
