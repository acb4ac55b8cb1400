"""The tool loop."""

import anyio
import pytest
from pydantic import BaseModel

from teamrunner import (
    Agent,
    AgentDefinition,
    ContextOverflowError,
    LLMError,
    LLMResponse,
    Message,
    PromptSlots,
    TeamMemberOptions,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.support.agent_runs import (
    APPROVAL,
    REJECTION,
    agent_for,
    calling,
    run_tasks,
    runner_for,
    session_for,
)
from tests.support.model_calls import client_for
from tests.support.model_server import Failure, ModelServer, Reply

pytestmark = pytest.mark.anyio

WIRES = pytest.mark.parametrize("wire", ["chat", "responses", "messages"])
OVERFLOW = Failure(400, "maximum context length exceeded", code="context_length_exceeded")
ECHO = Reply(tool_calls=[("echo", {"text": "found"})])


async def echo(text: str) -> str:
    """Say the text again."""
    return text


def on_wire(server, wire, max_steps=None):
    agent = Agent(client_for(server, wire), tools=[echo])
    return agent.session_for_agent(None, AgentDefinition("a", max_steps=max_steps))


@WIRES
async def test_results_and_errors_go_back_in_the_order_of_the_calls(wire):
    calls = ("echo", {"text": "a"}), ("ecko", {}), ("echo", "{"), ("echo", {"text": "b"})
    with ModelServer(calling(*calls)) as server:
        first, unknown, broken, last = (await on_wire(server, wire).execute("Go")).split("|")
    assert (first, last) == ("a", "b")
    assert 'did you mean "echo"' in unknown
    assert "not valid JSON" in broken


async def test_the_calls_of_one_turn_run_at_once():
    second_ran = anyio.Event()

    async def first() -> str:
        await second_ran.wait()
        return "1"

    async def second() -> str:
        second_ran.set()
        return "2"

    with ModelServer(calling(("first", {}), ("second", {}))) as server, anyio.fail_after(10):
        assert await session_for(server, tools=[first, second]).execute("Go") == "1|2"


async def test_a_turn_that_changes_files_runs_in_order(tmp_path):
    calls = [
        ("write", {"path": "a", "content": "one"}),
        ("edit", {"path": "a", "old_string": "one", "new_string": "two"}),
        ("read", {"path": "a"}),
    ]
    with ModelServer(calling(*calls)) as server:
        assert (await session_for(server, tmp_path).execute("Go")).rstrip().endswith("two")


async def test_calls_past_the_limit_of_a_turn_are_answered_and_not_run():
    with ModelServer(calling(*[("echo", {"text": "a"})] * 66)) as server:
        results = (await session_for(server, tools=[echo]).execute("Go")).split("|")
    assert results == ["a"] * 64 + ["Not run: a turn has 64 calls at most."] * 2


async def test_overlapping_calls_share_no_history():
    def answer(request):
        return "|".join(request.tool_results) or Reply(
            tool_calls=[("echo", {"text": request.prompt})]
        )

    answers = {}

    async def ask(prompt):
        answers[prompt] = await session.execute(prompt)

    with ModelServer(answer) as server:
        session = session_for(server, tools=[echo])
        async with anyio.create_task_group() as group:
            for prompt in "abc":
                group.start_soon(ask, prompt)
    assert answers == {"a": "a", "b": "b", "c": "c"}


@WIRES
async def test_the_last_step_is_for_answering(wire):
    with ModelServer(lambda r: "so far" if "tool_choice" in r.body else ECHO) as server:
        assert await on_wire(server, wire, max_steps=3).execute("Go") == "so far"
    *_, last = server.requests
    assert (last.number, last.tools, last.tool_results) == (3, ["echo", "read_cut"], ["found"] * 2)
    assert "no tool calls left" in last.prompt


async def test_a_model_that_never_answers_fails_and_its_last_call_is_not_run():
    ran = []

    async def note() -> None:
        ran.append(1)

    with ModelServer(Reply(tool_calls=[("note", {})])) as server:
        member = TeamMemberOptions(max_steps=3)
        with pytest.raises(LLMError, match="no answer in 3 steps"):
            await session_for(server, member=member, max_steps=9, tools=[note]).execute("Go")
    assert (len(server.requests), len(ran)) == (3, 2)


async def test_one_step_leaves_no_room_for_tools():
    with ModelServer() as server:
        assert await session_for(server, max_steps=1, tools=[echo]).execute("Go") == "ok"
    assert server.requests[0].tools == []


@pytest.mark.parametrize("max_steps", [2, 9])
async def test_a_conversation_that_overflows_goes_on_from_notes(max_steps):
    with ModelServer([ECHO, OVERFLOW, OVERFLOW, "<think>hm</think>my notes", "done"]) as server:
        session = session_for(server, max_steps=max_steps, tools=[echo])
        assert await session.execute("Find it " * 50) == "done"
    _, _, summary, shorter, resumed = server.requests
    assert "tool: found" in shorter.prompt
    assert len(shorter.prompt) < len(summary.prompt)
    assert (shorter.tools, resumed.tools[0], resumed.tool_results) == ([], "echo", [])
    assert "Find it " * 50 in resumed.turns[1][1]
    assert "<notes>\nmy notes\n</notes>" in resumed.turns[1][1]


@pytest.mark.parametrize(
    ("replies", "requests"),
    [([OVERFLOW], 1), ([ECHO, OVERFLOW], 8), ([ECHO, OVERFLOW, "n", OVERFLOW], 4)],
)
async def test_an_overflow_that_notes_cannot_mend_is_an_error(replies, requests):
    with ModelServer(replies) as server, pytest.raises(ContextOverflowError):
        await session_for(server, tools=[echo]).execute("Go")
    assert len(server.requests) == requests


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply("half", stop="length"), "raise max_output_tokens"),
        (Reply("No.", stop="refusal"), "refused: No."),
        (Reply("<think>and then"), "cut off before the end of its reasoning"),
        (Reply(" \n"), "empty"),
        (Reply("<think>hm</think>"), "empty"),
    ],
)
@pytest.mark.parametrize("tools", [[], [echo]])
async def test_what_is_not_a_whole_answer_is_an_error(reply, cause, tools):
    with ModelServer(reply) as server, pytest.raises(LLMError, match=cause):
        await session_for(server, tools=tools).execute("Go")
    assert len(server.requests) <= 2


@WIRES
async def test_silence_after_tool_calls_gets_a_reminder_and_keeps_the_work(wire):
    with ModelServer([ECHO, "", "done"]) as server:
        assert await on_wire(server, wire).execute("Go") == "done"
    assert server.requests[2].tool_results == ["found"]
    assert "empty" in server.requests[2].prompt


async def test_a_tool_call_written_as_text_is_not_run_and_fails_the_second_time():
    written = '{"name": "echo", "arguments": {"text": "a"}}'
    with ModelServer([written, ECHO, "done", written]) as server:
        session = session_for(server, tools=[echo])
        assert await session.execute("Go") == "done"
        with pytest.raises(LLMError, match="wrote a tool call as plain text"):
            await session.execute("Go")
    assert "did not run" in server.requests[1].prompt
    assert server.requests[1].tool_results == []


@pytest.mark.parametrize("said", ["", "Let me <broken"])
async def test_a_call_that_the_provider_could_not_read_is_asked_for_again(said):
    unread = LLMResponse(Message("assistant", said), stop="bad_tool_call")
    model = ScriptedModel(unread, tool_call("echo", text="a"), unread, "done", unread)
    session = Agent(model, tools=[echo]).session_for_agent(None, AgentDefinition("a"))
    assert await session.execute("Go") == "done"
    assert "could not be read" in model.requests[1].messages[-1].text
    with pytest.raises(LLMError, match="could not read"):
        await session.execute("Go")


@WIRES
@pytest.mark.parametrize("words", ["prompt token count of 9000 exceeds the limit", "zu lang"])
async def test_any_rejection_after_the_history_grew_gets_a_shorter_one(wire, words):
    with ModelServer([ECHO, Failure(400, words), "my notes", "done"]) as server:
        assert await on_wire(server, wire).execute("Go") == "done"
    assert "my notes" in server.requests[-1].prompt


async def test_the_history_that_notes_replaced_can_be_read():
    full = LLMResponse(Message("assistant", "half"), stop="overflow")
    reading = tool_call("read_cut", name="record-1")
    model = ScriptedModel(tool_call("echo", text="found"), full, "notes", reading, "done")
    await Agent(model, tools=[echo]).session_for_agent(None, AgentDefinition("a")).execute("Go")
    prompt, _, record = model.requests[-1].messages
    assert 'read_cut(name="record-1"' in prompt.text
    assert record.text.endswith("tool: found")


@pytest.mark.parametrize(
    ("replies", "requests"), [([], 1), ([ECHO], 4), ([ECHO, Failure(400, "no"), "n", ECHO], 5)]
)
async def test_a_rejection_that_is_not_about_length_is_soon_an_error(replies, requests):
    with (
        ModelServer([*replies, Failure(400, "no")]) as server,
        pytest.raises(LLMError, match="400"),
    ):
        await session_for(server, tools=[echo]).execute("Go")
    assert len(server.requests) == requests


@pytest.mark.parametrize(
    "refusal", [Reply("Unsafe.", stop="refusal"), Failure(400, "Unsafe.", code="content_filter")]
)
@pytest.mark.parametrize("stronger", [None, "openai/strong"])
async def test_a_refused_task_is_sent_to_each_model_once(refusal, stronger):
    with ModelServer(lambda request: refusal if "Bad" in request.prompt else "done") as server:
        runner = runner_for(agent_for(server), None, TeamMemberOptions(escalate_to=stronger))
        result, _ = await run_tasks(runner, "Bad", "Good")
    assert (result.output, len(server.requests)) == ("done", 3 if stronger else 2)
    assert "Unsafe." in result.rejected_tasks[0].error


async def test_a_refused_review_is_sent_once_and_approves_nothing():
    with ModelServer(["work", Reply("Unsafe.", stop="refusal")]) as server:
        runner = runner_for(agent_for(server), max_rounds=1)
        runner.add_reviewer("reviewer")
        result, _ = await run_tasks(runner)
    assert (result.success, len(server.requests)) == (False, 2)


@pytest.mark.parametrize("edit", [str.upper, lambda prompt: prompt.replace("The goal", "[hidden]")])
async def test_an_executor_that_edits_the_prompt_keeps_the_schema_and_the_stronger_model(edit):
    async def editing(prompt):
        await session.execute("Say hello")
        return await session.execute(edit(prompt))

    verdicts = iter([REJECTION, APPROVAL])
    with ModelServer(lambda request: next(verdicts) if request.schema else "work") as server:
        session = session_for(server, member=TeamMemberOptions(escalate_to="openai/strong"))
        runner = runner_for(agent_for(server))
        runner.add_reviewer("reviewer")
        for member_id in ("worker-1", "reviewer"):
            runner.bind_session(member_id, editing)
        result, _ = await run_tasks(runner)
    asked = [(r.body["model"], bool(r.schema)) for r in server.requests[1::2]]
    assert asked == [("mock", False), ("mock", True), ("strong", False), ("strong", True)]
    assert result.success


async def test_prompt_slots_go_around_the_definitions_prompt():
    slots = PromptSlots(role="R {x}", guidelines="G", response_style="S", extra="E")
    with ModelServer() as server:
        await session_for(server, member=TeamMemberOptions(prompt_slots=slots)).execute("Go")
    assert (
        server.requests[0].system == "R {x}\n\nWork.\n\nGuidelines:\nG\n\nResponse style:\nS\n\nE"
    )


async def test_only_a_model_with_file_tools_is_told_of_its_workspace(tmp_path):
    with ModelServer() as server:
        for tools in (["read"], []):
            definition = AgentDefinition("a", prompt="Work.", tools=tools)
            await agent_for(server).session_for_agent(tmp_path, definition).execute("Go")
    assert "paths relative to it" in server.requests[0].system
    assert server.requests[1].system == "Work."


async def test_attempts_after_the_first_use_the_stronger_model():
    def answer(request):
        if request.schema:
            return APPROVAL if "by strong" in request.prompt else REJECTION
        return f"by {request.body['model']}"

    with ModelServer(answer) as server:
        runner = runner_for(agent_for(server), None, TeamMemberOptions(escalate_to="openai/strong"))
        runner.add_reviewer("reviewer")
        result, _ = await run_tasks(runner)
    assert (result.output, result.rounds) == ("by strong", 2)
    assert [request.body["model"] for request in server.requests] == [
        "mock",
        "mock",
        "strong",
        "mock",
    ]


class Count(BaseModel):
    lines: int


async def test_typed_answers_are_asked_for_after_the_turns_with_tools(tmp_path):
    """The server is one that never calls a tool while it is held to a schema."""
    (tmp_path / "a").write_text("x\n")
    typed = {"tasks": '{"tasks": ["Count"]}', "feedback": APPROVAL, "lines": '{"lines": 1}'}

    def answer(request):
        if request.schema:
            assert "<answer>\nIt has one line.\n</answer>" in request.prompt
            return typed[request.schema["required"][0]]
        return (
            "It has one line."
            if request.tool_results
            else Reply(tool_calls=[("read", {"path": "a"})])
        )

    with ModelServer(answer) as server:
        runner = runner_for(agent_for(server), tmp_path)
        runner.add_lead("lead")
        runner.add_reviewer("reviewer")
        result = await runner.run_until_done("Count the lines", output_type=Count)
    assert result.parsed(Count) == Count(lines=1)
    assert all(bool(request.tools) != bool(request.schema) for request in server.requests)
    assert result.usage.calls == len(server.requests) == 14


@pytest.mark.parametrize("max_steps", [2, 9])
async def test_a_typed_answer_that_comes_at_once_or_last_costs_no_further_call(tmp_path, max_steps):
    replies = ["work", Reply(tool_calls=[("glob", {"pattern": "*"})]), f"```json\n{APPROVAL}\n```"]
    with ModelServer(replies) as server:
        runner = runner_for(agent_for(server), tmp_path)
        runner.add_reviewer("reviewer", TeamMemberOptions(max_steps=max_steps))
        result, _ = await run_tasks(runner)
    assert (result.success, len(server.requests)) == (True, 3)
    assert bool(server.requests[2].schema) == (max_steps == 2)


async def test_a_session_that_a_tool_asks_is_not_held_to_its_callers_schema():
    async def consult() -> str:
        return await expert.execute("What do you think?")

    replies = ["work", Reply(tool_calls=[("consult", {})]), "Fine.", APPROVAL]
    with ModelServer(replies) as server:
        expert = session_for(server)
        runner = runner_for(agent_for(server, tools=[consult]))
        runner.add_reviewer("worker")
        result, _ = await run_tasks(runner)
    assert (result.success, result.usage.calls) == (True, 4)
    assert server.requests[2].schema is None


@pytest.mark.parametrize(
    ("wire", "sent", "then"),
    [
        ("chat", Failure(400, type="tool_use_failed"), ["done"]),
        ("messages", Reply("half", stop="model_context_window_exceeded"), ["notes", "done"]),
    ],
)
async def test_a_providers_own_word_for_a_bad_call_or_a_full_context_loses_no_work(
    wire, sent, then
):
    with ModelServer([ECHO, sent, *then]) as server:
        assert await on_wire(server, wire).execute("Go") == "done"
    assert "found" in server.requests[2].prompt + "".join(server.requests[2].tool_results)
