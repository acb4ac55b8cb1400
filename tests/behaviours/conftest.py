import shutil
from contextlib import AsyncExitStack
from uuid import uuid4

import pytest

from tests.behaviours.hosts import HOSTS
from tests.support import temporal_server


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(
    params=[
        "sqlite",
        pytest.param("postgres", marks=pytest.mark.slow),
        pytest.param("temporal", marks=pytest.mark.slow),
    ]
)
def place(request, require, tmp_path):
    """What any process needs to make the test's host: its kind, address, folder and run id."""
    address = str(tmp_path / "runs.db")
    if request.param == "postgres":
        address = request.getfixturevalue("postgres_dsn")
    elif request.param == "temporal":
        require(shutil.which("temporal"), "the Temporal CLI")
        address = temporal_server.address()
    return request.param, address, str(tmp_path), uuid4().hex


@pytest.fixture
async def host(place):
    async with AsyncExitStack() as stack:
        yield await HOSTS[place[0]](stack, *place[1:])
