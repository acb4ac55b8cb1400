"""What the tests run in other processes: `python -m tests.store.owners PART PATH ...`."""

import multiprocessing
import os
import shutil
import signal
import sys
import threading
from contextlib import AsyncExitStack
from itertools import count

import anyio

from teamrunner import Agent, Permissions, RunBusyError, StoreError, Verdict, current_call
from teamrunner.llm.protocol import LLMResponse, Message, ToolCall
from teamrunner.store.database import Database
from teamrunner.store.locks import Locks
from teamrunner.store.migration import migrate
from teamrunner.store.sqlite import SQLiteStore
from tests.store.recording import keep, notice, recorded, stored_runner
from tests.support.teams import Script, plan, task


def say(word):
    print(word, flush=True)


async def hold(store, run_id, fork=""):
    """On a first line of input take the run; on a second finish it."""
    events, _ = await recorded(run_id)
    say("ready")
    sys.stdin.readline()
    try:
        async with store.take(run_id) as journal:
            journal.append(events[:3])
            await journal.flush()
            if fork and not os.fork():
                sys.stdin.read()
                os._exit(0)
            say("owner")
            sys.stdin.readline()
            for event in events[3:]:
                journal.append([event])
                await journal.flush()
    except RunBusyError:
        say("busy")


async def run(store, run_id):
    """On a first line of input start the run; on a second let its lead answer."""

    async def lead(prompt):
        say("owner")
        await anyio.to_thread.run_sync(sys.stdin.readline)
        return plan(*(task(f"t{n}") for n in range(20)))

    runner = stored_runner(store, lead=lead, reviewer=Script("APPROVED"), concurrency=3)
    say("ready")
    sys.stdin.readline()
    try:
        say((await runner.run_until_done("Write it", run_id=run_id)).stop_reason)
    except RunBusyError:
        say("busy")


async def stall(store):
    """Bring a to done, b into its review and c into its work, and name the keys of those calls."""

    def stalling_on(task_id, reply):
        async def execute(prompt):
            current_call().report_usage(input_tokens=1)
            if current_call().task.id == task_id:
                say(f"{task_id} {current_call().key}")
                await anyio.sleep_forever()
            return reply

        return execute

    worker, reviewer = stalling_on("c", "old work"), stalling_on("b", "APPROVED")
    runner = stored_runner(store, worker, reviewer=reviewer, schedule="pipelined")
    await runner.run_until_done("Write it", run_id="job", tasks=[*map(task, "abc")])


async def write_on(store):
    """Append three events at a time, and name the last of each three once it is durable."""
    events, _ = await recorded()
    async with store.take("job") as journal:
        journal.append(events[:1])
        for seq in count(2, 3):
            journal.append([notice(seq + n, "x" * 3_000) for n in range(3)])
            await journal.flush()
            say(seq + 2)


async def answer(store):
    """Turn each message into an event, and name it before that is durable."""
    async with store.take("job") as journal:
        say("owner")
        while True:
            message = await journal.receive()
            event = notice(message.number + 1, message.message.text)
            journal.append([event], acknowledge=message.number)
            say(message.number)


async def fill(store):
    import resource

    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    events, _ = await recorded()
    async with store.take("bystander") as bystander:
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, unlimited[1]))
        async with store.take("job") as journal:
            journal.append(events[:1])
            await journal.flush()
            journal.append([notice(2), notice(3, "x" * 400_000)])
            for seq in (4, 5):
                try:
                    await journal.flush()
                except StoreError as error:
                    say(error)
                journal.append([notice(seq)])
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        bystander.append(events)


async def crowd(store):
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    events, _ = await recorded()
    async with AsyncExitStack() as stack:
        journals = []

        async def take(run_id):
            journals.append(await stack.enter_async_context(store.take(run_id)))
            journals[-1].append(events[:3])

        async with anyio.create_task_group() as group:
            for n in range(1_000):
                group.start_soon(take, f"run-{n}")
        for journal in journals:
            await journal.flush()
        say("owner")
        sys.stdin.readline()


async def scatter(store):
    """Open 300 runs at once, each in a store of its own."""
    import resource

    events, _ = await recorded()
    await keep(store, events)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    async with AsyncExitStack() as stack, anyio.create_task_group() as group:

        async def take(n):
            own = SQLiteStore(store.path.with_name(f"{n}.db") if n % 2 else store.path)
            try:
                journal = await stack.enter_async_context(own.take(f"run-{n}"))
                journal.append(events[:3])
                await journal.flush()
            except StoreError as error:
                say(error)

        for n in range(300):
            group.start_soon(take, n)


async def add(store):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    async with store.take("job") as journal:
        journal.append([notice(4)])
        try:
            await journal.flush()
        except StoreError as error:
            say(error)


async def read(store, no_room=""):
    if no_room:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    (run,) = await store.runs()
    say(f"{run.status} {len(await store.events(run.run_id))}")


async def lock(store, run_id):
    """Own a run as any version does, by its lock alone, until a line of input."""
    with Locks(store.path).own(run_id):
        say("owner")
        sys.stdin.readline()


async def die_migrating(store):
    """Migrate copies of the journal in children that are killed, and name those copies.

    They die before every fifth statement in turn, and then in the middle of writes: the kernel
    kills a process whose file passes a size limit.
    """
    import resource

    def before_statement(number, connection):
        statements = count()
        connection.set_trace_callback(
            lambda _: next(statements) == 5 * number and os.kill(os.getpid(), signal.SIGKILL)
        )

    def in_a_write(number, connection):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_003 * number,) * 2)

    for doom in (before_statement, in_a_write):
        for number in count():
            path = store.path.with_name(f"{doom.__name__}-{number}.db")
            shutil.copy(store.path, path)
            if not (child := os.fork()):
                database = Database(path)
                doom(number, connection := database.writing())
                migrate(database, connection)
                connection.close()
                os._exit(0)
            if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):  # noqa: ASYNC222
                break
            say(path)


async def told_to_go_on():
    say("owner")
    await anyio.to_thread.run_sync(sys.stdin.readline)


async def report_end(runner):
    say((await runner.run_until_done("Go", tasks=["a", "b"], run_id="job")).error)


async def work_on(store):
    """Finish the first task on a line of input, and say so if the second starts."""

    async def first(prompt):
        await told_to_go_on()
        return "done"

    await report_end(stored_runner(store, Script(first, lambda _: say("called") or "done")))


async def use_a_tool(store):
    """Approve a tool call on a line of input, and say so if the tool runs."""

    async def refund() -> None:
        say("refunded")

    async def approve(request):
        await told_to_go_on()
        return Verdict(True)

    class Model:
        async def complete(self, request):
            return LLMResponse(Message("assistant", "", (ToolCall("call", "refund", "{}"),)))

    runner, asking = stored_runner(store), Permissions(ask=["refund"])
    agent = Agent(Model(), tools=[refund], permissions=asking, approver=approve)
    runner.bind_agent("worker", agent, None, "worker")
    say((await runner.run_until_done("Go", tasks=["a"], run_id="job")).error)


async def hang(store):
    """Stay in a call, with nothing to write."""
    await report_end(stored_runner(store, Script(lambda _: say("owner") or anyio.sleep_forever())))


async def start_ten(store):
    """Fork ten processes, which then use a store that has never been used, all at once."""
    together = multiprocessing.get_context("fork").Barrier(10)

    def start():
        together.wait()
        result = anyio.run(lambda: stored_runner(store).run_until_done("Go", tasks=["a"]))
        os.write(1, f"{result.stop_reason}\n".encode())

    for _ in range(10):
        if not os.fork():
            # This thread is inside the parent's event loop.
            (thread := threading.Thread(target=start)).start()
            thread.join()
            os._exit(0)


async def watch(store):
    say("ready")
    while True:
        await store.runs()


if __name__ == "__main__":
    part, path, *arguments = sys.argv[1:]
    if path.startswith("postgresql:"):
        from teamrunner import PostgresStore

        anyio.run(globals()[part], PostgresStore(path, lease_seconds=1), *arguments)
    else:
        anyio.run(globals()[part], SQLiteStore(path), *arguments)
