"""The cases of `teamrunner eval`: reading their file, copying a workspace, scoring an output."""

import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio.to_thread

from teamrunner.checks.command import CommandCheck, command_of
from teamrunner.core.answers import MAX_PHRASE_WORDS, Answer, final_answer
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.limits import (
    MAX_GOAL_CHARS,
    MAX_NESTING,
    check_seconds,
    checked_id,
    checked_text,
    too_deep,
)
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import quote
from teamrunner.workspace.process import (
    Command,
    checked_command,
    checked_path,
    helpful_part,
    run_process,
)
from teamrunner.workspace.sandbox import Sandbox
from teamrunner.workspace.strict import strict_argv

MAX_CASES = 10_000
MAX_FILE_BYTES = 64_000_000
MAX_WORKSPACE_FILES = 100_000
MAX_WORKSPACE_BYTES = 1_000_000_000
_CHECK_SECONDS = 60
_MAX_REASON_CHARS = 1_000
_KEYS = ("goal", "expect", "check", "timeout", "workspace", "id")


@dataclass(frozen=True, slots=True)
class Case:
    """A goal with either `expect` or `check`. Only the goal and the workspace reach a team."""

    file: Path
    line: int
    name: str
    goal: str
    expect: Answer | None
    check: Command | None
    timeout: float
    workspace: Path | None

    async def probe(self, workspace: Path | None, sandbox: Sandbox | None) -> None:
        """Raise `TeamConfigError` if the check plainly cannot start."""
        if self.check is not None:
            check = CommandCheck(self.check, cwd=None if workspace else self.file.parent)
            try:
                await command_of(check).probe(workspace, sandbox)
            except TeamConfigError as error:
                raise _in_line(self.file, self.line, error) from None

    async def score(self, output: str, workspace: Path | None, sandbox: Sandbox | None) -> Verdict:
        """Say whether a run's output, and the workspace as it left it, are right."""
        if self.expect:
            if (given := final_answer(output)) and given.agrees_with(self.expect):
                return Verdict(True)
            found = quote(str(given)) if given else f"no final answer in {quote(output)}"
            return Verdict(False, f"expected {quote(str(self.expect))}, got {found}")
        if workspace is None:
            return await self._run_check(output, self.file.parent, sandbox)
        # What a check leaves behind must not change the next scoring.
        with tempfile.TemporaryDirectory(prefix="teamrunner-") as scratch:
            folder = Path(scratch, workspace.name)
            await anyio.to_thread.run_sync(Snapshot.of(workspace, limited=False).copy_to, folder)
            return await self._run_check(output, folder, sandbox)

    async def _run_check(self, output: str, folder: Path, sandbox: Sandbox | None) -> Verdict:
        assert self.check is not None
        argv, beside = strict_argv(self.check), self.file.parent
        options: dict[str, Any] = {
            "env": {"CASES_DIR": str(beside)},
            "stdin": output,
            "seconds": self.timeout,
            "merge_stderr": True,
        }
        if sandbox:
            ended = await sandbox.run(
                argv, workspace=folder, writable=folder != beside, read_only=[beside], **options
            )
        else:
            ended = await run_process(argv, cwd=folder, **options)
        if ended.status == 0:
            return Verdict(True)
        if ended.status is None:
            return Verdict(False, f"the check did not end within {self.timeout:g} seconds")
        said = helpful_part(ended.stdout, _MAX_REASON_CHARS).strip()
        return Verdict(False, f"the check's exit status is {ended.status}\n{said}".strip())


def read_cases(name: str) -> list[Case]:
    """Return every case in the file, or raise `TeamConfigError` with the first bad line."""
    file = Path(os.path.realpath(os.path.expanduser(checked_path("the file of cases", name))))
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise TeamConfigError(f"cannot read {file}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise TeamConfigError(f"{file} is over {MAX_FILE_BYTES // 10**6} MB; split it")
    cases: dict[str, Case] = {}
    for number, line in enumerate(data.splitlines(), 1):
        try:
            # Files that were joined have a BOM in the middle.
            if not (text := line.decode("utf-8-sig")).strip():
                continue
            case = _case(file, number, _object(text))
            if first := cases.get(case.name):
                raise TeamConfigError(f"line {first.line} has the id {quote(case.name)} too")
            if len(cases) == MAX_CASES:
                raise TeamConfigError(f"a file may hold {MAX_CASES:,} cases; split it")
        except UnicodeDecodeError:
            raise _in_line(file, number, "it is not UTF-8; save the file as UTF-8 text") from None
        except TeamConfigError as error:
            raise _in_line(file, number, error) from None
        cases[case.name] = case
    if not cases:
        raise TeamConfigError(f'{file} has no case; write {{"goal": ..., "expect": ...}} on a line')
    return list(cases.values())


def _in_line(file: Path, line: int, problem: object) -> TeamConfigError:
    return TeamConfigError(f"{file}, line {line}: {problem}")


def _object(text: str) -> dict[str, Any]:
    nested = TeamConfigError(f"it is nested more than {MAX_NESTING} deep")
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise nested from None
    except json.JSONDecodeError as error:
        raise TeamConfigError(
            f"it is not JSON ({error.msg}, column {error.colno}); write each case on one line"
        ) from None
    except ValueError:
        raise TeamConfigError("it holds a number with too many digits") from None
    if too_deep(value):
        raise nested
    if not isinstance(value, dict):
        raise TeamConfigError('a case is an object, as in {"goal": "What is 2+2?", "expect": 4}')
    return {key: each for key, each in value.items() if each is not None}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise TeamConfigError(f"it has {quote(key)} twice")
        values[key] = value
    return values


def _case(file: Path, line: int, keys: dict[str, Any]) -> Case:
    if strange := [key for key in keys if key not in _KEYS]:
        raise TeamConfigError(f"a case has {unknown('key', strange[0], _KEYS)}")
    if "goal" not in keys or ("expect" in keys) == ("check" in keys):
        raise TeamConfigError('a case needs "goal", and either "expect" or "check"')
    check_seconds('"timeout"', timeout := keys.get("timeout", _CHECK_SECONDS))
    name, workspace = keys.get("id", f"line {line}"), None
    if "workspace" in keys:
        written = os.path.expanduser(checked_path('"workspace"', keys["workspace"]))
        if not os.path.isdir(workspace := Path(os.path.realpath(file.parent / written))):
            raise TeamConfigError(f'"workspace" must be a folder, and {workspace} is none')
    return Case(
        file,
        line,
        checked_id('"id"', str(name) if type(name) is int else name),
        checked_text('"goal"', keys["goal"], MAX_GOAL_CHARS),
        _expected(keys["expect"]) if "expect" in keys else None,
        checked_command('"check"', keys["check"]) if "check" in keys else None,
        timeout,
        workspace,
    )


def _expected(value: object) -> Answer:
    if answer := final_answer(text := value if isinstance(value, str) else json.dumps(value)):
        return answer
    raise TeamConfigError(
        f'"expect" must be a number, JSON or a phrase of up to {MAX_PHRASE_WORDS} words that is no '
        f'refusal, not {quote(text)}; judge any other output with "check"'
    )


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The folders, files and links of a workspace, relative to it, each folder before its own."""

    root: Path
    paths: tuple[Path, ...]

    @classmethod
    def of(cls, root: Path, hidden: Collection[Path] = (), *, limited: bool = True) -> "Snapshot":
        paths, size = [], 0
        for path, status in _walk(root, hidden):
            paths.append(path.relative_to(root))
            size += status.st_size
            if limited and (len(paths) > MAX_WORKSPACE_FILES or size > MAX_WORKSPACE_BYTES):
                raise TeamConfigError(
                    f"{root} is too large to copy for each run; keep a case's folder to "
                    f"{MAX_WORKSPACE_FILES:,} files and {MAX_WORKSPACE_BYTES // 10**9} GB"
                )
        return cls(root, tuple(paths))

    def digest(self) -> str:
        """Sum up the content, but for what merely using git or Python changes."""
        total = hashlib.sha256()
        for path in self.paths:
            if not {".git", "__pycache__", ".pytest_cache"}.isdisjoint(path.parts):
                continue
            mode, content = (source := self.root / path).lstat().st_mode, ""
            if stat.S_ISLNK(mode):
                content = os.readlink(source)
            elif stat.S_ISREG(mode):
                with source.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").hexdigest()
            total.update(json.dumps([str(path), mode, content]).encode())
        return total.hexdigest()

    def copy_to(self, target: Path) -> None:
        target.mkdir()
        for path in self.paths:
            if (source := self.root / path).is_symlink():
                # No link in the copy may lead back into the original.
                real = Path(os.path.realpath(source))
                inside = real.is_relative_to(self.root)
                (target / path).symlink_to(os.path.relpath(real, source.parent) if inside else real)
            elif source.is_dir():
                (target / path).mkdir()
            else:
                shutil.copy2(source, target / path)


def _walk(root: Path, hidden: Collection[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    folders = [root]
    while folders:
        for path in sorted(folders.pop().iterdir()):
            if path in hidden:
                continue
            if stat.S_ISDIR(mode := (status := path.lstat()).st_mode):
                folders.append(path)
            # A .git that is no folder leads to a repository that the copy must not share.
            elif path.name == ".git" or not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
                continue
            yield path, status
