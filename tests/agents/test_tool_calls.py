"""What becomes of tool calls: long output, failures, repeats, and running out of steps."""

import json
import logging
import re
from dataclasses import replace
from itertools import count, cycle

import pytest

from teamrunner import (
    Agent,
    AgentDefinition,
    AgentTeam,
    FatalError,
    Permissions,
    SQLiteStore,
    TeamMemberOptions,
    TeamRunner,
    Tool,
)
from teamrunner.calls.executor import Resources
from teamrunner.testing import ScriptedModel, record, replay, tool_call
from tests.support.agent_runs import APPROVAL, run_tasks, runner_for

pytestmark = pytest.mark.anyio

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
        assert (await session._open(resources)).writes == writes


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


async def test_a_model_that_heeds_the_warning_goes_on():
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
    monkeypatch.setattr("teamrunner.agents.tool_calls.monotonic", count().__next__)
    model = ScriptedModel(*[tool_call("look")] * 20, "done")
    result, _ = await run_tasks(runner_for(Agent(model, tools=[look])))
    assert (result.output, result.rounds) == ("done", 1)
