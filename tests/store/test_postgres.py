"""What `PostgresStore` adds to the protocol, against a real server and real faults."""

import gc
import json
import math
import select
import signal
import socket
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress

import anyio
import psycopg
import pytest

from teamrunner import (
    PostgresStore,
    RunBusyError,
    StoreError,
    TeamConfigError,
    current_call,
)
from teamrunner.store import connections, journal, postgres
from teamrunner.store.blobs import blob_key, get_blob, put_blob
from tests.store.recording import keep, note, notice, post, recorded, stored_runner
from tests.support.docs_runner import run_python
from tests.support.manual import ROOT
from tests.support.postgres import PASSWORD, Server, execute, free_port
from tests.support.stored_fields import only_like
from tests.support.teams import Script

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
LAPSED = "lease_until = now() - interval '1 hour'"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store(postgres_dsn):
    return PostgresStore(postgres_dsn)


async def sql(dsn, statement):
    return await anyio.to_thread.run_sync(execute, dsn, statement)


async def end_leases(dsn):
    await sql(dsn, f"UPDATE teamrunner_runs SET {LAPSED} WHERE owner IS NOT NULL")


async def sessions(dsn):
    query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    return (await sql(dsn, f"{query} AND application_name = 'teamrunner'"))[0][0]


def test_the_manuals_example_runs_on_postgres(postgres_dsn, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", postgres_dsn)
    run_python(ROOT / "docs" / "stores.md")
    assert anyio.run(PostgresStore(postgres_dsn).result, "job-42").success


# Addresses


def all_that_is_shown(error):
    """Return a traceback as a reporter of errors would, with the fields of the store's frames."""
    shown = traceback.TracebackException.from_exception(error, capture_locals=True)
    frames = [frame for frame in shown.stack if "/tests/" not in frame.filename]
    assert error.__context__ is None
    return f"{error} {[frame.locals for frame in frames if frame.name != '__init__']}"


@pytest.mark.parametrize(
    "dsn",
    [
        *("", None, b"postgresql://", "runs.db", "postgresql+psycopg://app:s3cret@localhost/db"),
        *(f"postgresql://app:{odd}s3cret@localhost/db" for odd in ("a@", "a/", "1/", "%zz", "\0")),
        *("postgresql://app:s3cret", "password=a s3cret", "postgresql://app:\ud800s3cret@/db"),
    ],
)
def test_a_malformed_address_is_refused_and_not_quoted(dsn):
    with pytest.raises(TeamConfigError, match="a Postgres address looks like") as caught:
        PostgresStore(dsn)
    assert "s3cret" not in "".join(traceback.format_exception_only(caught.value))
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("dsn", "address"),
    [
        ("postgres://app:s3%40cret@localhost:6432/runs", "postgresql://app@localhost:6432/runs"),
        ("host=/run/db dbname='a b' password=s3cret", "postgresql:///a%20b?host=/run/db"),
        ("postgresql://[::1]/db?password=s3&sslpassword=s3", "postgresql:///db?host=%3A%3A1"),
    ],
)
def test_the_address_names_the_same_database_without_the_password(dsn, address):
    store = PostgresStore(dsn)
    assert (store.address, repr(store)) == (address, f"PostgresStore({address!r})")
    assert PostgresStore(address).address == address


@pytest.mark.parametrize("seconds", [0.5, 10**6, float("nan"), None, True, "30"])
def test_a_lease_must_be_a_fair_number_of_seconds(seconds):
    with pytest.raises(TeamConfigError, match="lease_seconds must be from 1 to 86,400"):
        PostgresStore("postgresql://localhost/db", lease_seconds=seconds)


async def test_a_wrong_port_password_or_database_is_said_at_the_first_try(
    postgres_server, monkeypatch
):
    monkeypatch.setattr(anyio, "sleep", None)
    dsn = postgres_server.dsn()
    for why, wrong in {
        "Connection refused": dsn.replace(f":{postgres_server.port}", f":{free_port()}"),
        "password authentication failed": dsn.replace(PASSWORD, f"{PASSWORD}2"),
        'database "nowhere" does not exist': postgres_server.dsn("nowhere"),
    }.items():
        store = PostgresStore(wrong)
        for use in (store.runs(), stored_runner(store).run_until_done("Go", tasks=["a"])):
            with pytest.raises(StoreError, match=why) as caught:
                await use
            assert PASSWORD not in all_that_is_shown(caught.value)


# The tables


@pytest.mark.parametrize("through", ["postgres", "pgbouncer"])
def test_ten_processes_that_start_at_once_make_the_tables_once(request, through, spawn):
    starter = spawn("start_ten", dsn=(dsn := request.getfixturevalue(f"{through}_dsn")))
    assert starter.stdout.read().split() == ["done"] * 10
    assert execute(dsn, "SELECT * FROM teamrunner_format") == [(1,)]
    assert execute(dsn, "SELECT count(*) FROM teamrunner_runs") == [(10,)]


async def test_tables_of_version_1_are_read_and_resumed(store, postgres_dsn):
    await sql(postgres_dsn, await anyio.Path(ROOT, "tests/data/postgres-1/tables.sql").read_text())
    (inner,) = await store.runs(parent="ended", status="ended")
    assert (await store.result(inner.run_id)).success
    (run,) = await store.runs(metadata={"ü": [1]}, status="interrupted")
    assert await get_blob(store.blobs(run.run_id), blob_key(b"\x89PNG")) == b"\x89PNG"
    for run_id, body in await sql(
        postgres_dsn, "SELECT run_id, body FROM teamrunner_batches ORDER BY number"
    ):
        read = {e.seq: json.loads(e.to_json()) for e in await store.events(run_id.decode())}
        stored = [*map(json.loads, body.splitlines())]
        assert only_like(stored, [read[event["seq"]] for event in stored]) == stored

    worker = Script(lambda _: current_call().ask("Which colour?"))
    result = await stored_runner(store, worker).resume("asked")
    assert (result.output, len(worker.calls)) == ("sanded\0\n\nblue", 1)
    assert "Use a brush" in [getattr(event, "text", "") for event in await store.events("asked")]
    account = await store.account("acme")
    assert (account.budget.max_calls, account.spent.calls > 1) == (100, True)
    await store.delete("ended", "asked")
    assert await store.runs() == []


async def test_newer_tables_are_refused(store, postgres_dsn):
    await store.runs()
    await sql(postgres_dsn, "UPDATE teamrunner_format SET version = 2")
    with pytest.raises(StoreError, match=r"format 2.*upgrade teamrunner"):
        await keep(PostgresStore(postgres_dsn), [])


async def test_a_role_that_may_not_create_tables_works_once_they_are_there(store, postgres_dsn):
    role = postgres_dsn.rpartition("/")[2]
    await sql(postgres_dsn, f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    await sql(postgres_dsn, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    humble = PostgresStore(postgres_dsn.replace("//app:", f"//{role}:"))
    with pytest.raises(StoreError, match="needs a role that may create tables"):
        await humble.runs()
    await store.runs()
    rights = "SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public"
    await sql(postgres_dsn, f"GRANT {rights} TO {role}")
    assert (await stored_runner(humble).run_until_done("Go", tasks=["a"], run_id="job")).success
    await humble.delete("job")


async def test_a_missing_batch_is_found(store, postgres_dsn):
    await keep(store, (await recorded())[0])
    await sql(postgres_dsn, "DELETE FROM teamrunner_batches WHERE number = 2")
    with pytest.raises(StoreError, match="is damaged"):
        await store.events("job")


async def test_no_row_is_left_of_runs_that_were_deleted_or_never_started(store, postgres_dsn):
    await keep(store, (await recorded())[0])
    await post(store)
    async with store.take("left"):
        await put_blob(store.blobs("left"), b"a secret")
    await sql(postgres_dsn, "INSERT INTO teamrunner_runs VALUES ('died', 1, now())")
    await store.delete("job")
    for table in ("runs", "batches", "inbox", "blobs"):
        assert await sql(postgres_dsn, f"SELECT 1 FROM teamrunner_{table}") == []


async def test_batches_too_large_for_one_statement_keep_their_order(store, monkeypatch):
    monkeypatch.setattr(journal, "_FULL_BATCH_BYTES", 0)
    events = [(await recorded())[0][0], *map(notice, range(2, 212))]
    async with store.take("job") as owned:
        for event in events:
            owned.append([event])
    assert await store.events("job") == events


# Connections


async def test_many_runs_share_six_connections_which_go_with_the_store(postgres_dsn):
    store, (started, *_) = PostgresStore(postgres_dsn), (await recorded())[0]

    async def take(store, taken, run_id):
        (owned := await taken.enter_async_context(store.take(run_id))).append([started])
        await owned.flush()
        await store.info(run_id)

    async with AsyncExitStack() as taken, anyio.create_task_group() as group:
        for n in range(100):
            group.start_soon(take, store, taken, f"run-{n}")
    assert 1 <= await sessions(postgres_dsn) <= 6
    await anyio.to_thread.run_sync(store._backend.writer.join)
    idle = [connection for _, connection in store._database._idle]
    del store, taken, group
    # A thread lets go of its last job a moment after that has returned.
    with anyio.fail_after(30):
        while not all(connection.closed for connection in idle):
            await anyio.to_thread.run_sync(gc.collect)


def test_one_store_serves_several_event_loops_at_once_and_in_turn(store):
    def run(backend):
        runner = stored_runner(store)
        return anyio.run(lambda: runner.run_until_done("Go", tasks=["a"]), backend=backend).success

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(run, ["asyncio", "trio"] * 3))
    assert len(anyio.run(store.runs)) == 6


class Relay:
    """Stands before the server, and drops a connection in place of the reply to a statement.

    A connection that sends any text of `hung` passes nothing on, and closes once that is gone.
    """

    def __init__(self, server):
        self.listener, self.target = socket.create_server(("127.0.0.1", 0)), server.port
        self.doomed, self.meanwhile, self.hung, self.hangs = [], lambda: None, [], 0
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self.relay, args=self.listener.accept(), daemon=True
                ).start()

    def relay(self, client, _):
        with (
            client,
            socket.create_connection(("127.0.0.1", self.target)) as server,
            suppress(OSError),
        ):
            while data := (source := select.select([client, server], [], [])[0][0]).recv(2**20):
                if source is client and any(text.encode() in data for text in self.hung):
                    self.hangs += 1
                    while any(text.encode() in data for text in self.hung):
                        if select.select([client], [], [], 0.05)[0] and not client.recv(2**20):
                            break
                    return
                (client if source is server else server).sendall(data)
                if source is client and self.doomed and self.doomed[0].encode() in data:
                    reply = b""
                    # The server says that it is ready again only after the commit.
                    while not reply.endswith(b"Z\0\0\0\5I"):
                        if not (more := server.recv(2**20)):
                            return
                        reply += more
                    self.doomed.pop(0)
                    self.meanwhile()
                    return


@pytest.fixture
def relayed(postgres_server, postgres_dsn):
    relay = Relay(postgres_server)
    with relay.listener as listener:
        port = listener.getsockname()[1]
        yield relay, PostgresStore(postgres_dsn.replace(f":{relay.target}/", f":{port}/"))
        relay.hung.clear()
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


async def test_a_commit_whose_acknowledgement_is_lost_counts_once(relayed):
    (relay, store), (events, _) = relayed, await recorded()
    relay.doomed += ["DO UPDATE SET owner", "WITH moved", "WITH moved", "SET owner = NULL"]
    await keep(store, events)
    relay.doomed += ["WITH counted"] * 2
    await post(store, "job", "once")
    assert await store.add_message("job", note("keyed"), "key")
    assert [each.message.text for each in await store.unread("job")] == ["once", "keyed"]
    assert await store.events("job") == events
    relay.doomed += ["WITH named"]
    await store.delete("job")
    assert (await store.runs(), relay.doomed) == ([], [])


async def test_a_write_to_an_account_knows_its_fate_though_others_followed(relayed, postgres_dsn):
    (relay, store), other = relayed, PostgresStore(postgres_dsn)
    versions = iter([1, 3, 4])
    relay.meanwhile = lambda: anyio.run(other.write_account, "a", b"theirs", next(versions))
    relay.doomed += ["teamrunner_accounts VALUES", "UPDATE teamrunner_accounts"]
    assert [await store.write_account("a", b"ours", version) for version in (0, 2)] == [True] * 2
    relay.doomed += ["UPDATE teamrunner_accounts"]
    assert not await store.write_account("a", b"stale", 3)
    assert (await store.read_account("a"), relay.doomed) == ((5, b"theirs"), [])


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await anyio.sleep(0.01)


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(connections, "_SLOW_SECONDS", 0.05)
    monkeypatch.setattr(postgres, "_SHUTDOWN_SECONDS", 0)


async def test_a_statement_that_hangs_is_made_again_on_another_connection(
    relayed, hasty, monkeypatch
):
    relay, store = relayed
    await store.runs()
    monkeypatch.setattr(connections, "_HUNG_SECONDS", 0.2)
    relay.hung += ["WITH moved"]
    async with anyio.create_task_group() as group:
        group.start_soon(keep, store, events := (await recorded())[0])
        await until(lambda: relay.hangs > 1)
        monkeypatch.undo()
        relay.hung.clear()
    assert await store.events("job") == events


async def test_a_write_that_takes_long_holds_up_no_lease_and_no_message(relayed, postgres_dsn):
    (relay, store), (started, *_) = relayed, (await recorded())[0]
    store._backend.lease_seconds = 1.0
    async with store.take("job") as busy, store.take("idle") as idle:
        idle.append([started])
        await idle.flush()
        relay.hung += ["WITH moved"]
        busy.append([started])
        await until(lambda: relay.hangs)
        await end_leases(postgres_dsn)
        await post(store, "idle")
        # Only an owner with a lease hears of a message.
        assert (await idle.receive()).number == relay.hangs == 1
        relay.hung.clear()


async def test_a_row_that_is_locked_costs_no_other_run_its_lease(postgres_dsn):
    store = PostgresStore(postgres_dsn, lease_seconds=1)
    async with store.take("locked") as locked, store.take("free"):
        with psycopg.connect(postgres_dsn) as other:
            other.execute("SELECT FROM teamrunner_runs WHERE run_id = 'locked' FOR UPDATE")
            query = "SELECT lease_until FROM teamrunner_runs WHERE run_id = 'free'"
            first = await sql(postgres_dsn, query)
            while await sql(postgres_dsn, query) == first:  # noqa: ASYNC110
                await anyio.sleep(0.05)
        await locked.flush()


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("fault", ["hung", "gone"])
async def test_a_shutdown_does_not_wait_out_an_outage(relayed, hasty, monkeypatch, fault):
    """Some runs are at work, some are storing their end, and others are starting or reading."""
    (relay, store), working, failed = relayed, [], anyio.Event()
    monkeypatch.setattr(connections, "OUTAGE_SECONDS", math.inf)
    monkeypatch.setattr(connections, "_HUNG_SECONDS", math.inf)

    async def work(prompt):
        working.append(ends := len(working) % 2)
        await (failed.wait() if ends else anyio.sleep_forever())
        return "done"

    async def run():
        await stored_runner(store, work).run_until_done("Go", tasks=["a"])

    async with anyio.create_task_group() as group:
        for _ in range(20):
            group.start_soon(run)
        await until(lambda: len(working) == 20)
        if fault == "gone":
            relay.listener.shutdown(socket.SHUT_RDWR)
            relay.meanwhile = lambda: relay.doomed.append("")
            relay.doomed += [""] * 6
        else:
            relay.hung += ["teamrunner_"]
        await until(lambda: store._database.trouble_seconds)
        failed.set()
        for other in (run, store.runs) * 10:
            group.start_soon(other)
        await anyio.wait_all_tasks_blocked()
        group.cancel_scope.cancel()
    assert store._backend.owners == {}


async def test_a_lease_that_ran_out_in_an_outage_ends_no_follower_and_is_not_taken(
    relayed, postgres_dsn, monkeypatch
):
    (relay, replica), (started, *_) = relayed, (await recorded())[0]
    await replica.runs()
    async with PostgresStore(postgres_dsn, lease_seconds=86_400).take("job") as owner:
        owner.append([started])
        await owner.flush()
        relay.doomed += ["LEFT JOIN LATERAL"]
        relay.meanwhile = lambda: execute(
            postgres_dsn, "UPDATE teamrunner_runs SET lease_until = now()"
        )
        monkeypatch.setattr(connections, "_CALM_SECONDS", 60)
        assert (await replica.read("job")).owned
        assert await replica.runs(status="interrupted") == []
        with pytest.raises(RunBusyError):
            await keep(replica, [])
        monkeypatch.setattr(connections, "_CALM_SECONDS", 0)
        assert not (await replica.read("job")).owned


@pytest.fixture
def own_server(postgres_server):
    with Server() as server:
        yield server


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_run_outlasts_a_crash_of_the_database_and_its_own_lease(own_server):
    store, calls = PostgresStore(own_server.dsn()), []

    def recover():
        own_server.start()
        execute(own_server.dsn(), "UPDATE teamrunner_runs SET lease_until = now()")

    async def work(prompt):
        calls.append(id_ := current_call().task.id)
        if len(calls) == 2:
            await anyio.to_thread.run_sync(own_server.stop)
            group.start_soon(anyio.to_thread.run_sync, recover)
        return id_

    async with anyio.create_task_group() as group:
        result = await stored_runner(store, work).run_until_done("Go", tasks=[*"abc"], run_id="job")
    assert (result.success, len(calls), await store.result("job")) == (True, 3, result)
    seqs = [event.seq for event in await store.events("job")]
    assert seqs == list(range(1, len(seqs) + 1))


async def test_a_database_that_stays_away_stops_the_run_with_its_work(own_server, monkeypatch):
    async def last_answer(prompt):
        monkeypatch.setattr(connections, "OUTAGE_SECONDS", 0)
        await anyio.to_thread.run_sync(own_server.stop)
        return "paid for"

    runner = stored_runner(PostgresStore(own_server.dsn()), worker := Script(last_answer))
    result = await runner.run_until_done("Go", tasks=["a", "b"])
    assert (result.stop_reason, result.output, len(worker.calls)) == ("error", "paid for", 1)
    assert "cannot use the journal postgresql://app@127.0.0.1" in result.error


# Leases


async def test_an_owner_whose_run_was_taken_writes_nothing_and_harms_no_other(store, postgres_dsn):
    (started, *_), _ = await recorded()
    heir = PostgresStore(postgres_dsn)
    async with AsyncExitStack() as later:
        async with store.take("job") as old, store.take("bystander") as bystander:
            old.append([started])
            await old.flush()
            with pytest.raises(RunBusyError):
                await keep(heir, [])
            await end_leases(postgres_dsn)
            assert [run.run_id for run in await heir.runs(status="interrupted")] == ["job"]
            new = await later.enter_async_context(heir.take("job"))
            old.append([notice(2, "old")])
            bystander.append([started])
            for write in (old.flush(), put_blob(store.blobs("job"), b"old"), store.remove(["job"])):
                with pytest.raises((StoreError, RunBusyError), match=r"took it|is running"):
                    await write
        assert (await store.info("job")).status == "running"
        new.append([notice(2, "new")])
    assert await store.events("job") == [started, notice(2, "new")]
    assert await store.events("bystander") == [started]


async def test_an_idle_owner_renews_its_lease(postgres_dsn):
    async with PostgresStore(postgres_dsn, lease_seconds=1).take("job"):
        query = "SELECT lease_until FROM teamrunner_runs"
        first = await sql(postgres_dsn, query)
        while await sql(postgres_dsn, query) == first:  # noqa: ASYNC110
            await anyio.sleep(0.05)


@pytest.mark.parametrize("part", ["work_on", "use_a_tool", "hang"])
async def test_a_frozen_owner_loses_its_run_and_starts_nothing(store, postgres_dsn, spawn, part):
    owner = spawn(part, dsn=postgres_dsn)
    assert owner.stdout.readline() == "owner\n"
    owner.send_signal(signal.SIGSTOP)
    # It ends when the lease does.
    stored = [event async for event in store.follow("job")]
    async with store.take("job"):
        print(file=owner.stdin, flush=True)
        owner.send_signal(signal.SIGCONT)
        (said,) = owner.stdout.read().splitlines()
    assert said.endswith("its lease ran out, and another owner took it")
    assert await store.events("job") == stored


async def test_an_owner_that_is_unsure_of_its_lease_asks_before_it_acts(
    store, postgres_dsn, monkeypatch
):
    async with store.take("kept") as kept, store.take("lost") as lost:
        await end_leases(postgres_dsn)
        async with PostgresStore(postgres_dsn).take("lost"):
            # As after a laptop's sleep, in which the monotonic clock stands still.
            monkeypatch.setattr(journal.time, "time", lambda now=journal.time.time: now() + 60)
            with pytest.raises(StoreError, match="another owner took it"):
                await lost.flush()
            await kept.flush()
        with pytest.raises(RunBusyError):
            await keep(PostgresStore(postgres_dsn), [], "kept")
