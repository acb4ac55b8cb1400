"""`TeamRunner.create`: the command line's default team, in one call."""

import subprocess
import sys

import anyio
import pytest

from teamrunner import (
    Agent,
    AgentDefinition,
    InPlace,
    Permissions,
    PrivateCopies,
    SQLiteStore,
    TeamConfig,
    TeamConfigError,
    TeamRunner,
    Verdict,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.support.model_server import ModelServer
from tests.support.obliging_model import oblige

ONCE = TeamConfig(max_rounds=1)


def model_that(*work, verdict=True):
    return ScriptedModel(*work, "Done", lead={"tasks": ["a job"]}, reviewer=Verdict(verdict, "so"))


def run(runner, **options):
    return anyio.run(lambda: runner.run_until_done("Go", **options))


def calls_of(result):
    (task,) = [*result.done_tasks, *result.rejected_tasks]
    return [(use.tool, use.succeeded) for use in task.history[-1].tool_calls]


def test_a_models_name_is_enough_and_leaves_no_connection_open(monkeypatch):
    with ModelServer(oblige) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        runner = TeamRunner.create("openai/mock")
        assert run(runner).success
        anyio.run(server.until, lambda: not server.open_connections)
    assert not any(request.tools for request in server.requests)
    assert runner.team.config == TeamConfig(schedule="pipelined", max_replans=1)
    assert [(each.id, each.role, each.concurrency) for each in runner.team.members.values()] == [
        ("lead", "lead", 4),
        ("reviewer", "reviewer", 4),
        ("worker", "worker", 4),
    ]


def test_workers_caps_the_tasks_at_work_and_a_config_is_used_as_it_is():
    model, events = ScriptedModel("Done", reviewer=Verdict(True)), []
    runner = TeamRunner.create(model, workers=2, config=ONCE)
    assert run(runner, tasks=list("abcde"), on_event=events.append).success
    kinds = [event.type for event in events]
    assert kinds[: kinds.index("task_submitted")].count("task_started") == 2
    assert runner.team.config == ONCE


@pytest.mark.slow
@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("option", ["workspace", "isolation"])
def test_only_approved_work_reaches_the_folder(tmp_path, option, approved):
    model = model_that(tool_call("write", path="a.txt", content="new"), verdict=approved)
    where = {option: tmp_path if option == "workspace" else PrivateCopies(tmp_path)}
    result = run(TeamRunner.create(model, config=ONCE, **where))
    assert calls_of(result) == [("write", True)]
    assert (tmp_path / "a.txt").exists() == approved


def test_an_agents_tools_join_the_workspaces_and_its_permissions_hold(tmp_path):
    def price_of(product: str) -> str:
        """Give a price."""
        return "$180"

    (tmp_path / "notes").write_text("mine")
    model = model_that(
        tool_call("price_of", product="tent"),
        tool_call("read", path="notes"),
        tool_call("write", path="notes", content=""),
    )
    agent = Agent(model, tools=[price_of], permissions=Permissions(ask=["write"]))
    result = run(TeamRunner.create(agent, workspace=tmp_path, isolation=InPlace()))
    assert calls_of(result) == [("price_of", True), ("read", True), ("write", False)]


def test_file_tools_cannot_reach_a_store_in_the_workspace(tmp_path):
    model = model_that(
        tool_call("read", path="runs.db-lock"), tool_call("write", path="runs.db-new", content="")
    )
    store = SQLiteStore(tmp_path / "runs.db")
    runner = TeamRunner.create(model, workspace=tmp_path, isolation=InPlace(), store=store)
    assert calls_of(run(runner, run_id="job")) == [("read", False), ("write", False)]
    assert anyio.run(store.result, "job").success


def test_checks_judge_the_work():
    async def never(task, workspace):
        return Verdict(False, "not this")

    result = run(TeamRunner.create(model_that(), config=ONCE, checks=[never]))
    assert "not this" in result.rejected_tasks[0].feedback


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"workers": 0}, "workers must be"),
        ({"workers": "4"}, "workers must be"),
        ({"agent": None}, "provider/name"),
        ({"agent": "anthropic/claude"}, "ANTHROPIC_API_KEY"),
        (
            {"agent": Agent(model_that()).session_for_agent(None, AgentDefinition("a"))},
            "pass the Agent that made it",
        ),
        ({"workspace": "no/such/folder"}, "is not a folder"),
        ({"config": {"max_rounds": 1}}, "config must be a TeamConfig"),
        ({"store": "runs.db"}, "SQLiteStore"),
        ({"isolation": "."}, "isolation must be"),
        ({"checks": ["pytest"]}, "CommandCheck"),
    ],
)
def test_a_wrong_argument_is_named(given, message):
    with pytest.raises(TeamConfigError, match=message):
        TeamRunner.create(**{"agent": model_that()} | given)


@pytest.mark.slow
def test_the_bare_engine_loads_no_agent():
    code = "import sys; from teamrunner import TeamRunner; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"httpx", "teamrunner.agents.agent"}.isdisjoint(loaded)
