"""The commands about stored runs: `runs`, `delete`, `diff`, `undo` and `report`."""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import anyio

from teamrunner.cli.flags import RUNS_SHOWN
from teamrunner.cli.journal import RunRef, command_line, name_of, output_file, store_flag
from teamrunner.cli.output import (
    Status,
    both_ends,
    counted,
    harmless,
    one_line,
    stdout_width,
    write_output,
)
from teamrunner.cli.screen import Screen
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.state import RunState
from teamrunner.core.tasks import Attempt, TeamTask
from teamrunner.core.text import quote
from teamrunner.store.listing import RunStatus
from teamrunner.store.protocol import Store, busy
from teamrunner.workspace.saving import replace_file

_MAX_ID_WIDTH = 30
_MAX_REASON_CHARS = 200
# A report has its mark within this many bytes of its start.
_MARKED_BYTES = 200


def list_runs(
    store: Store, status: RunStatus | None, limit: int | None, after: str | None, *, as_json: bool
) -> Status:
    """Print a page of runs, which begins after the run with the id `after`."""
    # A script must not take a page for the whole.
    most = limit or (None if as_json else RUNS_SHOWN)
    with RunRef(store, after or "").errors():
        cursor = None if after is None else anyio.run(store.info, after).cursor
        found = anyio.run(lambda: store.runs(status=status, limit=most and most + 1, after=cursor))
    screen, more, found = Screen(), most and len(found) > most, found[:most]
    if as_json:
        write_output(json.dumps([asdict(run) for run in found], indent=2))
    elif not found:
        kind = "".join(f"{word} " for word in (after and "more", status) if word)
        screen.say(f"there are no {kind}runs in {name_of(store)}")
    else:
        width = stdout_width()
        id_width = min(max(len(run.run_id) for run in found), _MAX_ID_WIDTH)
        states = [run.stop_reason or run.status for run in found]
        state_width, lines = max(map(len, states)), []
        for run, state in zip(found, states, strict=True):
            began = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started_at))
            head = f"{harmless(run.run_id):{id_width}}  {state:{state_width}}  {began}  "
            lines.append(head + one_line(run.goal, max(width - len(head) - 4, 20)))
        write_output("\n".join(lines))
    if more:
        options = [*store_flag(store), *(["--status", status] if status else [])]
        options += [f"--limit={limit}"] * bool(limit) + ["--json"] * as_json
        screen.show(f"for more: {command_line('runs', *options, f'--after={found[-1].run_id}')}")
    return Status.DONE


def delete(store: Store, run_ids: list[str]) -> Status:
    screen = Screen()
    # An error is about the first that is unknown or running.
    for run in (RunRef(store, run_id) for run_id in run_ids):
        with run.errors():
            anyio.run(store.info, run.run_id)
            if run.is_running():
                raise busy(run.run_id)
    with RunRef(store, run_ids[0]).errors():
        anyio.run(lambda: store.delete(*run_ids))
    for run_id in dict.fromkeys(run_ids):
        screen.say(f"deleted the run {run_id}", "dim")
    return Status.DONE


def diff(run: RunRef, task_id: str | None) -> Status:
    from teamrunner.workspace.git.user_folder import branches_of

    state = _isolated_state(run)
    screen, tasks, copies = Screen(), state.board.tasks, state.started.verification.copies
    branches = branches_of(copies, state.started.verification.site) if copies else None

    def exact(task: TeamTask) -> bytes:
        """Return the patch from git, since the journal's is only text, with secrets masked."""
        return branches.patch_of(task.id) if branches else b""

    if task_id is not None:
        if task_id not in tasks:
            raise TeamConfigError(unknown("task", task_id, tasks))
        patches = _attempts_at(tasks[task_id], exact(tasks[task_id]))
    else:
        landed = (tasks[id_] for id_ in state.landed if tasks[id_].commit)
        patches = [exact(task) or _journaled(task.history[-1]) for task in landed]
    write_output(b"".join(patches).decode(errors="surrogateescape"), raw_bytes=True)
    if not patches:
        screen.say("nothing has landed" if task_id is None else "no attempt was made", "dim")
    for task in tasks.values() if task_id is None else ():
        unlanded = task.history[:-1] if task.id in state.landed else task.history
        if any(attempt.diff for attempt in unlanded) or (branches and task.id in branches.tips):
            what = "earlier attempts" if task.id in state.landed else "work that did not land"
            screen.show(f"{what}: {run.command('diff', task.id)}", "dim")
    return Status.DONE


def undo(run: RunRef) -> Status:
    from teamrunner.workspace.git import user_folder

    state = _isolated_state(run)
    screen, verification = Screen(), state.started.verification
    if verification.copies is None:
        raise TeamConfigError(
            f"the run {quote(run.run_id)} changed none of your files; its work is on the branch "
            f"{verification.branch}, which git can delete or revert"
        )
    commits = [task.commit for task in state.board.tasks.values() if task.commit]
    undone = user_folder.undo(verification.copies, commits)
    for path in undone.left:
        screen.say(f"left alone, as it was edited since: {path}", "yellow")
    screen.say(f"put back {counted(len(undone.restored), 'file')} in {verification.copies.folder}")
    return Status.NOT_DONE if undone.left else Status.DONE


def _isolated_state(run: RunRef) -> RunState:
    state = run.state()
    if not state.started.verification.isolated:
        raise TeamConfigError(
            f"the run {quote(run.run_id)} worked in place or had no workspace, so no change to a "
            "file was recorded"
        )
    return state


def _attempts_at(task: TeamTask, kept: bytes) -> list[bytes]:
    patches = [
        f"# attempt {attempt.number}: {_outcome(attempt)}\n".encode() + _journaled(attempt)
        for attempt in task.history
    ]
    # An attempt that failed or was interrupted never got as far as a diff.
    unseen = not task.history or task.history[-1].diff is None
    if unseen and kept:
        patches.append(b"# the work as it was left\n" + kept)
    return patches


def _outcome(attempt: Attempt) -> str:
    if attempt.verdict and attempt.verdict.approved:
        return "approved"
    if attempt.verdict:
        return f"rejected: {both_ends(attempt.verdict.feedback, _MAX_REASON_CHARS)}"
    if attempt.blocked:
        return f"blocked: {one_line(attempt.error or '', _MAX_REASON_CHARS)}"
    return (
        f"failed: {one_line(attempt.error, _MAX_REASON_CHARS)}" if attempt.error else "not judged"
    )


def _journaled(attempt: Attempt) -> bytes:
    return f"{attempt.diff}\n".encode() if attempt.diff else b""


def report(run: RunRef, output: str, *, force: bool) -> Status:
    from teamrunner.cli.report.page import MARK, page_of, read_facts

    file = None
    if output != "-":
        # An earlier report can be made again, so it may be replaced.
        start = _start_of(output_file(output, run.store, force=True))
        replaceable = start is not None and (not start or MARK in start)
        file = output_file(output, run.store, force=force or replaceable)
    page = page_of(anyio.run(read_facts, run))
    if file is None:
        write_output(page)
        return Status.DONE
    try:
        replace_file(file, page.encode())
    except OSError as error:
        raise TeamConfigError(
            f"cannot write {quote(output)}: {error.strerror}; name another file with -o"
        ) from None
    Screen().say(f"the report is at {file.absolute().as_uri()}")
    return Status.DONE


def _start_of(file: Path) -> bytes | None:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(_MARKED_BYTES)
    return None
