"""Grades and blocked tasks, wherever a run lives."""

import pytest

from teamrunner import TaskBlocked
from tests.support.teams import Script

pytestmark = pytest.mark.anyio


async def test_a_follow_up_takes_up_a_blocked_task(host):
    worker = Script(TaskBlocked("Which year?"), "done")
    await host.serve(worker, reviewer=Script("APPROVED"))
    result = await host.run("a")
    assert (result.stop_reason, result.error, len(worker.calls)) == ("blocked", "Which year?", 1)
    result = await host.resume(message="Last year.")
    assert (result.success, result.assurance) == (True, "reviewed")
