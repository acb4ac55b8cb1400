import shutil
from uuid import uuid4

import pytest

from tests.support import temporal_server


def pytest_itemcollected(item):
    if "temporal_address" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture
def temporal_address(require):
    require(shutil.which("temporal"), "the Temporal CLI")
    return temporal_server.address()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def site(temporal_address, tmp_path):
    from tests.integrations.temporal.site import Site

    return await Site.connect(temporal_address, f"queue-{uuid4().hex}", tmp_path)
