"""A resumed run says so if its checks are other programs than before."""

import os
import shutil
import venv

import pytest

from teamrunner import (
    AgentTeam,
    CommandCheck,
    FatalError,
    SQLiteStore,
    TeamConfigError,
    TeamRole,
    TeamRunner,
)
from tests.support.repositories import put
from tests.support.verified import warnings_in

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.slow,
]


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Give PATH the programs of the named environments. In "venv" they pass, in "other" not."""
    for name, status in (("venv", 0), ("other", 1)):
        for program in ("lint", "python", "node"):
            put(tmp_path, {f"{name}/bin/{program}": f"#!/bin/sh\nexit {status}"})
            (tmp_path / name / "bin" / program).chmod(0o755)
    put(tmp_path, {"test.sh": "python -m unittest", "env.sh": ""})
    monkeypatch.chdir(tmp_path)
    return lambda *names: monkeypatch.setenv(
        "PATH", os.pathsep.join([*(f"{tmp_path}/{name}/bin" for name in names), os.defpath])
    )


async def interrupted_run(tmp_path, checks=(), own=None):
    calls = []

    async def worker(prompt):
        calls.append(prompt)
        if len(calls) == 1:
            raise FatalError("the power went")
        return "done"

    team = AgentTeam("team")
    team.add_member("worker", TeamRole.WORKER)
    runner = TeamRunner(team, checks=checks, store=SQLiteStore(tmp_path / "runs.db"))
    runner.bind_session("worker", worker)
    result = await runner.run_until_done(
        "goal", tasks=[{"description": "a", "check": own}], run_id="r"
    )
    assert result.stop_reason == "error"
    return runner, calls


@pytest.mark.parametrize(
    ("line", "now", "own"),
    [
        ("lint", ("other",), False),
        ("python -m unittest", ("other",), False),
        ("node test.js", ("other", "venv"), True),
        (". ./env.sh; if lint; then :; else exit 1; fi", (), True),
        ("sh test.sh", ("other",), False),
    ],
)
async def test_resuming_with_other_programs_gets_a_warning(tmp_path, shell, line, now, own):
    shell("venv")
    runner, _ = await interrupted_run(tmp_path, *([(), line] if own else [[CommandCheck(line)]]))
    shell(*now)
    events = []
    await runner.resume("r", on_event=events.append)
    assert any("now runs other programs" in warning for warning in warnings_in(events))


async def test_resuming_without_a_checks_program_is_refused_before_any_call(tmp_path, shell):
    shell("venv")
    runner, calls = await interrupted_run(tmp_path, [CommandCheck("lint")])
    shell()
    with pytest.raises(TeamConfigError, match=f"put {tmp_path}/venv/bin first on PATH"):
        await runner.resume("r")
    assert len(calls) == 1
    shell("venv", "other")
    assert (await runner.resume("r")).success


async def test_a_run_resumes_where_its_first_environment_is_gone(tmp_path, shell):
    shell("venv")
    runner, _ = await interrupted_run(tmp_path, [CommandCheck("lint")])
    shutil.move(tmp_path / "venv", tmp_path / "moved")
    shell("moved")
    assert (await runner.resume("r")).success


async def test_a_python_without_the_checks_tool_is_an_error_of_set_up(tmp_path, shell):
    venv.create(tmp_path / "bare", symlinks=True)
    shell("bare")
    with pytest.raises(TeamConfigError, match='"python" has no module "pytest"'):
        await interrupted_run(tmp_path, own="python -m pytest -q | tail")
    await interrupted_run(tmp_path, own="python -m written_by_the_worker")
