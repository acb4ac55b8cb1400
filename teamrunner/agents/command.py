"""A command-line agent as a member of a team, and what all such programs have in common."""

import inspect
import json
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from pathlib import Path

import anyio.to_thread

from teamrunner.agents.talk import board_for
from teamrunner.calls.call import CURRENT, ActiveCall, report, tool_key
from teamrunner.calls.executor import BuiltinExecutor, Opened, Resources
from teamrunner.core.content import Attachment
from teamrunner.core.errors import FatalError, TeamConfigError, TeamRunnerError
from teamrunner.core.events import ToolCalled, ToolReturned
from teamrunner.core.limits import MAX_REPLY_CHARS
from teamrunner.core.roster import TeamRole
from teamrunner.core.stages import Purpose
from teamrunner.core.text import clean, cut, quote
from teamrunner.tools.redaction import redact
from teamrunner.workspace.process import (
    Finished,
    StartError,
    checked_command,
    checked_env,
    helpful_part,
    run_process,
    without_terminal_codes,
)
from teamrunner.workspace.secrets import is_secret_setting

MAX_OUTPUT_BYTES = MAX_REPLY_CHARS
_MAX_ERROR_CHARS = 1_500
_MAX_EVENT_CHARS = 4_000
_MAX_RESULT_CHARS = 30_000
_SCANNED_CHARS = 100_000
_MAX_NAME_CHARS = 50

Argv = Sequence[str | os.PathLike[str]]


class CommandError(TeamRunnerError):
    """A command-line agent gave no answer. In a run, that is a failed attempt."""


class Reporter:
    """Reports a program's tool calls, without its keys or the run's secrets."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys

    def safe(self, text: str, limit: int = MAX_REPLY_CHARS) -> str:
        call = CURRENT.get()
        return clean(cut(redact(call.mask(text) if call else text, self._keys), limit))

    def report_call(self, call_id: str, tool: str, arguments: object) -> None:
        texts = (call_id, tool, json.dumps(arguments, ensure_ascii=False))
        call_id, tool, given = (self.safe(text, _MAX_EVENT_CHARS) for text in texts)
        report(ToolCalled(call_id, tool, given))

    def report_result(self, call_id: str, tool: str, output: str, *, failed: bool) -> None:
        call_id, tool = (self.safe(text, _MAX_EVENT_CHARS) for text in (call_id, tool))
        output = self.safe(without_terminal_codes(output), _MAX_RESULT_CHARS)
        report(ToolReturned(call_id, tool, output, failed))


def report_usage(inputs: int, outputs: int, cached: int, cost: float | None) -> None:
    if call := CURRENT.get():
        call.report_usage(
            input_tokens=inputs, output_tokens=outputs, cached_tokens=cached, cost_usd=cost
        )


def find_program(name: str, env: Mapping[str, str]) -> str:
    """Return its absolute path, so that it is the same program in every workspace."""
    if program := shutil.which(os.path.expanduser(name), path=env.get("PATH")):
        return os.path.abspath(program)
    raise TeamConfigError(
        f"there is no program {quote(name)} that can be run; install it, or give its path"
    )


class Program(BuiltinExecutor):
    """Another program, which is started for each call with the user's own rights."""

    def __init__(self, argv: Argv, env: Mapping[str, str] | None) -> None:
        words = checked_command("argv", argv)
        if isinstance(words, str):
            raise TeamConfigError(
                f'argv must be a list of words, such as ["claude", "-p"], not {quote(words)}'
            )
        self._env = checked_env(env)
        self._keys = [value for name, value in self._env.items() if is_secret_setting(name, value)]
        self._name = quote(words[0])
        self._reporter = Reporter(self._keys)
        self._argv = [find_program(words[0], self._env), *words[1:]]

    def __repr__(self) -> str:
        # The arguments may hold a key.
        return f"<{type(self).__name__} {self._name}>"

    async def _run(
        self,
        argv: Sequence[str],
        stdin: str,
        cwd: Path | None,
        read: Callable[[str], object] | None = None,
    ) -> Finished:
        try:
            return await run_process(
                argv, cwd=cwd, env=self._env, stdin=stdin, max_output=MAX_OUTPUT_BYTES, read=read
            )
        except StartError as error:
            raise FatalError(str(error)) from None

    def _end_of(self, output: str) -> str:
        return (
            helpful_part(self._reporter.safe(output[-_SCANNED_CHARS:]), _MAX_ERROR_CHARS)
            or "no output"
        )

    def _failure(self, finished: Finished, reason: str = "") -> CommandError:
        # Agents that answer in JSON put their errors there too.
        said = finished.stderr if finished.stderr.strip() else finished.stdout
        status = finished.status or 0
        how = f"exited with status {status}" if status >= 0 else f"got signal {-status}"
        return CommandError(f"{self._name} {how}{reason}: {self._end_of(said)}")


def served_call(prompt: str) -> ActiveCall | None:
    """Return the run's call if this is its prompt, and no question on the side."""
    call = CURRENT.get()
    return call if call and tool_key() is None and call.request.prompt in prompt else None


def only_reads() -> bool:
    """Say whether the call plans, or reviews in a folder where its edits would stay."""
    purpose = call.request.purpose if (call := CURRENT.get()) else None
    stays = purpose is Purpose.REVIEW and not (call and call.is_thrown_away)
    return stays or purpose is Purpose.PLAN


def with_board(prompt: str) -> str:
    """Tell a worker what the other tasks cover."""
    call = served_call(prompt)
    works = call and call.request.purpose is Purpose.WORK and call.role is TeamRole.WORKER
    return f"{prompt}\n\n{board}" if call and works and (board := board_for(call)) else prompt


@asynccontextmanager
async def scratch() -> AsyncIterator[Path]:
    """Give an empty folder, which is removed with all that it holds."""
    made = await anyio.to_thread.run_sync(tempfile.mkdtemp, None, "teamrunner-")
    try:
        yield Path(made)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(shutil.rmtree, made, True)


def working_folder() -> AbstractAsyncContextManager[Path | None]:
    """Give the call's workspace. In a run with none, an agent must not edit the current folder."""
    if (call := CURRENT.get()) is None:
        return nullcontext()
    return nullcontext(call.workspace) if call.workspace else scratch()


@asynccontextmanager
async def with_files(prompt: str) -> AsyncIterator[tuple[str, dict[Path, Attachment]]]:
    """Save the run's attachments outside the workspace. Give a prompt that names them, and them."""
    if not ((call := served_call(prompt)) and call.attachments):
        yield prompt, {}
        return
    async with scratch() as folder:
        files = {folder / _file_name(n, each): each for n, each in enumerate(call.attachments, 1)}
        for path, each in files.items():
            await anyio.Path(path).write_bytes(each.data)
        listing = "\n".join(map(str, files))
        yield f"{prompt}\n\nThe user gave these files with the goal. Open them:\n{listing}", files


def _file_name(number: int, attachment: Attachment) -> str:
    name = attachment.name or "attachment"
    name = name if "." in name else f"{name}.{attachment.media_type.partition('/')[2]}"
    return f"{number}-" + re.sub(r"[^\w.-]", "_", name)[-_MAX_NAME_CHARS:]


class CommandExecutor(Program):
    """Runs `argv` for each call: the prompt goes to its stdin, and its stdout is the answer.

    It runs outside the sandbox, in the call's workspace or else the current folder, and gets
    keys only through `env`. `parse`, sync or async, turns stdout into the answer, and may call
    `current_call().report_usage`. Raises `TeamConfigError` if the program is not there.
    """

    def __init__(
        self,
        argv: Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        parse: Callable[[str], str | Awaitable[str]] | None = None,
    ) -> None:
        super().__init__(argv, env)
        if parse is not None and not callable(parse):
            raise TeamConfigError(f"parse must be a function, not {type(parse).__name__}")
        self._parse = parse

    async def open(self, resources: Resources) -> Opened:
        resources.secrets.update(self._keys)
        return Opened(self.execute, reserves=False, reports="cost" if self._parse else "nothing")

    async def execute(self, prompt: str) -> str:
        """Return the answer.

        Raises `TeamRunnerError` if the command fails or writes over 16 MB, and `FatalError` if
        it cannot be started.
        """
        call = CURRENT.get()
        async with with_files(with_board(prompt)) as (text, _):
            finished = await self._run(self._argv, text, call.workspace if call else None)
        if finished.status:
            raise self._failure(finished, await self._reason(finished.stdout))
        if finished.cut and len(finished.stdout.encode()) > MAX_OUTPUT_BYTES:
            raise CommandError(f"{self._name} wrote over {MAX_OUTPUT_BYTES:,} bytes to stdout")
        return redact(await self._answer(finished.stdout), self._keys)

    async def _answer(self, stdout: str) -> str:
        # Before parsing, as an error that `parse` raises may quote it.
        stdout = redact(stdout, self._keys)
        if (parse := self._parse) is None:
            return redact(without_terminal_codes(stdout), self._keys).rstrip()
        # In a list, as trio refuses a thread's result that is a coroutine.
        [answer] = await anyio.to_thread.run_sync(lambda: [parse(stdout)])
        if inspect.isawaitable(answer):
            answer = await answer
        if not isinstance(answer, str):
            raise CommandError(f"parse must return text, not {type(answer).__name__}")
        return answer

    async def _reason(self, stdout: str) -> str:
        """Let `parse` report what a failed command spent, say why it failed, or end the run."""
        try:
            await self._answer(stdout)
        except FatalError:
            raise
        except (ValueError, LookupError, TypeError):
            pass  # The exit status says more than a parser that met half an answer.
        except Exception as error:
            return f" ({helpful_part(str(error), _MAX_ERROR_CHARS)})"
        return ""
