"""T(N)'s server, with our own team and command, and with a manager that is played by hand."""

import asyncio
import json
import sys

import pytest

from benchmarks.compare.entrants import OUR_TEAM
from benchmarks.compare.parts import run_command, run_team
from benchmarks.mock_model import OtherWork
from benchmarks.team_model import DELTAS, Cache, Run, Script, bill, check_work
from benchmarks.team_workload import PART_BYTES, goal, read_part


def ask(run, text, tool, **options):
    tools = [{"function": {"name": tool}}]
    request = {"messages": [{"role": "user", "content": text}], "tools": tools, **options}
    return asyncio.run(run.answer(request)).decode().partition("\r\n\r\n")[2]


def test_our_default_team_finishes_each_task_and_redoes_the_fifth():
    taken = run_team(sys.executable, OUR_TEAM, 5, 0)
    assert taken["sent"] > taken["billed"] > 5 * 8 * PART_BYTES / 4


def test_the_command_makes_three_calls_for_one_task_and_the_script_one():
    assert run_command(sys.executable, "command", 1, 0)["calls"] == 3
    assert run_command(sys.executable, "script", 0, 0)["calls"] == 1


def test_a_manager_hands_out_a_batch_of_the_items_that_it_has_no_result_for():
    reply = ask(Run(Script(batch=2)), f"{goal(5)} Item 2 is right.", "delegate_task_to_member")
    calls = json.loads(reply)["choices"][0]["message"]["tool_calls"]
    assert [json.loads(each["function"]["arguments"]) for each in calls] == [
        {"task": "Write item 1.", "member_id": "worker-1"},
        {"task": "Write item 3.", "member_id": "worker-2"},
    ]


def test_a_tool_call_streams_in_as_many_deltas_as_a_text():
    reply = ask(Run(Script()), "Write item 1.", "read_part", stream=True)
    assert reply.count('"arguments"') == DELTAS
    assert '"arguments": ""' not in reply


def test_a_delay_depends_on_the_call_alone():
    first, second = Script(1, 0.5), Script(1, 0.5, errs=True, batch=16)
    assert first.delay("work 1 1 2") == second.delay("work 1 1 2") != first.delay("work 1 1 3")


def test_each_part_is_2_kb_of_its_own():
    parts = {read_part(item, part, "") for item in (1, 200) for part in (1, 8)}
    assert list(map(len, parts)) == [PART_BYTES] * 4


@pytest.mark.parametrize(
    ("prompt", "tokens"),
    [
        (b"a" * 9_000, 1_920),
        (b"a" * 5_000 + b"b" * 4_000, 1_152),
        (b"a" * 4_000 + b"b" * 5_000, 0),
        (b"b" + b"a" * 7_999, 0),
    ],
    ids=["longer", "forks late", "forks early", "starts otherwise"],
)
def test_the_cache_holds_whole_blocks_of_a_long_enough_prefix(prompt, tokens):
    cache = Cache()
    cache.write(b"a" * 8_000)
    assert cache.read(prompt) == tokens


def test_cached_input_costs_a_tenth():
    tokens = {"review": {"input": 1_000, "cached": 0}, "work": {"input": 3_000, "cached": 2_000}}
    expected = {"sent": 4_000, "cached": 0.5, "billed": 2_200, "for_reviews": 1_000}
    assert bill({"tokens": tokens}) == expected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"calls": {"work 1 1 result": 1}}, "not made"),
        ({"calls": {"work 1 1 1": 2, "work 1 1 result": 1}}, "too often"),
        ({"accepted": []}, "no manager or reviewer"),
        ({"most_working": 5}, "at once"),
    ],
)
def test_other_work_than_the_goals_is_refused(change, words):
    seen = {"calls": {"work 1 1 1": 1, "work 1 1 result": 1}, "accepted": [1], "most_working": 1}
    check_work(seen, 1, 1, errs=False)
    with pytest.raises(OtherWork, match=words):
        check_work(seen | change, 1, 1, errs=False)
