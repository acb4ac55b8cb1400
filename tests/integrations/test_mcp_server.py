"""`team_server`, with the official client in the same process."""

import anyio
import pytest
from mcp import Client, MCPError, types
from pydantic import BaseModel

from teamrunner import (
    Agent,
    AgentRegistry,
    AgentTeam,
    Budget,
    InPlace,
    TeamConfig,
    TeamConfigError,
    TeamMemberOptions,
    TeamRole,
    TeamRunner,
    current_call,
)
from teamrunner.integrations import mcp_server
from teamrunner.integrations.mcp_server import team_server
from tests.support.model_server import ModelServer, Reply

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def echo(prompt):
    return f"did {current_call().task.description}"


def runner_of(worker=echo, config=None, **others):
    team = AgentTeam("docs", config)
    runner = TeamRunner(team)
    for id_, executor in {"worker": worker, **others}.items():
        team.add_member(id_, TeamRole(id_))
        runner.bind_session(id_, executor)
    return runner


def saying(text):
    async def executor(prompt):
        return text

    return executor


async def ask(client, goal="Write it", **options):
    return await client.call_tool("ask_docs_team", {"goal": goal}, **options)


def text_of(answer):
    (content,) = answer.content
    return content.text


async def test_the_one_tool_takes_only_a_goal_and_runs_with_the_operators_options():
    async def worker(prompt):
        return f"{current_call().context}: {'Write it' in prompt}"

    server = team_server(runner_of(worker), description="Writes docs.", context="tenant")
    async with Client(server) as client:
        (tool,) = (await client.list_tools()).tools
        answer = await ask(client)
        with pytest.raises(MCPError, match='did you mean "ask_docs_team"'):
            await client.call_tool("ask_doc_team", {"goal": "Write it"})
    assert (tool.description, list(tool.input_schema["properties"])) == (
        "Writes docs.",
        ["goal", "ticket"],
    )
    assert (answer.is_error, text_of(answer)) == (False, "tenant: True")
    assert answer.meta["teamrunner/run"]["stop_reason"] == "done"


async def test_a_typed_output_is_plain_json():
    class Count(BaseModel):
        pages: int

    server = team_server(runner_of(lead=saying('{"pages": 3}')), tasks=["a"], output_type=Count)
    async with Client(server) as client:
        assert Count.model_validate_json(text_of(await ask(client))).pages == 3


async def test_progress_only_rises_through_rejections_and_a_replan():
    plans = iter(['["good", "bad"]', '[{"description": "other", "replaces": ["task-2"]}]'])

    async def lead(prompt):
        return f'{{"tasks": {next(plans)}}}'

    async def reviewer(prompt):
        return "REJECTED: no" if current_call().task.description == "bad" else "APPROVED"

    async def note(*news):
        heard.append(news)

    heard, runner = [], runner_of(config=TeamConfig(max_replans=1), lead=lead, reviewer=reviewer)
    async with Client(team_server(runner)) as client:
        assert not (await ask(client, progress_callback=note)).is_error
    numbers = [progress for progress, _, _ in heard]
    assert numbers == sorted(set(numbers))
    assert all(progress < total for progress, total, _ in heard if total)
    assert [message for _, _, message in heard].count("1 of 2 done: task-2 was rejected") >= 2
    assert heard[-1] == (2, 3, "2 of 2 done: task-3 is done")


@pytest.mark.parametrize(
    ("members", "options", "words"),
    [
        ({}, {"budget": Budget(max_calls=1)}, ["(budget)", "1 of 2", "did a"]),
        ({"reviewer": saying("REJECTED: too vague")}, {}, ["(max_rounds)", "too vague"]),
        ({"lead": saying("No plan today")}, {"tasks": None}, ["(error)", "plan"]),
    ],
)
async def test_an_unfinished_run_says_so(members, options, words):
    server = team_server(runner_of(**members), **{"tasks": ["a", "b"], **options})
    async with Client(server) as client:
        answer = await ask(client)
    assert answer.is_error
    assert text_of(answer).startswith("The team did not finish")
    assert [word for word in words if word not in text_of(answer)] == []


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (None, 'needs a "goal"'),
        ({"ticket": "guess"}, "no run has this ticket"),
        ({"goal": " "}, "is empty"),
        ({"goal": ["a"]}, "must be text"),
        ({"goal": "x" * 100_001}, "shorten it to 100,000"),
        *(
            ({"goal": "Write it", name: "more"}, f'leave out "{name}"')
            for name in ("budget", "workspace", "allow", "tasks", "run_id", "context")
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_anything_but_a_goal_is_refused_before_any_call(arguments, complaint):
    events = []
    async with Client(team_server(runner_of(), on_event=events.append)) as client:
        answer = await client.call_tool("ask_docs_team", arguments)
    assert answer.is_error
    assert complaint in text_of(answer)
    assert events == []


async def test_calls_past_the_limit_wait_and_hear_so_until_too_many_do(monkeypatch):
    monkeypatch.setattr(mcp_server, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(mcp_server, "_MAX_WAITING", 1)
    working, waiting, release = anyio.Event(), anyio.Event(), anyio.Event()
    began, answers = [], []

    async def worker(prompt):
        began.append(prompt)
        working.set()
        await release.wait()
        return "did it"

    async def note(progress, total, message):
        if message == "waiting for another run to end":
            waiting.set()

    async def call():
        answers.append(text_of(await ask(client, progress_callback=note)))

    server = team_server(runner_of(worker), max_runs=1)
    async with Client(server) as client, anyio.create_task_group() as group:
        group.start_soon(call)
        await working.wait()
        group.start_soon(call)
        await waiting.wait()
        assert "call again later" in text_of(await ask(client))
        assert len(began) == 1
        release.set()
    assert answers == ["did it"] * 2


class Slow:
    """A worker that finishes when it is told to."""

    def __init__(self):
        self.began, self.release, self.left = anyio.Event(), anyio.Event(), anyio.Event()
        self.calls = 0

    async def execute(self, prompt):
        self.calls += 1
        self.began.set()
        try:
            await self.release.wait()
        finally:
            self.left.set()
        return "did it"


@pytest.fixture
def hasty(monkeypatch):
    """Make a client that is not known to wait, and so is answered at once."""
    monkeypatch.setattr(mcp_server, "ANSWER_SECONDS", 0.05)
    editor = types.Implementation(name="an-editor", version="1")
    return lambda server, **options: Client(server, client_info=editor, **options)


async def ticket_of(client):
    with anyio.fail_after(20):
        answer = await ask(client)
    ticket = answer.meta["teamrunner/run"]["ticket"]
    assert answer.is_error
    assert text_of(answer).startswith("The team is still working")
    assert ticket in text_of(answer)
    return {"ticket": ticket}


async def final_answer(client, ticket):
    while True:
        answer = await client.call_tool("ask_docs_team", ticket)
        if "ticket" not in answer.meta["teamrunner/run"]:
            return answer


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_long_run_outlasts_its_call_and_a_ticket_gets_its_answer(hasty, mode):
    worker = Slow()
    async with hasty(team_server(runner_of(worker)), mode=mode) as client:
        ticket = await ticket_of(client)
        await worker.began.wait()
        assert "0 of 1 done" in text_of(await client.call_tool("ask_docs_team", ticket))
        worker.release.set()
        answer = await final_answer(client, ticket)
        assert (answer.is_error, text_of(answer), worker.calls) == (False, "did it", 1)
        assert "no run has" in text_of(await client.call_tool("ask_docs_team", ticket))


async def test_a_client_that_is_known_to_wait_gets_no_ticket(hasty, monkeypatch):
    monkeypatch.setattr(mcp_server, "_HEARTBEAT_SECONDS", 0.1)
    worker, heard = Slow(), []

    async def note(progress, total, message):
        if heard[-1:] == [message]:
            worker.release.set()
        heard.append(message)

    async with Client(team_server(runner_of(worker))) as client:
        assert text_of(await ask(client, progress_callback=note)) == "did it"


async def test_a_run_that_nobody_asks_for_again_is_stopped(hasty, monkeypatch):
    worker = Slow()
    async with hasty(team_server(runner_of(worker))) as client:
        ticket = await ticket_of(client)
        await worker.began.wait()
        monkeypatch.setattr(mcp_server, "ABANDONED_SECONDS", 0)
        await client.call_tool("ask_docs_team", ticket)
        await worker.left.wait()
        assert "(cancelled)" in text_of(await final_answer(client, ticket))


async def test_a_run_that_no_call_waits_for_ends_with_the_server(hasty):
    worker = Slow()
    async with hasty(team_server(runner_of(worker))) as client:
        await ticket_of(client)
        await worker.began.wait()
    assert worker.left.is_set()


@pytest.mark.parametrize(
    ("folder", "at_once"),
    [(None, 4), ("an agent's", 1), ("the runner's", 1), ("a member's own", 1)],
)
async def test_runs_that_share_a_folder_take_turns(monkeypatch, tmp_path, folder, at_once):
    monkeypatch.setattr(mcp_server, "_HEARTBEAT_SECONDS", 0.05)
    waiting = set()

    async def call(number):
        async def note(progress, total, message):
            if message.startswith("waiting"):
                waiting.add(number)

        await ask(client, progress_callback=note)

    with ModelServer(Reply(stall=True)) as model:
        agent = Agent("openai/mock", base_url=model.url)
        place = {"workspace": tmp_path, "isolation": InPlace()} if folder else {}
        runner = TeamRunner.with_agent(AgentTeam("docs"), agent, **place)
        if folder == "a member's own":
            for name in ("shared", "own"):
                (tmp_path / name).mkdir()
            runner = TeamRunner.with_agent(AgentTeam("docs"), agent, tmp_path / "shared")
        own = tmp_path / "own" if folder == "a member's own" else None
        id_ = runner.add_worker("worker", TeamMemberOptions(workspace=own))
        if folder == "the runner's":
            session = agent.session_for_agent(None, AgentRegistry().get("worker"))
            runner.bind_session(id_, session.execute)
        async with Client(team_server(runner)) as client, anyio.create_task_group() as group:
            for number in range(5):
                group.start_soon(call, number)
            await model.until(lambda: len(waiting) + model.in_flight >= 5, seconds=60)
            assert model.in_flight == at_once
            group.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"max_runs": 0}, "max_runs must be"), ({"name": "a b"}, "a b"), ({"run_id": "x"}, "run_id")],
)
def test_a_wrong_set_up_is_refused_at_once(options, complaint):
    with pytest.raises(TeamConfigError, match=complaint):
        team_server(runner_of(), **options)


async def test_a_run_that_needs_a_person_ends_and_says_on_what():
    server = team_server(runner_of(lambda prompt: current_call().ask("Which colour?")))
    async with Client(server) as client:
        answer = await ask(client)
    assert (answer.is_error, answer.meta["teamrunner/run"]["stop_reason"]) == (True, "waiting")
    assert "Which colour?\n</open-questions>" in text_of(answer)
