"""A check that is a command: it passes if the command exits with 0."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import anyio.to_thread

from teamrunner.checks.programs import absolute_paths, displaced_program, programs, python_tools
from teamrunner.core.errors import FatalError, TeamConfigError
from teamrunner.core.limits import check_seconds
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import clean, quote
from teamrunner.workspace.commands import (
    GivenCommand,
    argv_of,
    checked_command,
    checked_env,
    checked_path,
    helpful_part,
    plain_output,
    shell,
    shown,
)
from teamrunner.workspace.layout import layout_of
from teamrunner.workspace.process import Finished, StartError, run_process
from teamrunner.workspace.sandbox import Sandbox

_MAX_NAME_CHARS = 200
_PROBE_SECONDS = 60
# It imports nothing from the workspace, as a lead's line is tried before it is allowed.
_HAS_MODULE = """
import sys
sys.path[:] = filter(None, sys.path)
from importlib.util import find_spec
sys.path.append("")
sys.exit(0 if find_spec(sys.argv[1]) else 3)
"""
_FIRST_MISSING = """
for program; do
    case $program in */*) test -x "$program";; *) command -v -- "$program" >/dev/null;; esac ||
        { printf %s "$program"; exit 3; }
done
"""


class CheckSetupError(FatalError):
    """A check cannot start, for a reason that no worker can fix."""


class CommandCheck:
    """A shell line or an argv in which no part may fail, run in the sandbox where there is one.

    It runs in the workspace, or in `cwd` from there, for at most `timeout` seconds, with the
    task's result or the run's output on stdin. `env` adds variables, and `network` lets it out
    of the sandbox's own network. Raises `TeamConfigError` for a wrong argument.

    Attributes:
        name: The command on one line, as prompts and each `CheckResult` give it.
    """

    name: str

    def __init__(
        self,
        command: GivenCommand,
        *,
        timeout: float | None = 600,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        network: bool = False,
    ) -> None:
        self._command = checked_command("a check's command", command)
        check_seconds("timeout", timeout)
        if not isinstance(network, bool):
            raise TeamConfigError(f"network must be True or False, not {network!r:.80}")
        self._cwd = Path("." if cwd is None else checked_path("cwd", cwd))
        self._timeout = timeout
        self._env = checked_env(env)
        self._network = network
        lines = re.sub(r"(?<![&|;\s])\s*\n", "; ", shown(self._command).replace("\\\n", ""))
        line = clean(" ".join(lines.split()))
        self.name = line if len(line) <= _MAX_NAME_CHARS else line[:_MAX_NAME_CHARS] + "..."

    def __repr__(self) -> str:
        return f"CommandCheck({self.name!r})"

    async def _run(self, workspace: Path | None, sandbox: Sandbox | None, text: str) -> Verdict:
        """Judge the work. The feedback opens with a line that names the check and how it ended.

        Raises `CheckSetupError` only for what lies outside the workspace: a script or a folder
        that is missing inside it is the worker's to make.
        """
        folder = await anyio.to_thread.run_sync(self._folder, workspace)
        if not await anyio.Path(folder).is_dir():
            if workspace is None or not folder.is_relative_to(workspace):
                raise CheckSetupError(self._cannot_start(f"there is no folder {folder}"))
            return Verdict(False, f"`{self.name}` failed: there is no folder {self._cwd}")
        argv = await anyio.to_thread.run_sync(argv_of, self._command)
        try:
            finished = await self._start(argv, workspace, sandbox, text, self._timeout)
        except StartError as error:
            if sandbox or workspace is None or not _in_workspace(argv[0]):
                raise CheckSetupError(self._cannot_start(str(error))) from None
            return Verdict(False, f"`{self.name}` failed: {error}")
        # No status or output shows for sure that a program is missing, so a second command decides.
        if finished.status and (problem := await self._obstacle(workspace, sandbox)):
            raise CheckSetupError(self._cannot_start(problem))
        return self._verdict(finished)

    async def _probe(
        self, workspace: Path | None, sandbox: Sandbox | None, first_path: str | None = None
    ) -> None:
        """Raise `TeamConfigError` if the check plainly cannot start. The check is not run."""
        problem = await anyio.to_thread.run_sync(
            lambda: (
                self._missing_path(workspace)
                or self._stray_path(workspace)
                or self._other_program(first_path)
            )
        )
        problem = problem or await self._obstacle(workspace, sandbox)
        if problem := problem or await self._missing_module(workspace, sandbox):
            raise TeamConfigError(self._cannot_start(problem))
        if isinstance(self._command, str):
            argv = [await anyio.to_thread.run_sync(shell), "-n", "-c", "--", self._command]
            parsed = await run_process(argv, seconds=_PROBE_SECONDS)
            if parsed.status:
                raise TeamConfigError(self._cannot_start(helpful_part(parsed.stderr, 500)))

    def _folder(self, workspace: Path | None) -> Path:
        root, cwd = workspace or Path.cwd(), self._cwd
        # A folder in the user's checkout means the same folder in the worktree.
        if cwd.is_absolute() and (layout := layout_of(root)):
            return layout.twin_of(cwd) or cwd
        return root / cwd

    def _missing_path(self, workspace: Path | None) -> str | None:
        folder = self._folder(workspace)
        if not folder.is_dir():
            return f"there is no folder {folder}; fix its cwd"
        layout, program = layout_of(folder), next(iter(programs(self._command)), "")
        path = Path(os.path.normpath(folder / program))
        if not layout or not _in_workspace(program) or not path.is_relative_to(layout.tree):
            return None
        if path.exists() or not (layout.checkout / path.relative_to(layout.tree)).exists():
            return None
        return (
            f"{quote(program)} is in your folder but not in a task's copy; "
            "with worktrees, commit it or name its folder in share"
        )

    def _stray_path(self, workspace: Path | None) -> str | None:
        """Find a path by which the check would judge other files than those of the task."""
        if not (workspace and (layout := layout_of(workspace))):
            return None
        for written in absolute_paths(self._command):
            real = Path(os.path.realpath(os.path.expanduser(written)))
            for top in filter(real.is_relative_to, (layout.tree, layout.checkout)):
                twin = layout.tree / real.relative_to(top)
                # A shared folder is a link out of the worktree, and the same for every task.
                if os.path.exists(twin) and Path(os.path.realpath(twin)) == twin:
                    relative = os.path.relpath(twin, self._folder(workspace))
                    return (
                        f"{quote(written)} is not in the task's copy; "
                        f"write {quote(os.path.join('.', relative) if relative != '.' else '.')}"
                    )
        return None

    def _other_program(self, first_path: str | None) -> str | None:
        if not first_path or "PATH" in self._env:
            return None
        if not (displaced := displaced_program(self._command, first_path)):
            return None
        then, now = displaced
        return (
            f"the run began with {then}, and PATH now gives {now or 'no such program'}; "
            f"activate that environment, or put {then.parent} first on PATH"
        )

    async def _missing_module(self, workspace: Path | None, sandbox: Sandbox | None) -> str | None:
        for python, module in python_tools(self._command):
            argv = [python, "-c", _HAS_MODULE, module]
            with suppress(StartError):
                if (await self._start(argv, workspace, sandbox, "", _PROBE_SECONDS)).status == 3:
                    return (
                        f"{quote(python)} has no module {quote(module)}; "
                        "install it, or activate the environment that has it"
                    )
        return None

    async def _obstacle(self, workspace: Path | None, sandbox: Sandbox | None) -> str | None:
        """Say what keeps the check from starting, if it is nothing that a worker could make."""
        needed = programs(self._command)
        if workspace is None:
            needed = needed[: needed.index("cd")] if "cd" in needed else needed
        else:
            needed = [name for name in needed if not _in_workspace(name)]
            if not all(map(os.path.isabs, self._env.get("PATH", os.sep).split(os.pathsep))):
                needed = [name for name in needed if os.path.isabs(name)]
        argv = [await anyio.to_thread.run_sync(shell), "-c", _FIRST_MISSING, "sh", *needed]
        try:
            finished = await self._start(argv, workspace, sandbox, "", _PROBE_SECONDS)
        except StartError as error:
            return str(error)
        if finished.status != 3:
            return helpful_part(finished.stdout, 500) if finished.status else None
        program = quote(finished.stdout.rpartition("\n")[2])
        where = " in the sandbox" if sandbox else ""
        return f"there is no program {program}{where}; install it, or put its folder on PATH"

    async def _start(
        self,
        argv: Sequence[str],
        workspace: Path | None,
        sandbox: Sandbox | None,
        stdin: str,
        seconds: float | None,
    ) -> Finished:
        folder = await anyio.to_thread.run_sync(self._folder, workspace)
        if sandbox is None:
            return await run_process(
                argv, cwd=folder, env=self._env, stdin=stdin, seconds=seconds, merge_stderr=True
            )
        root = workspace or Path(await anyio.Path.cwd())
        return await sandbox.run(
            argv,
            workspace=root,
            writable=workspace is not None,
            cwd=folder,
            read_only=[] if folder.is_relative_to(root) else [folder],
            network=self._network,
            env=self._env,
            stdin=stdin,
            seconds=seconds,
            merge_stderr=True,
        )

    def _verdict(self, finished: Finished) -> Verdict:
        passed = finished.status == 0
        if finished.status is None:
            how = f"failed: it did not end within {self._timeout:g} seconds"
        elif finished.status < 0:
            how = f"failed: signal {-finished.status} killed it"
        else:
            how = "passed" if passed else f"failed with exit status {finished.status}"
        return Verdict(passed, f"`{self.name}` {how}\n{plain_output(finished.stdout)}".rstrip())

    def _cannot_start(self, problem: str) -> str:
        return clean(f"the check {quote(self.name)} cannot start: {problem}")


def _in_workspace(program: str) -> bool:
    return bool(os.path.dirname(program)) and not os.path.isabs(program)
