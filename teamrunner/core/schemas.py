"""The JSON schemas that hold a model to a plan or a verdict."""

from collections.abc import Collection, Sequence
from typing import Any

from teamrunner.core.roster import MemberInfo


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


# Held to strings, a small model that wants to write a number writes "{0}".
_ID = {"anyOf": [{"type": "integer"}, {"type": "string"}]}

# Keys are generated in this order, so the reasons come before the decision.
VERDICT = _object(feedback={"type": "string"}, approved={"type": "boolean"})


def workers_differ(workers: Collection[MemberInfo]) -> bool:
    """Say whether naming a worker can help. Among equals it only keeps the others idle."""
    return len({(worker.description, worker.tools) for worker in workers}) > 1


def checks_are_of_use(workers: Collection[MemberInfo]) -> bool:
    """Say whether any task that the lead can write may have a `check`."""
    return any(worker.runs_commands for worker in workers)


def plan(
    workers: Collection[MemberInfo],
    room: int,
    flags: Sequence[str] = (),
    failed: Sequence[str] = (),
) -> dict[str, Any]:
    """Describe a plan of at most `room` tasks with these `flags`, for any tasks that `failed`."""
    fields: dict[str, Any] = {
        "id": _ID,
        "description": {"type": "string"},
        "depends_on": {"type": "array", "items": _ID},
        **{flag: {"type": "boolean"} for flag in flags},
    }
    if workers_differ(workers):
        fields["assignee"] = {"type": "string", "enum": [worker.id for worker in workers]}
    if checks_are_of_use(workers):
        fields["check"] = {"type": ["string", "null"]}
    if failed:
        fields["replaces"] = {"type": "array", "items": {"type": "string", "enum": list(failed)}}
    return _object(tasks={"type": "array", "items": _object(**fields), "maxItems": room})
