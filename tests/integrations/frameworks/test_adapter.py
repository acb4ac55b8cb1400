"""What the frameworks' executors share, on a toy framework that costs nothing to import."""

import anyio
import pytest

from teamrunner import Budget, Price, Usage
from teamrunner.integrations.adapter import Adapter, provider_failure
from teamrunner.llm.prices import Tokens
from tests.support.frameworks import run

pytestmark = pytest.mark.anyio


class Toy(Adapter):
    """Each turn is a model call's finish reason, or its error. The answer is the last reply."""

    def __init__(self, *turns):
        super().__init__(Price(0, 0, per_call=1))
        self.turns = list(turns)

    async def _run_agent(self, prompt, calls):
        while self.turns:
            calls.check_budget()
            if isinstance(turn := self.turns.pop(0), Exception):
                raise turn
            calls.add(Tokens(10, 5), None)
            calls.replied(turn, turn)
        return turn

    def _fatal_error_for(self, error):
        return provider_failure(error)


@pytest.mark.parametrize(
    ("turns", "stop_reason", "paid"),
    [
        (["stop", ConnectionError(), "stop"], "done", 2),
        (["stop", *[ConnectionError()] * 3], "error", 1),
        (["stop", "length"], "max_rounds", 2),
        (["stop"] * 9, "budget", 3),
    ],
    ids=["a short outage", "a long outage", "half a reply", "a loop"],
)
async def test_each_reply_is_paid_for_however_the_run_ends(turns, stop_reason, paid):
    result = await run(Toy(*turns), budget=Budget(max_calls=3))
    assert result.stop_reason == stop_reason
    assert result.usage == Usage(10 * paid, 5 * paid, 0, paid, paid)


def test_on_trio_the_run_ends_and_says_why():
    result = anyio.run(run, Toy("stop"), backend="trio")
    assert (result.stop_reason, result.rounds) == ("error", 0)
    assert "asyncio only" in result.error
