import signal
import socket
import sys
import threading
from importlib.util import find_spec

import pytest

from tests.support.model_server import Reply

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

STUCK_READ = """
import sys, threading
from teamrunner.tools.builtin import files
def read(*arguments, **keywords):
    print("stuck", file=sys.stderr)
    threading.Event().wait()
files.read = read
"""


def read_up_to(process, line):
    assert f"{line}\n" in iter(process.stderr.readline, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_prints_the_work_so_far(teamrunner, model, number):
    work, never = model.work, Reply(hold=threading.Event())
    model.tasks = [
        "alpha job",
        {"description": "beta job", "depends_on": ["task-1"]},
        {"description": "endless job", "depends_on": ["task-1"]},
    ]
    model.work = lambda request: never if model.task_of(request) == "endless job" else work(request)
    process = teamrunner.start("run", "Go")
    read_up_to(process, "task-2: in review")
    process.send_signal(number)
    assert process.wait(30) == 130
    assert process.stdout.read() == "did alpha job\n\n[not reviewed: task-2]\ndid beta job\n"
    reason, cost = process.stderr.read().splitlines()[-2:]
    assert reason == "not done (1 of 3 tasks done): interrupted"
    assert cost.startswith("60 tokens")


def test_a_stuck_sync_tool_does_not_hold_up_the_exit(teamrunner, model):
    model.tasks = ["alpha job"]
    model.work = Reply(tool_calls=[("read", {"path": "a.txt"})])
    process = teamrunner.start("run", "Go", "--workspace", ".", before=STUCK_READ)
    read_up_to(process, "stuck")
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert "interrupted" in process.stderr.read()


def test_a_signal_stops_a_download(teamrunner, tmp_path, require):
    require(find_spec("xllamacpp"), "the extra `local`")
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(60)
        address = f"http://127.0.0.1:{hub.getsockname()[1]}"
        env = {"HF_ENDPOINT": address, "TEAMRUNNER_CACHE": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        process = teamrunner.start("run", "Go", "--model", "local/small", env=env)
        with hub.accept()[0] as connection:
            connection.recv(1)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30) == (
                "",
                "not done: interrupted before the run began\n",
            )
    assert process.returncode == 130
