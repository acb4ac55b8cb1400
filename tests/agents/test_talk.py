"""Built-in sessions that ask the user, take guidance and leave notes."""

import pytest

from teamrunner import Agent, AgentDefinition, Permissions, SQLiteStore, TeamConfigError
from teamrunner.testing import ScriptedModel, tool_call
from tests.support.teams import plan, task
from tests.support.verified import run, runner_of

pytestmark = pytest.mark.anyio
ASK = tool_call("ask_user", question="Which colour?")


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "runs.db")


def team_of(agent, *roles, folder=None, tools=None, concurrency=1, **options):
    runner = runner_of(None, **options)
    for role in ("worker", *roles):
        runner.team.add_member(role, role, concurrency=concurrency)
        definition = AgentDefinition(role, tools=tools)
        runner.bind_session(role, agent.session_for_agent(folder, definition))
    return runner


def last_text(request):
    return request.messages[-1].text


def tool_names(request):
    return [tool.name for tool in request.tools]


async def test_each_role_can_ask_with_no_other_tool_and_pays_for_no_call_again(store):
    model = ScriptedModel(
        ASK, last_text, lead=[ASK, plan(task("a"))], reviewer=[ASK, last_text, "APPROVED"]
    )
    runner = team_of(Agent(model, ask_user=True), "lead", "reviewer", tools=[], store=store)
    result, _ = await run(runner, run_id="job")
    for member, answer in {"lead": "any", "worker": "blue", "reviewer": "APPROVED"}.items():
        (question,) = (await runner.resume("job")).questions
        assert (question.kind, question.text, question.member_id) == (
            "text",
            "Which colour?",
            member,
        )
        await store.answer("job", question.id, answer)
        result = await runner.resume("job")
    assert (result.success, result.output) == (True, "blue")
    # The reviewer's words are restated as JSON.
    assert result.usage.calls == len(model.requests) == 7


async def test_a_reader_that_may_ask_is_still_a_reader_and_gets_no_copy(tmp_path):
    agent = Agent(ScriptedModel(ASK, last_text), ask_user=True)
    runner = team_of(agent, folder=tmp_path, tools=["read"])
    async with runner.stream("Goal", tasks=["a"]) as stream:
        async for event in stream:
            if event.type == "run_started":
                (member,) = event.members
            elif event.type == "question_asked":
                await stream.answer(event.question.id, "blue")
    assert (member.writes, member.tools, stream.result.output) == (False, ("read",), "blue")


async def test_an_empty_question_goes_back_to_the_model():
    model = ScriptedModel(tool_call("ask_user", question=" "), last_text)
    result, _ = await run(team_of(Agent(model, ask_user=True)), "a")
    assert result.output == "Not asked: the question is empty."


async def test_the_tool_is_left_out_by_default_by_a_deny_rule_and_outside_a_run():
    model = ScriptedModel("done")
    await run(team_of(Agent(model)), "a")
    denied = Agent(model, ask_user=True, permissions=Permissions(deny=["ask_user"]))
    await run(team_of(denied), "a")
    await Agent(model, ask_user=True).session_for_agent(None, AgentDefinition("a")).execute("Hi")
    assert list(map(tool_names, model.requests)) == [[], [], []]
    with pytest.raises(TeamConfigError, match="ask_user must be True or False"):
        Agent(model, ask_user="no")
