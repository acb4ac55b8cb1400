"""What this process holds, as Linux and Python report it, and whether that has grown."""

import gc
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic_core import from_json

# The allocator gives memory back in large pieces, so RSS moves a little without any leak.
RSS_GROWTH = 1.05
# An open connection is about 80 objects, and a fault closes or replaces one.
OBJECTS_A_SOCKET = 120
# With a store, readings on asyncio rise and fall by about 1,100.
# trio prunes its spent deadlines, of five objects each, only once it has a thousand.
SPARE_OBJECTS = {"asyncio": 1_000, "trio": 7_000}


@dataclass(frozen=True, slots=True)
class Reading:
    mb: float
    # Python's allocated blocks. Unlike the collector's list, they include strings and numbers.
    objects: int
    sockets: int
    # Descriptors that are not sockets.
    files: int
    threads: int


def read() -> Reading:
    # This cache keeps up to 4,096 names alive, and fills slowly.
    sys._clear_type_cache()
    # pydantic's cache of 16,384 strings takes in each run's id. It cannot be emptied, so fill it.
    for start in range(0, 200_000, 1_000):
        from_json(json.dumps([f"filler {n}" for n in range(start, start + 1_000)]))
    gc.collect()
    objects, targets = sys.getallocatedblocks(), []
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/self/fd/{name}"))
    sockets = sum(target.startswith("socket:") for target in targets)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Reading(
        mb=round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, 1),
        objects=objects,
        sockets=sockets,
        files=len(targets) - sockets,
        threads=len(os.listdir("/proc/self/task")),
    )


def highest(readings: Sequence[Reading]) -> Reading:
    return Reading(*map(max, zip(*(asdict(each).values() for each in readings), strict=True)))


def growth(
    first: Reading, later: Sequence[Reading], backend: str, *, sockets: int, threads: int
) -> list[str]:
    """Name each gauge that rose from `first`. Pools may fill up to `sockets` and `threads`."""
    found = {}
    for reading in later:
        opened = max(reading.sockets - first.sockets, 0)
        limits = {
            "mb": round(first.mb * RSS_GROWTH, 1),
            "objects": first.objects + SPARE_OBJECTS[backend] + opened * OBJECTS_A_SOCKET,
            "sockets": sockets,
            "files": first.files,
            "threads": threads,
        }
        for name, limit in limits.items():
            if (value := getattr(reading, name)) > limit:
                found[name] = f"{name} went from {getattr(first, name)} to {value}, past {limit}"
    return list(found.values())
