"""One T(TASKS): `python -m benchmarks.samples.teaming MODULE URL TASKS`."""

import asyncio
import gc
import json
import sys
import time
from importlib import import_module

from benchmarks.samples.loopback import loopback_only
from benchmarks.workload import WARM_UP


async def sample(module: str, url: str, tasks: int) -> dict[str, float]:
    run = import_module(f"benchmarks.contestants.{module}").run
    # A program pays once for late imports and caches.
    await run(url + WARM_UP, 1)
    gc.collect()
    cpu, wall = time.process_time(), time.perf_counter()
    await run(url, tasks)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    return {"cpu_ms": cpu / tasks * 1e3, "seconds": wall}


if __name__ == "__main__":
    module, url, tasks = sys.argv[1:]
    with loopback_only():
        taken = asyncio.run(sample(module, url, int(tasks)))
    print(f"\n{json.dumps(taken)}")
