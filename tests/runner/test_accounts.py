"""One ceiling on all the runs of an account."""

import subprocess
import sys
from copy import copy
from functools import partial
from pathlib import Path

import anyio
import pytest

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    LLMResponse,
    Message,
    SQLiteStore,
    StoreError,
    TeamConfigError,
    TeamRunner,
    Usage,
    current_call,
)
from teamrunner.store import accounts
from teamrunner.store.accounts import Spend
from tests.support.memory_store import MemoryStore
from tests.support.teams import echo
from tests.support.verified import runner_of

pytestmark = pytest.mark.anyio

TASKS = [f"part {n}" for n in range(6)]


class Model:
    """Spends 50 tokens a call, at a dollar for a thousand, and keeps its own books."""

    def __init__(self, before=None):
        self.before, self.calls, self.caps = before, 0, []

    def max_cost(self, input_tokens, output_tokens):
        return (input_tokens + output_tokens) / 1_000

    async def complete(self, request):
        self.calls += 1
        self.caps.append(request.max_output_tokens)
        await (self.before or anyio.lowlevel.checkpoint)()
        return LLMResponse(Message("assistant", "done"), usage=Usage(30, 20, 0, 1, 0.05))


def sessions(model, store, concurrency=3):
    team = AgentTeam("team")
    team.add_member("worker", "worker", concurrency=concurrency)
    runner = TeamRunner(team, store=store)
    runner.bind_agent("worker", Agent(model, max_output_tokens=1_000), None, "worker")
    return runner


def run(runner, tasks=TASKS, **options):
    return runner.run_until_done("goal", tasks=tasks, **{"account": "acme"} | options)


async def funded(**limits):
    await (store := MemoryStore()).set_budget("acme", Budget(**limits))
    return store


async def at_once(*runs):
    results = []

    async def keep(awaitable):
        results.append(await awaitable)

    async with anyio.create_task_group() as group:
        for each in runs:
            group.start_soon(keep, each)
    return results


@pytest.mark.parametrize("kind", ["sessions", "executors"])
async def test_runs_in_two_processes_spend_the_ceiling_and_no_more(kind):
    store, model = await funded(max_calls=25), Model()
    # Another object with the same rows shares nothing else, as in another process.
    stores = [store, copy(store)] * 4
    make = {
        "sessions": lambda s: sessions(model, s),
        "executors": lambda s: runner_of(echo, store=s),
    }
    results = await at_once(*(run(make[kind](each)) for each in stores))
    assert sum(len(result.done_tasks) for result in results) == 25
    assert model.calls == (25 if kind == "sessions" else 0)
    info = await store.account("acme")
    assert (info.spent.calls, info.reserved, info.forfeited) == (25, Spend(), Spend())


async def test_a_run_waits_for_what_others_have_reserved_and_does_not_stop():
    # There is room for one reservation, and for the real cost of all.
    store, model = await funded(max_cost_usd=3.5), Model()
    runs = (run(sessions(model, each), TASKS[:2]) for each in (store, store, copy(store)))
    assert all(result.success for result in await at_once(*runs))
    assert set(model.caps) == {1_000}
    assert (await store.account("acme")).spent == Spend(300, pytest.approx(0.3), 6)


async def test_the_last_of_an_account_buys_a_shorter_reply():
    store, model = await funded(max_total_tokens=10**6), Model(lambda: look())

    async def look():
        needs.append((await store.account("acme")).reserved.total_tokens)

    needs = []
    await run(sessions(model, store), TASKS[:1])
    await store.set_budget("acme", Budget(max_total_tokens=50 + needs[0] - 400))
    assert (await run(sessions(model, store), TASKS[:1])).success
    assert (model.caps, needs[1]) == ([1_000, 600], needs[0] - 400)


async def test_a_stopped_run_names_its_account_and_resumes_from_it_once_that_is_raised():
    runner = runner_of(echo, store=(store := await funded(max_calls=2)))
    result = await run(runner, run_id="job", budget=Budget(max_calls=100))
    assert (result.stop_reason, len(result.done_tasks)) == ("budget", 2)
    assert 'the account "acme"' in result.error
    assert (await runner.resume("job")).usage.calls == 2
    await store.set_budget("other", Budget())
    with pytest.raises(TeamConfigError, match="another account"):
        await runner.resume("job", account="other")
    await store.set_budget("acme", Budget(max_calls=6))
    assert (await runner.resume("job")).success
    assert (await store.account("acme")).spent.calls == 6


async def test_a_run_that_its_own_budget_stops_does_not_blame_the_account():
    runner = runner_of(echo, store=await funded(max_calls=100))
    result = await run(runner, budget=Budget(max_calls=2))
    assert (result.stop_reason, result.error) == ("budget", None)


async def test_an_account_that_is_given_on_a_resume_stays():
    runner = runner_of(echo, store=(store := await funded(max_calls=1)))
    await run(runner, run_id="job", account=None, budget=Budget(max_calls=1))
    await runner.resume("job", account="acme", budget=Budget())
    assert len((await runner.resume("job")).done_tasks) == 2
    assert (await store.account("acme")).spent.calls == 1


@pytest.mark.parametrize(("first", "then"), [(100, 2), (2, 5)])
async def test_another_process_changes_the_ceiling_of_a_running_run(first, then):
    store = await funded(max_calls=first)
    model = Model(lambda: copy(store).set_budget("acme", Budget(max_calls=then)))
    assert (await run(sessions(model, store, concurrency=1))).usage.calls == then


@pytest.mark.parametrize("named_again", [False, True])
async def test_an_inner_team_spends_from_the_outer_runs_account_once(named_again):
    store, model = await funded(max_calls=4), Model()

    async def delegate(prompt):
        inner = await run(sessions(model, store), account="acme" if named_again else None)
        return inner.output

    result = await run(runner_of(delegate, store=store), TASKS[:3])
    assert (result.stop_reason, result.usage.calls, model.calls) == ("budget", 4, 4)
    assert (await store.account("acme")).spent == Spend(200, pytest.approx(0.2), 4)


@pytest.mark.parametrize("anyio_backend", ["trio"])  # where one loop may wait for another
async def test_a_run_on_a_tools_own_event_loop_spends_from_the_account():
    store, model = await funded(max_calls=3), Model()

    async def delegate(prompt):
        inner = partial(run, sessions(model, None), account=None)
        await anyio.to_thread.run_sync(anyio.run, inner)
        return "delegated"

    await run(runner_of(delegate, store=store), TASKS[:1])
    assert model.calls == (await store.account("acme")).spent.calls == 3


async def test_a_waiting_run_holds_nothing():
    async def ask(prompt):
        return await current_call().ask("Which?")

    store = await funded(max_calls=5)
    assert (await run(runner_of(ask, store=store), TASKS[:1])).stop_reason == "waiting"
    info = await store.account("acme")
    assert (info.spent.calls, info.reserved) == (1, Spend())


async def test_many_runs_in_one_process_share_their_writes(monkeypatch):
    store, outcomes = await funded(max_calls=1_000), []

    async def write(*arguments):
        await anyio.lowlevel.checkpoint()
        outcomes.append(await MemoryStore.write_account(store, *arguments))
        return outcomes[-1]

    monkeypatch.setattr(store, "write_account", write)
    runner = sessions(Model(), store)
    await at_once(*(run(runner, TASKS[:3]) for _ in range(50)))
    assert all(outcomes)
    assert len(outcomes) < 30


async def test_a_write_that_is_stored_but_not_confirmed_counts_once(monkeypatch):
    store, confirmed = await funded(max_calls=100), []

    async def write(*arguments):
        assert await MemoryStore.write_account(store, *arguments)
        confirmed.append(len(confirmed) % 2 == 1)
        return confirmed[-1]

    monkeypatch.setattr(store, "write_account", write)
    await run(sessions(Model(), store))
    info = await store.account("acme")
    assert (info.spent.calls, info.reserved) == (6, Spend())


async def test_no_call_is_made_while_the_account_cannot_be_written(monkeypatch):
    async def write(*arguments):
        raise StoreError("the disk is full")

    store, model = await funded(max_calls=100), Model()
    monkeypatch.setattr(store, "write_account", write)
    result = await run(sessions(model, store))
    assert (result.stop_reason, model.calls) == ("error", 0)
    assert "the disk is full" in result.error


_KILLED = """
import os, sys, anyio
from teamrunner import SQLiteStore
from teamrunner.store import accounts
from tests.runner.test_accounts import Model, run, sessions

async def die():
    if model.calls == 2:
        os._exit(9)

accounts.HOLD_SECONDS, model = 0.3, Model(die)
anyio.run(lambda: run(sessions(model, SQLiteStore(sys.argv[1]), 1), run_id="job"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_what_a_killed_process_had_reserved_is_forfeited(tmp_path):
    await (store := SQLiteStore(tmp_path / "runs.db")).set_budget("acme", Budget(max_calls=4))
    argv = [sys.executable, "-c", _KILLED, store.path]
    with pytest.raises(subprocess.CalledProcessError, match="status 9"):
        await anyio.run_process(argv, cwd=Path(__file__).parents[2])
    result = await sessions(model := Model(), store).resume("job")
    assert (result.stop_reason, model.calls) == ("budget", 2)
    info = await store.account("acme")
    assert (info.spent.calls, info.forfeited.calls, info.reserved) == (3, 1, Spend())


async def test_a_process_that_was_taken_for_dead_settles_what_it_held(monkeypatch):
    async def look():
        seen.append((await store.account("acme")).forfeited.calls)

    monkeypatch.setattr(accounts, "HOLD_SECONDS", -1)
    store, seen = await funded(max_calls=4), []
    await run(sessions(Model(look), store), TASKS[:1])
    info = await store.account("acme")
    assert (seen, info.spent.calls, info.forfeited) == ([1], 1, Spend())


async def test_mistakes_are_refused_before_any_call():
    class Unpriced(Model):
        max_cost = None

    store, model = await funded(max_cost_usd=1), Unpriced()
    for mistake, message in (
        (run(sessions(model, store)), "price of .* is unknown"),
        (run(sessions(model, store), account="acne"), '"acne" has no budget'),
        (store.account("acne"), '"acne" has no budget'),
        (run(sessions(model, None)), "kept in a store"),
        (run(sessions(model, store), account=7), "account must be"),
        (store.set_budget("acme", Budget(max_seconds=5)), "each run's budget="),
        (store.set_budget("acme", 5), "must be a Budget"),
    ):
        with pytest.raises(TeamConfigError, match=message):
            await mistake
    assert (model.calls, await store.runs()) == (0, [])
