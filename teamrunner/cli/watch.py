"""Showing a run to the user: its progress, its result, and the commands to type next."""

import shlex
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

import anyio

from teamrunner.calls.task_group import plain_task_group
from teamrunner.cli.journal import RunRef
from teamrunner.cli.output import Status, counted, in_flags, one_line, write_error
from teamrunner.cli.questions import QuestionQueue, asker, with_commands
from teamrunner.cli.screen import Screen
from teamrunner.cli.settings import Settings, design_usage
from teamrunner.cli.signals import cancelled_by_signals, exit_soon, run_until_signal
from teamrunner.cli.summary import spending, write_result, write_summary
from teamrunner.cli.view import inbox_line, lines_for
from teamrunner.core import events as ev
from teamrunner.core.errors import FatalError, PlanError, TeamConfigError
from teamrunner.core.result import TeamRunResult, result_of
from teamrunner.core.roster import Copies
from teamrunner.core.state import RunState
from teamrunner.core.timeline import Timeline
from teamrunner.runner.run import Run, TeamRun
from teamrunner.runner.setup import RunRequest

_FRAME_SECONDS = 0.1
_FILES_SHOWN = 10
_MAX_QUESTION_CHARS = 300
_MAX_STAT_WIDTH = 80


class RunDisplay:
    """Shows one run: its events as a board in a terminal and as lines elsewhere, then its result.

    Attributes:
        changed_flags: The flags that a resumed run was given, which its next `resume` needs too.
    """

    def __init__(self, run: RunRef, screen: Screen, *, as_json: bool) -> None:
        self.changed_flags: list[str] = []
        self._run = run
        self._screen = screen
        self._as_json = as_json
        # `resume` changes folder, but the commands that are printed are typed in this one.
        self._shell_folder = Path.cwd()
        self._timeline: Timeline | None = None
        self._queue: QuestionQueue | None = None
        # The questions that have been left for a person. --allow answers others unseen.
        self._left_open: set[str] = set()
        self._answered_before: set[str] = set()

    def follow(self) -> Status:
        """Show the run from the journal, to its end if another process is running it."""
        run = self._run
        self._answered_before = run.latest_state().answered
        run_until_signal(lambda: self._watch(run.store.follow(run.run_id)))
        for each in anyio.run(run.store.unread, run.run_id):
            if not isinstance(each.message, ev.RunStopping):
                self._screen.say(inbox_line(each.message))
        state = run.latest_state()
        return self.print_result(result_of(state), state)

    async def run_to_end(self, request: RunRequest) -> Status:
        """Run and show a run, ask its questions, print its result, and return the exit status.

        A signal stops the run. Its journal and worktrees get all the time that they need, and the
        process then ends within a second of printing the work so far.
        """
        self._queue = queue = QuestionQueue(self._screen) if self._screen.can_ask else None
        opening = Run(request, streamed=True, while_waiting=queue.emptied if queue else None)
        screen, scope, run, failure = self._screen, anyio.CancelScope(), None, None
        # The handlers stay to the last line, which is the one that says how to resume.
        with cancelled_by_signals(scope):
            with scope:
                try:
                    async with opening.started() as run:
                        # A cancelled run ends its events, so the last of them are shown too.
                        with anyio.CancelScope(shield=True):
                            await self._watch(run)
                except (PlanError, FatalError) as error:
                    failure = error

            status = Status.INTERRUPTED
            if run is None or self._timeline is None:
                if failure:
                    raise failure
                screen.say("not done: interrupted before the run began", "red")
            elif isinstance(failure, FatalError):
                # With no plan yet, a bad key, model or address is a mistake in the command.
                write_result(run.result, as_json=self._as_json)
                write_error(in_flags(str(failure)))
                if run.result.usage.total_tokens:
                    screen.say(spending(run.result.usage), "dim")
                self._offer_resume(self._timeline.state)
                status = Status.WRONG_SETUP
            else:
                ended = self.print_result(run.result, self._timeline.state)
                status = ended if ended is Status.DONE or not scope.cancel_called else status
        if scope.cancel_called:
            exit_soon(status)
        return status

    async def _watch(self, events: AsyncIterator[ev.Event]) -> None:
        screen = self._screen
        with ExitStack() as stack:
            async with plain_task_group() as group:
                try:
                    async for event in events:
                        if self._timeline is None:
                            self._timeline = await self._catch_up(event)
                            if screen.can_redraw:
                                stack.enter_context(self._board(self._timeline))
                                group.start_soon(self._animate)
                            if self._queue and isinstance(events, TeamRun):
                                group.start_soon(self._queue.serve, events)
                        self._show(event, self._timeline)
                finally:
                    if self._timeline:
                        self._timeline.close()
                group.cancel_scope.cancel()

    def _board(self, timeline: Timeline) -> AbstractContextManager[None]:
        from teamrunner.cli.board import Board

        return self._screen.terminal.showing(Board(timeline))

    async def _animate(self) -> None:
        while True:
            await anyio.sleep(_FRAME_SECONDS)
            self._screen.terminal.redraw()

    async def _catch_up(self, first: ev.Event) -> Timeline:
        """Fold what came before the first event, which for a resumed run is in the middle."""
        run = self._run
        if isinstance(first, ev.RunStarted):
            self._screen.say(f"run {run.run_id}", "dim")
            return Timeline(first)
        # Read only now that the run is ours, so that no other process can have added to it.
        past = [event for event in await run.store.events(run.run_id) if event.seq < first.seq]
        assert isinstance(past[0], ev.RunStarted)
        timeline = Timeline(past[0])
        for event in past:
            timeline.apply(event)
        self._left_open.update(question.id for question in timeline.state.open_questions())
        done = len(timeline.state.done_tasks())
        self._screen.say(f"resuming run {run.run_id}, with {counted(done, 'task')} done", "dim")
        return timeline

    def _show(self, event: ev.Event, timeline: Timeline) -> None:
        timeline.apply(event)
        queue, state = self._queue, timeline.state
        if isinstance(event, ev.Notice):
            self._screen.warn(event.message)
        elif isinstance(event, ev.CallWaiting) and not event.attended:
            self._leave_open(event.question_ids, state)
        elif isinstance(event, ev.QuestionAnswered):
            typed_here = queue and event.question_id in queue.answered
            if event.question_id in self._left_open and not typed_here:
                self._screen.say(inbox_line(event))
        elif isinstance(event, ev.GuidanceGiven | ev.FollowedUp):
            self._screen.say(inbox_line(event))
        elif not self._screen.can_redraw:
            for line in lines_for(event, timeline):
                self._screen.say(line)
        if queue:
            queue.heard(event, state)

    def _leave_open(self, question_ids: Iterable[str], state: RunState) -> None:
        """Say what a call waits for, unless it is about to be asked here."""
        for id_ in question_ids:
            if id_ not in self._left_open and not self._queue:
                question = state.questions[id_].question
                who = asker(question.member_id, question.task_id)
                self._screen.say(f"{who} asks: {one_line(question.text, _MAX_QUESTION_CHARS)}")
                if id_ not in self._answered_before:
                    self._screen.show(f"to see it all: {self._run.command('answer', id_)}", "dim")
            self._left_open.add(id_)

    def print_result(self, result: TeamRunResult, state: RunState) -> Status:
        """Print the output, the outcome, what changed and what to type next. It may run git."""
        write_result(result, as_json=self._as_json)
        write_summary(result, state, self._screen)
        if result.branch:
            self._print_branches(result.branch, result, state)
        elif copies := state.started.verification.copies:
            self._print_files(result, copies)
        if result.questions:
            questions = with_commands(result.questions, self._run, self._screen.width)
            self._screen.show(f"\n{questions}\n")
        self._offer_resume(state)
        if result.stop_reason == "waiting" and not state.is_cancelled:
            return Status.WAITING
        if result.stop_reason == "blocked" or not (result.success or state.can_resume):
            self._screen.show(follow_up_line(self._run, state), "bold")
        if result.stop_reason == "blocked":
            return Status.BLOCKED
        return Status.DONE if result.success else Status.NOT_DONE

    def _offer_resume(self, state: RunState) -> None:
        if can_resume_here(state):
            flags = [*self.changed_flags, *["--json"] * self._as_json]
            self._screen.show(resume_line(self._run, state, flags), "bold")

    def _print_files(self, result: TeamRunResult, copies: Copies) -> None:
        from teamrunner.workspace.git.user_folder import branches_of, is_undone

        screen, command = self._screen, self._run.command
        if (branches := branches_of(copies)) and is_undone(Path(copies.folder), copies.key):
            screen.say("the run was undone, and its changes taken back", "yellow")
        elif files := result.changed_files:
            more = f" and {len(files) - _FILES_SHOWN:,} more" * (len(files) > _FILES_SHOWN)
            screen.say(
                f"changed {counted(len(files), 'file')}: {', '.join(files[:_FILES_SHOWN])}{more}"
            )
            screen.show(f"to see the changes: {command('diff')}", "bold")
            screen.show(f"to take them back: {command('undo')}", "dim")
        else:
            screen.say("no file was changed", "dim")
        for task_id in branches.tips if branches else ():
            screen.show(f"work that did not land: {command('diff', task_id)}", "yellow")

    def _print_branches(self, branch: str, result: TeamRunResult, state: RunState) -> None:
        settings, screen = settings_of(state), self._screen
        repository = Path(settings.repository) if settings and settings.repository else None
        commits = sum(bool(task.commit) for task in result.done_tasks)
        width = min(screen.terminal.width, _MAX_STAT_WIDTH)
        if not commits:
            screen.say(f"no change has landed on the branch {branch}")
        elif (stat := _diffstat(repository, branch, width) if repository else "") is None:
            screen.say(f"its work landed on the branch {branch}, which is gone")
        else:
            screen.say(f"branch {branch} has {counted(commits, 'commit')}")
            screen.show(stat, "dim")
            place = ["-C", str(repository)] if repository not in (None, self._shell_folder) else []
            merge = shlex.join(["git", *place, "merge", branch])
            screen.show(f"to merge it{'' if result.success else ' as it is'}: {merge}", "bold")
        for task in state.board.tasks.values():
            if task.branch not in (None, branch):
                screen.say(f"unlanded work on {task.id} is on the branch {task.branch}", "yellow")


def can_resume_here(state: RunState) -> bool:
    # A resumed run keeps its flags, and so cannot get the check that its grade lacks.
    lacks_grade = state.ended and state.ended.stop_reason == "low_assurance"
    return state.can_resume and not lacks_grade and bool(settings_of(state))


def resume_line(run: RunRef, state: RunState, flags: Sequence[str] = ()) -> str:
    """Say how to resume a run: with these flags, and any others that it needs."""
    if (settings := settings_of(state)) is None:
        return "to resume it, call `resume` in the Python program that started it"
    options = [*flags, *doubled_limits(state)]
    if settings.url_withheld and not {"--base-url", "--model"} & set(flags):
        options += ["--base-url", "URL"]
    return f"to resume: {run.command('resume', options=options)}"


def follow_up_line(run: RunRef, state: RunState) -> str:
    if settings_of(state) is None:
        return "to ask for more, call `resume` with a message in the program that started it"
    return f"to ask for more: {run.command('resume', options=['--message', 'WHAT TO DO'])}"


def settings_of(state: RunState) -> Settings | None:
    with suppress(TeamConfigError):
        return Settings.stored(state.started.run_id, state.started.metadata)
    return None


def doubled_limits(state: RunState) -> Iterator[str]:
    """Yield flags that double the limits of a run that stopped for its budget."""
    if state.budget and state.ended and state.ended.stop_reason == "budget":
        design = design_usage(state.started.metadata)
        if cost := state.budget.max_cost_usd:
            yield from ("--max-cost", f"{2 * (cost + (design.cost_usd or 0)):g}")
        if tokens := state.budget.max_total_tokens:
            yield from ("--max-total-tokens", str(2 * (tokens + design.total_tokens)))


def _diffstat(repository: Path, branch: str, width: int) -> str | None:
    """Return what a merge of the branch would bring, if git can say, or `None` if it is gone."""
    from teamrunner.workspace.git.command import Git, GitError

    git, ref = Git("git", repository), f"refs/heads/{branch}"
    options = ("--no-ext-diff", "--no-textconv", f"--stat={width}", f"--stat-count={_FILES_SHOWN}")
    try:
        return git("diff", *options, f"HEAD...{ref}", "--") if git("for-each-ref", ref) else None
    except GitError:
        return ""
