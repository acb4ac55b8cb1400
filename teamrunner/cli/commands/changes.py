"""`teamrunner diff` and `teamrunner undo`: what a run did to the files."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from teamrunner.cli.commands import flags
from teamrunner.cli.status import Status
from teamrunner.cli.streams import write_output
from teamrunner.cli.wording import counted, one_line
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.text import quote

if TYPE_CHECKING:
    from teamrunner.cli.journal import Entry
    from teamrunner.core.state import RunState
    from teamrunner.core.tasks import Attempt, TeamTask

_MAX_REASON_CHARS = 200


def diff(
    run_id: flags.RunId,
    task_id: Annotated[
        str | None, Argument(metavar="TASK", help="Show each attempt at this task instead.")
    ] = None,
    store: flags.Store = None,
) -> Status:
    """Show what a run changed, or what each attempt at one task did, rejected ones too.

    A run's changes are printed in the order in which they landed, as `git apply` takes them.
    """
    from teamrunner.cli.screen import Screen
    from teamrunner.workspace.git.user_folder import branches_of

    entry, state = _isolated_run(run_id, store)
    screen, tasks, copies = Screen(), state.board.tasks, state.started.verification.copies
    branches = branches_of(copies) if copies else None

    def exact(task: "TeamTask") -> bytes:
        """The journal has a change only as text, with no secrets in it."""
        return branches.patch_of(task.id) if branches else b""

    if task_id is not None:
        if task_id not in tasks:
            raise TeamConfigError(unknown("task", task_id, tasks))
        patches = _attempts_at(tasks[task_id], exact(tasks[task_id]))
    else:
        landed = (tasks[id_] for id_ in state.pipeline.landed if tasks[id_].commit)
        patches = [exact(task) or _journaled(task.history[-1]) for task in landed]
    write_output(b"".join(patches).decode(errors="surrogateescape"), raw_bytes=True)
    if not patches:
        screen.say("nothing has landed" if task_id is None else "no attempt was made", "dim")
    for task in tasks.values() if task_id is None else ():
        unlanded = task.history[:-1] if task.id in state.pipeline.landed else task.history
        if any(attempt.diff for attempt in unlanded) or (branches and task.id in branches.tips):
            screen.show(f"work that did not land: {entry.command('diff', task.id)}", "dim")
    return Status.DONE


def undo(run_id: flags.RunId, store: flags.Store = None) -> Status:
    """Take a run's changes back out of its workspace.

    A file that has been edited since is left alone and named, and the exit status is then 1.
    """
    from teamrunner.cli.screen import Screen
    from teamrunner.workspace.git import user_folder

    _, state = _isolated_run(run_id, store)
    screen, verification = Screen(), state.started.verification
    if verification.copies is None:
        raise TeamConfigError(
            f"the run {quote(run_id)} changed none of your files; its work is on the branch "
            f"{verification.branch}, which git can delete or revert"
        )
    commits = [task.commit for task in state.board.tasks.values() if task.commit]
    undone = user_folder.undo(verification.copies, commits)
    for path in undone.left:
        screen.say(f"left alone, as it was edited since: {path}", "yellow")
    screen.say(f"put back {counted(len(undone.restored), 'file')} in {verification.copies.folder}")
    return Status.NOT_DONE if undone.left else Status.DONE


def _isolated_run(run_id: str, store: str | None) -> "tuple[Entry, RunState]":
    from teamrunner.cli.journal import Entry, store_at

    entry = Entry(store_at(store), run_id)
    with entry.explaining():
        state = entry.state()
    if not state.started.verification.isolated:
        raise TeamConfigError(
            f"the run {quote(run_id)} worked in place or had no workspace, so no change to a file "
            "was recorded"
        )
    return entry, state


def _attempts_at(task: "TeamTask", kept: bytes) -> list[bytes]:
    patches = [
        f"# attempt {attempt.number}: {_outcome(attempt)}\n".encode() + _journaled(attempt)
        for attempt in task.history
    ]
    # An attempt that failed or was interrupted never got as far as a diff.
    unseen = not task.history or task.history[-1].diff is None
    if unseen and kept:
        patches.append(b"# the work as it was left\n" + kept)
    return patches


def _outcome(attempt: "Attempt") -> str:
    if attempt.verdict and attempt.verdict.approved:
        return "approved"
    if attempt.verdict:
        return f"rejected: {one_line(attempt.verdict.feedback, _MAX_REASON_CHARS)}"
    return (
        f"failed: {one_line(attempt.error, _MAX_REASON_CHARS)}" if attempt.error else "not judged"
    )


def _journaled(attempt: "Attempt") -> bytes:
    return f"{attempt.diff}\n".encode() if attempt.diff else b""
