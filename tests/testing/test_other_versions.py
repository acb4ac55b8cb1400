"""A recording still replays when a later teamrunner words its prompts anew."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from teamrunner import Agent, Usage
from teamrunner.agents import agent, definition, loop
from teamrunner.autoteam import prompts as planning
from teamrunner.core import prompts
from teamrunner.runner import inner
from teamrunner.testing import (
    ReplayMismatch,
    ReplayWarning,
    ScriptedModel,
    record,
    recording,
    replay,
    replayer,
    tool_call,
)
from teamrunner.testing.prompts import fingerprint
from teamrunner.tools import toolbox
from teamrunner.tools.builtin import files
from tests.support.agent_runs import run_tasks, runner_for
from tests.testing import stored_format_2, stored_outputs
from tests.testing.stored import Program

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1" / "recording.json"
FORMAT_2 = Path(__file__).parents[1] / "data" / "format-2" / "recording.json"
pytestmark = pytest.mark.anyio


@pytest.fixture
def later(monkeypatch):
    monkeypatch.setattr(replayer, "fingerprint", lambda: "later")


@pytest.fixture
def reword(monkeypatch):
    def shout(module, name, remake=lambda old, new: new):
        said = getattr(module, name)

        def shouted(*arguments, **options):
            old = said(*arguments, **options)
            return remake(old, f"Hear ye! {old.upper()}")

        monkeypatch.setattr(module, name, shouted if callable(said) else f"Hear ye! {said}"[::-1])

    def reword():
        for name in ("plan", "work", "review", "output"):
            shout(prompts, name)
        for name in ("LAST_TURN", "SUMMARISE", "FROM_NOTES", "RESTATE", "SAY_SOMETHING"):
            shout(loop, name)
        for name in ("roster", "system_prompt"):
            shout(planning, name, lambda old, new: planning.Prompt.about(old.subject, [new]))
        shout(agent, "IN_A_WORKSPACE")
        shout(files, "write")
        shout(inner, "description_of")
        shout(toolbox, "NO_OUTPUT")
        monkeypatch.setattr(planning, "PLAIN_WORDS", ("You are: ", "Do it."))
        monkeypatch.setattr(
            prompts, "VERDICT_SCHEMA", prompts.VERDICT_SCHEMA | {"title": "Verdict"}
        )
        agents = tuple(replace(each, prompt=each.prompt.upper()) for each in definition.BUILTIN)
        monkeypatch.setattr(definition, "BUILTIN", agents)
        monkeypatch.setattr("teamrunner.agents.registry.BUILTIN", agents)

    return reword


def check(greeting, led, cut, metered, designed):
    assert (greeting, led.output, led.rounds) == ("Hi", "All counted", 5)
    assert led.usage == Usage(15, 4, 2, 18, None)
    failed, too_long, unchecked, rejected, approved = led.done_tasks[0].history
    assert (failed.error, failed.usage.calls) == ("overloaded", 1)
    assert "cut off" in too_long.error
    uses = [(use.tool, use.succeeded) for use in unchecked.tool_calls]
    assert uses == [("search", True), ("clock", False), ("ring", True), ("nothing", False)]
    assert (unchecked.usage.cost_usd, unchecked.checks[0].passed) == (None, False)
    assert (rejected.verdict.feedback, rejected.review_usage.input_tokens) == ("Too short", 7)
    assert (approved.result, approved.usage) == ("Second", Usage(4, 2, 1, 2, 0.25))
    assert (cut.stop_reason, cut.output, len(cut.unfinished_tasks)) == ("timeout", "A song", 1)
    paid, forfeits = metered
    # A call that nobody counted, a refused one, one cut in flight, and one that was never sent.
    tasks = (*paid.done_tasks, *paid.unfinished_tasks)
    assert [task.history[0].usage.calls for task in tasks[:2]] == [1, 0]
    assert (paid.usage.calls, forfeits) == (2, ["spender", "caller"])
    plan, outcome = designed
    assert [agent.system_prompt for agent in plan.agents[:2]] == ["You find.", "You write."]
    assert list(outcome.member_results.values()) == ["Facts", "Draft", "A hive is a home"]


@pytest.mark.filterwarnings("ignore::teamrunner.testing.ReplayWarning")
async def test_format_2_still_replays(later):
    with replay(FORMAT_2):
        result = await stored_format_2.run()
    assert (result.output, result.done_tasks[0].result) == ("Sales rose by 3", "Rose")


def test_nothing_in_format_2_is_lost_in_reading_it(tape):
    recording.save(recording.load(FORMAT_2), tape, str)
    assert json.loads(tape.read_bytes()) == json.loads(FORMAT_2.read_bytes())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::teamrunner.testing.ReplayWarning")
async def test_format_1_still_replays(tmp_path, later):
    with replay(FORMAT_1):
        check(*await Program().run(tmp_path))


def test_the_migration_loses_nothing_and_leaves_the_file_alone(tape):
    def without_names(scope):
        for run in scope.get("runs", ()):
            run["jobs"] = [without_names(call) for call in run.pop("calls", None) or run["jobs"]]
        names = ("teamrunner_recording", "id", "unjudged", "purpose", "task", "attempt", "repeat")
        return {name: value for name, value in scope.items() if name not in names}

    tape.write_bytes(old := FORMAT_1.read_bytes())
    migrated = recording.load(tape)
    assert tape.read_bytes() == old
    recording.save(migrated, tape, str)
    assert without_names(json.loads(tape.read_bytes())) == without_names(json.loads(old))


@pytest.mark.filterwarnings("ignore::teamrunner.testing.ReplayWarning")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_outputs_that_nobody_judged_replay_to_the_results_that_they_had(tmp_path):
    with replay(FORMAT_1.with_name("recording-outputs.json")):
        assert await stored_outputs.run(tmp_path) == [
            ("done", '{"bees":3}', 6),
            ("done", "Fails the check", 4),
            ("done", "It is hollow", 3),
            ("done", "Second", 9),
            ("error", "Bees live in hi", 6),
            ("error", "Bees live in hi", 5),
            ("done", "Late", 6),
        ]


@pytest.mark.parametrize(
    ("key", "met", "others"),
    [
        ("kind", "overflow", ["budget", "fatal_llm", "fatal", "error"]),
        ("stop", "length", ["refusal", "other"]),
        ("reason", "timeout", ["cancelled", "error"]),
    ],
)
def test_the_values_that_format_1_allows_and_its_file_lacks_are_read(tape, key, met, others):
    text = FORMAT_1.read_text(encoding="utf-8")
    for other in others:
        tape.write_bytes(text.replace(f'"{key}": "{met}"', f'"{key}": "{other}"').encode())
        assert f"{key}={other!r}" in repr(recording.load(tape))


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_it_replays_under_new_wording_with_one_warning(tmp_path, later, reword):
    reword()
    with pytest.warns(ReplayWarning, match="record it again") as warned, replay(FORMAT_1):
        check(*await Program().run(tmp_path))
    assert [each.filename for each in warned] == [__file__]
    assert "\n+++ now\n" in str(warned[0].message)


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    "change",
    [
        *({name: "Changed"} for name in ("prompt", "guidelines", "question", "tool_description")),
        *({name: "Changed"} for name in ("stock", "goal", "acceptance", "subject")),
        {"temperature": 0.75},
    ],
    ids=str,
)
async def test_what_the_user_changes_is_still_a_mismatch(tmp_path, later, reword, change):
    reword()
    with pytest.raises(ReplayMismatch) as caught, replay(FORMAT_1):
        await Program(**change).run(tmp_path)
    added = [line for line in str(caught.value).splitlines()[3:] if line.startswith("+")]
    assert added == [f"+{value}" for value in change.values()]


async def test_only_another_version_may_differ_and_it_is_silent_if_it_does_not(
    tape, reword, monkeypatch
):
    async def play():
        await run_tasks(runner_for(Agent(ScriptedModel("Done"))))

    with record(tape):
        await play()
    with monkeypatch.context() as patch:
        patch.setattr(replayer, "fingerprint", lambda: "later")
        with replay(tape):
            await play()
    reword()
    with pytest.raises(ReplayMismatch, match="Hear ye"), replay(tape):
        await play()


async def test_a_users_tool_is_theirs_though_a_workspace_has_one_of_that_name(tape, later):
    async def play(text):
        async def read() -> str:
            return text

        model = ScriptedModel(tool_call("read"), "Done")
        await run_tasks(runner_for(Agent(model, tools=[read])))

    with record(tape):
        await play("12")
    with pytest.raises(ReplayMismatch, match=r"\+13"), replay(tape):
        await play("13")


def test_any_change_of_the_code_makes_another_version(tmp_path):
    for name, text in {"old": b"'Do it'\n", "crlf": b"'Do it'\r\n", "new": b"'Do so'\n"}.items():
        (tmp_path / name / "core").mkdir(parents=True)
        (tmp_path / name / "core" / "prompts.py").write_bytes(text)
    old, crlf, new = (fingerprint(tmp_path / name) for name in ("old", "crlf", "new"))
    assert old == crlf != new
