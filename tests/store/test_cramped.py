"""A journal on a disk that is full, or that cannot be written."""

import os
import shutil
from types import SimpleNamespace

import pytest

from teamrunner import FatalError
from tests.store.recording import files_of, keep, recorded, stored_runner
from tests.support.teams import Script

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_a_retry_on_a_disk_that_is_still_full_pays_for_nothing(store, monkeypatch):
    runner = stored_runner(store, worker := Script("one", "two", FatalError("no"), "three"))
    await runner.run_until_done("Go", tasks=["a"], run_id="finished")
    await runner.run_until_done("Go", tasks=["b", "c"], run_id="job")
    disk = SimpleNamespace(total=10**9, free=4_096)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)

    result = await runner.resume("job")
    assert (result.stop_reason, result.output, len(worker.calls)) == ("error", "two", 3)
    assert "has only 4,096 bytes to grow by; see that its disk has room" in result.error
    assert (await runner.resume("finished")).output == "one"
    disk.total = disk.free = 0
    assert (await runner.resume("job")).output == "two\n\nthree"


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
async def test_runs_can_be_read_when_no_file_can_grow(store, spawn):
    events, _ = await recorded()
    await keep(store, events[:3])
    assert spawn("read", "no room").stdout.read() == "interrupted 3\n"
    await keep(store, events[3:])
    assert await store.events("job") == events


@pytest.mark.parametrize("killed", [False, True])
async def test_runs_can_be_read_on_a_read_only_disk(store, spawn, require, killed):
    require(shutil.which("bwrap"), "bubblewrap")
    if killed:
        owner = spawn("hold", "job")
        print(file=owner.stdin, flush=True)
        assert [owner.stdout.readline() for _ in range(2)] == ["ready\n", "owner\n"]
        owner.kill()
        owner.wait()
    else:
        await keep(store, (await recorded())[0][:3])
    before = files_of(store)
    reader = spawn("read", under=["bwrap", "--ro-bind", "/", "/", "--dev", "/dev"])
    assert (reader.stdout.read(), files_of(store)) == ("interrupted 3\n", before)
