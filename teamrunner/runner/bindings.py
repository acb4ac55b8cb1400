"""Tying members to their executors."""

import inspect
from dataclasses import dataclass
from pathlib import Path

from teamrunner.calls.executor import BuiltinExecutor, Execute, Resources
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.roster import Seat, TeamMember
from teamrunner.core.text import quote

Binding = BuiltinExecutor | Execute


@dataclass(frozen=True, slots=True)
class OpenBinding:
    """A member and its executor, ready for one run."""

    seat: Seat
    execute: Execute
    workspace: Path | None
    counts_its_calls: bool


def binding_for(member_id: str, executor: object) -> Binding:
    """Return what to call for the member, or raise `TeamConfigError` if it cannot be awaited."""
    if isinstance(executor, BuiltinExecutor):
        return executor
    subject = f"the executor for {quote(member_id)}"
    if isinstance(executor, type):
        raise TeamConfigError(f"{subject} is the class {executor.__name__}; pass an instance of it")
    execute = getattr(executor, "execute", executor)
    if not callable(execute):
        raise TeamConfigError(
            f"{subject} must be an async function or have `async def execute(self, prompt)`, "
            f"and a {type(executor).__name__} is neither"
        )
    if _is_sync(execute):
        raise TeamConfigError(
            f"{subject} is not async; define it with `async def`, "
            "and run blocking code in it through anyio.to_thread.run_sync"
        )
    found: Execute = execute
    return found


def _is_sync(function: object) -> bool:
    # A lambda cannot be declared async, so it is taken on trust.
    return (
        inspect.isroutine(function)
        and getattr(function, "__name__", "") != "<lambda>"
        and not inspect.iscoroutinefunction(function)
        and not inspect.iscoroutinefunction(inspect.unwrap(function))
    )


async def open_binding(member: TeamMember, binding: Binding, resources: Resources) -> OpenBinding:
    place = (member.id, member.role, member.concurrency, member.description, member.timeout)
    if not isinstance(binding, BuiltinExecutor):
        return OpenBinding(Seat(*place), binding, None, counts_its_calls=False)
    opened = await binding._open(resources)
    seat = Seat(*place, opened.tools, own_workspace=binding._own_workspace)
    return OpenBinding(seat, opened.execute, binding.workspace, counts_its_calls=True)
