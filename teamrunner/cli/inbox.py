"""The commands that reach a run from outside: `answer`, `tell` and `cancel`."""

import json
from dataclasses import asdict

import anyio

from teamrunner.cli.flags import text_of
from teamrunner.cli.journal import RunRef
from teamrunner.cli.output import Status, counted, terminal_width, write_output
from teamrunner.cli.questions import commands_for, with_commands
from teamrunner.cli.screen import Screen
from teamrunner.cli.watch import follow_up_line, resume_line
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.inbox import answer_message, check_before_sending
from teamrunner.core.questions import Answer, Question
from teamrunner.core.state import RunState
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import quote


def list_questions(run: RunRef, question_id: str | None, *, as_json: bool) -> Status:
    """Print the open questions in full, or the one that is named."""
    state = run.latest_state()
    questions = state.open_questions() if question_id is None else [_open(run, state, question_id)]
    if as_json:
        write_output(json.dumps([asdict(each) for each in questions], indent=2))
    elif questions:
        write_output(with_commands(questions, run, terminal_width()))
    else:
        screen = Screen()
        screen.say(f"run {run.run_id} has no open question")
        screen.show(_next_step(run, state), "bold")
    return Status.DONE


def answer(run: RunRef, question_id: str, approved: bool | None, text: str | None) -> Status:
    """Answer with text or, if `approved` is given, with a verdict whose feedback is the text."""
    question = _open(run, run.latest_state(), question_id)
    if (question.kind == "text") != (approved is None):
        wanted = "text" if question.kind == "text" else "--yes or --no, and text alone is neither"
        raise TeamConfigError(
            f"question {quote(question_id)} takes {wanted}; {commands_for(question, run)[0]}"
        )
    words = text_of("the answer", text) if text else ""
    value: Answer = words if approved is None else Verdict(approved, words)
    anyio.run(run.store.answer, run.run_id, question_id, value)

    screen, state = Screen(), run.latest_state()
    verb = {None: "answered", True: "approved", False: "refused"}[approved]
    screen.say(f"{verb} question {question_id}")
    if left := state.open_questions():
        screen.show(f"{counted(len(left), 'question')} still open: {run.command('answer')}")
    screen.show(_next_step(run, state), "bold")
    return Status.DONE


def tell(run: RunRef, text: str, task_id: str | None) -> Status:
    text, state = text_of("the guidance", text), run.latest_state()
    if not state.can_resume:
        raise TeamConfigError(
            f"the run {quote(run.run_id)} has ended, so nobody would read this; "
            + follow_up_line(run, state)
        )
    anyio.run(run.store.tell, run.run_id, text, task_id)
    screen = Screen()
    screen.say(f"sent the guidance to {task_id or 'the whole team'}")
    screen.show(_next_step(run, state), "bold")
    return Status.DONE


def cancel(run: RunRef) -> Status:
    screen, state = Screen(), run.latest_state()
    if state.is_over or state.is_cancelled:
        screen.say(f"run {run.run_id} has stopped already")
    else:
        anyio.run(run.store.cancel, run.run_id)
        screen.say(f"cancelled run {run.run_id}; its work is kept")
    if state.can_resume:
        screen.show(resume_line(run, state), "dim")
    return Status.DONE


def _open(run: RunRef, state: RunState, question_id: str) -> Question:
    for question in state.open_questions():
        if question.id == question_id:
            return question
    if question_id in state.answered or question_id in state.questions:
        check_before_sending(state, answer_message(question_id, Verdict(False)))
    raise TeamConfigError(
        f"the run has no open question {quote(question_id)}; an answer names its question "
        f"first (to see the open ones: {run.command('answer')})"
    )


def _next_step(run: RunRef, state: RunState) -> str:
    if run.is_running():
        return f"the run is running; to follow it: {run.command('show')}"
    return resume_line(run, state) if state.can_resume else ""
