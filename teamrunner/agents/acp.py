"""An agent that speaks the Agent Client Protocol, as a member. The SDK is imported on first use."""

import asyncio
import importlib
import json
import os
import shlex
import signal
import tempfile
from base64 import b64encode
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal
from urllib.parse import quote as url_quote

import anyio
import anyio.to_thread
import sniffio

from teamrunner.agents.command import (
    MAX_OUTPUT_BYTES,
    CommandError,
    Program,
    Reporter,
    only_reads,
    report_usage,
    scratch,
    served_call,
    with_board,
    working_folder,
)
from teamrunner.calls.call import in_tool_call
from teamrunner.calls.executor import Opened, Resources
from teamrunner.calls.interception import offline
from teamrunner.calls.questions import ask_later
from teamrunner.core.content import Attachment, as_part
from teamrunner.core.errors import FatalError, TeamConfigError, describe
from teamrunner.core.limits import MAX_REPLY_CHARS
from teamrunner.core.text import quote
from teamrunner.tools.builtin.access import Reads, Workspace, spellings
from teamrunner.tools.permissions import Approver, Gate, Permissions, Rule
from teamrunner.tools.redaction import Mask
from teamrunner.tools.tool import GuardedTool, ToolError, in_thread
from teamrunner.workspace.environment import child_environment
from teamrunner.workspace.layout import layout_of

Json = dict[str, Any]

START_SECONDS = 60
_LOGIN_NEEDED = -32_000
_STDERR_BYTES = 64_000
# By the protocol's kind of call, the tool whose rules apply. Any other needs a yes, by its kind.
_TOOLS = {"read": "read", "search": "grep", "edit": "edit", "delete": "write", "move": "write"}
_UNFINISHED = {
    "max_tokens": "its reply was cut off by the limit on output tokens",
    "max_turn_requests": "it ran out of steps",
    "refusal": "it refused",
}


class ACPExecutor(Program):
    """Starts `argv` for each call, and speaks the Agent Client Protocol with it, on asyncio.

    Its tool calls are events, and those that it asks about pass `permissions` and `approver`.
    Without rules it may change files in the call's workspace, and all else needs a yes, since it
    runs outside the sandbox. It gets keys only through `env`.

    Raises `TeamConfigError` if the program is not there, or for a rule on reading, which agents do
    not ask about. A run raises that, before any call, if the agent does not start or is logged out.
    """

    _reports: Literal["tokens", "nothing"] = "nothing"

    def __init__(
        self,
        argv: Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        permissions: Permissions | None = None,
        approver: Approver | None = None,
    ) -> None:
        super().__init__(argv, env)
        self._gate = Gate(permissions, None, approver)
        self._reading_gate = Gate(permissions, Permissions(deny=["edit", "write"]), approver)
        self.asks_later = approver is ask_later
        limits = (*permissions.deny, *permissions.ask, *permissions.only) if permissions else ()
        for rule in map(Rule.parse, limits):
            if any(map(rule.names, ("read", "glob", "grep"))):
                raise TeamConfigError(
                    f"{self._name} reads without asking, so it cannot be held to the rule "
                    f"{quote(rule.text)}; leave that out, and limit the program in its own settings"
                )

    async def open(self, resources: Resources) -> Opened:
        resources.secrets.update(self._keys)
        if not offline():
            await resources.hold(self, self._tried)
        return Opened(self.execute, reserves=False, reports=self._reports)

    @asynccontextmanager
    async def _tried(self) -> AsyncIterator[None]:
        try:
            async with scratch() as folder, self._session(folder):
                pass
        except FatalError as error:
            raise TeamConfigError(str(error)) from None
        yield

    async def execute(self, prompt: str) -> str:
        """Return what the agent says after its last tool call.

        Raises `TeamRunnerError` if it fails, and `FatalError` if it cannot start or is logged out.
        """
        served = served_call(prompt)
        async with working_folder() as folder, self._session(folder or Path.cwd()) as session:
            return await session.answer(with_board(prompt), served.attachments if served else ())

    @asynccontextmanager
    async def _session(self, folder: Path) -> AsyncIterator["_Session"]:
        if sniffio.current_async_library() != "asyncio":
            raise FatalError("an ACPExecutor works on asyncio only; run the team there")
        acp = await in_thread(partial(importlib.import_module, "acp"))
        with await in_thread(tempfile.TemporaryFile) as stderr:
            process = await self._start(folder, stderr)
            gate = self._reading_gate if only_reads() else self._gate
            session = _Session(self._name, folder, gate, self._reporter)
            session.agent = acp.connect_to_agent(session, process.stdin, process.stdout)
            try:
                with anyio.fail_after(START_SECONDS):
                    await session.begin(acp.PROTOCOL_VERSION)
                yield session
            except (acp.RequestError, OSError, ValueError) as error:
                said = await in_thread(partial(_tail, stderr))
                raise self._explained(error, said, began=bool(session.id)) from None
            finally:
                with anyio.CancelScope(shield=True):
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
                    await session.agent.close()
                    await process.wait()

    async def _start(self, folder: Path, stderr: IO[bytes]) -> asyncio.subprocess.Process:
        layout = await in_thread(partial(layout_of, folder))
        try:
            return await asyncio.create_subprocess_exec(
                *self._argv,
                cwd=folder,
                env=child_environment(layout.environment(self._env) if layout else self._env),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=stderr,
                limit=MAX_OUTPUT_BYTES,
                start_new_session=True,
            )
        except OSError as error:
            raise FatalError(f"cannot start {self._name}: {error}") from None

    def _explained(self, error: Exception, stderr: str, *, began: bool) -> Exception:
        code, data = getattr(error, "code", None), getattr(error, "data", None)
        if code is not None:
            why = self._end_of(f"{error} {data or ''}".strip())
        elif isinstance(error, TimeoutError):
            why = f"it did not speak the Agent Client Protocol within {START_SECONDS} seconds"
        else:
            why = f"{describe(error, self._reporter.safe)}; {self._end_of(stderr)}"
        if code == _LOGIN_NEEDED:
            return FatalError(f"{self._name} is not logged in ({why}); start it once, and log in")
        if not began:
            return FatalError(f"{self._name} did not start: {why}")
        # Some give the provider's status, and no other attempt could fix an outage or a quota.
        is_outage = isinstance(code, int) and (code in (401, 403, 429) or 500 <= code < 600)
        return (FatalError if is_outage else CommandError)(f"{self._name} failed: {why}")


def _tail(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _STDERR_BYTES, 0))
    return file.read().decode(errors="replace")


class _Session:
    """One prompt. The SDK calls `session_update` and `request_permission`, in tasks of its own."""

    agent: Any

    def __init__(self, name: str, folder: Path, gate: Gate, reporter: Reporter) -> None:
        self.id = ""
        self._name, self._folder, self._gate, self._reporter = name, folder, gate, reporter
        self._takes: Any = None
        # What it has said since its last tool call, and before that.
        self._said: list[str] = []
        self._said_before = ""
        self._size = 0
        self._calls: dict[str, Json] = {}
        self._ended: set[str] = set()
        self._asked: Counter[str] = Counter()
        self._tokens: list[Json] = []
        self._totals: Json = {}
        self._cost: float | None = None
        self._scope = anyio.CancelScope()
        self._failure: Exception | None = None

    async def begin(self, version: int) -> None:
        greeting = await self.agent.initialize(version)
        self._takes = getattr(greeting.agent_capabilities, "prompt_capabilities", None)
        self.id = (await self.agent.new_session(str(self._folder), mcp_servers=[])).session_id

    async def answer(self, prompt: str, attachments: Sequence[Attachment]) -> str:
        blocks, name = (
            [{"type": "text", "text": prompt}, *map(self._block, attachments)],
            self._name,
        )
        ending = None
        try:
            with self._scope:
                ending = await self.agent.prompt(session_id=self.id, prompt=blocks)
        finally:
            self._report_spending(ending.field_meta or {} if ending else {})
        if self._failure or ending is None:
            raise self._failure or CommandError(f"{name} gave no answer")
        if ending.stop_reason != "end_turn":
            raise CommandError(
                f"{name} failed: {_UNFINISHED.get(ending.stop_reason, 'it stopped')}"
            )
        return self._reporter.safe("".join(self._said).strip() or self._said_before)

    def _block(self, attachment: Attachment) -> Json:
        if isinstance(part := as_part(attachment), str):
            return {"type": "text", "text": part}
        data, kind = b64encode(attachment.data).decode(), attachment.media_type
        if kind.startswith("image/") and self._takes and self._takes.image:
            return {"type": "image", "data": data, "mimeType": kind}
        if not (self._takes and self._takes.embedded_context):
            raise FatalError(f"{self._name} cannot take {attachment}")
        uri = f"attachment:///{url_quote(attachment.name or 'attachment')}"
        return {"type": "resource", "resource": {"uri": uri, "blob": data, "mimeType": kind}}

    def _stop(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self._scope.cancel()

    # What it tells

    async def session_update(self, update: Any, **_: object) -> None:
        told: Json = update.model_dump(mode="json", exclude_none=True)
        match told:
            case {"session_update": "agent_message_chunk", "content": {"text": text}}:
                self._said.append(text)
                self._size += len(text)
                if self._size > MAX_REPLY_CHARS:
                    self._stop(
                        CommandError(f"{self._name} said over {MAX_REPLY_CHARS:,} characters")
                    )
            case {"session_update": "tool_call" | "tool_call_update"}:
                self._hear_of(told)
            case {"session_update": "token_usage", "usage": usage}:
                self._tokens.append(usage)
            case {"session_update": "usage_update"}:
                self._totals = told.get("cumulative_usage") or self._totals
                if (cost := told.get("cost")) and cost["currency"].upper() == "USD":
                    self._cost = cost["amount"]

    def _hear_of(self, told: Json, refusal: str = "") -> Json:
        """Report a tool call's start and its end, once each. Return all that is known of it."""
        if (id_ := told["tool_call_id"]) in self._ended:
            return told
        is_new = id_ not in self._calls
        call = self._calls[id_] = self._calls.get(id_, {}) | told
        kind = call.get("kind", "other")
        if is_new:
            self._said_before = "".join(self._said).strip() or self._said_before
            self._said.clear()
            self._reporter.report_call(id_, kind, call.get("raw_input") or call.get("title"))
        if refusal or call.get("status") in ("completed", "failed"):
            self._ended.add(id_)
            del self._calls[id_]
            parts = (each.get("content", {}).get("text", "") for each in call.get("content", ()))
            output = refusal or "\n".join(filter(None, parts))
            self._reporter.report_result(
                id_, kind, output, failed=call.get("status") != "completed"
            )
        return call

    def _report_spending(self, meta: Json) -> None:
        # Gemini has its counts in an extension.
        quota = meta.get("quota")
        counted = self._totals or (isinstance(quota, dict) and quota.get("token_count"))
        usages = [counted] if isinstance(counted, dict) else self._tokens
        if usages or self._cost is not None:
            kinds = ("input", "output", "cached_read")
            inputs, outputs, cached = (sum(u.get(f"{k}_tokens", 0) for u in usages) for k in kinds)
            report_usage(max(inputs, cached), outputs, cached, self._cost)

    # What it asks

    async def request_permission(self, tool_call: Any, options: Sequence[Any], **_: object) -> Json:
        told = tool_call.model_dump(mode="json", exclude_none=True)
        call, wanted = self._hear_of(told), "reject_once"
        try:
            for tool, arguments in await in_thread(partial(self._calls_of_ours, call)):
                # Named by what it does, so that an answer finds it when the call starts again.
                self._asked[action := json.dumps([tool.name, arguments], sort_keys=True)] += 1
                with in_tool_call((action, self._asked[action])):
                    await self._gate.admit(tool, arguments, self._reporter.safe)
            wanted = "allow_once"
        except ToolError as refusal:
            self._hear_of(told, str(refusal))
        except Exception as error:
            self._stop(error)
        # Never "always", which would let later calls past the rules, and may outlast the run.
        if chosen := next((each.option_id for each in options if each.kind == wanted), None):
            return {"outcome": {"outcome": "selected", "optionId": chosen}}
        return {"outcome": {"outcome": "cancelled"}}

    def _calls_of_ours(self, call: Json) -> list[tuple[GuardedTool, Json]]:
        """Put a request as calls of our own tools, which must all be allowed. This blocks."""
        kind, title, given = call.get("kind", "other"), call.get("title", ""), call.get("raw_input")
        if kind == "execute":
            line = given.get("command", title) if isinstance(given, dict) else title
            line = shlex.join(map(str, line)) if isinstance(line, list) else str(line)
            return [(_guarded("bash", [line], "command", "ask"), {"command": line})]
        places = (*call.get("locations", ()), *call.get("content", ()))
        paths = list(dict.fromkeys(each["path"] for each in places if "path" in each))
        if not (kind in _TOOLS and paths):
            name = str(_TOOLS.get(kind, kind))
            default: Literal["allow", "ask"] = "allow" if kind == "think" else "ask"
            return [(_guarded(name, [], "path", default), {"title": title, "input": given})]
        tool, gate = _TOOLS[kind], self._gate
        workspace = Workspace(self._folder, gate.readable, gate.opens_to_tools, Reads(), Mask())
        files = [workspace.locate(path, writable=tool in ("edit", "write")) for path in paths]
        return [
            (_guarded(tool, spellings(self._folder, path), "path", "allow"), {"path": file.name})
            for path, file in zip(paths, files, strict=True)
        ]


def _guarded(
    name: str,
    subjects: Sequence[str],
    kind: Literal["path", "command"],
    default: Literal["allow", "ask"],
) -> GuardedTool:
    """Make a tool for the gate to judge. The agent runs the call itself."""
    return GuardedTool(name, "", {}, str, subject=lambda _: subjects, kind=kind, default=default)
