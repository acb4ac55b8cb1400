"""Each place where the command prints what a model, a server or a file said, on a terminal.

test_approval.py has the question about a tool call, and test_view.py a real terminal.
"""

import io
import json
import logging
import re
import sys
import unicodedata

import pytest

from teamrunner import PlannedTask, TeamConfig, TeamRole
from teamrunner import events as ev
from teamrunner.calls.log import logger
from teamrunner.cli.app import _status_of
from teamrunner.cli.board import Board
from teamrunner.cli.output import harmless
from teamrunner.cli.screen import Screen
from teamrunner.cli.view import lines_for
from teamrunner.core.roster import MemberInfo, Verification
from teamrunner.core.tasks import CheckResult
from teamrunner.core.timeline import Timeline
from tests.autoteam.rosters import agent, roster
from tests.support.model_server import Failure, Reply

CODES = "\x1b]0;t\x07\x1b[2J\x9b1m\x08\u202e"
SPELLED = r"\x1b]0;t\x07\x1b[2J\x9b1m\x08\u202e"
_OUR_OWN = re.compile(r"\x1b\[[\d;?]*[mAKhl]")


def coded(name):
    return f"{name}{CODES}"


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True

    def lacks(self, names):
        """Return the texts that were not shown. No code of theirs may have been."""
        shown = _OUR_OWN.sub("", self.getvalue())
        assert not set("\x1b\x07\x9b\x08\u202e") & set(shown)
        return [name for name in names.split() if name + SPELLED not in shown]


@pytest.fixture
def in_terminal(cli, monkeypatch):
    """Run a function with one terminal as stdout and stderr, and return that terminal."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "400")
    monkeypatch.setattr(logging, "lastResort", logging.lastResort)

    def run(*arguments, function=_status_of):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal := Terminal())
            patch.setattr(sys, "stderr", terminal)
            function([*arguments])
        return terminal

    return run


def test_no_character_that_a_terminal_obeys_is_left():
    left = harmless("".join(map(chr, range(0x3000))))
    assert {each for each in left if unicodedata.category(each) in ("Cc", "Zl", "Zp")} == {*"\n\t"}
    overrides = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    assert not overrides & set(map(unicodedata.bidirectional, left))


def test_every_event_as_a_board_and_as_lines(in_terminal):
    members = [MemberInfo(role.value, role) for role in TeamRole]
    checks = Verification((coded("check"),), (coded("final"),), "branch")
    started = ev.RunStarted("Go", "", TeamConfig(), members, (), None, {}, None, None, checks)
    lead, task = {"member_id": "lead"}, {"task_id": "t"}
    work, judge = task | {"member_id": "worker"}, task | {"member_id": "reviewer"}
    submit = [ev.TaskSubmitted("x", **work), ev.ChecksStarted(**task)]
    submit += [ev.ChecksPassed((), "", **task), ev.ReviewStarted(**judge)]
    land = [ev.TaskApproved("", **judge), ev.LandingStarted(**task)]
    events = [
        *(ev.LeadAsked("plan", 1, **lead), ev.TextDelta(coded("thought"), **lead)),
        ev.LeadFailed(coded("unusable"), None, **lead),
        ev.Planned((PlannedTask("t", coded("planned")),)),
        *(ev.TaskStarted(1, **work), ev.TaskFailed(coded("error"), **work)),
        *(ev.TaskStarted(2, **work), ev.TextDelta(coded("text"), **work)),
        ev.ToolCalled("1", coded("tool"), json.dumps({"escaped": coded("value")}), **work),
        ev.ToolCalled("2", "read", coded("arguments"), **work),
        ev.ToolReturned("2", "read", coded("returned"), True, **work),
        *(*submit, ev.ReviewFailed(coded("unclear"), **judge), ev.ReviewStarted(**judge)),
        *(ev.TaskRejected(coded("feedback"), **judge), ev.TaskStarted(3, **work)),
        *(*submit, *land, ev.TaskBounced(coded("conflict"), **task), ev.TaskStarted(3, **work)),
        *(*submit, *land, ev.TaskLanded(None, **task), ev.FinalChecksStarted()),
        ev.FinalChecksEnded((CheckResult(coded("failed"), False),)),
        ev.TaskPosted(PlannedTask("u", coded("posted")), task_id="u"),
    ]

    def show(_):
        screen, progress = Screen(), Timeline(started)
        for event in events:
            progress.apply(event)
            screen.terminal.print(Board(progress))
            for line in lines_for(event, progress):
                screen.say(line)

    names = "thought unusable planned error text tool value arguments returned check unclear"
    assert not in_terminal(function=show).lacks(f"{names} feedback conflict final failed posted")


@pytest.mark.parametrize("kind", ["xterm", pytest.param("dumb", marks=pytest.mark.slow)])
def test_a_run_that_is_done_and_each_command_that_reads_it(in_terminal, model, monkeypatch, kind):
    monkeypatch.setenv("TERM", kind)
    model.tasks, model.output = [coded("task")], coded("output")
    assert not in_terminal("run", coded("goal"), "--run-id", "job", "--synthesize").lacks(
        "task output"
    )
    assert not in_terminal("show", "job").lacks("task output")
    assert not in_terminal("resume", "job").lacks("output")
    assert not in_terminal("runs").lacks("goal")
    for command in (("show", "job", "--json"), ("runs", "--json"), ("report", "job", "-o", "-")):
        terminal = in_terminal(*command)
        assert not terminal.lacks("")
        assert re.search(r"(goal|output)\\+(u00|x)1b", terminal.getvalue())


@pytest.mark.slow
def test_the_last_words_on_a_run_that_is_not_done(in_terminal, model):
    model.tasks, model.work = ["job"], coded("result")
    model.review = json.dumps({"approved": False, "feedback": coded("feedback")})
    once = ("run", "Go", "--max-rounds", "1", "--max-replans", "0")
    assert not in_terminal(*once).lacks("result feedback")
    # A check's output has lost its escape sequences already, and keeps other codes.
    checked = in_terminal(*once, "--check", "sed s/result/printed/; exit 1")
    assert not checked.lacks("")
    assert re.search(r"\| printed.*\\u202e", checked.getvalue())


@pytest.mark.parametrize("when", ["plan", "work"])
def test_a_providers_error(in_terminal, model, when):
    setattr(model, when, Failure(401, "denied\x1b[2J\x9b"))
    terminal = in_terminal("run", "Go")
    assert not terminal.lacks("")
    assert "denied" in terminal.getvalue()


@pytest.mark.slow
def test_the_names_of_changed_files(in_terminal, model, repo):
    model.tasks = ["job"]
    write = Reply(tool_calls=[("write", {"path": "file\x1b[2J\x9b\u202e", "content": "x"})])
    model.work = lambda request: "wrote" if request.tool_results else write
    terminal = in_terminal("run", "Go", "--worktrees", "--workspace", str(repo))
    assert not terminal.lacks("")
    assert re.search(r"file.* \| 1 \+", terminal.getvalue())


@pytest.mark.slow
def test_a_designed_team_and_an_agents_file(in_terminal, model, tmp_path):
    member = agent(
        "a", role=coded("role"), capabilities=[f"skill{CODES[-3:]}"], system_prompt="Work."
    )
    model.json = roster(member, reasoning=coded("reasoning"))
    assert not in_terminal("plan", "Go").lacks("role reasoning")
    assert not in_terminal("run", "Go", "--auto").lacks("role reasoning")
    (tmp_path / "a.md").write_text(f"---\ndescription: {json.dumps(coded('about'))}\n---\nWork.")
    assert not in_terminal("agents", "a.md").lacks("about")


def test_what_any_package_logs(in_terminal, monkeypatch):
    def log(_):
        Screen()
        logger(logging.WARNING).warning(coded("ours"), detail=coded("detail"))
        # With no parent, pytest's handlers do not take the record.
        forged = coded("theirs") + "\nto resume: a command of theirs"
        logging.Logger("other").error(forged, exc_info=OSError(coded("raised")))

    terminal = in_terminal(function=log)
    assert not terminal.lacks("ours detail theirs raised")
    assert ["warning: " in line for line in terminal.getvalue().splitlines()] == [True, True]
