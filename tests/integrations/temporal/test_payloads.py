"""Long texts, which stay out of the history."""

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter

from teamrunner import TeamConfigError, TeamRunnerError, current_call
from teamrunner.integrations.temporal import TeamClient, team_worker
from teamrunner.integrations.temporal.payloads import BlobCodec, PayloadBlobs
from tests.integrations.temporal.site import Reversing
from tests.support.agent_runs import agent_for, runner_for
from tests.support.model_calls import KEY
from tests.support.model_server import Failure, ModelServer
from tests.support.teams import Script, runner_of

pytestmark = pytest.mark.anyio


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


async def test_a_step_that_is_tried_again_does_not_wait_again_for_what_it_read():
    bucket, payload = Bucket(), Payload(data=b"x" * 5_000)
    codec = BlobCodec(PayloadBlobs(bucket, cache_bytes=10_000))
    references = await codec.encode([payload])
    assert await codec.decode(references) == [payload]
    bucket.clear()
    assert await codec.decode(references) == [payload]
