"""A2A both ways, against the official SDK's client and server."""

import asyncio
from contextlib import asynccontextmanager
from uuid import uuid4

import pytest
from a2a import types as a2a
from a2a.client import ClientConfig, ClientFactory
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.utils import errors
from starlette.applications import Starlette

from teamrunner import Attachment, SQLiteStore, TeamConfigError, ask_later
from teamrunner.integrations.web import A2AExecutor
from teamrunner.integrations.web.a2a_server import _Handler
from tests.store.recording import stored_runner
from tests.support.web import served, until

pytestmark = pytest.mark.asyncio


def state_of(task):
    return a2a.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


async def connect(service, *, streaming=False, polling=False, **options):
    config = ClientConfig(streaming, polling, httpx_client=await service.serve(**options))
    return await ClientFactory(config).create_from_url(service.url)


async def send(client, text, *parts, **fields):
    fields = {"message_id": uuid4().hex, "role": a2a.Role.ROLE_USER} | fields
    message = a2a.Message(parts=[a2a.Part(text=text), *parts], **fields)
    return [each async for each in client.send_message(a2a.SendMessageRequest(message=message))]


async def task_after(client, text, *parts, **fields):
    return (await send(client, text, *parts, **fields))[-1].task


async def test_the_sdks_client_does_a_task_with_a_question_and_a_file(service):
    client = await connect(service)
    task = await task_after(client, "ASK", a2a.Part(raw=b"attached", filename="a.txt"))
    assert (state_of(task), task.status.message.parts[0].text) == (
        "input_required",
        "Which colour?",
    )
    task = await task_after(client, "red", task_id=task.id)
    assert (state_of(task), task.artifacts[0].parts[0].text) == ("completed", "done red attached")
    assert task.metadata["assurance"] == "unverified"
    assert await client.get_task(a2a.GetTaskRequest(id=task.id)) == task
    with pytest.raises(errors.UnsupportedOperationError):
        await send(client, "More", task_id=task.id)
    with pytest.raises(errors.TaskNotCancelableError):
        await client.cancel_task(a2a.CancelTaskRequest(id=task.id))


async def test_a_stream_has_the_task_its_progress_its_output_and_its_end(service):
    client = await connect(service, streaming=True)
    first, *_, asked = await send(client, "ASK")
    assert state_of(asked.status_update) == "input_required"
    _, *progress, output, end = await send(client, "red", task_id=first.task.id)
    assert "1 of 1 done" in progress[-1].status_update.status.message.parts[0].text
    assert output.artifact_update.artifact.parts[0].text == "done red"
    assert state_of(end.status_update) == "completed"


async def test_a_message_that_is_sent_again_starts_and_answers_nothing_more(service):
    client = await connect(service)
    task, again = [await task_after(client, "ASK ASK", message_id="start") for _ in range(2)]
    assert task == again
    with pytest.raises(errors.InvalidParamsError):
        await send(client, "ASK ASK", a2a.Part(raw=b"another file"), message_id="start")
    for _ in range(2):
        task = await task_after(client, "red", task_id=task.id, message_id="answer")
        assert state_of(task) == "input_required"
    task = await task_after(client, "blue", task_id=task.id)
    assert task.artifacts[0].parts[0].text == "done red blue"


@pytest.mark.parametrize(
    ("words", "state"), [("Yes.", "completed"), ("yes, but", "input_required")]
)
async def test_only_a_plain_yes_approves(service, words, state):
    client = await connect(service, options=lambda tenant: {"approve_plan": ask_later})
    task = await task_after(client, "Go")
    assert '"id": "t0"' in task.status.message.parts[0].text
    task = await task_after(client, words, task_id=task.id)
    assert (state_of(task), bool(service.calls)) == (state, state == "completed")


async def test_tasks_are_cancelled_listed_and_continued_in_their_context(service):
    client = await connect(service, polling=True)
    hung = await task_after(client, "HANG")
    assert state_of(await client.cancel_task(a2a.CancelTaskRequest(id=hung.id))) == "canceled"
    client = await connect(service)
    failed = await task_after(client, "FAIL")
    assert (state_of(failed), "no disk" in str(failed.status.message)) == ("failed", True)
    first = await task_after(client, "Name a fruit", context_id="chat")
    second = await task_after(client, "Another", context_id="chat")
    assert "Name a fruit" in second.artifacts[0].parts[0].text

    async def listed(**filters):
        page = await client.list_tasks(a2a.ListTasksRequest(**filters))
        return [each.id for each in page.tasks], page.next_page_token, page.total_size

    ids, token, total = await listed(page_size=3)
    assert (ids, total) == ([second.id, first.id, failed.id], 4)
    assert await listed(page_token=token) == ([hung.id], "", 4)
    assert (await listed(context_id="chat"))[0] == [second.id, first.id]
    assert (await listed(status=a2a.TaskState.TASK_STATE_FAILED))[0] == [failed.id]


async def test_a_files_address_is_not_fetched(service):
    client = await connect(service)
    with pytest.raises(errors.ContentTypeNotSupportedError):
        await send(client, "Go", a2a.Part(url=f"{service.url}/runs"))


async def test_a_client_of_version_0_3_is_served(service):
    client = await service.serve()
    message = {"messageId": "1", "role": "user", "parts": [{"kind": "text", "text": "Go"}]}
    call = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": message}}
    assert (await client.post("/a2a", json=call)).json()["result"]["status"]["state"] == "completed"


# A remote agent as a member


class Remote(AgentExecutor):
    """Asks the same question twice, hangs or fails, if the first message has that word."""

    def __init__(self):
        self.heard, self.working, self.cancelled = {}, asyncio.Event(), asyncio.Event()

    async def execute(self, context, queue):
        if not context.current_task:
            await queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(queue, context.task_id, context.context_id)
        (heard := self.heard.setdefault(context.task_id, [])).append(context.message)
        await task.start_work()
        goal, *answers = (each.parts[0].text for each in heard)
        if "HANG" in goal and not self.cancelled.is_set():
            self.working.set()
            await self.cancelled.wait()
        elif "FAIL" in goal:
            await task.failed(task.new_agent_message([a2a.Part(text="no disk")]))
        elif "ASK" in goal and len(answers) < 2:
            await task.requires_input(task.new_agent_message([a2a.Part(text="Which colour?")]))
        else:
            files = [part.raw.decode() for part in heard[0].parts[1:]]
            await task.add_artifact([a2a.Part(text=" ".join(["made", *answers, *files]))])
            await task.complete()

    async def cancel(self, context, queue):
        self.cancelled.set()
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


@asynccontextmanager
async def team_with(remote, folder, elsewhere=""):
    def at(url):
        interface = a2a.AgentInterface(
            url=elsewhere or url, protocol_binding="JSONRPC", protocol_version="1.0"
        )
        card = a2a.AgentCard(name="remote", supported_interfaces=[interface])
        handlers.append(handler := DefaultRequestHandler(remote, InMemoryTaskStore(), card))
        return Starlette(
            routes=create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/")
        )

    handlers = []
    async with served(at) as url:
        yield stored_runner(SQLiteStore(folder / "own.db"), A2AExecutor(url), max_rounds=2)
    await handlers[0].aclose()


async def test_an_sdk_server_is_a_member_whose_questions_are_the_runs(tmp_path):
    async with team_with(remote := Remote(), tmp_path) as runner:
        file = Attachment(b"attached", "text/plain")
        result = await runner.run_until_done("Go", tasks=["ASK"], run_id="a", attachments=[file])
        for colour in ("red", "blue"):
            (question,) = result.questions
            await runner._setup.store.answer("a", question.id, colour)
            result = await runner.resume("a")
    assert (result.output, len(remote.heard)) == ("made red blue attached", 1)


async def test_a_remote_failure_is_a_failed_attempt(tmp_path):
    async with team_with(remote := Remote(), tmp_path) as runner:
        result = await runner.run_until_done("Go", tasks=["FAIL"])
    assert (result.stop_reason, len(remote.heard)) == ("max_rounds", 2)
    assert "failed: no disk" in result.rejected_tasks[0].error


async def test_a_cancel_reaches_the_remote_task_and_a_resume_starts_another(tmp_path):
    async with team_with(remote := Remote(), tmp_path) as runner:
        async with runner.stream("Go", tasks=["HANG"], run_id="a") as run:
            while not any(e.type == "step_saved" for e in await runner._setup.store.events("a")):
                await remote.working.wait()
            await run.cancel()
        assert remote.cancelled.is_set()
        assert (await runner.resume("a")).output == "made"


async def test_a_card_that_leads_elsewhere_is_a_set_up_error(tmp_path):
    async with (
        served(Starlette()) as other,
        team_with(remote := Remote(), tmp_path, elsewhere=other) as runner,
    ):
        with pytest.raises(TeamConfigError, match="it leads to"):
            await runner.run_until_done("Go", tasks=["Go"])
    assert not remote.heard


async def test_a_remote_that_is_busy_or_falters_uses_no_attempt_and_is_paid_once(
    service, tmp_path, monkeypatch
):
    await (client := await service.serve(max_runs=1)).put("/runs/a", json={"goal": "HANG"})
    member = A2AExecutor(service.url, headers={"Authorization": "Bearer north"})
    runner = stored_runner(SQLiteStore(tmp_path / "own.db"), member)
    result = await runner.run_until_done("Go", tasks=["Go"], run_id="a")
    assert (result.stop_reason, result.rounds) == ("error", 0)
    service.free.set()
    await until(client, "a", "ended")
    get, faults = _Handler.on_get_task, [errors.InternalError()]

    async def falters(*arguments):
        if faults:
            raise faults.pop()
        return await get(*arguments)

    monkeypatch.setattr(_Handler, "on_get_task", falters)
    service.free.clear()
    asyncio.get_running_loop().call_later(0.5, service.free.set)
    result = await runner.run_until_done("Go", tasks=["HANG"])
    assert (result.rounds, len(service.calls), result.success) == (1, 2, True)


async def test_a_served_team_is_a_member_given_its_token(service):
    await service.serve()
    member = A2AExecutor(service.url, headers={"Authorization": "Bearer north"})
    assert (await stored_runner(None, member).run_until_done("Go", tasks=["Go"])).output == "done"
    with pytest.raises(TeamConfigError, match="401"):
        await stored_runner(None, A2AExecutor(service.url)).run_until_done("Go", tasks=["Go"])
