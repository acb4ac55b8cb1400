import pytest
import structlog  # noqa: F401 (or the first run that logs imports it on the loop)
from blockbuster import blockbuster_ctx
from pydantic import TypeAdapter

TypeAdapter(int)  # The first one in a process looks on the disk for plugins.

_SET_UP = {
    "agents/agent": {"session_for_agent"},
    "agents/command": {"__init__"},
    "runner/runner": {"__init__", "create", "with_agent", "bind_agent", "_add"},
    "store/sqlite": {"__init__"},
    "workspace/git/isolation": {"__init__"},
}


@pytest.fixture(autouse=True)
def loop_never_blocks():
    """Make a blocking call in or under teamrunner's code raise. It sees asyncio's loop only."""
    with blockbuster_ctx("teamrunner") as guard:
        # Setting up is synchronous, and may look at the disk.
        for function in guard.functions.values():
            for file, names in _SET_UP.items():
                function.can_block_in(f"teamrunner/{file}.py", names)
        yield
