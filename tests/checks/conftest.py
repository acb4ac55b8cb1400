import pytest

from teamrunner.workspace.sandbox import find_sandbox


@pytest.fixture
async def has_sandbox(require):
    require(await find_sandbox(), "bubblewrap")
