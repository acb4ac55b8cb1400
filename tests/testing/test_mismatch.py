"""A replay that goes another way than its recording fails, loudly."""

from contextlib import suppress

import pytest

from teamrunner import Agent, AgentDefinition, Budget, FatalError, TeamConfigError
from teamrunner.testing import (
    ReplayMismatch,
    ScriptedExecutor,
    ScriptedModel,
    record,
    replay,
    tool_call,
)
from tests.support.agent_runs import run_tasks, runner_for
from tests.support.teams import echo, hang, plan, runner_of, task

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def mismatch(tape, recorded, replayed, **options):
    """Return what the replay is told. Both are called, and awaited, inside their blocks."""
    with record(tape):
        await recorded()
    with pytest.raises(ReplayMismatch) as caught, replay(tape, **options):
        await replayed()
    return str(caught.value)


def doing(*tasks, worker=echo, **options):
    return lambda: run_tasks(runner_of(worker, **options), *tasks)


def looking_up(answer, description="Look it up.", **options):
    async def look_up() -> str:
        return answer

    look_up.__doc__ = description
    model = ScriptedModel(tool_call("look_up"), "Done")
    return lambda: run_tasks(runner_for(Agent(model, tools=[look_up], **options)))


async def test_a_changed_prompt_is_shown_as_a_diff(tape):
    message = await mismatch(tape, doing("Paint it red"), doing("Paint it blue"))
    assert message.startswith(
        '"worker", call "task-1#1/work", step 1: the prompt has changed\n--- recorded\n+++ now\n'
    )
    assert "\n <task>\n-Paint it red\n+Paint it blue\n </task>\n" in message
    assert message.endswith(f"record {tape} again.")


@pytest.mark.parametrize(
    ("changed", "step", "line"),
    [
        (looking_up("43"), 2, "+43"),
        (looking_up("42", "Find it."), 1, "+Find it."),
        (looking_up("42", temperature=1), 1, "+[temperature]"),
    ],
)
async def test_all_that_a_model_is_sent_is_compared(tape, changed, step, line):
    message = await mismatch(tape, looking_up("42"), changed)
    assert f"step {step}: the prompt has changed" in message
    assert line in message.splitlines()


async def test_the_run_itself_raises_and_uses_no_attempt_and_so_does_the_block(tape):
    async def catching():
        with pytest.raises(ReplayMismatch):
            await run_tasks(runner, "New")

    runner = runner_of()
    await mismatch(tape, doing("Old"), catching)
    assert runner.task_board.get("task-1").attempts == 0


async def test_a_changed_goal_fails_at_the_lead(tape):
    def aiming(goal):
        return lambda: runner_of(lead=ScriptedExecutor(plan("a"))).run_until_done(goal)

    message = await mismatch(tape, aiming("Old"), aiming("New"))
    assert message.startswith('"lead", call "plan", step 1')
    assert "\n-Old\n+New\n" in message


async def test_code_that_catches_everything_cannot_hide_it(tape):
    def asking(question):
        async def worker(prompt):
            with suppress(Exception):
                await session.execute(question)
            return "Fine"

        return run_tasks(runner_of(worker))

    session = Agent(ScriptedModel("A")).session_for_agent(None, AgentDefinition("a", prompt="A."))
    with record(tape, live_members=["worker"]):
        await asking("Old")
    with pytest.raises(ReplayMismatch, match=r"\+New"), replay(tape):
        await asking("New")


async def test_a_failed_assertion_gives_way_to_the_mismatch_behind_it(tape):
    async def careless():
        with suppress(ReplayMismatch):
            await doing("New")()
        raise AssertionError

    assert "+New" in await mismatch(tape, doing("Old"), careless)


async def no_run():
    pass


async def out_of_time():
    await run_tasks(runner_of(hang), "a", budget=Budget(max_seconds=0.01))


async def two_runs():
    for _ in range(2):
        await doing("a")()


@pytest.mark.parametrize(
    ("recorded", "replayed", "words"),
    [
        (doing("a"), doing("a", "b"), '"task-2#1/work", step 1: this executor call is not in'),
        (doing("a", "b"), doing("a"), '"task-2#1/work", step 1: the recorded executor call'),
        (doing("a"), doing("a", worker={"new": echo}), 'fell to "new", and not to "worker"'),
        (doing("a"), no_run, 'the recorded run of the team "team" was not started'),
        (doing("a"), two_runs, 'no run of the team "team" is left'),
        (
            doing("a", worker=hang, call_timeout=0.01, max_rounds=1),
            doing("a", call_timeout=None),
            "nothing interrupts it now",
        ),
        (out_of_time, doing("a"), "this has no max_seconds"),
    ],
    ids=["more", "fewer", "member", "no run", "another run", "no time-out", "no deadline"],
)
async def test_a_run_of_another_shape_is_a_mismatch(tape, recorded, replayed, words):
    assert words in await mismatch(tape, recorded, replayed)


async def test_an_error_that_left_calls_unmade_is_named(tape):
    tasks = task("a"), task("b", "a")
    with record(tape, live_members=["worker"]):
        await doing(*tasks, reviewer=ScriptedExecutor("APPROVED"))()
    broken = ScriptedExecutor(FatalError("no database"))
    with pytest.raises(ReplayMismatch, match=r"ended with: .*no database"), replay(tape):
        await doing(*tasks, worker=broken, reviewer=echo)()


async def test_text_that_is_ignored_may_differ_and_no_other(tape):
    ignore = [r"\d+\.\d+s", "x*"]
    with record(tape):
        await looking_up("3 passed in 0.12s")()
    with replay(tape, ignore=ignore):
        assert (await looking_up("3 passed in 10.5s")())[0].success
    with pytest.raises(ReplayMismatch, match=r"\+2 passed in \[ign"), replay(tape, ignore=ignore):
        await looking_up("2 passed in 0.12s")()


@pytest.mark.parametrize("ignore", ["text", ["("], [b"bytes"], [3], None])
def test_a_bad_pattern_is_refused(tape, ignore):
    with pytest.raises(TeamConfigError, match="ignore"), replay(tape, ignore=ignore):
        pass


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ("a" * 40_000 + "old" + "z" * 40_000, "a" * 40_000 + "new" + "z" * 40_000, "anewz"),
        ("old\n" * 20_000, "new\n" * 20_000, "+new"),
        ("plain", "plain\r\x1b[2J", r"+plain\r\x1b[2J"),
    ],
    ids=["long line", "many lines", "control codes"],
)
async def test_a_diff_is_short_and_safe_to_print(tape, old, new, shown):
    message = await mismatch(tape, doing(old), doing(new))
    assert shown in message
    assert len(message) < 3_000
    assert message.replace("\n", "").isprintable()
