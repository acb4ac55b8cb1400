"""An agent's models, clients and members."""

import json

import anyio
import pytest

from teamrunner import (
    Agent,
    AgentDefinition,
    AgentRegistry,
    AgentTeam,
    LLMResponse,
    Message,
    Permissions,
    PromptSlots,
    TeamConfigError,
    TeamMemberOptions,
    TeamRunner,
    ToolCall,
    Usage,
)
from tests.support.agent_runs import APPROVAL, REJECTION, agent_for, calling, run_tasks, runner_for
from tests.support.model_calls import KEY
from tests.support.model_server import ModelServer, Reply

pytestmark = pytest.mark.anyio


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


def registry_of(**settings):
    registry = AgentRegistry()
    registry.register(AgentDefinition("special", **settings))
    return registry


async def ask(agent, model=None, **options):
    definition = AgentDefinition("a", model=model)
    return await agent.session_for_agent(None, definition, TeamMemberOptions(**options)).execute(
        "Go"
    )


def read() -> None: ...


async def test_a_team_plans_changes_a_file_and_reviews_it(server, tmp_path):
    def answer(request):
        if request.system.startswith(AgentRegistry().get("lead").prompt):
            return json.dumps({"tasks": ["Write a.txt"]})
        if request.system.startswith(AgentRegistry().get("reviewer").prompt):
            if not request.tool_results:
                return Reply(tool_calls=[("read", {"path": "a.txt"})])
            return APPROVAL if "hello" in request.tool_results[0] else REJECTION
        return calling(("write", {"path": "a.txt", "content": "hello"}))(request)

    server.answer = answer
    runner = runner_for(agent_for(server, tools=[lookup]), tmp_path)
    runner.add_lead("lead")
    runner.add_reviewer("reviewer")
    result = await runner.run_until_done("Greet")
    assert (result.success, (tmp_path / "a.txt").read_text()) == (True, "hello")
    lead, worker, _, reviewer, _ = server.requests
    assert lead.tools == ["read", "glob", "grep", "read_cut"]
    assert {*reviewer.tools} - {"bash"} == {*lead.tools}
    assert worker.tools[:-2] == ["read", "write", "edit", "glob", "grep", "bash", "lookup"]
    assert f"worker-1: Does any task. (tools: {', '.join(worker.tools[:-2])})" in lead.prompt
    assert {id: used.calls for id, used in result.usage_by_member.items()} == {
        "lead": 1,
        "worker-1": 2,
        "reviewer": 2,
    }
    assert (result.usage.input_tokens, result.usage.output_tokens) == (50, 25)


async def lookup() -> str:
    return "42"


async def test_without_a_workspace_there_are_no_file_tools(server):
    await ask(agent_for(server, tools=[lookup], max_output_tokens=77, temperature=0))
    (request,) = server.requests
    assert (request.tools[:-1], request.cap, request.body["temperature"]) == (["lookup"], 77, 0)


async def test_members_get_ids_and_reviewers_keep_up_with_the_workers(server):
    runner = TeamRunner.with_agent(AgentTeam("t"), agent_for(server))
    ids = [
        runner.add_reviewer("reviewer"),
        runner.add_lead("lead"),
        runner.add_worker("worker", TeamMemberOptions(concurrency=3)),
        runner.add_worker("worker"),
        runner.add_reviewer("reviewer", TeamMemberOptions(concurrency=2)),
    ]
    assert ids == ["reviewer", "lead", "worker-1", "worker-2", "reviewer-2"]
    assert [runner.team.members[id].concurrency for id in ids] == [4, 1, 3, 1, 2]
    runner.team.remove_member("reviewer")
    runner.team.add_member("reviewer", "reviewer", concurrency=9)
    runner.add_worker("worker")
    assert runner.team.members["reviewer"].concurrency == 9


@pytest.mark.parametrize(
    ("add", "cause"),
    [
        (lambda r: r.add_worker("wroker"), 'did you mean "worker"'),
        (lambda r: r.add_lead("lead"), "one lead"),
        (lambda r: r.add_worker("worker", {"model": "x"}), "must be TeamMemberOptions"),
        (lambda r: r.add_worker("worker", TeamMemberOptions(workspace="absent")), "not a folder"),
        (lambda r: r.add_worker("worker", TeamMemberOptions(model="sonnet")), "sonnet"),
        (lambda r: r.add_worker("worker", TeamMemberOptions(escalate_to=3)), "an LLMClient"),
        (lambda r: r.add_reviewer("reviewer", TeamMemberOptions(model="anthropic/x")), "API key"),
        (lambda r: TeamRunner(r.team).add_worker("worker"), "with_agent"),
    ],
)
async def test_a_member_that_cannot_be_added_changes_nothing(server, add, cause):
    runner = TeamRunner.with_agent(AgentTeam("t"), agent_for(server))
    runner.add_lead("lead")
    before = repr(runner)
    with pytest.raises(TeamConfigError, match=cause):
        add(runner)
    assert repr(runner) == before


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda s: Agent(None), "an LLMClient"),
        (lambda s: Agent(OwnClient), "pass an instance"),
        (lambda s: Agent(OwnClient(), api_key="x"), "to the client"),
        (lambda s: agent_for(s, temperature=3), "temperature"),
        (lambda s: agent_for(s, max_output_tokens=0), "max_output_tokens"),
        (lambda s: agent_for(s, model_aliases=["sonnet"]), "must be a dict"),
        (lambda s: agent_for(s, permissions={"deny": []}), "must be a Permissions"),
        (lambda s: agent_for(s).session_for_agent(None, "worker"), "must be an AgentDefinition"),
        (lambda s: runner_for(agent_for(s, tools=[read]), "."), 'its own tool "read"'),
        (lambda s: runner_for(agent_for(s), ""), "not a folder"),
        (lambda s: runner_for(agent_for(s), registry=".claude/agents"), "must be an AgentRegistry"),
        (lambda s: runner_for("openai/mock"), "must be an Agent"),
        (lambda s: TeamMemberOptions(max_steps=0), "max_steps"),
        (lambda s: PromptSlots(role=["a"]), "role"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_at_once(server, make, cause):
    with pytest.raises(TeamConfigError, match=cause):
        make(server)


async def test_bind_agent_uses_the_definitions_prompt_permissions_model_and_steps(server, tmp_path):
    server.answer = calling(("read", {"path": "a"}))
    permissions = Permissions(deny=["read(a)", "bash"])
    registry = registry_of(
        prompt="Be special.", permissions=permissions, model="openai/x", max_steps=2
    )
    runner = TeamRunner(AgentTeam("t"))
    runner.team.add_member("w", "worker")
    runner.bind_agent("w", agent_for(server), tmp_path, "special", registry)
    result, _ = await run_tasks(runner)
    first, last, *_ = server.requests
    assert first.system.startswith("Be special.")
    assert (first.body["model"], last.body["tool_choice"]) == ("x", "none")
    assert "bash" not in first.tools
    assert last.tool_results[0].startswith("Refused")
    assert "in 2 steps" in result.rejected_tasks[0].error
    with pytest.raises(TeamConfigError, match='no member "ghost"'):
        runner.bind_agent("ghost", agent_for(server), None, "worker")


@pytest.mark.parametrize("how", ["options", "bind_agent", "shared"])
async def test_a_retry_stays_with_a_worker_that_has_its_own_folder(server, tmp_path, how):
    server.answer = [Reply("half", stop="length"), "done"]
    agent = agent_for(server)
    runner = TeamRunner.with_agent(AgentTeam("t"), agent, tmp_path)
    for name in "ab":
        (folder := tmp_path / name).mkdir()
        if how == "bind_agent":
            runner.team.add_member(name, "worker")
            runner.bind_agent(name, agent, folder, "worker")
        else:
            runner.add_worker(
                "worker", TeamMemberOptions(workspace=folder if how == "options" else None)
            )
    _, events = await run_tasks(runner)
    first, second = (event.member_id for event in events if event.type == "task_started")
    assert (first == second) == (how != "shared")


async def test_a_model_is_the_members_then_the_definitions_then_the_agents(server, caplog):
    agent = agent_for(server, "main", model_aliases={"main": "openai/m", "Haiku": "openai/h"})
    await ask(agent)
    await ask(agent, "haiku")
    await ask(agent, "haiku", escalate_to="main")
    await agent.session_for_agent(
        None, AgentDefinition("a", model="haiku"), TeamMemberOptions(model="openai/own")
    ).execute("Go")
    await ask(agent, "Claude Opus 4")
    await ask(agent, "Claude Opus 4")
    assert [r.body["model"] for r in server.requests] == ["m", "h", "h", "own", "m", "m"]
    assert caplog.text.count("Claude Opus 4") == 1


async def test_a_key_and_an_endpoint_never_go_to_another_provider(server, monkeypatch):
    with ModelServer() as other:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", other.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "its-own-key")
        agent = agent_for(server, model_aliases={"sonnet": "anthropic/s"})
        for model in ("sonnet", "anthropic/x", "openai/x"):
            await ask(agent, model)
    assert [request.headers["x-api-key"] for request in other.requests] == ["its-own-key"] * 2
    assert KEY not in repr(other.requests)
    assert [request.headers["authorization"] for request in server.requests] == [f"Bearer {KEY}"]


async def test_connections_last_for_a_run_and_close_with_it(server):
    runner = runner_for(agent_for(server))
    for runs in (1, 2):
        await run_tasks(runner, "a", "b", "c")
        await server.until(lambda: server.open_connections == 0)
        assert server.connections == runs


async def test_a_held_agent_keeps_the_connections_of_all_its_models(server):
    agent = agent_for(server)
    runners = [runner_for(agent), runner_for(agent, None, TeamMemberOptions(model="openai/x"))]
    async with agent as held:
        assert held is agent
        async with agent:
            await ask(agent)
        for runner in runners * 2:
            await run_tasks(runner)
        assert (server.connections, server.open_connections) == (2, 2)
    await server.until(lambda: server.open_connections == 0)


async def test_a_run_outlives_the_block_that_held_its_agent(server):
    entered, released = anyio.Event(), anyio.Event()

    async def wait() -> str:
        entered.set()
        await released.wait()
        return "late"

    server.answer = calling(("wait", {}))
    agent = agent_for(server, tools=[wait])
    async with anyio.create_task_group() as group:
        async with agent:
            group.start_soon(run_tasks, runner_for(agent))
            await entered.wait()
        released.set()
    await server.until(lambda: server.open_connections == 0)
    assert (server.connections, server.requests[1].tool_results) == (1, ["late"])


async def test_cancelling_a_run_of_a_held_agent_leaves_no_request(server):
    server.answer = Reply("a", stall=True)
    async with anyio.create_task_group() as group:

        async def run():
            async with agent_for(server) as agent:
                await run_tasks(runner_for(agent, None, TeamMemberOptions(concurrency=3)), *"abc")

        group.start_soon(run)
        await server.until(lambda: server.in_flight == 3)
        group.cancel_scope.cancel()
    await server.until(lambda: server.open_connections == server.in_flight == 0)


class OwnClient:
    async def complete(self, request):
        last = request.messages[-1]
        if last.role == "user":
            return LLMResponse(Message("assistant", "", (ToolCall("1", "lookup", ""),)))
        request.on_text("It is ")
        return LLMResponse(Message("assistant", f"It is {last.text}"), Usage(7, 3, calls=1))

    async def __aenter__(self):
        raise AssertionError("a user's client is the user's to open")


async def test_a_users_own_client_calls_tools_streams_and_is_counted():
    async with Agent(OwnClient(), tools=[lookup]) as agent:
        result, events = await run_tasks(runner_for(agent))
    assert (result.output, result.usage.calls, result.usage.total_tokens) == ("It is 42", 2, 10)
    assert [event.text for event in events if event.type == "text_delta"] == ["It is "]
    assert repr(agent) == "<Agent OwnClient>"
