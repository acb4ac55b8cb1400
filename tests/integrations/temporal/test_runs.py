import asyncio
from datetime import timedelta

import anyio
import pytest
from pydantic import BaseModel
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    FatalError,
    GitWorktrees,
    InPlace,
    Permissions,
    TeamConfigError,
    TeamRunner,
    TeamRunnerError,
    UnknownRunError,
    Verdict,
    current_call,
)
from teamrunner.integrations.temporal import TeamClient, activities, messages, team_worker, workflow
from teamrunner.integrations.temporal.payloads import ByReference
from teamrunner.testing import ScriptedModel
from tests.support.agent_runs import agent_for, runner_for
from tests.support.model_calls import KEY
from tests.support.model_server import Failure, ModelServer
from tests.support.teams import Script, echo, ids, plan, runner_of, task

pytestmark = pytest.mark.anyio


class Gate:
    """A worker that holds the task "slow" until it is let go."""

    def __init__(self):
        self.reached, self.open, self.cancelled = anyio.Event(), anyio.Event(), anyio.Event()
        self.asked = []

    async def execute(self, prompt):
        call = current_call()
        self.asked.append(call.task.id)
        if call.task.id == "slow":
            call.report_usage(input_tokens=7)
            self.reached.set()
            try:
                await self.open.wait()
            except asyncio.CancelledError:
                self.cancelled.set()
                raise
        return await echo(prompt)


QUICK_THEN_SLOW = [task("quick"), task("slow", "quick")]


async def test_one_run_id_is_one_run(site):
    gate = Gate()
    options = {"tasks": QUICK_THEN_SLOW, "run_id": site.queue}
    async with site.worker(runner_of(gate)):
        await asyncio.gather(*(site.client.start("The goal", **options) for _ in range(3)))
        await gate.reached.wait()
        with pytest.raises(TeamConfigError, match='has another goal, "The goal"'):
            await site.client.start("Another", **options)
        with pytest.raises(TeamConfigError, match="did not begin with these tasks"):
            await site.client.start("The goal", tasks=["other"], run_id=site.queue)
        gate.open.set()
        first = await site.client.run_until_done("The goal", **options)
    assert await site.client.run_until_done("The goal", **options) == first
    assert (first.success, gate.asked) == (True, ["quick", "slow"])
    with pytest.raises(TeamConfigError, match="has another goal"):
        await site.client.start("Another", **options)
    with pytest.raises(TeamConfigError, match="belongs to the task queue"):
        await TeamClient(site.temporal, "other", payloads=site.payloads).start("Hi", **options)


async def test_a_cancelled_run_keeps_its_work_and_goes_on_later(site):
    gate, client = Gate(), site.client
    async with site.worker(runner_of(gate), max_cached_workflows=0):
        run_id = await client.start("The goal", tasks=QUICK_THEN_SLOW)
        await gate.reached.wait()
        board = await client.task_board(run_id)
        assert [(t.status, t.result) for t in board] == [
            ("done", "did quick"),
            ("in-progress", None),
        ]

        await client.cancel(run_id)
        result = await client.result(run_id)
        assert gate.cancelled.is_set()
        assert (result.stop_reason, ids(result.done_tasks)) == ("cancelled", ["quick"])
        assert (result.unfinished_tasks[0].attempts, result.usage.input_tokens) == (0, 7)

        gate.open.set()
        result = await client.run_until_done("The goal", run_id=run_id)
    assert (result.success, result.rounds, result.usage.input_tokens) == (True, 1, 14)
    assert gate.asked == ["quick", "slow", "slow"]
    assert (await client.task_board(run_id)).stats()["done"] == 2
    await client.cancel(run_id)
    assert await client.run_until_done("The goal", tasks=QUICK_THEN_SLOW, run_id=run_id) == result
    with pytest.raises(TeamConfigError, match="did not begin with these tasks"):
        await client.start("The goal", tasks=QUICK_THEN_SLOW[:1], run_id=run_id)


async def test_a_run_that_is_cancelled_before_any_worker_is_there_makes_no_call(site):
    worker = Script("done")
    run_id = await site.client.start("The goal", tasks=["a"])
    await site.client.cancel(run_id)
    async with site.worker(runner_of(worker)):
        result = await site.client.result(run_id)
    assert (result.stop_reason, worker.calls) == ("cancelled", [])


async def test_a_later_clients_run_is_refused_before_any_call(site, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(messages, "VERSION", 2)
        run_id = await site.client.start("The goal", tasks=["a"])
    async with site.worker(runner_of(worker := Script("done"))):
        with pytest.raises(TeamConfigError, match="upgrade the workers first"):
            await site.client.result(run_id)
    assert worker.calls == []


async def test_a_run_out_of_time_stops_its_calls(site):
    result = await site.run(runner_of(Gate()), tasks=[task("slow")], budget=Budget(max_seconds=0.3))
    assert (result.stop_reason, result.rounds) == ("timeout", 0)


async def test_a_worker_that_shuts_down_hands_its_calls_on(site):
    gate = Gate()
    async with site.worker(runner_of(gate), graceful_shutdown_timeout=timedelta()):
        run_id = await site.client.start("The goal", tasks=QUICK_THEN_SLOW)
        await gate.reached.wait()
    gate.open.set()
    async with site.worker(runner_of(gate)):
        result = await site.client.result(run_id)
    assert (result.success, result.rounds, result.usage.input_tokens) == (True, 1, 14)


async def test_a_worker_without_the_runs_checks_does_not_pass_work(site):
    async def strict(task, workspace):
        return Verdict(True)

    gate = Gate()
    runner = TeamRunner(runner_of().team, checks=[strict])
    runner.bind_session("worker", gate)
    async with site.worker(runner, graceful_shutdown_timeout=timedelta()):
        run_id = await site.client.start("The goal", tasks=QUICK_THEN_SLOW)
        await gate.reached.wait()
    async with site.worker(runner_of()):
        result = await site.client.result(run_id)
        assert (result.stop_reason, ids(result.done_tasks)) == ("error", ["quick"])
        assert 'its checks were "strict", not none' in result.error
        with pytest.raises(TeamConfigError, match="does not fit"):
            await site.client.run_until_done("The goal", run_id=run_id)
    gate.open.set()
    async with site.worker(runner):
        assert (await site.client.run_until_done("The goal", run_id=run_id)).success
    assert gate.asked.count("quick") == 1


async def test_a_call_that_silences_every_worker_stops_the_run(site, monkeypatch):
    monkeypatch.setattr(activities, "HEARTBEAT_SECONDS", 3_600)
    monkeypatch.setattr(workflow, "_MAX_LOSSES", 2)
    monkeypatch.setattr(workflow, "_MAX_DRAWS", 0)
    runner = runner_of(Gate())
    async with site.worker(runner, heartbeat_timeout=2, graceful_shutdown_timeout=timedelta()):
        result = await site.client.run_until_done("The goal", tasks=[task("slow")])
    assert result.error == '2 workers went silent during the work call for "slow"'
    assert (result.rounds, result.usage.calls, result.usage.cost_usd) == (0, 2, None)


async def test_a_result_of_five_megabytes_passes_by_reference(site):
    text = "".join(f"{n:>9}\n" for n in range(500_000))
    lengths = []

    async def review(prompt):
        lengths.append(len(current_call().task.result))
        return "APPROVED"

    result = await site.run(runner_of(Script(text), reviewer=review), tasks=["a"])
    assert (result.output == text, lengths) == (True, [5_000_000])
    (history,) = await site.histories(result.run_id)
    assert sum(event.ByteSize() for event in history.events) < 30_000


async def test_no_key_enters_the_history_or_the_store(site):
    with ModelServer([f"I saw {KEY}", Failure(401, f"bad key {KEY}")]) as server:
        result = await site.run(runner_for(agent_for(server)), tasks=["a", "b" * 5_000])
    assert (result.stop_reason, len(result.done_tasks)) == ("error", 1)
    (history,) = await site.histories(result.run_id)
    kept = b"".join(event.SerializeToString() for event in history.events)
    kept += b"".join(file.read_bytes() for file in site.payloads.iterdir())
    assert b"I saw" in kept
    assert KEY.encode() not in kept


class Reversing(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(data=payload.SerializeToString()[::-1]) for payload in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(payload.data[::-1]) for payload in payloads]


class Bucket(dict):
    async def put(self, key, data):
        self[key] = data

    async def get(self, key):
        return self[key]


async def test_a_store_of_ones_own_gets_what_ones_own_codec_wrote(site):
    converter, bucket = DataConverter(payload_codec=Reversing()), Bucket()
    temporal = await Client.connect(site.address, data_converter=converter)
    client = TeamClient(temporal, site.queue, payloads=bucket)
    async with team_worker(runner_of(), temporal, site.queue, payloads=bucket):
        result = await client.run_until_done("The goal", tasks=["secret " * 1_000])
    assert result.output.startswith("did secret")
    assert b"terces" in b"".join(bucket.values())
    assert b"secret" not in b"".join(bucket.values())

    bucket.update(dict.fromkeys(bucket, b"rotten"))
    with pytest.raises(TeamRunnerError, match="is damaged"):
        await client.result(result.run_id)


async def test_a_client_with_another_store_is_refused_before_any_call(site):
    worker = Script("done")
    client = TeamClient(site.temporal, site.queue, payloads=site.folder / "elsewhere")
    async with site.worker(runner_of(worker)):
        with pytest.raises(TeamConfigError, match="give every worker and client the same"):
            await client.run_until_done("The goal", tasks=["a"])
    assert worker.calls == []


async def test_a_store_that_fails_stops_the_run_and_repeats_no_call(site):
    class Full(Bucket):
        async def put(self, key, data):
            if b"x" * 5_000 in data:
                raise OSError("no space")
            self[key] = data

    bucket, worker = Full(), Script("x" * 5_000)
    async with team_worker(runner_of(worker), site.temporal, site.queue, payloads=bucket):
        client = TeamClient(site.temporal, site.queue, payloads=bucket)
        result = await client.run_until_done("The goal", tasks=["a"])
    assert (result.stop_reason, len(worker.calls), result.rounds) == ("error", 1, 0)
    assert "no space" in result.error


async def test_a_refused_run_can_be_started_again(site):
    class Answer(BaseModel):
        text: str

    lead = Script(FatalError("bad key"), '{"tasks": ["a"]}', '{"text": "hi"}')
    runner, options = runner_of(lead=lead), {"run_id": site.queue, "output_type": Answer}
    with pytest.raises(TeamConfigError, match='no output type like "Answer"; pass the same'):
        await site.run(runner, **options)
    async with site.worker(runner, output_types=[Answer], context="a database"):
        with pytest.raises(FatalError, match="bad key"):
            await site.client.run_until_done("The goal", **options)
        result = await site.client.run_until_done("The goal", **options)
    assert (result.parsed(Answer).text, lead.calls[0].context) == ("hi", "a database")


async def test_a_run_that_is_unknown_or_terminated_is_named(site):
    for method in (site.client.result, site.client.task_board, site.client.cancel):
        with pytest.raises(UnknownRunError, match='no run "nope"'):
            await method("nope")
    run_id = await site.client.start("The goal")
    await site.temporal.get_workflow_handle(f"teamrunner/{run_id}").terminate()
    with pytest.raises(TeamRunnerError, match="with no result"):
        await site.client.result(run_id)


async def test_a_worker_refuses_what_cannot_work(site):
    isolated = TeamRunner(runner_of().team, isolation=GitWorktrees(site.folder))
    posted = runner_of()
    posted.task_board.post("a")
    (site.folder / "file").touch()
    for changed, message in [
        ({"runner": isolated}, "worktrees belong to one machine"),
        ({"runner": posted}, "pass them as tasks="),
        ({"runner": runner_of(concurrency=401)}, "adds up to 401"),
        ({"client": site.address}, r"Client\.connect"),
        ({"task_queue": ""}, "task_queue is empty"),
        ({"payloads": None}, "payloads must be a folder"),
        ({"payloads": site.folder / "file"}, "cannot write to the payload store"),
        ({"heartbeat_timeout": 0}, "heartbeat_timeout must be"),
        ({"output_types": [int]}, "subclass of pydantic.BaseModel"),
    ]:
        right = {"client": site.temporal, "task_queue": site.queue, "payloads": site.payloads}
        with pytest.raises(TeamConfigError, match=message):
            async with team_worker(**{"runner": runner_of(), **right, **changed}):
                pass


class SlowStore:
    def __init__(self):
        self.data, self.reads = {}, []

    async def put(self, key, data):
        await anyio.sleep(0.1)
        self.data[key] = data

    async def get(self, key):
        self.reads.append(key)
        await anyio.sleep(0.1)
        return self.data[key]


async def test_many_calls_at_once_finish_on_a_slow_payload_store(site):
    """One step of the workflow cannot store them all before the server gives up on it."""
    store, long = SlowStore(), "x" * 5_000
    runner = runner_of(
        Script(lambda _: current_call().task.id + long), concurrency=70, max_tasks=70
    )
    client = TeamClient(site.temporal, site.queue, payloads=store)
    with anyio.fail_after(120):
        async with team_worker(runner, site.temporal, site.queue, payloads=store):
            result = await client.run_until_done(long, tasks=["a"] * 70)
    assert (result.success, result.usage.calls) == (True, 70)


async def test_a_step_that_is_tried_again_does_not_wait_again_for_what_it_read():
    store, payload = SlowStore(), Payload(data=b"x" * 5_000)
    references = await ByReference(store).encode([payload])
    codec = ByReference(store)
    assert await codec.decode(references) == await codec.decode(references) == [payload]
    assert len(store.reads) == 1


async def test_a_leads_check_that_cannot_start_goes_back_to_it(site, tmp_path):
    (folder := tmp_path / "project").mkdir()
    lead = Script(plan(task("a", check="no-such-program")), plan(task("a", check="true")))
    agent = Agent(ScriptedModel("did it"), permissions=Permissions(allow=["bash"]))
    runner = TeamRunner.with_agent(AgentTeam("team"), agent, folder, isolation=InPlace())
    runner.add_worker("worker")
    runner.team.add_member("lead", "lead")
    runner.bind_session("lead", lead)
    result = await site.run(runner)
    assert (result.success, result.done_tasks[0].check) == (True, "true")
    assert "no-such-program" in lead.prompts[1].rpartition("<reason>")[2]


async def test_the_leads_output_is_reviewed_and_an_error_keeps_no_password(site):
    lead = Script(OSError("postgresql://app:hunter2@db/x"), "draft", "final")
    reviewer = Script("APPROVED", "REJECTED: too short", "APPROVED")
    result = await site.run(runner_of(lead=lead, reviewer=reviewer, synthesize=True), tasks=["a"])
    assert (result.success, result.output, ids(result.done_tasks)) == (True, "final", ["task-1"])
    assert ("app:[redacted]@db" in lead.prompts[1], "too short" in lead.prompts[2]) == (True, True)
