"""A command-line agent as a member of a team."""

import inspect
import os
import shutil
from collections.abc import Awaitable, Callable, Mapping, Sequence

import anyio.to_thread

from teamrunner.calls.call import CURRENT
from teamrunner.core.errors import FatalError, TeamConfigError, TeamRunnerError
from teamrunner.core.limits import MAX_REPLY_CHARS
from teamrunner.core.text import quote
from teamrunner.tools.redaction import redact
from teamrunner.workspace.process import (
    StartError,
    checked_command,
    checked_env,
    helpful_part,
    run_process,
)
from teamrunner.workspace.secrets import is_secret_setting

MAX_OUTPUT_BYTES = MAX_REPLY_CHARS
_MAX_ERROR_CHARS = 1_500
_SCANNED_CHARS = 100_000


class CommandError(TeamRunnerError):
    """A command-line agent gave no answer. In a run, that is a failed attempt."""


class CommandExecutor:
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
        words = checked_command("argv", argv)
        if isinstance(words, str):
            raise TeamConfigError(
                f'argv must be a list of words, such as ["claude", "-p"], not {quote(words)}'
            )
        if parse is not None and not callable(parse):
            raise TeamConfigError(f"parse must be a function, not {type(parse).__name__}")
        self._env = checked_env(env)
        self._keys = [value for name, value in self._env.items() if is_secret_setting(name, value)]
        self._parse = parse
        self._name = quote(words[0])
        program = shutil.which(os.path.expanduser(words[0]), path=self._env.get("PATH"))
        if program is None:
            raise TeamConfigError(
                f"there is no program {self._name} that can be run; install it, or give its path"
            )
        # Fixed now, so that it is the same program in every workspace.
        self._argv = [os.path.abspath(program), *words[1:]]

    def __repr__(self) -> str:
        # The arguments may hold a key.
        return f"<CommandExecutor {self._name}>"

    async def execute(self, prompt: str) -> str:
        """Return the answer.

        Raises `TeamRunnerError` if the command fails or writes over 16 MB, and `FatalError` if
        it cannot be started.
        """
        call = CURRENT.get()
        try:
            finished = await run_process(
                self._argv,
                cwd=call.workspace if call else None,
                env=self._env,
                stdin=prompt,
                max_output=MAX_OUTPUT_BYTES,
            )
        except StartError as error:
            raise FatalError(str(error)) from None
        if finished.status:
            reason = await self._reason(finished.stdout)
            # Agents that answer in JSON put their errors there too.
            said = finished.stderr if finished.stderr.strip() else finished.stdout
            end = helpful_part(redact(said[-_SCANNED_CHARS:], self._keys), _MAX_ERROR_CHARS)
            status = finished.status
            how = f"exited with status {status}" if status > 0 else f"got signal {-status}"
            raise CommandError(f"{self._name} {how}{reason}: {end or 'no output'}")
        if finished.cut and len(finished.stdout.encode()) > MAX_OUTPUT_BYTES:
            raise CommandError(f"{self._name} wrote over {MAX_OUTPUT_BYTES:,} bytes to stdout")
        return redact(await self._answer(finished.stdout), self._keys)

    async def _answer(self, stdout: str) -> str:
        # Before parsing, as an error that `parse` raises may quote it.
        stdout = redact(stdout, self._keys)
        if (parse := self._parse) is None:
            return stdout.rstrip()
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
