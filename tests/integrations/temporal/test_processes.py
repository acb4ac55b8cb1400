"""Two worker processes, of which one is killed in the middle of a call."""

from collections import Counter

import pytest
from temporalio.api.enums.v1 import EventType

from teamrunner import Budget

pytestmark = pytest.mark.anyio


async def run_on_two(site, team, **options):
    async with site.process(team) as one, site.process(team) as other:
        for process in (one, other):
            await process.stdout.receive()
        result = await site.client.run_until_done("The goal", **options)
        assert {one.returncode, other.returncode} == {None, -9}
    assert {note["pid"] for note in site.notes()} == {one.pid, other.pid}
    return result


async def test_two_hundred_tasks_finish_and_only_calls_in_flight_are_repeated(site):
    result = await run_on_two(site, "plain", tasks=[str(n) for n in range(200)])
    assert (result.success, result.rounds) == (True, 1)
    assert result.output == "\n\n".join(f"did {n}" for n in range(200))
    made = Counter((note["task"], note["key"]) for note in site.notes())
    repeated = [task_id for (task_id, _), count in made.items() if count > 1]
    assert len(made) == 200
    assert "task-80" in repeated
    # On a loaded machine the living worker can go silent too, so the server says what was lost.
    histories = await site.histories(result.run_id)
    timed_out = EventType.EVENT_TYPE_ACTIVITY_TASK_TIMED_OUT
    lost = sum(event.event_type == timed_out for each in histories for event in each.events)
    assert made.total() <= 200 + lost == result.usage.calls
    lengths = [len(history.events) for history in histories]
    # After 250 events come those of the 20 calls in flight, and of 20 begun in the same step.
    assert max(lengths) < 250 + 2 * 20 * 8 < sum(lengths)


async def test_the_budget_holds_with_what_the_dead_worker_spent(site):
    tasks = [str(n) for n in range(30)]
    result = await run_on_two(
        site, "spending", tasks=tasks, budget=Budget(max_total_tokens=200_000)
    )
    spent = sum(note["tokens"] for note in site.notes())
    assert result.stop_reason == "budget"
    assert result.usage.total_tokens < spent <= 200_000
    assert len(result.done_tasks) >= 1
