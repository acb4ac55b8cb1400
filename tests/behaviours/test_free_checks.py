"""The goal's examples are run wherever a run lives."""

import pytest

from teamrunner.workspace.sandbox import find_sandbox
from tests.support.teams import Script

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_the_goals_examples_judge_the_work_until_the_user_says_more(host, require):
    require(await find_sandbox(), "bubblewrap")
    await host.serve(Script(*(f"```python\ndef f(n): return {n}\n```" for n in (1, 2, 3))))
    await host.runs.run_until_done("Write f: f(1) -> 2", tasks=["Do it"], run_id=host.run_id)
    result = await host.resume(message="Have it give 3.")
    assert result.success, result
    first, later = result.done_tasks
    assert [attempt.checks[0].passed for attempt in first.history] == [False, True]
    assert "f(1) should return 2, but it returned 1" in first.history[0].verdict.feedback
    assert later.history[0].checks[0].skipped
