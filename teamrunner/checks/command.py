"""Command checks: a shell line or an argv that passes if no part of it fails."""

import os
import re
import shlex
import shutil
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from pathlib import Path

import anyio.to_thread

from teamrunner.core.errors import FatalError, TeamConfigError
from teamrunner.core.limits import check_seconds
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import clean, quote
from teamrunner.workspace.layout import layout_of
from teamrunner.workspace.process import (
    Command,
    Finished,
    GivenCommand,
    StartError,
    checked_command,
    checked_env,
    checked_path,
    helpful_part,
    plain_output,
    run_process,
    shown,
)
from teamrunner.workspace.sandbox import Sandbox
from teamrunner.workspace.shell import Node, Unreadable, gives_up, parse, script_index
from teamrunner.workspace.strict import find_shell, strict_argv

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

    Every part counts: in pipes, loops, subshells, `$(...)` and `sh -c`. Exempt are a part whose
    status the line tests, and a background job that is killed or outlives the line by 2 seconds.
    A called script or an `eval` counts only by its own status. A command of several lines stops
    at the first failure. With no workspace it runs in the current folder, read-only in the
    sandbox. Of over 1 MB of output, the start and the end are kept.

    Before a run, a missing program or `cwd`, a line that cannot be parsed, or an absolute path into
    a folder that is copied raises `TeamConfigError`. Each command in `checks` is then run once, and
    a failure is a warning.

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
        command = checked_command("a check's command", command)
        check_seconds("timeout", timeout)
        if not isinstance(network, bool):
            raise TeamConfigError(f"network must be True or False, not {network!r:.80}")
        folder = Path("." if cwd is None else checked_path("cwd", cwd))
        lines = re.sub(r"(?<![&|;\s])\s*\n", "; ", shown(command).replace("\\\n", ""))
        line = clean(" ".join(lines.split()))
        self.name = line if len(line) <= _MAX_NAME_CHARS else line[:_MAX_NAME_CHARS] + "..."
        self._spec = CheckCommand(self.name, command, folder, checked_env(env), timeout, network)

    def __repr__(self) -> str:
        return f"CommandCheck({self.name!r})"


def command_of(check: CommandCheck) -> "CheckCommand":
    return check._spec  # noqa: SLF001


@dataclass(frozen=True, slots=True, repr=False)
class CheckCommand:
    """The engine's side of a `CommandCheck`: running it, and finding why it could not start."""

    name: str
    command: Command
    cwd: Path
    env: Mapping[str, str]
    timeout: float | None
    network: bool

    async def run(self, workspace: Path | None, sandbox: Sandbox | None, text: str) -> Verdict:
        """Judge the work. The feedback opens with a line that names the check and how it ended.

        Raises `CheckSetupError` only for what lies outside the workspace: a script or a folder
        that is missing inside it is the worker's to make.
        """
        folder = await anyio.to_thread.run_sync(self._folder, workspace)
        if not await anyio.Path(folder).is_dir():
            if workspace is None or not folder.is_relative_to(workspace):
                raise CheckSetupError(self._cannot_start(f"there is no folder {folder}"))
            return Verdict(False, f"`{self.name}` failed: there is no folder {self.cwd}")
        argv = await self._strict_argv(CheckSetupError)
        try:
            finished = await self._start(argv, workspace, sandbox, text, self.timeout)
        except StartError as error:
            if sandbox or workspace is None or not _in_workspace(argv[0]):
                raise CheckSetupError(self._cannot_start(str(error))) from None
            return Verdict(False, f"`{self.name}` failed: {error}")
        # No status or output shows for sure that a program is missing, so a second command decides.
        if finished.status and (problem := await self._missing_program(workspace, sandbox)):
            raise CheckSetupError(self._cannot_start(problem))
        return self._verdict(finished)

    async def probe(
        self, workspace: Path | None, sandbox: Sandbox | None, first_path: str | None = None
    ) -> None:
        """Raise `TeamConfigError` if the check plainly cannot start. The check is not run."""
        problem = await anyio.to_thread.run_sync(
            lambda: (
                self._missing_path(workspace)
                or self._path_outside_copy(workspace)
                or (None if "PATH" in self.env else _displaced_program(self.command, first_path))
            )
        )
        problem = problem or await self._missing_program(workspace, sandbox)
        if problem := problem or await self._missing_module(workspace, sandbox):
            raise TeamConfigError(self._cannot_start(problem))
        if isinstance(self.command, str):
            argv = [await anyio.to_thread.run_sync(find_shell), "-n", "-c", "--", self.command]
            parsed = await run_process(argv, seconds=_PROBE_SECONDS)
            if parsed.status:
                raise TeamConfigError(self._cannot_start(helpful_part(parsed.stderr, 500)))
        await self._strict_argv(TeamConfigError)

    async def _strict_argv(self, refusal: type[Exception]) -> list[str]:
        try:
            return await anyio.to_thread.run_sync(strict_argv, self.command)
        except Unreadable as error:
            raise refusal(self._cannot_start(str(error))) from None

    def _folder(self, workspace: Path | None) -> Path:
        root, cwd = workspace or Path.cwd(), self.cwd
        # A folder in the user's checkout means the same folder in the worktree.
        if cwd.is_absolute() and (layout := layout_of(root)):
            return layout.twin_of(cwd) or cwd
        return root / cwd

    def _missing_path(self, workspace: Path | None) -> str | None:
        folder = self._folder(workspace)
        if not folder.is_dir():
            return f"there is no folder {folder}; fix its cwd"
        layout, program = layout_of(folder), next(iter(programs(self.command)), "")
        path = Path(os.path.normpath(folder / program))
        if not layout or not _in_workspace(program) or not path.is_relative_to(layout.tree):
            return None
        if path.exists() or not (layout.checkout / path.relative_to(layout.tree)).exists():
            return None
        return (
            f"{quote(program)} is in your folder but not in a task's copy; "
            "do without worktrees, commit it, or name its folder in share"
        )

    def _path_outside_copy(self, workspace: Path | None) -> str | None:
        """Find a path by which the check would judge other files than those of the task."""
        if not (workspace and (layout := layout_of(workspace))):
            return None
        for written in _absolute_paths(self.command):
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

    async def _missing_module(self, workspace: Path | None, sandbox: Sandbox | None) -> str | None:
        for python, module in _python_tools(self.command):
            argv = [python, "-c", _HAS_MODULE, module]
            with suppress(StartError):
                if (await self._start(argv, workspace, sandbox, "", _PROBE_SECONDS)).status == 3:
                    return (
                        f"{quote(python)} has no module {quote(module)}; "
                        "install it, or activate the environment that has it"
                    )
        return None

    async def _missing_program(self, workspace: Path | None, sandbox: Sandbox | None) -> str | None:
        """Say what keeps the check from starting, if it is nothing that a worker could make."""
        needed = programs(self.command)
        if workspace is None:
            needed = needed[: needed.index("cd")] if "cd" in needed else needed
        else:
            needed = [name for name in needed if not _in_workspace(name)]
            if not all(map(os.path.isabs, self.env.get("PATH", os.sep).split(os.pathsep))):
                needed = [name for name in needed if os.path.isabs(name)]
        argv = [await anyio.to_thread.run_sync(find_shell), "-c", _FIRST_MISSING, "sh", *needed]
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
        run: Callable[..., Awaitable[Finished]] = run_process
        if sandbox:
            root = workspace or Path(await anyio.Path.cwd())
            run = partial(
                sandbox.run,
                workspace=root,
                writable=workspace is not None,
                read_only=[] if folder.is_relative_to(root) else [folder],
                network=self.network,
            )
        return await run(
            argv, cwd=folder, env=self.env, stdin=stdin, seconds=seconds, merge_stderr=True
        )

    def _verdict(self, finished: Finished) -> Verdict:
        passed = finished.status == 0
        if finished.status is None:
            how = f"failed: it did not end within {self.timeout:g} seconds"
        elif finished.status < 0:
            how = f"failed: signal {-finished.status} killed it"
        else:
            how = "passed" if passed else f"failed with exit status {finished.status}"
        return Verdict(passed, f"`{self.name}` {how}\n{plain_output(finished.stdout)}".rstrip())

    def _cannot_start(self, problem: str) -> str:
        return clean(f"the check {quote(self.name)} cannot start: {problem}")


def _in_workspace(program: str) -> bool:
    return bool(os.path.dirname(program)) and not os.path.isabs(program)


# Which programs and paths a command plainly names. In doubt, none: a wrong guess ends a run.


_ASSIGNMENT = re.compile(r"(?!\w*PATH=)\w+=.*", re.DOTALL)
_PLAIN_WORD = re.compile(r"(?!\d+$)[\w./+@ -]+")
# What follows one of these may be found elsewhere, or never be run.
_CHANGES_LOOKUP = re.compile(r"\.|source|export|eval|exec|exit|alias|declare|hash|nvm|conda")
_ABSOLUTE = re.compile(r"""(?<![^\s'"=:<>(])~?/(?!/)[^\s'";:&|<>()]*""")
# Not a path, which could be a program of a worker's.
_PYTHON = re.compile(r"python[\d.]*")
# Any other module may be one that a worker is to write.
_PYTHON_TOOLS = {
    "pytest", "mypy", "ruff", "black", "flake8", "pylint", "pyright", "coverage", "tox",
}  # fmt: skip
_SETS_ITS_OWN_PATH = re.compile(r"\bactivate\b|\bnvm\s|\bPATH=")
# A script, a build tool or a variable starts programs that the line does not name.
_INDIRECT = re.compile(r"(?<![\w.-])(?:make|just|npm|npx|yarn|pnpm|\./\S+)(?![\w.-])|\.sh\b|\$")
_TOOLCHAINS = ("python", "python3", "pytest", "node", "ruby", "java", "go", "cargo")


def programs(command: Command) -> list[str]:
    """Return the first word of each command that runs whenever those before it succeed."""
    return [words[0] for words in _plain_commands(command)]


def _python_tools(command: Command) -> Iterator[tuple[str, str]]:
    """Yield the Python and the module of each `python -m pytest` or the like."""
    for words in _plain_commands(command):
        if words[1:2] == ["-m"] and _PYTHON.fullmatch(words[0]):
            yield from ((words[0], module) for module in _PYTHON_TOOLS.intersection(words[2:3]))


def _displaced_program(command: Command, first_path: str | None) -> str | None:
    """Describe a program that `first_path` led to, and PATH no longer does. This reads the disk."""
    line, path = shown(command), os.environ.get("PATH", "")
    if not first_path or path == first_path or _SETS_ITS_OWN_PATH.search(line):
        return None
    names = re.findall(r"(?<![\w./+-])\w[\w.+-]*+(?!/)", line)
    if _INDIRECT.search(line) or any("/" in program for program in programs(command)):
        names += _TOOLCHAINS
    for name in dict.fromkeys(names):
        then, now = _which(name, first_path), _which(name, path)
        if then and not (now and _identity(then) == _identity(now)):
            return (
                f"the run began with {then}, and PATH now gives {now or 'no such program'}; "
                f"activate that environment, or put {then.parent} first on PATH"
            )
    return None


def _which(name: str, path: str) -> Path | None:
    folders = os.pathsep.join(filter(os.path.isabs, path.split(os.pathsep)))
    return Path(found) if (found := shutil.which(name, path=folders)) else None


def _identity(program: Path) -> Path:
    # The Pythons of two virtual environments are links to one file.
    folder = program.parent.resolve()
    return folder if (folder.parent / "pyvenv.cfg").exists() else program.resolve()


def _plain_commands(command: Command) -> Iterator[list[str]]:
    for quoted in _needed_commands(command):
        words = [word.strip("\"'") for word in dropwhile(_ASSIGNMENT.fullmatch, quoted)]
        if quoted and not words:
            continue
        if not words or _CHANGES_LOOKUP.fullmatch(words[0]) or not _PLAIN_WORD.fullmatch(words[0]):
            return
        yield words
        if "install" in words:
            return


def _needed_commands(command: Command) -> Iterator[list[str]]:
    """Yield the words, still quoted, of each command that must succeed for this one to pass.

    A part that may or may not run, such as an `if`, is an empty list.
    """
    if isinstance(command, str):
        with suppress(Unreadable):
            yield from _needed_in(parse(command))
        return
    yield list(map(shlex.quote, command))
    if at := script_index(command):
        yield from _needed_commands(command[at])


def _needed_in(node: Node) -> Iterator[list[str]]:
    parts = node.parts
    if node.kind == "simple":
        yield (words := node.words)
        if script_index(words) == 2 and re.fullmatch(r"'[^']*'|\"[^\"\\]*\"", words[2]):
            yield from _needed_commands(words[2][1:-1])
    elif node.kind != "redirect":
        if any(part.operator == "||" for part in parts):
            parts = parts[:1] if len(parts) == 2 and gives_up(parts[1]) else []
        branches = node.kind == "compound" and node.text[0] not in "({"
        if branches or not parts or node.kind in ("condition", "function"):
            # What it runs is not known, and it may change what later commands find.
            yield []
        else:
            for part in parts:
                yield from _needed_in(part)


def _absolute_paths(command: Command) -> list[str]:
    """Return what looks like a path from the root or from "~", also inside a longer word."""
    words = [command] if isinstance(command, str) else list(command)
    found = [path for word in words for path in _ABSOLUTE.findall(word)]
    if isinstance(command, str):
        with suppress(ValueError):
            words = shlex.split(command)
    return [*found, *(word for word in words if word.startswith("/"))]
