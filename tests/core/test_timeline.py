"""Events reach their spans by the ids that they carry."""

from teamrunner import PlannedTask, Question, TeamConfig, TeamRole, Usage
from teamrunner import events as ev
from teamrunner.core.roster import MemberInfo
from teamrunner.core.timeline import Timeline


def ids(call, attempt_id="first"):
    return {"task_id": "a", "member_id": "writer", "attempt_id": attempt_id, "call": call}


def timeline_of(*events):
    members = (MemberInfo("writer", TeamRole.WORKER, 2),)
    timeline = Timeline(ev.RunStarted("A goal", "team", TeamConfig(), members, (), None, {}))
    for event in (ev.Planned((PlannedTask("a", "A task"),)), *events):
        timeline.apply(event)
    return timeline


def test_usage_that_comes_after_a_calls_end_counts_for_that_call_and_not_the_next():
    late = Usage(input_tokens=7)
    timeline = timeline_of(
        ev.TaskStarted(1, **ids("one")),
        ev.TaskFailed("timed out", **ids("one")),
        ev.TaskStarted(2, **ids("two", "second")),
        ev.UsageReported(late, member_id="writer", call="one"),
    )
    assert [(span.outcome, span.usages) for span in timeline.spans] == [
        ("failed", [late]),
        ("open", []),
    ]


def test_a_call_that_is_made_again_gets_a_second_span_and_both_share_the_attempts_fate():
    timeline = timeline_of(
        *(ev.TaskStarted(1, **ids("one")), ev.CallCut(**ids("one"))),
        *(ev.TaskStarted(1, **ids("one")), ev.TaskSubmitted("hollow", **ids("one"))),
        # A rejection by the scheduler itself ends no call.
        ev.TaskRejected("no", task_id="a", attempt_id="first"),
        ev.TaskStarted(2, **ids("two", "second")),
    )
    assert [(span.outcome, span.wasted) for span in timeline.spans] == [
        ("cut", True),
        ("ok", True),
        ("open", False),
    ]


def test_calls_in_flight_at_once_on_one_task_and_member_are_kept_apart(monkeypatch):
    # The scheduler's own state allows a task one call at a time.
    timeline = timeline_of()
    monkeypatch.setattr(type(timeline.state), "apply", lambda state, event: None)
    for event in (
        *(ev.TaskStarted(1, **ids(call)) for call in "xyz"),
        *(ev.TextDelta(f"text of {call}", **ids(call)) for call in "zx"),
        *(ev.ToolCalled("same id", "read", "{}", **ids(call)) for call in "yz"),
        ev.ToolReturned("same id", "read", "for y", False, **ids("y")),
        ev.TaskSubmitted("result of y", **ids("y")),
    ):
        timeline.apply(event)
    x, y, z = timeline.spans
    assert (x.streamed, y.text, timeline.in_flight("a")) == ("text of x", "result of y", [x, z])
    assert (y.tools[0].returned.output, z.tools[0].returned) == ("for y", None)


def test_a_call_shows_as_waiting_until_its_answer_even_once_it_is_interrupted():
    question = Question(id="q", kind="text", text="Which?")
    timeline = timeline_of(
        ev.TaskStarted(1, **ids("one")), ev.QuestionAsked(question, **ids("one"))
    )
    (span,), task = timeline.spans, timeline.state.board.tasks["a"]
    seen = [(timeline.status(task), span.waiting)]
    for event in (
        ev.CallWaiting(("q",), False, **ids("one")),
        ev.CallCut(**ids("one")),
        ev.QuestionAnswered("q", "This", **ids("one")),
    ):
        timeline.apply(event)
        seen.append((timeline.status(task), span.waiting))
    assert seen == [("working", False), ("waiting", True), ("waiting", True), ("to do", True)]
    assert [(each.question, each.answer) for each in span.questions] == [(question, "This")]
