import os
import signal
import socket
import subprocess
import sys
import threading
from importlib.util import find_spec

import pytest

from tests.support.model_server import Reply
from tests.support.repositories import files_at, worktrees_left

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals"),
]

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
    # In rounds, no review can start while the endless job goes on.
    process = teamrunner.start("run", "Go", "--schedule", "rounds")
    read_up_to(process, "task-2: in review")
    process.send_signal(number)
    assert process.wait(30) == 130
    assert process.stdout.read() == "did alpha job\n\n[not reviewed: task-2]\ndid beta job\n"
    reason, cost, _ = process.stderr.read().splitlines()[-3:]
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


def test_a_signal_that_another_thread_gets_wakes_an_idle_run(teamrunner, model):
    model.tasks = ["alpha job"]
    model.work = Reply(tool_calls=[("read", {"path": "a.txt"})])
    send = "time.sleep(0.5); signal.pthread_kill(threading.get_ident(), signal.SIGINT)"
    before = "import signal, time" + STUCK_READ.replace('print("stuck", file=sys.stderr)', send)
    assert teamrunner("run", "Go", "--workspace", ".", before=before).returncode == 130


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


def hold_second_task(model):
    """The second task writes its file and then hangs. Return what lets it go on."""
    write, gate, reached = model.work, threading.Event(), threading.Event()

    def work(request):
        if request.tool_results and model.task_of(request).startswith("b"):
            reached.set()
            return Reply("wrote b.txt", hold=gate)
        return write(request)

    model.tasks = ["a.txt=one", {"description": "b.txt=two", "depends_on": ["task-1"]}]
    model.work = work
    return reached, gate


def test_after_many_ctrl_cs_the_work_is_kept_and_the_printed_command_finishes_it(
    teamrunner, cli, model, repo
):
    reached, gate = hold_second_task(model)
    flags = ("--worktrees", "--workspace", repo, "--run-id", "-it's", "--store", "my  runs.db")
    process = teamrunner.start("run", "Go", *flags)
    assert reached.wait(60)
    process.send_signal(signal.SIGINT)
    lines = []
    for line in process.stderr:
        lines.append(line)
        process.send_signal(signal.SIGINT)
    assert worktrees_left() == []
    kept = "teamrunner-work/-it%27s/task-2"
    assert lines[-2] == f"unlanded work on task-2 is on the branch {kept}\n"
    assert files_at(repo, kept)["b.txt"] == "two"
    assert cli("runs", "--store", "my  runs.db").stdout.split()[1] == "interrupted"

    gate.set()
    command = lines[-1].removeprefix("to resume: ")
    env = os.environ | {"TEAMRUNNER_MODEL": ""}
    assert subprocess.run(command, shell=True, cwd=repo, env=env, timeout=60).returncode == 0
    assert files_at(repo, "teamrunner/-it%27s").keys() == {"README", "a.txt", "b.txt"}


def test_a_run_in_another_process_is_busy_and_is_followed_to_its_end(teamrunner, cli, model, repo):
    reached, gate = hold_second_task(model)
    process = teamrunner.start("run", "Go", "--workspace", repo, "--run-id", "job")
    assert reached.wait(60)
    assert cli("runs").stdout.split()[:2] == ["job", "running"]
    ran = cli("resume", "job")
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
    assert ran.stderr.endswith("teamrunner show job\n")

    follower = teamrunner.start("show", "job")
    read_up_to(follower, "task-2: started by worker (attempt 1)")
    gate.set()
    assert (follower.stdout.read(), follower.wait(30)) == ("wrote a.txt\n\nwrote b.txt\n", 0)
    assert "task-2: done" in follower.stderr.read()
    assert process.wait(30) == 0


def test_a_killed_run_resumes_with_its_whole_board(teamrunner, cli, model, repo):
    reached, gate = hold_second_task(model)
    process = teamrunner.start("run", "Go", "--worktrees", "--workspace", repo, "--run-id", "job")
    assert reached.wait(60)
    process.kill()
    process.wait(30)
    assert cli("runs").stdout.split()[:2] == ["job", "interrupted"]
    assert cli("show", "job").resume_command == ["resume", "job"]

    gate.set()
    terminal = teamrunner.in_terminal("resume", "job")
    assert terminal.finish() == 0
    assert "resuming run job, with 1 task done" in terminal.text
    assert "✓ task-1  done" in terminal.text
    assert "2/2 done" in terminal.text
