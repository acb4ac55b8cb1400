"""Recording a run and playing it back."""

from teamrunner import FatalError
from teamrunner.testing import record, replay
from tests.support.agent_runs import run_tasks


async def unreachable(prompt):
    raise FatalError("a replay ran this executor")


async def both_ways(tape, recorded, replayed, *tasks, **options):
    """Record one runner and replay another. Return the result, which must be the same."""
    with record(tape):
        first, _ = await run_tasks(recorded, *tasks, run_id="r", **options)
    with replay(tape):
        again, _ = await run_tasks(replayed, *tasks, run_id="r", **options)
    assert again == first
    return first
