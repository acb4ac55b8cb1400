"""Candidates with short answers, prose and keys. Code is in tests/checks/test_behaviour.py."""

import json

import anyio
import pytest
from pydantic import BaseModel

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    Consensus,
    FatalError,
    SQLiteStore,
    TaskBlocked,
    TeamConfigError,
    TeamRunner,
    current_call,
)
from teamrunner.testing import ScriptedModel, record, replay
from tests.support.teams import Script, plan, task
from tests.support.verified import run, runner_of, says_good

pytestmark = pytest.mark.anyio
PROSE = "Go to bed at the same hour each night, and keep the room dark, cool and quiet, {}."


async def drawn(*replies, consensus=None, **options):
    """Return the result of one attempt, and its worker."""
    worker, options = Script(*replies), {"max_rounds": 1} | options
    result, _ = await run(runner_of(worker, consensus=consensus or Consensus(), **options), "a")
    return result, worker


@pytest.mark.parametrize(
    ("replies", "output", "calls"),
    [
        (["12", "The answer is 12.", "**12**"], "**12**", 3),
        (["12", "7", "12.0", "9", "Answer: 12"], "Answer: 12", 5),
        ([OSError("down"), "", "12"], "12", 5),
        (["1", "2", "3", "4"], "", 4),
        (["5", "5 km", "5 miles", "6", "7"], "", 5),
        (["I cannot help with that."], "", 3),
        ([" "], "", 3),
    ],
)
async def test_only_as_many_are_drawn_as_can_decide(replies, output, calls):
    result, worker = await drawn(*replies)
    assert (result.output, len(worker.calls)) == (output, calls)
    assert result.assurance == ("agreed" if output else "unverified")
    assert [call.candidate for call in worker.calls] == list(range(1, calls + 1))
    assert len({call.key for call in worker.calls}) == calls


async def test_a_candidate_sees_no_other_and_a_new_attempt_only_how_they_differed():
    replies = "101", "Answer: 202", "Answer: 303"
    result, worker = await drawn(*replies, consensus=Consensus(2), max_rounds=2)
    assert (result.output, result.rounds) == ("Answer: 303", 2)
    assert "101" not in worker.prompts[1]
    assert 'their answers are "101", "202"' in worker.prompts[2]
    assert "303" not in worker.prompts[3]


async def test_workers_take_turns():
    runner = runner_of(Script("1"), consensus=Consensus(3, 3))
    runner.team.add_member("other", "worker")
    runner.bind_session("other", Script("1"))
    (done,) = (await run(runner, "a"))[0].done_tasks
    assert [each.member_id for each in done.history[0].candidates][:2] == ["worker", "other"]


@pytest.mark.parametrize("reply", [PROSE, "Done.", "I fixed the bug."])
async def test_what_cannot_be_compared_is_left_to_the_reviewer(reply):
    reviewer = Script("REJECTED: dull", "APPROVED")
    result, _ = await drawn(*map(reply.format, "abc"), reviewer=reviewer)
    assert (result.output, result.assurance, result.rounds) == (reply.format("b"), "reviewed", 1)
    result, _ = await drawn(reply, reviewer=Script("APPROVED"), require="agreed")
    assert (result.stop_reason, "cannot be compared" in result.error) == ("low_assurance", True)


async def test_agreed_work_still_needs_its_review():
    result, _ = await drawn("12", reviewer=(reviewer := Script("REJECTED: no")))
    assert (result.stop_reason, len(reviewer.calls)) == ("max_rounds", 1)


async def test_one_that_fails_a_check_drops_out_and_one_that_passes_needs_no_quorum():
    result, worker = await drawn("bad", "bad", "bad", "good", checks=[says_good])
    assert (result.output, result.assurance, len(worker.calls)) == ("good", "checked", 4)


async def test_a_blocked_candidate_blocks_the_task():
    result, worker = await drawn("12", TaskBlocked("Which year?"), max_rounds=3)
    assert (result.stop_reason, len(worker.calls)) == ("blocked", 2)


async def test_a_typed_output_is_drawn_too():
    class Count(BaseModel):
        number: int

    lead = Script('{"number": 1}', '{"number": 2}', '{ "number":2 }')
    runner = runner_of(Script("2"), lead=lead, consensus=Consensus(3), require="agreed")
    result, _ = await run(runner, "a", output_type=Count)
    assert (result.parsed(Count).number, result.assurance) == (2, "agreed")


def by_length(task, workspace):
    return {len(task.result)} if task.result != "none" else None


async def failing(task, workspace):
    raise OSError("no disk")


@pytest.mark.parametrize(
    ("key", "replies", "said"),
    [
        (by_length, ["ab", "abc", "cd"], None),
        (by_length, ["none"], "gave nothing"),
        (by_length, ["I cannot help with that."], "refusal"),
        (failing, ["ab"], "no disk"),
    ],
)
async def test_a_key_says_which_are_alike(key, replies, said):
    result, _ = await drawn(*replies, consensus=Consensus(3, key=key))
    assert result.success == (said is None)
    assert said is None or said in result.rejected_tasks[0].feedback


async def test_a_key_that_returns_no_data_stops_the_run():
    result, _ = await drawn("a", consensus=Consensus(key=lambda task, workspace: object()))
    assert (result.stop_reason, "must return data" in result.error) == ("error", True)


@pytest.mark.parametrize(
    "options",
    [{"candidates": 1}, {"candidates": 26}, {"quorum": 1}, {"quorum": 6}, {"key": len}],
)
def test_a_consensus_that_cannot_work_is_refused(options):
    with pytest.raises(TeamConfigError, match=next(iter(options))):
        Consensus(**options)


async def test_a_stopped_run_pays_for_no_candidate_twice_and_keeps_its_quorum(tmp_path):
    store, worker = SQLiteStore(tmp_path / "runs.db"), Script("1", "2", FatalError("no"), "1")
    runner = runner_of(worker, consensus=Consensus(), store=store)
    result, _ = await run(runner, "a", run_id="r", budget=Budget(max_calls=1))
    assert (result.stop_reason, len(worker.calls)) == ("budget", 1)
    assert (await runner.resume("r", budget=Budget(max_calls=9))).stop_reason == "error"
    with pytest.raises(TeamConfigError, match="had no key"):
        await runner_of(worker, consensus=Consensus(key=by_length), store=store).resume("r")
    result = await runner_of(worker, store=store).resume("r")
    assert [call.candidate for call in worker.calls] == [1, 2, 3, 3, 4]
    assert result.assurance == "agreed"


@pytest.mark.parametrize(("given", "sent"), [(0, [0, 0.8]), (1, [1, 1]), (None, [None, None])])
async def test_a_low_temperature_is_raised_for_all_but_the_first(given, sent):
    model = ScriptedModel("1")
    agent = Agent(model, temperature=given)
    runner = TeamRunner.with_agent(AgentTeam("team"), agent, consensus=Consensus(2))
    runner.add_worker("worker")
    await run(runner, "a")
    assert [request.temperature for request in model.requests] == sent
    assert model.requests[0].messages != model.requests[1].messages


def test_a_recording_plays_each_candidate_back(tmp_path):
    def runner(worker):
        return runner_of(worker, lead=Script(plan(task("a"))), consensus=Consensus(3))

    with record(tmp_path / "run.json"):
        anyio.run(run, runner(Script("1", "2", "2.0")))
    with replay(tmp_path / "run.json"):
        assert anyio.run(run, runner(Script("unused")))[0].output == "2.0"


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_three_of_four_accepts_what_comparing_the_final_numbers_would(outside_data):
    def number_in(solution):
        try:
            return float(solution.rpartition("A:")[2].replace(",", ""))
        except ValueError:
            return object()

    async def worker(prompt):
        return rows[int(current_call().task.id)][current_call().candidate - 1]

    text = await anyio.Path(outside_data("gsm8k"), "solutions-300.jsonl").read_text("utf-8")
    rows = [
        [each["solution"] for each in json.loads(line).values() if isinstance(each, dict)]
        for line in text.splitlines()
    ]
    runner = runner_of(worker, consensus=Consensus(4, 3), max_rounds=1, max_tasks=len(rows))
    result, _ = await run(runner, *(task(str(n)) for n in range(len(rows))))
    ours = {(t.id, number_in(t.result)) for t in result.done_tasks if t.assurance == "agreed"}
    numbers = [list(map(number_in, row)) for row in rows]
    exact = {(str(n), x) for n, row in enumerate(numbers) for x in row if row.count(x) >= 3}
    print(f"{len(exact)} accepted by number; {len(ours ^ exact)} differ")
    assert len(ours ^ exact) <= 0.03 * len(exact) > 0
