"""Grades and blocked tasks, wherever a run lives."""

import json

import pytest

from teamrunner import Consensus, FatalError, TaskBlocked
from teamrunner.workspace.sandbox import find_sandbox
from tests.support.teams import Script

pytestmark = pytest.mark.anyio


async def test_a_follow_up_takes_up_a_blocked_task(host):
    worker = Script(TaskBlocked("Which year?"), "done")
    await host.serve(worker, reviewer=Script("APPROVED"))
    result = await host.run("a")
    assert (result.stop_reason, result.error, len(worker.calls)) == ("blocked", "Which year?", 1)
    result = await host.resume(message="Last year.")
    assert (result.success, result.assurance) == (True, "reviewed")


@pytest.mark.slow
async def test_candidates_and_their_blind_tests_outlive_a_stop(host, require):
    require(await find_sandbox(), "bubblewrap")
    tests = json.dumps({"tests": [f"assert f({n}) == {n * 2}" for n in range(3)]})
    worker = Script("def f(n): return n", tests, FatalError("no credit"), "def f(n): return n * 2")
    await host.serve(worker, consensus=Consensus(3), require="agreed")
    assert (await host.run("Write f(n)")).stop_reason == "error"
    result = await host.resume()
    assert (result.assurance, result.output) == ("agreed", worker.replies[-1])
    assert [call.candidate for call in worker.calls] == [1, 0, 2, 2]
