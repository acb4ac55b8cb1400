"""T(N): a goal of N tasks for 4 workers, each of which reads 8 parts of 2 kB with a tool."""

import re

WORKERS = 4
STEPS = 8
PART_BYTES = 2_000
# What a peer's agents are told. Ours keep their built-in prompts.
WORKER = "Write the item that you are given."
MANAGER = "Have your workers write the items."
NAMES = [f"worker-{number}" for number in range(1, WORKERS + 1)]

GOAL = re.compile(r"Write (\d+) items\.")
TASK = re.compile(r"Write item (\d+)\.")


def goal(tasks: int) -> str:
    return f"Write {tasks} items."


def task(item: int) -> str:
    return f"Write item {item}."


def read_part(item: int, part: int, why: str) -> str:
    """Read one part of an item's sources, and say why you need it."""
    return (f"Part {part} of item {item} says so. " * PART_BYTES)[: PART_BYTES - 1] + "."
