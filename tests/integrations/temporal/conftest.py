import shutil
import socket
import subprocess
from uuid import uuid4

import pytest

# The server asks for continue-as-new at this many events, and not at its usual 4,096.
HISTORY_EVENTS = 250


def pytest_itemcollected(item):
    if "_temporal_server" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def _temporal_server():
    """Start a dev server, and give its address, or None if it is not installed."""
    if not shutil.which("temporal"):
        yield None
        return
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["temporal", "server", "start-dev", "--ip", "127.0.0.1", "--port", str(port)]
    command += [
        "--headless",
        "--disable-config-file",
        "--disable-config-env",
        "--log-level",
        "never",
    ]
    for setting in (
        f"limit.historyCount.suggestContinueAsNew={HISTORY_EVENTS}",
        "history.workflowIdReuseMinimalInterval=0",
        # The least that a timer takes; usually a second.
        'history.timerProcessorMaxTimeShift="50ms"',
        # How long a run waits for a step that a killed worker took with it; usually 10 seconds.
        'history.defaultWorkflowTaskTimeout="5s"',
    ):
        command += ["--dynamic-config-value", setting]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            # It prints its address once it is ready.
            assert any(f":{port}" in line for line in server.stdout), "the server did not start"
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def temporal_address(_temporal_server, require):
    require(_temporal_server, "the Temporal CLI")
    return _temporal_server


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def site(temporal_address, tmp_path):
    from tests.integrations.temporal.site import Site

    return await Site.connect(temporal_address, f"queue-{uuid4().hex}", tmp_path)
