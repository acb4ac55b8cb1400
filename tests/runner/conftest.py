import pytest
import structlog  # noqa: F401 (or the first run that logs imports it on the loop)
from blockbuster import blockbuster_ctx


@pytest.fixture(autouse=True)
def loop_never_blocks():
    """Make a blocking call in or under teamrunner's code raise. It sees asyncio's loop only."""
    with blockbuster_ctx("teamrunner"):
        yield
