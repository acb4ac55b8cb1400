"""Kill runs with SIGKILL at seeded moments, resume them, and check that no paid work is lost.

    python -m benchmarks.kill_stress [--postgres] [--kills 200] [--seed 0]

In each round two replica processes compete for two runs, which have built-in agents with tools,
worktrees and one account. A lead plans four tasks: one needs another and is rejected once, and two
change the same line. One run makes each attempt out of candidates. This process answers each plan
and each call of the tool `note`, raises the account's cap a little whenever a run stops at it, and
replaces each replica that it kills.

The mock model server and the tool keep books of their own, which outlive the kills. A seed fixes
the event that each kill follows and the delay after it; what the process is doing just then also
depends on the machine. Needs git and fork, and for --postgres the server's programs.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import re
import signal
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import anyio

import teamrunner
from teamrunner import (
    Agent,
    AgentDefinition,
    AgentRegistry,
    AgentTeam,
    Budget,
    Consensus,
    GitWorktrees,
    Permissions,
    RunBusyError,
    StoreError,
    TeamConfig,
    TeamRunner,
    UnknownRunError,
    Verdict,
    ask_later,
)
from teamrunner.core.state import RunState
from teamrunner.store import accounts
from tests.support import postgres, repositories
from tests.support.model_server import ModelServer, Reply, Request

RUNS = ("north", "south")
DRAWS_CANDIDATES = "south"
WORKERS = 2
KILLS_A_ROUND = 12
LEASE_SECONDS = 3
# A round spends most of its time waiting for leases to end.
ROUNDS_AT_ONCE = 3
# Model calls: the account's first cap, and what each stop at it adds. A round needs about 80.
CAP_STEP = 12
# The events that a kill may follow, how many of them may pass first, and the longest delay.
PHASES = {
    "opening": (("opening",), 3, 0.15),
    "planning": (("lead_asked",), 1, 0.05),
    "tool loops": (("tool_called", "tool_returned"), 60, 0.04),
    "questions": (("question_asked", "question_answered"), 15, 0.02),
    "approved calls": (("call_continued", "noting"), 15, 0.005),
    "reviews": (("checks_started", "review_started"), 15, 0.02),
    "merges": (("landing_started", "task_bounced"), 7, 0.08),
    "ending": (("run_stopping",), 6, 0.01),
    "candidates": (("candidate_checked", "candidates_compared"), 12, 0.05),
}
PLAN = [
    {"id": id_, "description": f"Write part-{id_}", "depends_on": ["a"] * (id_ == "b")}
    for id_ in "cdab"
]
FILES = {"a": "final", "b": "final", "c": "final", "d": "final", "shared": "by-c by-d"}
# Lives are forked from a process that has imported these.
WARM = [
    *("teamrunner.runner.runner", "teamrunner.agents.agent", "teamrunner.store.sqlite"),
    *("teamrunner.workspace.git", "tests.support.model_server", "anyio._backends._asyncio"),
    *("httpcore", "genai_prices", "docstring_parser", "platformdirs"),
    "teamrunner.store.postgres",
]


class Sent(NamedTuple):
    """One line of the model server's books."""

    run: str
    life: int
    time: float
    cap: int
    request: Request


def store_at(address):
    if "://" in address:
        return teamrunner.PostgresStore(address, lease_seconds=LEASE_SECONDS)
    return teamrunner.SQLiteStore(address)


def task_of(request):
    """Return the task that a request is about, or None for the lead."""
    named = re.search(r"<task[^>]*>\s*Write part-(\w)", request.turns[1][1])
    return named[1] if named else None


def model(request):
    """Play all three roles, and like a good model do again what is safe after an interruption."""
    prompt, results, task = request.turns[1][1], request.tool_results, task_of(request)
    read = ("read", {"path": "shared"})
    if not (names := re.findall(r"by-\w+", " ".join(results))):
        noting = [("note", {"text": f"note-{request.number}."})]
        noting *= "note" in request.tools and not results
        return Reply(tool_calls=[read, *noting], delay=0.03)
    if any("since you read" in result for result in results[-1:]):
        return Reply(tool_calls=[read], delay=0.03)
    if task is None:
        return json.dumps({"tasks": PLAN})
    if "write" not in request.tools:
        verdict = {"feedback": "too rough", "approved": "is a draft" not in prompt}
        return Reply(json.dumps(verdict), delay=0.03)
    text = "draft" if task == "b" and "too rough" not in prompt else "final"
    files = {task: text}
    if task in "cd":
        files["shared"] = " ".join(sorted({*names, f"by-{task}"} - {"by-nobody"}))
    if not all(result.startswith(("Created", "Replaced")) for result in results[-len(files) :]):
        calls = [("write", {"path": path, "content": text}) for path, text in files.items()]
        return Reply(tool_calls=calls, delay=0.03)
    return f"It is a {text}{', merged' * ('could not be merged' in prompt)}."


def live(folder, address, url, schedule, life, pipe):
    """Be one replica, until both runs are over, and name each event to the parent."""

    async def note(text: str) -> str:
        """Do something that must not happen twice."""
        with (folder / "notes").open("a") as notes:
            notes.write(f"{text}\n")
        pipe.send("noting")
        await anyio.sleep(0.005)
        return "Noted"

    async def no_markers(task, workspace):
        return Verdict("<<<<" not in await anyio.Path(workspace, "shared").read_text(), "markers")

    def own_file(task, workspace):
        return (workspace / task.id).read_text()

    def tell(event):
        pipe.send(event.stop_reason if event.type == "run_ended" else event.type)

    async def compete_for(run):
        agent = Agent(
            "openai/mock",
            base_url=url,
            api_key=f"{run}-{life}-is-the-key",
            tools=[note],
            permissions=Permissions(ask=["note"]),
            approver=ask_later,
        )
        runner = TeamRunner.with_agent(
            AgentTeam("team", TeamConfig(schedule=schedule)),
            agent,
            folder / run,
            registry,
            checks=[no_markers],
            consensus=Consensus(3, key=own_file) if run == DRAWS_CANDIDATES else None,
            isolation=GitWorktrees(folder / run),
            store=store,
        )
        runner.add_lead("lead")
        for _ in range(WORKERS):
            runner.add_worker("scribe")
            runner.add_reviewer("reviewer")
        options = {"account": "shared", "approve_plan": ask_later, "on_event": tell}
        while True:
            error = None
            try:
                result = await runner.run_until_done("Write", run_id=run, **options)
                if result.success:
                    return
                error = None if result.stop_reason in ("waiting", "budget") else repr(result)
            except RunBusyError:
                pass
            except StoreError as failure:
                error = str(failure)
            if error:
                # On a busy machine so short a lease can end, which is as good as a kill.
                assert "its lease ran out" in error, error
                pipe.send("lease lost")
            await anyio.sleep(random.uniform(0.05, 0.3))

    async def compete():
        async with anyio.create_task_group() as group:
            for run in RUNS:
                group.start_soon(compete_for, run)

    # Near the cap, runs wait this long for what a dead replica had reserved.
    accounts.HOLD_SECONDS, accounts._RENEW_SECONDS = LEASE_SECONDS, LEASE_SECONDS / 4
    os.environ["XDG_DATA_HOME"] = str(folder / "data")
    store, registry = store_at(address), AgentRegistry()
    registry.register(AgentDefinition("scribe", prompt="Write.", tools=["read", "write", "note"]))
    pipe.send("opening")
    anyio.run(compete)


class Round:
    """Two runs from start to end, and the books that are kept of them."""

    def __init__(self, folder, address, seed):
        self.folder, self.address, self.store = folder, address, store_at(address)
        self.rng, self.schedule = random.Random(seed), ("rounds", "pipelined")[seed % 2]
        self.cap, self.sent, self.answers, self.killed = 0, [], [], {}
        self.lives, self.raising, self.lost_leases = count(), anyio.Lock(), []

    def model(self, request):
        run, life, *_ = request.headers["authorization"].split()[1].split("-")
        self.sent.append(Sent(run, int(life), time.time(), self.cap, request))
        return model(request)

    async def play(self, phases):
        # Each is a phase, and how many of its events are still to pass.
        self.due = [[name, self.rng.randint(0, PHASES[name][1])] for name in phases]
        await self.raise_cap()
        with ModelServer(self.model) as server, anyio.fail_after(600):
            async with anyio.create_task_group() as group:
                group.start_soon(self.answer)
                async with anyio.create_task_group() as replicas:
                    for _ in range(2):
                        replicas.start_soon(self.keep_replica, server.url)
                group.cancel_scope.cancel()

    async def raise_cap(self):
        async with self.raising:
            self.cap += CAP_STEP
            await self.store.set_budget("shared", Budget(max_calls=self.cap))

    async def answer(self):
        """Approve each plan, and three notes in four."""
        while True:
            await anyio.sleep(random.uniform(0, 0.3))
            for run in RUNS:
                with suppress(UnknownRunError):
                    for question in await self.store.questions(run):
                        approved = question.kind == "plan" or len(self.answers) % 4 < 3
                        self.answers.append((run, question, approved))
                        await self.store.answer(run, question.id, Verdict(approved, "Thanks"))

    async def keep_replica(self, url):
        """Start a replica, kill it once it comes to a phase that is due, and start another."""
        context = multiprocessing.get_context("forkserver")
        while True:
            life, (ours, theirs) = next(self.lives), context.Pipe(duplex=False)
            arguments = (self.folder, self.address, url, self.schedule, life, theirs)
            (process := context.Process(target=live, args=arguments)).start()
            theirs.close()
            try:
                phase = await self.next_phase(life, ours)
                with anyio.move_on_after(self.rng.uniform(0, PHASES[phase][2]) if phase else 60):
                    await anyio.wait_readable(process.sentinel)
            finally:
                process.kill()
                process.join()
                ours.close()
            if process.exitcode == 0:
                return
            assert phase, "a replica raised"
            assert process.exitcode == -signal.SIGKILL, "a replica raised"
            self.killed[life] = phase

    async def next_phase(self, life, pipe):
        """Read a replica's events until a kill is due, or return None once it has ended."""
        with suppress(EOFError):
            while True:
                await anyio.wait_readable(pipe)
                if (event := pipe.recv()) == "budget":
                    await self.raise_cap()
                elif event == "lease lost":
                    self.lost_leases.append(life)
                for each in [each for each in self.due if event in PHASES[each[0]][0]]:
                    each[1] -= 1
                    if each[1] < 0:
                        self.due.remove(each)
                        return each[0]


def left_in_flight(events, moment):
    """Return the tasks that were in a call when whoever owned the run at this moment lost it."""
    resumed = (each.time for each in events if each.type == "run_resumed" and each.time > moment)
    end = next(resumed, math.inf)
    return set(RunState.fold([each for each in events if each.time < end]).calls)


def repeats_in(books, killed, lost_leases, events):
    """Count a run's requests that were sent again. Each must have been in flight at a kill."""
    by_task, repeats = defaultdict(list), Counter()
    for sent in books:
        by_task[task_of(sent.request)].append(sent)
    for task, all_sent in by_task.items():
        for place, sent in enumerate(all_sent):
            if sent.request.body in (earlier.request.body for earlier in all_sent[:place]):
                last = all_sent[place - 1]
                assert sent.request.body == last.request.body, f"{task} repeated a finished request"
                was_killed = last.life in killed and last.life != sent.life
                assert was_killed or last.life in lost_leases, f"{task} repeated one with no kill"
                assert task in left_in_flight(events, last.time), f"{task} was in no call"
                repeats[last.life] += 1
    assert max(repeats.values(), default=0) <= 2 * WORKERS, "more calls in flight than slots"
    return repeats.total()


def check_approvals(played):
    notes = Counter((played.folder / "notes").read_text().split())
    plans = [run for run, question, _ in played.answers if question.kind == "plan"]
    assert sorted(plans) == sorted(RUNS), f"plans were approved for {plans}"
    asked = [(each.arguments["text"], yes) for _, each, yes in played.answers if each.tool]
    approved = {text for text, yes in asked if yes}
    assert set(notes.values()) == {1}, f"a tool call ran twice: {notes}"
    assert notes.keys() <= approved, f"these ran with no approval: {notes.keys() - approved}"
    for text in approved - notes.keys():
        told = (s.request.tool_results for s in played.sent if text in json.dumps(s.request.body))
        assert "was interrupted" in str(list(told)), f"{text} never ran, and nobody was told"
    return {
        "tool calls approved": len(approved),
        "tool calls approved that ran, each once": len(notes),
        "tool calls refused, of which none ran": len(dict(asked)) - len(approved),
        "tool calls asked about again": len(asked) - len(dict(asked)),
    }


async def check_account(played):
    for number, sent in enumerate(played.sent, 1):
        assert number <= sent.cap, f"request {number} came under a cap of {sent.cap}"
    account = await played.store.account("shared")
    charged = sum(each.calls for each in (account.spent, account.forfeited, account.reserved))
    assert len(played.sent) <= charged <= played.cap, f"{len(played.sent)} calls, but {account}"
    return {"stops at the cap": played.cap // CAP_STEP - 1, "requests charged": charged}


def check_the_end(repo, result, checkout):
    assert result.success, (result.stop_reason, result.error)
    attempts = {task.id: task.attempts for task in result.done_tasks}
    assert attempts == {"a": 1, "b": 2, "c": 1, "d": 1}, attempts
    assert (files := repositories.files_at(repo, result.branch)) == FILES, files
    commits = repositories.git(repo, "rev-list", f"main..{result.branch}").split()
    assert sorted(commits) == sorted(task.commit for task in result.done_tasks), "landed twice"
    assert repositories.branches(repo) == ["main", result.branch], repositories.branches(repo)
    assert repositories.fingerprint(repo) == checkout, "the checkout has changed"
    assert not (left := list(repo.parent.glob("data/teamrunner/worktrees/*/*/"))), left


def check_candidates(result):
    """All candidates are alike, so a third would mean that a kill had lost or spoilt one."""
    comparisons = [each.comparison for task in result.done_tasks for each in task.history]
    assert set(comparisons) == {"2 of 2 candidates are alike"}, comparisons
    return {"attempts that two candidates agreed on": len(comparisons)}


async def one_round(folder, address, seed, phases):
    repos = {
        run: repositories.make_repository(folder / run, {"shared": "by-nobody"}) for run in RUNS
    }
    checkouts = {run: repositories.fingerprint(repo) for run, repo in repos.items()}
    await (played := Round(folder, address, seed)).play(phases)
    tally = Counter(f"kills in {phase}" for phase in played.killed.values())
    tally.update(kills=len(played.killed), runs=len(RUNS))
    tally.update({"leases that a living replica lost": len(played.lost_leases)})
    for run in RUNS:
        result, books = await played.store.result(run), [s for s in played.sent if s.run == run]
        check_the_end(repos[run], result, checkouts[run])
        if run == DRAWS_CANDIDATES:
            tally.update(check_candidates(result))
        events = await played.store.events(run)
        repeats = repeats_in(books, played.killed, played.lost_leases, events)
        assert len(books) - repeats <= result.usage.calls <= len(books), "usage did not carry over"
        tally.update({"requests": len(books), "requests sent again": repeats})
    tally.update(check_approvals(played) | await check_account(played))
    return tally


async def keep_events(address):
    """A seed cannot bring a failure back for certain, so write down what happened."""
    store = store_at(address)
    with tempfile.NamedTemporaryFile("w", prefix="kills-", suffix=".jsonl", delete=False) as file:
        for run in await store.runs():
            file.writelines(f"{event.to_json()}\n" for event in await store.events(run.run_id))
    return file.name


async def all_rounds(server, kills, first_seed):
    async def play():
        while due:
            seed, phases = next(seeds), due[:KILLS_A_ROUND]
            del due[:KILLS_A_ROUND]
            with tempfile.TemporaryDirectory() as folder:
                address = server.new_database() if server else f"{folder}/runs.db"
                try:
                    counts = await one_round(Path(folder), address, seed, phases)
                except Exception as error:
                    kept = await keep_events(address)
                    error.add_note(
                        f"in the round with seed {seed} and kills in {phases}; see {kept}"
                    )
                    raise
            # A kill whose moment never came is left to another round.
            made = Counter({phase: counts[f"kills in {phase}"] for phase in phases})
            due.extend((Counter(phases) - made).elements())
            tally.update(counts)

    tally, seeds, rng, due = Counter(), count(first_seed), random.Random(first_seed), []
    while len(due) < kills:
        due += [*PHASES, *rng.sample(list(PHASES)[2:], KILLS_A_ROUND - len(PHASES))]
    del due[kills:]
    async with anyio.create_task_group() as group:
        for _ in range(ROUNDS_AT_ONCE):
            group.start_soon(play)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--postgres", action="store_true", help="start a server, in place of SQLite"
    )
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first round; each adds one")
    args = parser.parse_args()

    os.environ.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")
    multiprocessing.set_forkserver_preload(WARM)
    with postgres.Server() if args.postgres else nullcontext() as server:
        tally = anyio.run(all_rounds, server, args.kills, args.seed)
    for name, number in sorted(tally.items()):
        print(f"{name}: {number}")


if __name__ == "__main__":
    main()
