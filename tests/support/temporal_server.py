"""One Temporal dev server for all the tests of a process."""

import atexit
import socket
import subprocess
from contextlib import ExitStack
from functools import cache

_SETTINGS = (
    # The server asks for continue-as-new at this many events, and not at its usual 4,096.
    "limit.historyCount.suggestContinueAsNew=250",
    "history.workflowIdReuseMinimalInterval=0",
    # The least that a timer takes; usually a second.
    'history.timerProcessorMaxTimeShift="50ms"',
    # How long a run waits for a step that a killed worker took with it; usually 10 seconds.
    'history.defaultWorkflowTaskTimeout="5s"',
)


@cache
def address():
    """Start the server if it is not yet running, and return its address."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["temporal", "server", "start-dev", "--ip", "127.0.0.1", "--port", str(port)]
    command += ["--headless", "--disable-config-file", "--disable-config-env"]
    command += ["--log-level", "never"]
    for setting in _SETTINGS:
        command += ["--dynamic-config-value", setting]
    atexit.register((stack := ExitStack()).close)
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(server.kill)
    # It prints its address once it is ready.
    assert any(f":{port}" in line for line in server.stdout), "the server did not start"
    return f"127.0.0.1:{port}"
