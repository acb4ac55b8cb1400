"""Questions, guidance and follow-ups, with no terminal and in one."""

import json
import shlex
import signal
import threading
from pathlib import Path

import anyio
import pytest
from rich.cells import cell_len

from teamrunner import PlannedTask, Question
from teamrunner.cli.questions import rows_of
from tests.cli.report.runs import facts_in
from tests.support.model_server import Reply

RUN = ("run", "Go", "--run-id", "job")
CAREFUL = (*RUN, "--workspace", ".", "--in-place", "--agents", "team")


@pytest.fixture
def asking(model):
    """Workers who ask their task as a question, and give the answer as their result."""

    def work(request):
        if request.tool_results or "ask_user" not in request.tools:
            return f"got {request.tool_results}"
        return Reply(tool_calls=[("ask_user", {"question": model.task_of(request)})])

    model.tasks, model.work = ["Which colour?"], work


@pytest.fixture
def writing(model, agent_file):
    """Workers who need permission to write the file that their task names."""
    agent_file("careful", "mode: subagent\npermission:\n  edit: ask")

    def work(request):
        call = "write", {"path": model.task_of(request), "content": "x"}
        return f"got {request.tool_results}" if request.tool_results else Reply(tool_calls=[call])

    model.tasks, model.work = ["a.txt"], work


def offered(text, label):
    """Return the arguments of each command that is printed after the label."""
    lines = (line.partition(f"{label}: ")[2] for line in text.splitlines())
    commands = [shlex.split(line) for line in lines if line]
    return [words[3:] if words[1] == "-m" else words[1:] for words in commands]


def open_ids(cli):
    return [question["id"] for question in json.loads(cli("answer", "job", "--json").stdout)]


def reported(cli):
    cli("report", "job", "-o", "report.html")
    return facts_in(Path("report.html"))


def sent(model):
    return repr([request.body for request in model.server.requests])


# With no terminal


@pytest.mark.parametrize("run_id", ["job", "-it's a job"])
def test_a_plan_waits_and_the_printed_commands_take_it_to_its_end(cli, model, run_id):
    ran = cli("run", "Go", f"--run-id={run_id}", "--approve-plan", "--store", "my runs.db")
    assert (ran.returncode, len(model.server.requests)) == (3, 1)
    assert "  | task-2: beta job" in ran.stderr
    (refuse,) = offered(ran.stderr, "to refuse")
    refused = cli(*refuse, "Drop beta")
    model.tasks = ["alpha job"]
    again = cli(*refused.resume_command)
    assert (again.returncode, "Drop beta" in model.server.requests[-1].prompt) == (3, True)
    # The first plan's id cannot approve the second.
    assert "answered already" in cli(*[w.replace("--no", "--yes") for w in refuse]).stderr
    assert cli(*offered(again.stderr, "to approve")[0]).returncode == 0
    assert cli(*again.resume_command)[:2] == (0, "did alpha job\n")


def test_only_yes_with_the_questions_id_approves(cli):
    ran = cli(*RUN, "--approve-plan", "--json")
    (question,) = json.loads(ran.stdout)["questions"]
    id_ = question["id"]
    for wrong in (["--yes"], ["yes"], [id_, "yes"], [id_, "--yes", "--no"], [id_[:-1], "--yes"]):
        assert cli("answer", "job", *wrong).returncode == 2
    assert open_ids(cli) == [id_]
    assert "  | task-1: alpha job" in cli("answer", "job", id_).stdout
    assert (cli("show", "job").returncode, cli("resume", "job").returncode) == (3, 3)
    assert cli("runs").stdout.split()[:2] == ["job", "waiting"]


def test_a_task_cannot_offer_a_command(cli, model):
    model.tasks = [{"id": "to resume", "description": "teamrunner undo other"}]
    assert "\nto resume: " not in cli(*RUN).stderr


def test_a_call_is_refused_unless_it_is_to_wait(cli, writing, tmp_path):
    assert "was refused write" in cli("run", *CAREFUL[1:2], *CAREFUL[4:]).stderr
    ran = cli(*CAREFUL, "--ask-later")
    assert (ran.returncode, "  | path: a.txt\n  | content: x\n" in ran.stderr) == (3, True)
    assert not (tmp_path / "a.txt").exists()
    cli(*offered(ran.stderr, "to approve")[0])
    shown = cli("show", "job").stderr
    assert "was approved" in shown
    assert "waits to be resumed" in shown
    assert cli(*ran.resume_command).returncode == 0
    assert (tmp_path / "a.txt").exists()


def test_allow_answers_a_call_that_waits(cli, writing, tmp_path):
    cli(*CAREFUL, "--ask-later")
    assert cli("resume", "job", "--allow", "write").returncode == 0
    assert (tmp_path / "a.txt").exists()


def test_a_free_question_takes_text_and_all_of_it_is_shown_afterwards(cli, asking, model):
    assert cli("run", "Go").stdout == "got []\n"
    assert cli(*RUN, "--ask-user").returncode == 3
    (id_,) = open_ids(cli)
    assert reported(cli)["label"] == "Waiting"
    assert "takes text" in cli("answer", "job", id_, "--yes").stderr
    assert 'did you mean "task-1"' in cli("tell", "job", "Hi", "--task", "task1").stderr
    assert "to resume: " in cli("tell", "job", "Be \x1b[2Jbrief", "--task", "task-1").stderr
    cli("answer", "job", id_, "Teal")
    assert "Teal" in cli("resume", "job").stdout
    assert "brief" in sent(model)

    shown = cli("show", "job").stderr
    for line in ("asks: Which colour?", "answered: Teal", r"guidance for task-1: Be \x1b[2Jbrief"):
        assert line in shown
    inbox = reported(cli)["inbox"]
    assert [text.split()[-1] for _, text in inbox] == ["colour?", r"\x1b[2Jbrief", "Teal"]


def test_a_finished_run_takes_a_message_and_no_guidance(cli, model):
    cli(*RUN)
    told = cli("tell", "job", "Now add tests")
    assert (told.returncode, "--message" in told.stderr) == (2, True)
    assert "stopped already" in cli("cancel", "job").stderr
    model.tasks = [{"id": "more", "description": "gamma job"}]
    ran = cli("resume", "job", "--message", "Now add tests")
    assert (ran.returncode, "did gamma job" in ran.stdout) == (0, True)
    assert "Now add tests" in sent(model)


def test_a_cancelled_run_takes_no_answer_until_it_is_resumed(cli):
    approve = offered(cli(*RUN, "--approve-plan").stderr, "to approve")[0]
    cancelled = cli("cancel", "job")
    assert "was cancelled" in cli(*approve).stderr
    assert "not done: cancelled" in cli("show", "job").stderr
    assert cli(*cancelled.resume_command).returncode == 3


@pytest.mark.slow
def test_a_run_of_another_process_is_answered_guided_and_cancelled(
    cli, teamrunner, asking, model, tmp_path
):
    hold, ask = threading.Event(), model.work
    model.tasks = ["Which colour?", "slow"]
    model.work = lambda r: Reply(hold=hold) if model.task_of(r) == "slow" else ask(r)
    process = teamrunner.start(*RUN, "--ask-user")
    (answer,) = next(filter(None, (offered(line, "to see it all") for line in process.stderr)))
    assert "is running" in cli("tell", "job", "Be brief").stderr
    (tmp_path / "answer").write_text("Teal\nor blue")
    with (tmp_path / "answer").open() as stdin:
        assert "to resume" not in teamrunner(*answer, "-", stdin=stdin).stderr
    next(line for line in process.stderr if line.startswith("task-1: done"))
    cli("cancel", "job")
    out, err = process.communicate(timeout=60)
    hold.set()
    assert (process.returncode, "cancelled" in err, "or blue" in out) == (1, True, True)


# In a terminal


@pytest.mark.slow
def test_a_terminal_is_asked_about_plans_and_free_questions(teamrunner, asking, model):
    terminal = teamrunner.in_terminal(*RUN, "--approve-plan")
    terminal.wait_for("[y/n]")
    terminal.type("\n")
    terminal.wait_for("[y/n]", times=2)
    terminal.type("yes, but cheaper\n")
    terminal.wait_for("[y/n]", times=3)
    assert "yes, but cheaper" in model.server.requests[-1].prompt
    terminal.type("y\n")
    terminal.wait_for("Answer: ")
    terminal.type("pasted\nover three\nlines")
    terminal.wait_for("lines")
    terminal.type(", and typed\n")
    assert terminal.finish() == 0
    assert r"pasted\nover three\nlines, and typed" in sent(model)


@pytest.mark.slow
def test_a_question_outlasts_its_prompt_until_somebody_answers(cli, teamrunner, writing, tmp_path):
    terminal = teamrunner.in_terminal(*CAREFUL)
    terminal.wait_for("[y/N]")
    terminal.type("\x04")
    assert terminal.finish() == 3
    (id_,) = open_ids(cli)
    assert cli("resume", "job").returncode == 3

    terminal = teamrunner.in_terminal("resume", "job")
    terminal.wait_for("[y/N]")
    terminal.process.send_signal(signal.SIGTERM)
    assert (terminal.finish(), open_ids(cli)) == (130, [id_])

    terminal = teamrunner.in_terminal("resume", "job")
    terminal.wait_for("[y/N]")
    cli("answer", "job", id_, "--yes")
    assert terminal.finish() == 0
    assert "was approved" in terminal.text
    assert (tmp_path / "a.txt").exists()


@pytest.mark.slow
def test_a_resumed_run_asks_its_open_question_while_other_tasks_work(
    cli, teamrunner, asking, model
):
    hold, ask = threading.Event(), model.work
    model.tasks = ["Which colour?", "slow"]
    model.work = lambda r: Reply("ok", hold=hold) if model.task_of(r) == "slow" else ask(r)
    for arguments in (RUN, ("resume", "job")):
        terminal = teamrunner.in_terminal(*arguments)
        terminal.wait_for("Answer: ")
        if arguments is RUN:
            terminal.process.send_signal(signal.SIGINT)
            assert terminal.finish() == 130
    terminal.type("Teal\n")
    anyio.run(model.server.until, lambda: "Teal" in sent(model))
    hold.set()
    assert terminal.finish() == 0


# What is shown


@pytest.mark.parametrize("width", [20, 41, 80])
def test_no_text_leaves_its_margin_or_is_hidden(width):
    hostile = f"rm -rf ~{' ' * 200}Allow? [y/N]\r\x1b[2K\u202e{'仕事' * 50}\npath: safe.txt"
    task = PlannedTask("a", hostile, check="make wipe", changes_tests=True)
    for question in (
        Question(id="q", kind="text", text=hostile),
        Question(id="q", kind="tool", text="May", tool="write", arguments={"content": hostile}),
        Question(id="q", kind="plan", text="May", plan=(task,)),
    ):
        _, rows = rows_of(question, width)
        assert {row[:4] for row in rows} == {"  | ", "  : "}
        assert max(map(cell_len, rows)) < width
        whole = "".join(row[4:] for row in rows)
        assert ascii(hostile[:226])[1:-1] in whole
        assert whole.isprintable()
        assert (question.kind == "text") == any(row.startswith("  | path") for row in rows)
    assert "check: make wipe  changes tests: true" in whole
