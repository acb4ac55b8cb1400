"""The agent's loop."""

import json
import logging
import os
import re
import shutil
import threading
from dataclasses import replace
from itertools import count, cycle

import anyio
import pytest
from pydantic import BaseModel

from teamrunner import (
    Agent,
    AgentDefinition,
    AgentRegistry,
    AgentTeam,
    ContextOverflowError,
    FatalError,
    LLMError,
    LLMResponse,
    MCPServer,
    Message,
    Permissions,
    PromptSlots,
    SQLiteStore,
    TeamConfigError,
    TeamMemberOptions,
    TeamRunner,
    Tool,
    current_call,
)
from teamrunner.calls.executor import Resources
from teamrunner.core.errors import BudgetExhausted
from teamrunner.testing import ScriptedModel, record, replay, tool_call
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
async def test_a_conversation_that_overflows_continues_from_notes(max_steps):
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
async def test_an_overflow_that_notes_cannot_fix_is_an_error(replies, requests):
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


# Long output, failures, repeats, and running out of steps

LONG = "".join(f"{n:09}\n" for n in range(11_000))
BASH = Permissions(allow=["bash"])


def dump() -> str:
    return LONG


def look(at: str = "") -> str:
    return f"saw {at}"


def alone(model, *tools, workspace=None, **options):
    agent = Agent(model, tools=tools, **options)
    return agent.session_for_agent(workspace, AgentDefinition("a"))


def results(request):
    return [message.text for message in request.messages if message.role == "tool"]


def reading_on(request):
    """Follow the mark in the first result, and then each page's last line."""
    first, *pages = results(request)
    name = re.search(r'(\w+)\(name="(.*?)"', first)
    offset = re.search(r"offset=(\d+)", pages[-1] if pages else first)
    return tool_call(name[1], name=name[2], offset=int(offset[1])) if offset else "read"


def pieced_together(request):
    return "".join(re.sub(r"\n\[[.\d].*", "", text, flags=re.S) for text in results(request))


@pytest.mark.parametrize(
    ("call", "whole"),
    [(tool_call("dump"), LONG), (tool_call("bash", command="seq -f %09.0f 0 10999"), LONG[:-1])],
    ids=["a function", "bash"],
)
async def test_all_of_a_long_output_can_be_read_and_is_in_its_event(tmp_path, call, whole):
    model = ScriptedModel(call, reading_on)
    _, events = await run_tasks(runner_for(Agent(model, tools=[dump], permissions=BASH), tmp_path))
    assert pieced_together(model.requests[-1]) == whole
    assert max(map(len, results(model.requests[-1]))) < 30_200
    assert next(event.output for event in events if event.type == "tool_returned") == whole
    assert len({repr(request.tools) for request in model.requests}) == 1


async def test_a_cut_output_can_be_read_after_a_resume(tmp_path):
    model = ScriptedModel(tool_call("dump"), FatalError("gone"), reading_on)
    store = SQLiteStore(tmp_path / "runs.db")
    runner = TeamRunner.with_agent(AgentTeam("team"), Agent(model, tools=[dump]), store=store)
    runner.add_worker("worker")
    await runner.run_until_done("goal", tasks=["Do it"], run_id="job")
    assert (await runner.resume("job")).success
    assert pieced_together(model.requests[-1]) == LONG


@pytest.mark.parametrize(("context", "shown"), [(8_000, 4_000), (10**6, 100_000), (10, 2_000)])
async def test_how_much_is_shown_follows_the_models_context(context, shown):
    model = ScriptedModel(tool_call("dump"), "done")
    model.context_tokens = context
    await alone(model, dump).execute("Go")
    assert shown < len(results(model.requests[-1])[0]) < shown + 200


async def test_read_cut_gives_way_to_a_tool_of_that_name_and_passes_no_rule():
    theirs = Tool("read_cut", "", {}, dump)
    model = ScriptedModel(tool_call("read_cut"), reading_on)
    await alone(model, theirs, permissions=Permissions(deny=["read_cut_"])).execute("Go")
    assert pieced_together(model.requests[-1]) == LONG


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"name": "output-1"}, 'did you mean "output1-1"'),
        ({"name": []}, "no cut text"),
        *(({"name": "output1-1", "offset": n}, "from 0 to 109999") for n in (-1, 110_000, "x")),
    ],
)
async def test_a_wrong_read_is_told_the_cause(arguments, cause):
    model = ScriptedModel(tool_call("dump"), tool_call("read_cut", **arguments), "done")
    await alone(model, dump).execute("Go")
    assert cause in results(model.requests[-1])[1]


async def test_a_session_with_no_tools_gets_read_cut_only_for_a_prompt_with_cuts():
    model = ScriptedModel("done", tasks={"a": LONG * 3})
    tasks = [{"id": "a", "description": "A"}, {"id": "b", "description": "B", "depends_on": ["a"]}]
    await run_tasks(runner_for(Agent(model)), *tasks)
    assert [[tool.name for tool in each.tools] for each in model.requests] == [[], ["read_cut"]]


async def test_a_run_with_cuts_and_repeats_replays(tmp_path):
    async def play():
        model = ScriptedModel(
            *[tool_call("dump")] * 3, tool_call("read_cut", name="output1-2"), "ok"
        )
        return await alone(model, dump).execute("Go")

    with record(tmp_path / "tape.json"):
        await play()
    with replay(tmp_path / "tape.json"):
        assert await play() == "ok"


async def yes(request):
    return True


@pytest.mark.parametrize(
    ("tools", "options", "writes"),
    [
        (["read", "grep"], {}, False),
        (["read", "edit"], {}, True),
        (["look"], {}, True),
        (["write", "look"], {"permissions": Permissions(deny=["write", "look"])}, False),
        (["write"], {"permissions": Permissions(deny=["write(a)"])}, True),
        (["bash"], {"permissions": Permissions(ask=["bash"])}, False),
        (["bash"], {"permissions": Permissions(ask=["bash"]), "approver": yes}, True),
    ],
)
async def test_a_session_says_that_it_cannot_write_only_if_that_is_sure(
    tmp_path, tools, options, writes
):
    agent = Agent(ScriptedModel("done"), tools=[look], **options)
    session = agent.session_for_agent(tmp_path, AgentDefinition("a", tools=tools))
    async with Resources() as resources:
        assert (await session.open(resources)).writes == writes


@pytest.mark.parametrize(
    ("command", "succeeded"),
    [
        ("exit 1", False),
        ("(echo 1 failed; exit 1) | tail -1", False),
        ("cd . && false 2>&1 | cat | tail -1 && echo done", False),
        ("false; echo done", False),
        ("kill -KILL $$", False),
        ("yes | head -1", True),
        ("seq 100000 | head -1 && echo more", True),
        ("false || echo handled", True),
    ],
)
@pytest.mark.slow
async def test_a_command_of_which_a_part_fails_is_recorded_as_failed(tmp_path, command, succeeded):
    model = ScriptedModel(tool_call("bash", command=command), "done")
    result, _ = await run_tasks(runner_for(Agent(model, permissions=BASH), tmp_path))
    assert result.done_tasks[0].history[0].tool_calls[0].succeeded == succeeded
    last_line = results(model.requests[-1])[0].splitlines()[-1]
    assert last_line.startswith(("[exit status", "[killed")) != succeeded


@pytest.mark.parametrize("wrap", [lambda error: error, lambda error: ExceptionGroup("", [error])])
async def test_only_the_log_gets_the_words_of_an_unexpected_exception(caplog, wrap):
    def query() -> None:
        raise wrap(ConnectionError("postgresql://app:hunter2@db/x refused"))

    model = ScriptedModel(tool_call("query"), "done")
    with caplog.at_level(logging.WARNING, "teamrunner"):
        _, events = await run_tasks(runner_for(Agent(model, tools=[query])))
    assert results(model.requests[-1]) == ["the tool failed with ConnectionError"]
    assert not any("db/x" in event.to_json() for event in events)
    assert "db/x refused" in caplog.text


def until_stopped(calls, last="I could not finish"):
    return lambda request: next(calls) if request.allow_tool_calls else last


def looking():
    return (tool_call("look", at=str(n)) for n in count())


@pytest.mark.parametrize("wrapped", [False, True])
async def test_a_worker_out_of_steps_has_an_unfinished_attempt_and_leaves_notes(wrapped):
    model = ScriptedModel(until_stopped(looking(), "Only a.py is left"))
    agent, member = Agent(model, tools=[look]), TeamMemberOptions(max_steps=3)
    runner = runner_for(agent, None, member, max_rounds=2)
    if wrapped:
        session = agent.session_for_agent(None, AgentDefinition("a"), member)
        runner.bind_session(
            "worker-1", lambda prompt: session.execute(prompt.replace("goal", "aim"))
        )
    result, _ = await run_tasks(runner)
    assert (result.stop_reason, result.done_tasks) == ("max_rounds", [])
    assert "Only a.py is left" in model.requests[3].messages[0].text


async def test_the_last_answer_of_a_reviewer_or_of_a_session_in_a_tool_counts():
    async def consult() -> str:
        return await expert.execute("What do you think?")

    member = TeamMemberOptions(max_steps=2)
    expert = Agent(ScriptedModel(until_stopped(looking(), "Fine")), tools=[look]).session_for_agent(
        None, AgentDefinition("a"), member
    )
    model = ScriptedModel(
        tool_call("consult"), lambda r: results(r)[0], reviewer=until_stopped(looking(), APPROVAL)
    )
    runner = runner_for(Agent(model, tools=[look, consult]))
    runner.add_reviewer("worker", member)
    result, _ = await run_tasks(runner)
    assert (result.success, result.output) == (True, "Fine")


@pytest.mark.parametrize("length", [1, 2, 3])
async def test_a_model_that_repeats_itself_is_told_and_then_stopped(length):
    calls = [tool_call("look", at=str(n)) for n in range(length)]
    spaced = [replace(call, arguments=json.dumps(json.loads(call.arguments))) for call in calls]
    model = ScriptedModel(until_stopped(cycle(calls + spaced)))
    result, _ = await run_tasks(runner_for(Agent(model, tools=[look]), max_rounds=1))
    told = ["repeated" in text for text in results(model.requests[-1])]
    assert told == [False] * (3 * length - 1) + [True] + [False] * 5
    assert "kept repeating" in result.rejected_tasks[0].error


async def test_a_model_that_heeds_the_warning_is_not_stopped():
    same, other = tool_call("look"), looking()
    model = ScriptedModel(*[same] * 7, *[next(other) for _ in range(9)], "done")
    result, _ = await run_tasks(runner_for(Agent(model, tools=[look])))
    assert (result.output, result.rounds) == ("done", 1)


async def test_polling_that_advances_and_testing_after_each_edit_are_no_repeats():
    progress = count()
    poll = Tool("poll", "", {}, lambda: next(progress))
    edits = [call for n in range(10) for call in (tool_call("look", at=str(n)), tool_call("look"))]
    model = ScriptedModel(*[tool_call("poll")] * 12, *edits, "done")
    assert await alone(model, poll, look).execute("Go") == "done"
    assert not any("repeated" in text for text in results(model.requests[-1]))


async def test_a_poll_that_waits_is_given_longer(monkeypatch):
    monkeypatch.setattr("teamrunner.agents.loop.monotonic", count().__next__)
    model = ScriptedModel(*[tool_call("look")] * 20, "done")
    result, _ = await run_tasks(runner_for(Agent(model, tools=[look])))
    assert (result.output, result.rounds) == ("done", 1)


# Whole runs, in which models and tools misbehave


async def test_a_429_uses_no_attempt():
    with ModelServer([Failure(429, retry_after=0), "done"]) as server:
        result, _ = await run_tasks(runner_for(agent_for(server)))
    assert (result.success, result.rounds, len(server.requests)) == (True, 1, 2)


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


@pytest.mark.slow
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
@pytest.mark.slow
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


@pytest.mark.slow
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
@pytest.mark.slow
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
