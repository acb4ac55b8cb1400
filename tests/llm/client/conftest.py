import math

import anyio
import pytest
import trio.testing


@pytest.fixture(autouse=True)
def however_slow_the_machine(monkeypatch):
    """The client gives a second to things that a loaded machine may take longer over."""
    monkeypatch.setattr("teamrunner.llm.client._STALE_SECONDS", math.inf)
    monkeypatch.setattr("teamrunner.llm.client._LINGER_SECONDS", 3_600)


@pytest.fixture
def virtually(monkeypatch):
    """Run a coroutine function on a clock that jumps, and return its result and the seconds."""
    monkeypatch.setattr("teamrunner.llm.client.monotonic", anyio.current_time)
    monkeypatch.setattr("teamrunner.llm.rate_limits.monotonic", anyio.current_time)
    clock = trio.testing.MockClock(autojump_threshold=0)
    in_thread, working = anyio.to_thread.run_sync, []

    async def without_jumps(*args, **options):
        # A task that waits for a thread looks idle.
        working.append(None)
        clock.autojump_threshold = math.inf
        try:
            return await in_thread(*args, **options)
        finally:
            working.pop()
            clock.autojump_threshold = math.inf if working else 0

    monkeypatch.setattr("anyio.to_thread.run_sync", without_jumps)
    return lambda main: (trio.run(main, clock=clock), clock.current_time())
