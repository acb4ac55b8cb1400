import os

import anyio
import pytest

from tests.cli.report.runs import aside, facts_in, failed_run
from tests.support.model_server import Reply


def test_a_run_of_the_command_gets_a_report_that_the_next_one_replaces(cli, model, tmp_path):
    model.work = Reply("done", input_tokens=1_000)
    assert cli("run", "Go", "--run-id", "job").returncode == 0
    for _ in range(2):
        ran = cli("report", "job", "-o", "my report.html")
        assert ran == (0, "", f"the report is at {(tmp_path / 'my report.html').as_uri()}\n")
    assert facts_in(tmp_path / "my report.html")["output"] == "done\n\ndone"
    assert cli("report", "job", "-o", "-").stdout == (tmp_path / "my report.html").read_text()
    # The stored flags name folders and endpoints, and a report is made to be passed on.
    assert "openai/mock" not in (tmp_path / "my report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["job"], "Missing option"),
        (["jbo", "-o", "new.html"], 'did you mean "job"'),
        (["job", "-o", "notes.html"], "exists; choose another name, or add --force"),
        (["job", "-o", "."], "must be a file in a folder that exists"),
        (["job", "-o", "no/new.html"], "must be a file in a folder that exists"),
        (["job", "-o", "n" * 300], "cannot write"),
        (["job", "-o", ""], "-o needs the path of a file"),
        (["job", "-o", "runs.db", "--force"], "is the journal itself"),
        (["job", "-o", "link", "--force"], "is the journal itself"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(cli, tmp_path, arguments, complaint):
    journal = failed_run(tmp_path).path
    (tmp_path / "notes.html").write_text("mine")
    os.symlink(journal, tmp_path / "link")
    before = journal.read_bytes()
    ran = cli("report", *arguments, "--store", journal)
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
    assert complaint in ran.stderr
    assert ((tmp_path / "notes.html").read_text(), journal.read_bytes()) == ("mine", before)
    assert not (tmp_path / "new.html").exists()


def test_force_replaces_another_file_and_a_failed_run_is_no_failure_of_the_command(cli, tmp_path):
    (file := tmp_path / "notes.html").write_text("mine")
    ran = cli("report", "job", "-o", file, "--force", "--store", failed_run(tmp_path).path)
    assert (ran.returncode, facts_in(file)["label"]) == (0, "Not done")


def test_a_run_with_no_event_yet_is_told_to_try_again(cli, tmp_path):
    async def ask():
        async with store.take("new"):
            return aside(cli, "report", "new", "-o", "new.html", "--store", store.path)

    store = failed_run(tmp_path)
    assert "has only just begun; try again" in anyio.run(ask).stderr
