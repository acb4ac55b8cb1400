"""Permission for tool calls: --allow and --deny, and asking the user in a terminal."""

import asyncio
import os
import shlex
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import anyio
from rich.text import Text

from teamrunner.cli.output import counted, one_line, verbatim
from teamrunner.cli.screen import Screen
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.tools.builtin.access import spellings
from teamrunner.tools.permissions import (
    BUILT_IN,
    ApprovalRequest,
    Decision,
    Permissions,
    Rule,
    RuleApprover,
    ToolRules,
)
from teamrunner.tools.tool import in_thread

_MAX_HINT_CHARS = 200
_MAX_ANSWER_BYTES = 4_096


def checked_rules(flag: str, rules: Sequence[str]) -> Sequence[str]:
    """Refuse a rule that cannot be read or names no tool, since it would do nothing."""
    for text in rules:
        try:
            rule = Rule.parse(text)
        except TeamConfigError as error:
            raise TeamConfigError(f"{flag}: {error}") from None
        if not any(map(rule.names, BUILT_IN)):
            missing = unknown("tool", rule.tool, BUILT_IN)
            raise TeamConfigError(f"{flag}: {missing} (a rule is written as 'read(data/**)')")
    return rules


class TerminalApprover(RuleApprover):
    """Approves what --allow covers, and asks about the rest. Its rules never cause a question."""

    def __init__(self, rules: Sequence[str], workspace: Path | None, screen: Screen) -> None:
        self.granted = Permissions(allow=checked_rules("--allow", rules))
        self._workspace = workspace
        self._screen = screen
        self._turn = anyio.Lock()

    async def __call__(self, request: ApprovalRequest) -> bool:
        if (await in_thread(lambda: self._decide(request, self.granted))).outcome == "allow":
            return True
        async with self._turn:
            if self._screen.is_terminal and (keyboard := _open_keyboard()) is not None:
                return await self._ask(request, keyboard)
        if request.member_id is None:
            return False  # It is about the checks, and the run's own error says what to add.
        rule = await in_thread(lambda: self._missing_rule(request))
        self._screen.say(
            f"warning: {_asker(request)} was refused {request.tool}, as there is no terminal to "
            f"ask in; to permit the call, add --allow {shlex.quote(rule)}",
            "yellow",
        )
        return False

    def _decide(self, request: ApprovalRequest, permissions: Permissions) -> Decision:
        rules = ToolRules(permissions, request.tool)
        if request.tool == "bash":
            return rules.decide([request.arguments["command"]], "command", "ask")
        if request.tool in BUILT_IN and self._workspace:
            path = request.arguments.get("path")
            return rules.decide(spellings(self._workspace, path or "."), "path", "ask")
        return rules.decide((), None, "ask")

    def _missing_rule(self, request: ApprovalRequest) -> str:
        if request.tool not in BUILT_IN:
            return request.tool
        # Given any pattern for the tool, the rules name the narrowest one that is missing.
        patterned = Permissions(allow=[*self.granted.allow, f"{request.tool}(-)"])
        rule = self._decide(request, patterned).grant
        return rule if rule and len(rule) <= _MAX_HINT_CHARS else request.tool

    async def _ask(self, request: ApprovalRequest, keyboard: int) -> bool:
        title = f"{_asker(request)} wants to use {request.tool}: {request.reason}"
        lines = _spelled_out(request)
        # The start of a long call may have scrolled away by the time that the question shows.
        question = "Allow?" if len(lines) == 1 else f"Allow all {counted(len(lines), 'line')}?"
        with self._screen.held() as console:
            answer = _next_line(keyboard)
            console.print(Text(one_line(title), "bold yellow"))
            for line in lines:
                console.print(Text.assemble(("  | ", "yellow"), verbatim(line)), soft_wrap=True)
            console.print(Text(f"{question} [y/N] ", "bold"), end="")
            typed = b""
            try:
                typed = await asyncio.wrap_future(answer)
            finally:
                if not typed.endswith(b"\n"):
                    console.print()
        return typed.strip().lower() in (b"y", b"yes")


def _asker(request: ApprovalRequest) -> str:
    member = request.member_id or "The run"
    return f"{member} on {request.task_id}" if request.task_id else member


def _spelled_out(request: ApprovalRequest) -> list[str]:
    if request.tool == "bash":
        return str(request.arguments["command"]).split("\n")
    shown = "\n".join(f"{name}: {value}" for name, value in request.arguments.items())
    return shown.split("\n")


def _open_keyboard() -> int | None:
    """Open the terminal, also where stdin has brought the goal."""
    try:
        if os.isatty(0):
            return os.dup(0)
        return os.open("CONIN$" if sys.platform == "win32" else "/dev/tty", os.O_RDONLY)
    except OSError:
        return None


def _next_line(keyboard: int) -> Future[bytes]:
    """Read what is typed from now on, in a thread that cannot hold up the exit, and close."""
    if sys.platform != "win32":
        import termios

        # A "y" typed before the question was shown is no answer to it.
        with suppress(termios.error):
            termios.tcflush(keyboard, termios.TCIFLUSH)
    line: Future[bytes] = Future()
    line.set_running_or_notify_cancel()

    def read() -> None:
        try:
            line.set_result(os.read(keyboard, _MAX_ANSWER_BYTES))
        except OSError:
            line.set_result(b"")
        finally:
            os.close(keyboard)

    threading.Thread(target=read, daemon=True).start()
    return line
