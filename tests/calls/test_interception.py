"""The hooks that tracing, recording and replay stand on."""

from contextlib import contextmanager

import anyio
import pytest

from teamrunner import Agent, LLMRequest, LLMResponse, Message, TeamConfigError, llm_client
from teamrunner.calls.interception import Interceptor, RunInterceptor, installed
from tests.support.agent_runs import agent_for, calling, run_tasks, runner_for
from tests.support.model_calls import KEY
from tests.support.model_server import ModelServer
from tests.support.teams import hang, runner_of

pytestmark = pytest.mark.anyio


class Witness(Interceptor, RunInterceptor):
    def __init__(self):
        self.seen = []
        self.keys = set()

    def keep_secret(self, keys):
        self.keys.update(keys)

    @contextmanager
    def run(self, team, run_id, goal):
        self.seen.append(f"run {goal}")
        try:
            yield self
        finally:
            self.seen.append("over")

    async def job(self, call, proceed):
        self.seen.append(f"job {call.task.id}")
        return await proceed()

    def ended(self, request, event):
        self.seen.append(event.type)

    async def executor(self, call, proceed):
        self.seen.append("executor")
        return await proceed()

    async def model_due(self, client, request):
        self.seen.append("due")

    async def model(self, client, complete, request):
        self.seen.append("model")
        return await complete(request)

    async def tool(self, tool_call, schema, proceed):
        self.seen.append(f"tool {schema.name}")
        return await proceed()


async def ping() -> str:
    """Answer."""
    return "pong"


async def test_each_hook_is_met_once_and_in_order():
    with ModelServer(calling(("ping", {}))) as server, installed(witness := Witness()):
        result, _ = await run_tasks(runner_for(agent_for(server, tools=[ping])))
    assert result.output == "pong"
    assert witness.seen == [
        *("run The goal", "job task-1"),
        *("due", "model", "tool ping", "due", "model"),
        *("task_submitted", "over"),
    ]
    assert KEY in witness.keys


async def test_a_call_that_a_users_client_hands_on_is_seen_once():
    class Wrapper:
        async def complete(self, request):
            return await inner.complete(request)

    with ModelServer("ok") as server, installed(witness := Witness()):
        inner = llm_client("openai/mock", base_url=server.url, api_key=KEY)
        await run_tasks(runner_for(Agent(Wrapper())))
    assert witness.seen.count("model") == 1
    assert KEY in witness.keys


async def test_a_call_that_times_out_ends_as_a_failure():
    with installed(witness := Witness()):
        await run_tasks(runner_of(hang, call_timeout=0.01, max_rounds=1))
    assert witness.seen[-3:] == ["executor", "task_failed", "over"]


async def test_other_tasks_and_later_runs_are_not_seen():
    witness, inside, done = Witness(), anyio.Event(), anyio.Event()

    async def watched():
        with installed(witness):
            inside.set()
            await done.wait()
        await run_tasks(runner_of())

    async with anyio.create_task_group() as group:
        group.start_soon(watched)
        await inside.wait()
        await run_tasks(runner_of())
        done.set()
    assert witness.seen == []


@pytest.mark.parametrize("model", ["anthropic/mock", "azure/mock"])
async def test_offline_a_client_needs_no_key(model):
    class Offline(Interceptor):
        offline = True

        async def model(self, client, complete, request):
            return LLMResponse(Message("assistant", "canned"))

    with installed(Offline()):
        async with llm_client(model) as client:
            response = await client.complete(LLMRequest(messages=[Message("user", "Hi")]))
    assert response.message.text == "canned"
    with pytest.raises(TeamConfigError):
        llm_client(model)
