"""Record the runs that runs.db lacks: `PYTHONPATH=. python tests/data/format-2/journal/make.py`.

A run that is there stands for users' journals, and is never recorded again. For a new kind of
event, add a run to RUNS.
"""

import json
import os
import tempfile
from itertools import groupby
from pathlib import Path

import anyio

from teamrunner import (
    Agent,
    Attachment,
    Budget,
    Consensus,
    FatalError,
    GitWorktrees,
    Permissions,
    SQLiteStore,
    Verdict,
    current_call,
)
from teamrunner.llm.protocol import ContextOverflowError, LLMResponse, Message, ToolCall
from tests.store.recording import Count, post, stored_runner
from tests.support.repositories import make_repository
from tests.support.teams import Script, plan, task


async def tidy(subject, workspace):
    return Verdict(True, "tidy")


async def merged(store, folder):
    """A finished run with worktrees. It was stopped once, and had a conflict."""
    verdicts = [Verdict(False, "Make it two tasks"), Verdict(True, "")]

    async def approve(tasks):
        return verdicts.pop(0)

    async def work(prompt):
        call = current_call()
        if call.task.id == "a" and call.attempt == 1:
            raise OSError("no network")
        await anyio.Path(call.workspace, "shared").write_text(call.task.id)
        call.report_usage(input_tokens=100, output_tokens=10, cached_tokens=40)
        return f"wrote {call.task.id}"

    repo = make_repository(folder / "repo", {"shared": ""})
    runner = stored_runner(
        store,
        work,
        lead=Script("Gladly!", plan(task("a")), plan(task("a"), task("b")), "Both are written."),
        reviewer=Script(FatalError("no credit"), "Hm", *["REJECTED: too short"] * 2, "APPROVED"),
        options={"checks": [tidy], "final_checks": [tidy], "isolation": GitWorktrees(repo)},
        synthesize=True,
    )
    options = {"approve_plan": approve, "budget": Budget(max_cost_usd=5), "metadata": {"ü": [1]}}
    for _ in range(2):
        result = await runner.run_until_done("Write both", run_id="merged", **options)
    assert result.success
    return await store.events("merged")


async def killed(store, folder):
    """A run with a done, b in review, and c in the second of two tool calls."""

    async def look(at: str) -> str:
        return f"saw {at}" if at != "never" else await anyio.sleep_forever()

    def looking(*places):
        calls = (ToolCall(f"call-{at}", "look", json.dumps({"at": at})) for at in places)
        return Message("assistant", "Looking", tuple(calls), raw={"sealed": places[0]})

    replies = [Message("assistant", f"did {id_}") for id_ in "ab"]
    replies += [looking("first"), None, Message("assistant", "my notes"), looking("this", "never")]

    class Model:
        async def complete(self, request):
            if (reply := replies.pop(0)) is None:
                raise ContextOverflowError("too long")
            return LLMResponse(reply)

    runner = stored_runner(
        store, reviewer=Script("APPROVED", lambda _: anyio.sleep_forever()), schedule="pipelined"
    )
    runner.bind_agent("worker", Agent(Model(), tools=[look]), None, "worker")
    async with runner.stream("Look", run_id="killed", tasks=[task("a"), task("b")]) as run:
        run.task_board.post("c", id="c")
        async for event in run:
            if event.type == "step_saved" and event.step.get("text") == "saw this":
                break
    return [stored for stored in await store.events("killed") if stored.seq <= event.seq]


async def replanned(store, folder):
    """A run that began with tasks on its board, replaced one, and stopped short of its output."""

    async def work(prompt):
        call = current_call()
        call.report_usage(input_tokens=20, output_tokens=5, cost_usd=0.01)
        return "" if call.task.id == "hard" else f"did {call.task.id}"

    heir = task("easy", assignee="worker", replaces=["hard"])
    runner = stored_runner(store, work, lead=Script(plan(heir)), max_rounds=1, max_replans=1)
    board = runner.task_board
    board.post("by hand", id="early", acceptance="It is short")
    board.claim("a person")
    board.complete("early", "did early")
    board.approve("early")
    result = await runner.run_until_done(
        "Count",
        run_id="replanned",
        tasks=[task("hard", "early", acceptance="It is right"), task("last", "hard")],
        budget=Budget(10_000, 1.0, 4, 3_600),
        output_type=Count,
    )
    assert (result.stop_reason, len(result.done_tasks)) == ("budget", 3)
    return await store.events("replanned")


async def outer(store):
    """A finished run with two messages, one acknowledged. Its worker is a team, with an image."""

    async def photograph() -> Attachment:
        return Attachment(b"\x89PNG\r\n\x1a\n", "image/png", "hive.png")

    replies = [Message("assistant", "", (ToolCall("call-1", "photograph", "{}"),))]
    replies.append(Message("assistant", "It shows a hive."))

    class Model:
        async def complete(self, request):
            return LLMResponse(replies.pop(0))

    inner = stored_runner(store)
    inner.bind_agent("worker", Agent(Model(), tools=[photograph]), None, "worker")
    result = await stored_runner(store, inner).run_until_done("Look", run_id="outer", tasks=["a"])
    assert result.success
    for text in ("first", "second"):
        await post(store, "outer", text)
    async with store.take("outer") as journal:
        journal.append([], acknowledge=1)


async def asked(store, folder):
    """A run that waited for an answer, took guidance, finished, and was followed up."""

    async def work(prompt):
        call = current_call()
        return await call.ask("Which colour?") if call.task.id == "a" else "tested"

    runner = stored_runner(store, work, lead=Script(plan(task("tests"))))
    result = await runner.run_until_done("Paint", run_id="asked", tasks=[task("a")])
    await store.tell("asked", "Use a brush")
    await store.answer("asked", result.questions[0].id, "blue")
    assert (await runner.resume("asked")).output == "blue"
    assert (await runner.resume("asked", message="Now add tests")).success
    return await store.events("asked")


async def guided(store, folder):
    """A run on an account, with guidance in the middle of a session and of a review."""

    async def look() -> str:
        await run.tell("Be brief")
        return "seen"

    async def review(prompt):
        await run.tell("Be kind")
        return "APPROVED"

    replies = [Message("assistant", "", (ToolCall("call-1", "look", "{}"),))]

    class Model:
        async def complete(self, request):
            return LLMResponse(replies.pop() if replies else Message("assistant", "did a"))

    await store.set_budget("acme", Budget(max_calls=100))
    runner = stored_runner(store, reviewer=Script(review, "APPROVED"))
    runner.bind_agent("worker", Agent(Model(), tools=[look]), None, "worker")
    async with runner.stream("Look", run_id="guided", tasks=["a"], account="acme") as run:
        async for _ in run:
            pass
    assert run.result.success
    return await store.events("guided")


async def graded(store, folder):
    """A run with a task that the lead's check vouches for, and one that is blocked."""

    class Model:
        async def complete(self, request):
            if current_call().task.id == "a":
                return LLMResponse(Message("assistant", "did a"))
            call = ToolCall("call-1", "report_blocked", '{"reason": "There is no b."}')
            return LLMResponse(Message("assistant", "", (call,)))

    (workspace := folder / "graded").mkdir()
    lead = Script(plan(task("a", check="grep -q did"), task("b")))
    runner = stored_runner(store, lead=lead, require="checked")
    agent = Agent(Model(), permissions=Permissions(allow=["bash"]))
    runner.bind_agent("worker", agent, workspace, "worker")
    result = await runner.run_until_done("Do both", run_id="graded")
    assert (result.stop_reason, result.assurance) == ("blocked", "checked")
    return await store.events("graded")


async def agreed(store, folder):
    """A run whose first candidate failed, and whose second met the blind tests."""
    tests = json.dumps({"tests": [f"assert double({n}) == {2 * n}" for n in range(3)]})
    worker = Script(OSError("no network"), "def double(n): return 2 * n", tests)
    runner = stored_runner(store, worker, options={"consensus": Consensus(3)})
    result = await runner.run_until_done("Write double(n)", run_id="agreed", tasks=["Write it"])
    assert result.assurance == "agreed"
    return await store.events("agreed")


RUNS = [merged, killed, replanned, asked, guided, graded, agreed]


async def record(folder):
    fixture = SQLiteStore(Path(__file__).with_name("runs.db"))
    scratch = SQLiteStore(folder / "runs.db")
    there = {info.run_id for info in await fixture.runs()}
    for run in RUNS:
        if run.__name__ not in there:
            # Recorded elsewhere first, so that `killed` can lack its last events.
            events = await run(scratch, folder)
            async with fixture.take(name := run.__name__) as journal:
                for key in (event.blob for event in events if event.type == "work_saved"):
                    await fixture.blobs(name).put(key, await scratch.blobs(name).get(key))
                for _, step in groupby(events, lambda event: event.time):
                    journal.append(list(step))
                    await journal.flush()
    if "outer" not in there:
        await outer(fixture)
    if not await fixture.read_account("acme"):
        _, data = await scratch.read_account("acme")
        await fixture.write_account("acme", data, 0)


if __name__ == "__main__":
    # Each run stores its PATH.
    os.environ["PATH"] = "/usr/bin:/bin"
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_DATA_HOME"] = f"{scratch}/data"
        anyio.run(record, Path(scratch))
    Path(__file__).with_name("runs.db-lock").unlink(missing_ok=True)
