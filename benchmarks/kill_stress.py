"""Kill runs with SIGKILL at seeded moments, resume them, and check that no paid work is lost.

    python -m benchmarks.kill_stress [--kills 200] [--seed 0]

Each run has built-in agents with tools, a journal and worktrees. Its lead plans four tasks: one
needs another and is rejected once, and two change the same line. The mock model server outlives
the kills and keeps every request. A seed fixes the event that each kill follows and the delay
after it; what the process is doing just then also depends on the machine. Needs git and fork.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import signal
import tempfile
import time
from collections import Counter, defaultdict
from itertools import count
from pathlib import Path

import anyio

from teamrunner import (
    Agent,
    AgentDefinition,
    AgentRegistry,
    AgentTeam,
    GitWorktrees,
    SQLiteStore,
    TeamConfig,
    TeamRunner,
    UnknownRunError,
    Verdict,
    current_call,
)
from teamrunner.core.state import RunState
from tests.support import repositories
from tests.support.model_server import ModelServer, Reply

WORKERS = 2
# The events that a kill may follow, how many of them may pass first, and the longest delay.
PHASES = {
    "opening": (("opening",), 0, 0.15),
    "planning": (("lead_asked", "step_saved"), 2, 0.01),
    "tool loops": (("tool_called", "tool_returned"), 11, 0.005),
    "reviews": (("checks_started", "review_started"), 3, 0.02),
    "merges": (("landing_started", "task_bounced"), 2, 0.08),
    "ending": (("run_stopping",), 0, 0.01),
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
]


def task_of(request):
    """Return the task that a request is about, or None for the lead."""
    named = re.findall(r"Write part-(\w)", request.turns[1][1])
    return named[-1] if named else None


def model(request):
    """Play all three roles, and like a good model do again what is safe after an interruption."""
    prompt, results, task = request.turns[1][1], request.tool_results, task_of(request)
    read = ("read", {"path": "shared"})
    if not (names := re.findall(r"by-\w+", " ".join(results))):
        noting = [("note", {})] if "note" in request.tools and not results else []
        return Reply(tool_calls=[read, *noting], delay=0.005)
    if any("since you read" in result for result in results[-1:]):
        return Reply(tool_calls=[read], delay=0.005)
    if task is None:
        return json.dumps({"tasks": PLAN})
    if "write" not in request.tools:
        verdict = {"feedback": "too rough", "approved": "is a draft" not in prompt}
        return Reply(json.dumps(verdict), delay=0.005)
    text = "draft" if task == "b" and "too rough" not in prompt else "final"
    files = {task: text}
    if task in "cd":
        files["shared"] = " ".join(sorted({*names, f"by-{task}"} - {"by-nobody"}))
    if not all(result.startswith(("Created", "Replaced")) for result in results[-len(files) :]):
        calls = [("write", {"path": path, "content": text}) for path, text in files.items()]
        return Reply(tool_calls=calls, delay=0.005)
    return f"It is a {text}{', merged' * ('could not be merged' in prompt)}."


def live(folder, url, life, schedule, pipe):
    """Be one process of the run, and name each event to the parent."""

    async def note() -> str:
        """Do something that must not happen twice."""
        with anyio.CancelScope(shield=True):
            async with await anyio.open_file(folder / "notes", "a") as notes:
                await notes.write(f"{current_call().key}\n")
        return "Noted"

    async def no_markers(task, workspace):
        return Verdict("<<<<" not in await anyio.Path(workspace, "shared").read_text(), "markers")

    os.environ["XDG_DATA_HOME"] = str(folder / "data")
    registry = AgentRegistry()
    registry.register(AgentDefinition("scribe", prompt="Write.", tools=["read", "write", "note"]))
    runner = TeamRunner.with_agent(
        AgentTeam("team", TeamConfig(schedule=schedule)),
        Agent("openai/mock", base_url=url, api_key=f"the-key-of-life-{life}", tools=[note]),
        folder / "repo",
        registry,
        checks=[no_markers],
        isolation=GitWorktrees(folder / "repo"),
        store=SQLiteStore(folder / "runs.db"),
    )
    runner.add_lead("lead")
    for _ in range(WORKERS):
        runner.add_worker("scribe")
        runner.add_reviewer("reviewer")
    pipe.send("opening")
    anyio.run(lambda: runner.run_until_done("Write", run_id="job", on_event=tell(pipe)))


def tell(pipe):
    return lambda event: pipe.send(event.type)


def was_killed(context, arguments, phase, rng):
    """Start a life, and kill it in the phase, if there is one and the life comes to it."""
    triggers, most, seconds = PHASES[phase] if phase else ((), 0, 0)
    to_pass, delay = rng.randint(0, most), rng.uniform(0, seconds)
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=live, args=(*arguments, theirs))
    process.start()
    theirs.close()
    try:
        while to_pass >= 0:
            assert ours.poll(60), "the run hangs"
            to_pass -= ours.recv() in triggers
        time.sleep(delay)
    except EOFError:
        process.join(60)
    finally:
        process.kill()
        process.join()
        ours.close()
    assert process.exitcode in (0, -signal.SIGKILL), "the run raised"
    return process.exitcode != 0


def calls_in_flight(store):
    try:
        state = RunState.fold(anyio.run(store.events, "job"))
    except UnknownRunError:
        return set()
    return set(state.calls)


def repeats_in(requests, in_flight):
    """Count the requests that were sent again, each of which must have been in flight at a kill."""
    by_task, repeats = defaultdict(list), Counter()
    for request in requests:
        life = int(request.headers["authorization"].rpartition("-")[2])
        by_task[task_of(request)].append((life, json.dumps(request.body)))
    for task, sent in by_task.items():
        for place, (life, body) in enumerate(sent):
            if body in (earlier for _, earlier in sent[:place]):
                last_life, last = sent[place - 1]
                assert body == last, f"a finished request for {task} was sent again"
                assert last_life < life, f"one process sent a request for {task} twice"
                assert task in in_flight[last_life], f"{task} was in no call at the kill"
                repeats[last_life] += 1
    assert max(repeats.values(), default=0) <= 2 * WORKERS, "more calls in flight than slots"
    return repeats.total()


def check_the_end(folder, result, checkout):
    repo = folder / "repo"
    assert result.success, (result.stop_reason, result.error)
    attempts = {task.id: task.attempts for task in result.done_tasks}
    assert attempts == {"a": 1, "b": 2, "c": 1, "d": 1}, attempts
    assert (files := repositories.files_at(repo, result.branch)) == FILES, files
    commits = repositories.git(repo, "rev-list", f"main..{result.branch}").split()
    assert sorted(commits) == sorted(task.commit for task in result.done_tasks), "landed twice"
    notes = (folder / "notes").read_text().split() if (folder / "notes").exists() else []
    assert len(notes) == len(set(notes)), "a tool call ran twice"
    assert repositories.branches(repo) == ["main", result.branch], repositories.branches(repo)
    assert repositories.fingerprint(repo) == checkout, "the checkout has changed"
    assert not (left := list(folder.glob("data/teamrunner/worktrees/*/*/"))), left


def one_run(context, folder, seed, kills_left):
    rng, tally, in_flight = random.Random(seed), Counter(runs=1), {}
    checkout = repositories.fingerprint(
        repositories.make_repository(folder / "repo", {"shared": "by-nobody"})
    )
    store, schedule = SQLiteStore(folder / "runs.db"), ("rounds", "pipelined")[seed % 2]
    phases = ["opening", "planning", *rng.sample(["tool loops", "reviews", "merges"] * 2, 6)]
    phases = [*phases[: rng.randint(5, 8)], "ending"][:kills_left]
    with ModelServer(model) as server:
        for life in count():
            phase = phases[life] if life < len(phases) else None
            if not was_killed(context, (folder, server.url, life, schedule), phase, rng):
                break
            tally.update(["kills", f"kills in {phase}"])
            in_flight[life] = calls_in_flight(store)
    result = anyio.run(store.result, "job")
    check_the_end(folder, result, checkout)
    sent, repeats = len(server.requests), repeats_in(server.requests, in_flight)
    assert sent - repeats <= result.usage.calls <= sent, "usage did not carry over"
    told = [text for request in server.requests for text in request.tool_results[-2:]]
    tally["requests that told of an interrupted tool"] += sum("was interrupted" in t for t in told)
    tally.update({"requests": sent, "requests sent again": repeats})
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each adds one")
    args = parser.parse_args()

    os.environ.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(WARM)
    tally = Counter()
    for seed in count(args.seed):
        if tally["kills"] >= args.kills:
            break
        with tempfile.TemporaryDirectory() as folder:
            try:
                tally += one_run(context, Path(folder), seed, args.kills - tally["kills"])
            except AssertionError as error:
                error.add_note(f"in the run with --seed {seed}")
                raise
    for name, number in sorted(tally.items()):
        print(f"{name}: {number}")


if __name__ == "__main__":
    main()
