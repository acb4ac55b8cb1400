"""A runner's checks: validating them, and running them on a task or on the output."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio
import anyio.to_thread

from teamrunner.calls.call import CURRENT
from teamrunner.core.errors import FatalError, TeamConfigError, describe, leaves
from teamrunner.core.stages import GoalContext
from teamrunner.core.tasks import CheckResult, TeamTask, Verdict
from teamrunner.core.text import clean, cut, quote
from teamrunner.runner.members import OpenMember, is_sync

if TYPE_CHECKING:
    from teamrunner.checks import CommandCheck
    from teamrunner.checks.command import CheckCommand
    from teamrunner.workspace.git.changes import ChangedFile
    from teamrunner.workspace.sandbox import Sandbox
    from teamrunner.workspace.secrets import HiddenFiles

FunctionCheck = Callable[[Any, Path | None], Awaitable[Verdict]]
Check: TypeAlias = "CommandCheck | FunctionCheck"

_MAX_FEEDBACK_CHARS = 1_000_000
_ANY_CALL = re.compile(r"\w\(")
NO_SANDBOX = "there is no sandbox here; install bubblewrap, or allow the worker `bash`"


def checked_checks(option: str, given: Iterable[Check]) -> tuple[Check, ...]:
    """Return the checks, or raise `TeamConfigError` for one that cannot be run."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TeamConfigError(
            f'{option} must be a list, as in {option}=[CommandCheck("pytest -q")]'
        )
    checks = tuple(given)
    for check in checks:
        if isinstance(check, str):
            raise TeamConfigError(f"{option} holds text; write CommandCheck({quote(check)})")
        is_async = callable(check) and not isinstance(check, type) and not is_sync(check)
        if not (is_async or _is_command(check)):
            raise TeamConfigError(
                f"each of {option} must be a CommandCheck or an async function, not {check!r:.80}"
            )
        if callable(check) and not takes_two_arguments(check):
            subject = "output" if option == "final_checks" else "task"
            raise TeamConfigError(f"the check {name_of(check)} must take ({subject}, workspace)")
    return checks


def gives_examples(goal: str) -> bool:
    if not _ANY_CALL.search(goal):
        return False
    from teamrunner.checks.examples import examples_in

    return bool(examples_in(goal))


async def syntax_check(files: "Sequence[ChangedFile]", orders: str) -> tuple[CheckResult, ...]:
    """Return a failure if the change has broken a file. That none is broken is no result."""
    from teamrunner.checks.syntax import syntax_errors

    if not (errors := await anyio.to_thread.run_sync(syntax_errors, files, orders)):
        return ()
    output = "\n".join(("`syntax` failed: these files do not parse", *errors))
    return (CheckResult("syntax", False, output, "syntax"),)


def name_of(check: "CommandCheck | Callable[..., object]") -> str:
    if not callable(check):
        return check.name
    function = getattr(check, "func", check)
    return str(getattr(function, "__name__", type(function).__name__))


class Checker:
    """The checks of one runner, and the sandbox that its commands run in."""

    def __init__(self, checks: Iterable[Check], final_checks: Iterable[Check]) -> None:
        self.checks = checked_checks("checks", checks)
        self.final_checks = checked_checks("final_checks", final_checks)
        self._probed = False
        self._sandbox: Sandbox | None = None

    def commands(self, *, final: bool | None = None) -> "list[CheckCommand]":
        """Return the commands among the final checks, the tasks' checks or, by default, both."""
        both = self.checks + self.final_checks
        checks = both if final is None else self.final_checks if final else self.checks
        return [_command_of(check) for check in checks if not callable(check)]

    async def probe(
        self, own: Iterable[str], workspace: Path | None, last_path: str | None = None
    ) -> list[str]:
        """Raise `TeamConfigError` if a command, or a task's own, cannot start.

        Return a warning for each that would run other programs than under the run's `last_path`.
        """
        warnings = []
        for command in (*self.commands(), *map(_command_of, own)):
            try:
                await command.probe(workspace, await self._find_sandbox(), last_path)
            except TeamConfigError:
                # The first error names the PATH that the run had, if that is the cause.
                if await self.obstacle(command, workspace):
                    raise
                warnings.append(
                    f"PATH has changed, so the check {quote(command.name)} now runs other programs"
                )
        return warnings

    async def obstacle(self, check: "CheckCommand | str", workspace: Path | None) -> str | None:
        """Say why a command cannot start, if it cannot."""
        try:
            command = _command_of(check) if isinstance(check, str) else check
            await command.probe(workspace, await self._find_sandbox())
        except TeamConfigError as error:
            return str(error)
        return None

    async def already_failing(self, workspace: Path | None) -> list[str]:
        """Return a warning for each command in `checks` that fails before any work."""
        warnings = []
        for command in self.commands(final=False):
            try:
                verdict = await command.run(workspace, await self._find_sandbox(), "")
            except FatalError as error:
                raise TeamConfigError(str(error)) from None
            if not verdict.approved:
                warnings.append(
                    f"the check {quote(command.name)} fails before any work, and every task must "
                    "pass it; if only the whole goal can, make it a final check. It ends: "
                    + cut(verdict.feedback.rpartition("\n")[2], 300)
                )
        return warnings

    async def for_task(
        self,
        task: TeamTask,
        workspace: Path | None,
        seconds: float | None,
        hidden: "HiddenFiles | None" = None,
    ) -> tuple[CheckResult, ...]:
        """`hidden` is what is kept from the task's worker, and so from a check of the lead's."""
        text = task.result or ""
        results = await self._run(self.checks, task, text, workspace, seconds)
        if not (task.check and all(result.passed for result in results)):
            return results
        return (*results, await self.own_check(task, workspace, hidden))

    async def own_check(
        self, task: TeamTask, workspace: Path | None, hidden: "HiddenFiles | None"
    ) -> CheckResult:
        assert task.check
        check, sandbox = _command_of(task.check), await self._find_sandbox()
        if sandbox and task.lead_wrote_check:
            from teamrunner.workspace.secrets import HiddenFiles

            sandbox = sandbox.hiding(hidden or HiddenFiles())
        verdict = await check.run(workspace, sandbox, task.result or "")
        return CheckResult(check.name, verdict.approved, verdict.feedback)

    async def for_examples(
        self,
        context: GoalContext,
        work: "str | Sequence[ChangedFile] | None",
        workspace: Path | None,
        worker: OpenMember | None,
    ) -> tuple[CheckResult, ...]:
        """Hold a result, or the files that changed in `workspace`, to the goal's examples.

        `work` is `None` if it was done in place.
        """
        from teamrunner.checks.examples import examples_in
        from teamrunner.checks.goal import GoalCheck, skipped

        if work is None:
            return (skipped("the work was done in place, so what it changed is not known"),)
        examples = await anyio.to_thread.run_sync(examples_in, context.goal)
        check = GoalCheck(context.goal, examples, context.alone, context.to_come)
        if isinstance(work, str):
            versions = await anyio.to_thread.run_sync(check.in_result, work, context.given)
            if not versions and await anyio.to_thread.run_sync(check.is_attempted_in, work):
                return (skipped("the code block that has the function does not parse"),)
        else:
            versions = await anyio.to_thread.run_sync(check.in_files, work, workspace)
        if not versions:
            return ()
        if context.amended:
            return (skipped("later guidance, an answer or a follow-up may have overruled them"),)
        may_run, sandbox = await self.sandbox_for(worker)
        if not may_run:
            return (skipped(NO_SANDBOX),)
        result = await check.run(versions, sandbox)
        return (result,) if result else ()

    async def sandbox_for(self, worker: OpenMember | None) -> "tuple[bool, Sandbox | None]":
        """Say whether a worker's code may be run, and in what. With no sandbox it needs a yes."""
        from teamrunner.tools.permissions import RUNNING_PYTHON
        from teamrunner.workspace.secrets import HiddenFiles

        executor = worker.executor if worker else None
        if sandbox := await self._find_sandbox():
            return True, sandbox.hiding((executor and executor.hidden) or HiddenFiles())
        return bool(executor and executor.grants and executor.grants(RUNNING_PYTHON)), None

    async def for_output(
        self, output: str, workspace: Path | None, seconds: float | None
    ) -> tuple[CheckResult, ...]:
        return await self._run(self.final_checks, output, output, workspace, seconds)

    async def _run(
        self,
        checks: Sequence[Check],
        subject: TeamTask | str,
        text: str,
        workspace: Path | None,
        seconds: float | None,
    ) -> tuple[CheckResult, ...]:
        results = []
        for check in checks:
            if callable(check):
                verdict = await _call(check, deepcopy(subject), workspace, seconds)
            else:
                verdict = await _command_of(check).run(workspace, await self._find_sandbox(), text)
            results.append(CheckResult(name_of(check), verdict.approved, verdict.feedback))
            if not verdict.approved:
                break
        return tuple(results)

    async def _find_sandbox(self) -> "Sandbox | None":
        if not self._probed:
            from teamrunner.workspace.sandbox import find_sandbox

            self._sandbox, self._probed = await find_sandbox(), True
        return self._sandbox


def with_note(results: Iterable[CheckResult], note: str) -> tuple[CheckResult, ...]:
    """Add to each failure what the worker cannot tell from its output."""
    return tuple(
        replace(result, output=f"{result.output}\n{note}") if note and not result.passed else result
        for result in results
    )


def checked_verdict(verdict: object, source: str) -> Verdict:
    if not isinstance(verdict, Verdict):
        raise FatalError(f"{source} must return Verdict(approved, feedback), not {verdict!r:.80}")
    # Masked first, as the cut could leave half of a secret.
    return Verdict(verdict.approved, clean(cut(_mask(verdict.feedback), _MAX_FEEDBACK_CHARS)))


def _mask(text: str) -> str:
    return call.mask(text) if (call := CURRENT.get()) else text


async def _call(
    check: FunctionCheck, subject: object, workspace: Path | None, seconds: float | None
) -> Verdict:
    """A function that raises or hangs has not passed the work."""
    name = name_of(check)
    try:
        with anyio.move_on_after(seconds):
            if not inspect.isawaitable(pending := check(subject, workspace)):
                raise FatalError(f"the check {name} must be async; define it with `async def`")
            verdict = checked_verdict(await pending, f"the check {name}")
            outcome = "passed" if verdict.approved else "failed"
            return Verdict(verdict.approved, f"`{name}` {outcome}\n{verdict.feedback}".rstrip())
    except Exception as error:
        if any(isinstance(leaf, FatalError) for leaf in leaves(error)):
            raise
        return Verdict(False, f"`{name}` failed with {describe(error, _mask)}")
    return Verdict(False, f"`{name}` failed: it did not end within {seconds:g} seconds")


def takes_two_arguments(check: Callable[..., object]) -> bool:
    try:
        inspect.signature(check).bind(None, None)
    except TypeError:
        return False
    return True


# These two import late, so that an engine with no commands loads nothing about processes.
def _is_command(check: object) -> bool:
    from teamrunner.checks import CommandCheck

    return isinstance(check, CommandCheck)


def _command_of(check: "CommandCheck | str") -> "CheckCommand":
    from teamrunner.checks.command import CommandCheck, command_of

    return command_of(CommandCheck(check) if isinstance(check, str) else check)
