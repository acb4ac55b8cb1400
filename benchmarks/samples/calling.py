"""One W(TASKS, SLOTS) over HTTP: `python -m benchmarks.samples.calling MODULE URL TASKS SLOTS`."""

import asyncio
import gc
import json
import resource
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks.samples.loopback import loopback_only
from benchmarks.workload import WARM_UP, calls_in


async def sample(module: str, url: str, tasks: int, slots: int) -> dict[str, float]:
    run = import_module(f"benchmarks.contestants.{module}").run
    # A program pays once for late imports and caches, so they count as memory but not as time.
    await run(url + WARM_UP, 10, 2)
    gc.collect()
    cpu, wall = time.process_time(), time.perf_counter()
    results = await run(url, tasks, slots)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    mended = sum(result.startswith("MENDED") for result in results)
    if (len(results), mended) != (tasks, tasks // 10):
        raise RuntimeError(f"{module} gave {len(results)} results, {mended} of them mended")
    return {"cpu_ms": cpu / calls_in(tasks) * 1e3, "seconds": wall, "peak_mb": peak_bytes() / 1e6}


def peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts from the peak of the process that started this one.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


if __name__ == "__main__":
    module, url, tasks, slots = sys.argv[1:]
    with loopback_only():
        taken = asyncio.run(sample(module, url, int(tasks), int(slots)))
    print(f"\n{json.dumps(taken)}")
