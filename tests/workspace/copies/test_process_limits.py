"""A limit of the process is named as the cause, and harms nothing."""

import os
import subprocess
import sys

import pytest

from tests.support.agent_runs import calling
from tests.support.model_server import ModelServer

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits"),
    pytest.mark.slow,
]

RUNS = """
import asyncio, resource, sys
from teamrunner import Agent, AgentTeam, SQLiteStore, TeamRunner, TeamRunnerError

url, folder, limit, most, runs = sys.argv[1:]

async def run(n):
    own = {"workspace": folder} if limit == "FSIZE" else {"store": SQLiteStore(f"{folder}/{n}.db")}
    runner = TeamRunner.with_agent(AgentTeam("team"), Agent("openai/mock", base_url=url), **own)
    runner.add_worker("worker")
    try:
        result = await runner.run_until_done("goal", tasks=["one"])
        print(result.error or result.stop_reason)
    except TeamRunnerError as error:
        print(error)

async def main():
    resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (int(most),) * 2)
    await asyncio.gather(*map(run, range(int(runs))))

asyncio.run(main())
"""


def endings(answer, *arguments):
    with ModelServer(answer) as server:
        # Under a limit on file sizes, Python would leave cut bytecode behind for all other tests.
        command = [sys.executable, "-B", "-c", RUNS, server.url, *map(str, arguments)]
        return subprocess.check_output(command, text=True).splitlines()


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (os.urandom, "File size limit exceeded"),
        (bytes, "File size limit exceeded"),
        (lambda size: b"small", "done"),
    ],
    ids=["stored", "checked out", "within the limit"],
)
def test_a_copy_that_meets_the_limit_on_file_sizes_says_so(repo, data, said):
    (repo / "large").write_bytes(before := data(2_000_000))
    writing = calling(("write", {"path": "new.txt", "content": "new"}))
    [ending] = endings(writing, repo, "FSIZE", 1_000_000, 1)
    assert said in ending
    assert ((repo / "large").read_bytes(), (repo / "new.txt").exists()) == (before, said == "done")


def test_a_file_that_was_just_saved_is_not_left_out_of_a_copy_for_meeting_the_limit(repo):
    def save_and_write(request):
        (repo / "large").write_bytes(os.urandom(2_000_000))
        return calling(("write", {"path": "new.txt", "content": "new"}))(request)

    [ending] = endings(save_and_write, repo, "FSIZE", 1_000_000, 1)
    assert "File size limit exceeded" in ending


def test_runs_that_use_up_the_open_files_say_so(tmp_path):
    said = endings("ok", tmp_path, "NOFILE", 256, 300)
    assert len(said) == 300
    assert [each for each in said if each != "done" and "`ulimit -n`" not in each] == []
