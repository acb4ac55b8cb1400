import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamrunner import PlanError
from teamrunner.core.plans import SAMPLE_TASKS, PlanRules, read_plan
from tests.support.teams import plan, task

RULES = PlanRules((), ["writer", "coder"], 50)
AB = plan("A", "B")
descriptions = st.lists(
    st.text("ab \n\"'“”\\/*,:{}[]<>`é", max_size=12).map(lambda text: f"x{text}".strip()),
    min_size=1,
    max_size=4,
)


def read(reply):
    return [task.description for task in read_plan(reply, RULES)]


@pytest.mark.parametrize(
    "reply",
    [
        f"\ufeff{AB}",
        f"Sure! Here's the plan [draft 2]:\r\n```json\r\n{AB}\r\n```\r\nIt's short, isn't it?",
        f"{AB}\nOnce more:\n{AB}",
        f"Perhaps {plan('draft')}.\n</think>\n\n{AB}",
        f'<thinking>a [ and a {{"</thinking><THINK>more</THINK>{AB}',
        'The tasks:\n```json\n["A", "B"]\n```',
        '{tasks: ["A", "B"]}',
        "{“tasks”: [“A”, “B”]}",
        '{"tasks": [\n"A", // it\'s first ]\n/* then */ "B"]}',
        '{"tasks": [\n"A"\n"B"\n]}',
        '{"tasks": [{"description": "A"} {"id": "b" "description": "B"}]}',
        "{'tasks': [{'description': 'A', 'assignee': None, 'urgent': True}, 'B']}",
        '{"description": "the plan", "tasks": [{"Description": "A", "subtasks": []}, "B"]}',
    ],
)
def test_what_surrounds_a_good_plan_and_small_slips_in_it_are_passed_over(reply):
    assert read(reply) == ["A", "B"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('"Write the "intro" part"', 'Write the "intro" part'),
        ('"Say "a", "b" and c"', 'Say "a", "b" and c'),
        ("'Write the user's guide'", "Write the user's guide"),
        (r'"Match \d+ in C:\\new"', r"Match \d+ in C:\new"),
        (r'"It\'s \u00e9"', "It's é"),
        ('"two\nlines"', "two\nlines"),
        ('"See http://example.com/* too"', "See http://example.com/* too"),
        (r'"\ud800 alone"', "? alone"),
    ],
)
def test_a_repaired_description_is_the_one_that_was_meant(written, meant):
    assert read(f'{{"tasks": [{written}, "B",]}}') == [meant, "B"]


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ('{"tasks": "A"}', "must be a list"),
        (plan("A", None), "task 2"),
        (plan(" "), "empty"),
        (plan({"id": "a"}), "missing"),
        (plan(task("a", "a")), "cycle"),
        (plan(task("a", "ghost")), "ghost"),
        (plan({"id": True, "description": "A"}), "bool"),
        (plan({"id": "a\nb", "description": "A"}), "one printable line"),
        (plan(*"x" * 51), "max_tasks is 50"),
        (plan("x" * 100_001), "100,000"),
        (plan(task("a", subtasks=["B"])), "one list"),
        (AB + "\n" + plan("C"), "more than one"),
        (AB + '\n{"description": "C"}', "outside"),
        (AB + '\n{"tasks": ["A", "B", "C', "cut off"),
        (AB + ', "C"]}', "too early"),
        ('{"tasks": ["A"], "tasks": ["B"]}', "two values"),
        ('{"tasks": ["A", "B", ...]}', "not valid"),
        ('{"tasks": ["Split on " " please"]}', "not valid"),
        ('{"tasks": [Write it, then test]}', "not valid"),
        ('{"tasks": ["A", "B"}', "cut off"),
        (f"<think>{AB}", "reasoning"),
        ('Use names = ["a", "b"] here.', "no JSON object"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_plan_is_refused_with_its_reason(reply, reason):
    with pytest.raises(PlanError, match=reason):
        read(reply)


def test_the_form_that_the_lead_was_shown_is_never_taken_for_its_plan():
    form = json.dumps({"tasks": SAMPLE_TASKS})
    assert read(f"The form is {form}, so:\n{AB}") == ["A", "B"]
    for copied in (form, plan("A", SAMPLE_TASKS[1]), plan(SAMPLE_TASKS[0]["description"])):
        with pytest.raises(PlanError, match="copied from the form"):
            read(copied)


def test_given_ids_are_kept_and_the_others_are_numbered_around_them():
    reply = plan("A", {"id": "task-1", "description": "B"}, {"id": 0, "description": "C"}, "D")
    assert [task.id for task in read_plan(reply, RULES)] == ["task-2", "task-1", "0", "task-4"]


@pytest.mark.parametrize(
    "key", ["depends_on", "dependencies", "dependsOn", "Depends on", "blocked_by"]
)
@pytest.mark.parametrize("value", [[1], "1", 1, ["1", 1]])
def test_a_dependency_is_kept_however_it_is_spelled(key, value):
    reply = plan({"description": "B", key: value}, {"task_id": 1, "description": "A"})
    assert read_plan(reply, RULES)[0].depends_on == ("1",)


@given(descriptions, st.sampled_from([json.dumps, repr]), st.sampled_from(["", ",", " // end\n"]))
def test_repair_keeps_every_task_whole(tasks, write, slip):
    assert read(f"Plan:\n{{tasks: [{', '.join(map(write, tasks))}{slip}]}}") == tasks


@given(descriptions, st.booleans())
def test_no_beginning_of_a_plan_is_a_plan(tasks, bare):
    whole = json.dumps(tasks if bare else {"tasks": [{"description": t} for t in tasks]}, indent=1)
    for end in range(len(whole)):
        with pytest.raises(PlanError):
            read(whole[:end])


@given(st.lists(st.from_regex(r"[a-c]( [a-c,]){0,2}", fullmatch=True), min_size=2, max_size=4))
@pytest.mark.slow
def test_a_lost_or_doubled_mark_never_changes_the_number_of_tasks(tasks):
    whole = plan(*tasks)
    for at in (at for at, char in enumerate(whole) if char in '",:[]{}'):
        for damaged in (whole[:at] + whole[at + 1 :], whole[: at + 1] + whole[at:]):
            with suppress(PlanError):
                assert len(read(damaged)) == len(tasks), damaged
