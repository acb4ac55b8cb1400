"""A call with no run behind it, for testing one tool or executor."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from teamrunner.calls.call import CURRENT, ActiveCall
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.events import Activity, UsageReported
from teamrunner.core.limits import MAX_DESCRIPTION_CHARS, check_count, checked_id, checked_text
from teamrunner.core.roster import MemberInfo, TeamRole
from teamrunner.core.stages import CallRequest, Purpose
from teamrunner.core.tasks import TaskStatus, TeamTask
from teamrunner.core.usage import NO_USAGE, Usage

_PURPOSES = {
    TeamRole.LEAD: Purpose.PLAN,
    TeamRole.WORKER: Purpose.WORK,
    TeamRole.REVIEWER: Purpose.REVIEW,
}


class FakeCall(ActiveCall):
    """What `current_call()` gives inside `fake_call`.

    Attributes:
        usage: All that was reported in the call.
    """

    usage: Usage = NO_USAGE


@contextmanager
def fake_call(
    task: str | TeamTask | None = None,
    *,
    role: TeamRole | str = TeamRole.WORKER,
    member_id: str | None = None,
    attempt: int = 1,
    workspace: str | os.PathLike[str] | None = None,
    context: Any = None,
    output_schema: dict[str, Any] | None = None,
    run_id: str = "test",
) -> Iterator[FakeCall]:
    """Make `current_call()` work in this `with` block. `task` is a task or its description.

    The options are what `current_call()` then holds. Raises `TeamConfigError` for a call that no
    run would make.
    """
    if role not in list(TeamRole):
        raise TeamConfigError(unknown("role", str(role), TeamRole))
    role = TeamRole(role)
    seat = MemberInfo(checked_id("member_id", role.value if member_id is None else member_id), role)
    check_count("attempt", attempt)
    if role is TeamRole.LEAD and task is not None:
        raise TeamConfigError("a lead's call for a plan has no task; leave it out")
    if role is not TeamRole.LEAD and not isinstance(task, TeamTask):
        text = checked_text("task", "A task" if task is None else task, MAX_DESCRIPTION_CHARS)
        status = TaskStatus.IN_PROGRESS if role is TeamRole.WORKER else TaskStatus.IN_REVIEW
        task = TeamTask("task-1", text, status=status, attempts=attempt)
    assert not isinstance(task, str)
    if not isinstance(workspace, str | os.PathLike | None):
        raise TeamConfigError(f"workspace must be a path, not {type(workspace).__name__}")
    folder = None if workspace is None else Path(workspace).absolute()
    ask = CallRequest(_PURPOSES[role], seat, task, attempt, "", output_schema)

    def report(activity: Activity) -> None:
        if isinstance(activity, UsageReported):
            call.usage += activity.usage

    call, before = (
        FakeCall(checked_id("run_id", run_id), ask, folder, context, report),
        CURRENT.get(),
    )
    CURRENT.set(call)
    try:
        yield call
    finally:
        # Not a reset, which fails if a fixture ends in another context than it began in.
        CURRENT.set(before)
