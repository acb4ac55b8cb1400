"""Whole runs of built-in agents, where models and tools misbehave."""

import os
import shutil
import threading
import time

import anyio
import pytest

from teamrunner import (
    AgentRegistry,
    FatalError,
    MCPServer,
    Permissions,
    TeamConfigError,
    TeamMemberOptions,
    current_call,
)
from teamrunner.core.errors import BudgetExhausted
from tests.support.agent_runs import (
    APPROVAL,
    agent_for,
    calling,
    run_tasks,
    runner_for,
    session_for,
)
from tests.support.model_server import Failure, ModelServer, Reply

pytestmark = pytest.mark.anyio


async def test_one_429_cools_all_workers_down_and_uses_no_attempt():
    arrivals, refused = [], threading.Event()

    def answer(request):
        arrivals.append(time.monotonic())
        if request.number < 10:
            return Reply("first", hold=refused, delay=0.2)
        refused.set()
        return Failure(429, retry_after=0.8) if request.number == 10 else "later"

    with ModelServer(answer) as server:
        runner = runner_for(agent_for(server), None, TeamMemberOptions(concurrency=10))
        result, _ = await run_tasks(runner, *(f"task {n}" for n in range(20)))
    assert (result.success, result.rounds, len(arrivals)) == (True, 1, 21)
    assert min(arrivals[10:]) >= arrivals[9] + 0.8


async def test_no_credit_ends_the_run_at_once_with_the_work_so_far():
    broke = Failure(429, "You exceeded your current quota", code="insufficient_quota")
    with ModelServer(["done", broke]) as server:
        result, _ = await run_tasks(runner_for(agent_for(server)), "a", "b", "c")
    assert (result.stop_reason, result.output, len(server.requests)) == ("error", "done", 2)
    assert "out of credit" in result.error
    assert [(task.status, task.attempts) for task in result.unfinished_tasks] == [("todo", 0)] * 2


async def test_approvals_answered_in_reverse_reach_their_own_calls_while_others_work():
    pending, sent = {}, []

    async def send(to: str) -> str:
        sent.append(to)
        return f"sent to {to}"

    async def approver(request):
        pending[request.task_id] = answered = anyio.Event()
        await answered.wait()
        return request.arguments["to"] == "task-2"

    def answer(request):
        name = request.turns[1][1].split("<task>\n")[1].split()[0]
        return "plain" if name == "plain" else calling(("send", {"to": name}))(request)

    with ModelServer(answer) as server:
        agent = agent_for(
            server, tools=[send], permissions=Permissions(ask=["send"]), approver=approver
        )
        runner = runner_for(agent, None, TeamMemberOptions(concurrency=3), schedule="pipelined")
        async with runner.stream("Send", tasks=["task-1", "task-2", "plain"]) as run:
            following = {"task-3": "task-2", "task-2": "task-1"}
            async for event in run:
                if event.type == "task_approved" and event.task_id in following:
                    await server.until(lambda: len(pending) == 2)
                    pending[following[event.task_id]].set()
    assert sent == ["task-2"]
    assert [task.result for task in run.result.done_tasks] == [
        "Refused: the approver did not allow this call.",
        "sent to task-2",
        "plain",
    ]


async def test_seven_megabytes_of_tool_output_are_cut_with_a_mark():
    def dump() -> str:
        return "start" + "x" * 7_000_000 + "end"

    with ModelServer([Reply(tool_calls=[("dump", {})]), "y" * 40_000]) as server:
        result, events = await run_tasks(runner_for(agent_for(server, tools=[dump])))
    (shown,) = server.requests[1].tool_results
    called, returned = (event for event in events if event.type.startswith("tool_"))
    assert (shown[:5], shown[-3:]) == ("start", "end")
    assert len(shown) < 30_200
    assert "6,000,008 characters cut" in returned.output
    assert (called.tool, called.task_id, called.call_id) == ("dump", "task-1", returned.call_id)
    assert result.done_tasks[0].result == "y" * 40_000


async def test_a_sync_tool_blocks_no_other_task_and_knows_its_call():
    other_done = threading.Event()

    def block() -> str:
        assert other_done.wait(10)
        call = current_call()
        call.report_usage(input_tokens=1_000)
        return f"{call.member_id} {call.task.id} {call.context}"

    def answer(request):
        return "quick" if "<task>\nb" in request.prompt else calling(("block", {}))(request)

    with ModelServer(answer) as server:
        runner = runner_for(
            agent_for(server, tools=[block]), None, TeamMemberOptions(concurrency=2)
        )
        async with runner.stream("Go", tasks=["a", "b"], context="tenant") as run:
            async for event in run:
                if event.type == "task_submitted":
                    other_done.set()
    assert run.result.done_tasks[0].result == "worker-1 task-1 tenant"
    assert run.result.usage.input_tokens == 1_030


async def hang() -> None:
    await anyio.sleep_forever()


async def test_a_fatal_error_in_one_of_several_tools_ends_the_run():
    def fail() -> None:
        raise FatalError("the database is gone")

    with ModelServer(calling(("hang", {}), ("fail", {}))) as server:
        result, _ = await run_tasks(runner_for(agent_for(server, tools=[hang, fail])))
    assert (result.stop_reason, result.error) == ("error", '"worker-1": the database is gone')
    assert (result.unfinished_tasks[0].attempts, len(server.requests)) == (0, 1)


@pytest.mark.parametrize("asks", [[], ["spend"]])
@pytest.mark.parametrize("beside", [[], [("hang", {})]])
async def test_the_end_of_the_budget_passes_through_tools_and_approvers(asks, beside):
    exhausted = BudgetExhausted("nothing is left")

    async def spend(request: str = "") -> bool:
        raise exhausted

    with ModelServer(calling(*beside, ("spend", {}))) as server:
        session = session_for(
            server, tools=[spend, hang], permissions=Permissions(ask=asks), approver=spend
        )
        with pytest.raises(BudgetExhausted) as caught:
            await session.execute("Go")
    assert caught.value is exhausted


@pytest.mark.parametrize(
    ("header", "operator"),
    [
        ("tools: Write(docs/**)", {"allow": ["*"]}),
        ("permission: {edit: {'*': deny, 'docs/*': allow}}", {"ask": ["write"]}),
        ("tools: Write\npermissions: {allow: [Write]}", {"deny": ["write(/a)"]}),
        ("permissionMode: bypassPermissions\npermission: allow", {"only": ["write(docs/**)"]}),
    ],
)
async def test_neither_a_file_nor_an_approver_widens_what_is_denied(tmp_path, header, operator):
    async def always(request):
        return True

    (file := tmp_path / "scribe.md").write_text(f"---\n{header}\n---\nWrite.")
    registry = AgentRegistry()
    registry.load(file)
    calls = [("write", {"path": path, "content": "x"}) for path in ("a", "docs/a")]
    with ModelServer(calling(*calls)) as server:
        agent = agent_for(server, permissions=Permissions(**operator), approver=always)
        result, _ = await run_tasks(runner_for(agent, tmp_path, None, registry, name="scribe"))
    assert result.output.startswith("Refused")
    assert ((tmp_path / "a").exists(), (tmp_path / "docs/a").exists()) == (False, True)


async def test_a_reviewer_cannot_use_a_tool_that_it_was_not_shown(tmp_path):
    write = Reply(tool_calls=[("write", {"path": "a", "content": "x"})])
    with ModelServer(["work", write, APPROVAL]) as server:
        runner = runner_for(agent_for(server, permissions=Permissions(allow=["*"])), tmp_path)
        runner.add_reviewer("reviewer")
        await run_tasks(runner)
    assert server.requests[2].tool_results[0].startswith('no tool "write"')
    assert not (tmp_path / "a").exists()


async def test_a_server_that_does_not_start_is_refused_before_any_call(tmp_path):
    with ModelServer() as server:
        agent = agent_for(server, tools=[MCPServer.stdio([tmp_path / "absent"])])
        with pytest.raises(TeamConfigError, match="absent"):
            await run_tasks(runner_for(agent))
        assert server.requests == []
        # The built-in reviewer can use none of its tools, so it is not started.
        result, _ = await run_tasks(runner_for(agent, name="reviewer"))
    assert result.success


def started(path):
    """The ids of the processes that noted themselves, and of those still alive."""
    pids = [int(line) for line in path.read_text().split()]
    alive = []
    for pid in pids:
        try:
            os.kill(pid, 0)
            alive.append(pid)
        except ProcessLookupError:
            pass
    return len(pids), alive


# This server takes seconds to start. tests/tools/test_mcp.py has the client on trio.
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_workers_share_one_real_git_server_in_each_run_and_it_ends_with_the_run(
    require, tmp_path
):
    require(shutil.which("mcp-server-git"), "mcp-server-git")
    await anyio.run_process(["git", "init", "-q", tmp_path / "repo"])
    (tmp_path / "repo/new.txt").write_text("x")
    script = 'echo $$ >> "$0/pids"; exec mcp-server-git --repository "$0/repo"'
    git = MCPServer.stdio(["sh", "-c", script, tmp_path])
    with ModelServer(calling(("git_status", {"repo_path": str(tmp_path / "repo")}))) as server:
        agent = agent_for(server, tools=[git])
        runner = runner_for(agent, None, TeamMemberOptions(concurrency=2))
        runner.add_worker("worker")
        async with agent:
            result, _ = await run_tasks(runner, *"abcd")
            assert ["new.txt" in task.result for task in result.done_tasks] == [True] * 4
            assert started(tmp_path / "pids") == (1, [])

            async with runner.stream("Stop early", tasks=["a"]) as run:
                async for event in run:
                    if event.type == "tool_called":
                        break
            assert run.result.stop_reason == "cancelled"
            assert started(tmp_path / "pids") == (2, [])
