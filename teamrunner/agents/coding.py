"""Claude Code, Codex and Gemini as members, and the one line that names any such program."""

import json
import os
import re
import shlex
import tomllib
from abc import abstractmethod
from argparse import ArgumentError, ArgumentParser
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Literal

import anyio.to_thread

from teamrunner.agents.acp import ACPExecutor
from teamrunner.agents.command import (
    CommandError,
    CommandExecutor,
    Program,
    find_program,
    only_reads,
    report_usage,
    with_board,
    with_files,
    working_folder,
)
from teamrunner.calls.call import CURRENT, ActiveCall, clock_stopped, report
from teamrunner.calls.executor import AgentExecutor, Opened, Resources
from teamrunner.calls.interception import offline
from teamrunner.calls.reservations import Reservation, reserve
from teamrunner.core.budget import Amount
from teamrunner.core.content import Attachment
from teamrunner.core.errors import BudgetExhausted, FatalError, TeamConfigError
from teamrunner.core.events import Notice, UsageReported
from teamrunner.core.text import quote
from teamrunner.core.usage import Usage
from teamrunner.llm.providers import KEY_VARIABLES
from teamrunner.llm.wire.base import MALFORMED, Json, answer_text
from teamrunner.tools.permissions import Approver, Gate, Permissions, Rule, RuleApprover
from teamrunner.workspace.process import Finished, GivenCommand, checked_command, run_process
from teamrunner.workspace.secrets import is_secret_setting

# By program: its package on npm, and the variables that it is given.
_KNOWN = {
    "claude": ("@anthropic-ai/claude-code", "ANTHROPIC_|CLAUDE_|DISABLE_"),
    "codex": ("@openai/codex", "OPENAI_|AZURE_OPENAI_|CODEX_"),
    "gemini": ("@google/gemini-cli", "GEMINI_|GOOGLE_"),
}
_CLOUDS = {"CLAUDE_CODE_USE_BEDROCK": "|AWS_", "CLAUDE_CODE_USE_VERTEX": "|GOOGLE_|CLOUD_ML_"}
# A saved login may be in the desktop's keyring, and a proxy may need a password.
_FOR_KNOWN = r"|DBUS_SESSION_BUS_ADDRESS$|(?i:(HTTPS?|ALL)_PROXY)$"
# Each provider's key, with all that says where it is to be sent. AWS's others are for far more.
_FOR_ANY = "|".join(
    [
        *sorted({name.partition("_")[0] + "_" for name in KEY_VARIABLES} - {"AWS_"}),
        "AWS_(BEARER_TOKEN_BEDROCK|BEDROCK_|(DEFAULT_)?REGION)",
    ]
)
_ACP = "acp:"
_SHELL_SYNTAX = re.compile(r"[|&;<>]+|2>.*")
_INTERPRETER = re.compile(r"python[\d.]*|(ba|z|da)?sh|node|tsx|deno|bun|ruby|perl|php|java|run")
_LOGIN_SECONDS = 60
_LEAST_KEY_CHARS = 16
_NO_OPTION = "--no-such-option"


def coding_agent(
    command: GivenCommand,
    *,
    permissions: Permissions | None = None,
    approver: Approver | None = None,
) -> AgentExecutor:
    """Return an executor for an agent that is installed here, with the user's own login.

    `command` is `"claude"`, `"codex"` or `"gemini"`, with any options of theirs after it; `"acp:"`
    and a command line that speaks the Agent Client Protocol; or any other command line, which
    reads the prompt on stdin and is given the providers' keys. No shell reads it.

    Raises `TeamConfigError` if the program is missing, or could not be held to `permissions`.
    A run raises that, before any call, if the program is not logged in.
    """
    words = words_of(command)
    if is_acp := words[0].startswith(_ACP):
        words = words_of([*filter(None, [words[0].removeprefix(_ACP)]), *words[1:]])
    if not (name := "" if is_acp else _known_name(words)):
        env = _variables(_FOR_ANY)
        if is_acp:
            return ACPExecutor(words, env=env, permissions=permissions, approver=approver)
        _refuse_limits(words[0], permissions)
        return CommandExecutor(words, env=env)

    package, given = _KNOWN[name]
    if name == "claude":
        given += "".join(more for flag, more in _CLOUDS.items() if os.environ.get(flag))
    env = _variables(given + _FOR_KNOWN)
    try:
        find_program(words[0], env)
    except TeamConfigError as error:
        raise TeamConfigError(f"{error} (npm install -g {package})") from None
    if name == "gemini":
        return _Gemini([*words, "--acp"], env=env, permissions=permissions, approver=approver)
    if name == "claude":
        granted = approver.granted.allow if isinstance(approver, RuleApprover) else ()
        return _ClaudeCode(words, env, permissions or Permissions(), granted)
    _refuse_limits(name, permissions)
    return _Codex(words, env)


def _variables(pattern: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if re.match(pattern, name)}


def words_of(command: GivenCommand, folder: Path = Path()) -> list[str]:
    """Split a line. The files that make up the program are made absolute, as it is run in a copy.

    There they could be missing, or be changed by a worker. Any other file is left to be the copy's.
    """
    if isinstance(line := checked_command("the command", command), str):
        try:
            line = tuple(shlex.split(line))
        except ValueError as error:
            raise TeamConfigError(f"cannot read the command {quote(str(line))}: {error}") from None
        if any(map(_SHELL_SYNTAX.fullmatch, line)) or re.match(r"\w+=", line[0]):
            raise TeamConfigError(
                f"no shell reads {quote(str(command))}; put it in a script, and name that"
            )
    words, only_options, before = list(line), _known_name(line), ""
    for n, word in enumerate(line):
        runs = _INTERPRETER.fullmatch(Path(before.removeprefix(_ACP)).name)
        if ((only_options or runs) if n else "/" in word) and os.path.isfile(folder / word):
            words[n] = os.path.abspath(folder / word)
        before = before if word.startswith("-") else word
    return words


def option_with_a_key(command: GivenCommand) -> str | None:
    """Return the option of a command line whose value is a key, if it has one."""
    for word, following in pairwise([*words_of(command), ""]):
        name, _, value = word.partition("=")
        is_named = name.startswith("--") and len(value := value or following) >= _LEAST_KEY_CHARS
        if is_named and is_secret_setting(name[2:].replace("-", "_").upper(), value):
            return name
    return None


def name_of(command: GivenCommand) -> str:
    return Path(next(filter(None, (w.removeprefix(_ACP) for w in words_of(command))), "")).stem


def is_general(command: GivenCommand) -> bool:
    """Say whether it is known to be an agent that can plan and review too."""
    return (words := words_of(command))[0].startswith(_ACP) or bool(_known_name(words))


def _known_name(words: Sequence[str]) -> str:
    """Return the program's name if it is one that we drive, and only options follow it."""
    name = Path(words[0]).stem if words else ""
    return name if name in _KNOWN and all(word.startswith("-") for word in words[1:2]) else ""


def _refuse_limits(name: str, permissions: Permissions | None) -> None:
    if permissions and (rules := (*permissions.deny, *permissions.ask, *permissions.only)):
        raise TeamConfigError(
            f"{quote(name)} cannot be held to the rule {quote(rules[0])}; "
            "leave that out, and limit the program in its own settings"
        )


class _Gemini(ACPExecutor):
    """Through the protocol it works in a folder that it does not trust, and so starts no hooks."""

    _reports = "tokens"


class _Driven(Program):
    """A program whose events we read, one JSON object a line, once it has ended."""

    _reports: Literal["cost", "tokens"]
    _status: Sequence[str]
    _how_to_log_in: str
    _options: Sequence[str]
    # The options that the user gave.
    _own: Sequence[str]
    _gate = Gate()

    async def open(self, resources: Resources) -> Opened:
        resources.secrets.update(self._keys)
        if self._own and not offline():
            # It names the first option that it does not know, and starts nothing.
            argv = [self._argv[0], *self._options, *self._own, _NO_OPTION]
            said = (await run_process(argv, env=self._env, seconds=_LOGIN_SECONDS)).stderr
            if (error := re.search("^error: (.*)", said, re.M)) and _NO_OPTION not in error[1]:
                raise TeamConfigError(f"{self._name} refuses its options: {self._end_of(error[1])}")
        if not (offline() or await anyio.to_thread.run_sync(self._needs_no_login)):
            argv = [self._argv[0], *self._status]
            finished = await run_process(argv, env=self._env, seconds=_LOGIN_SECONDS)
            if finished.status != 0:
                said = f" ({self._end_of(finished.stderr)})" if finished.stderr.strip() else ""
                raise TeamConfigError(f"{self._name} is not logged in{said}; {self._how_to_log_in}")
        return Opened(
            self.execute, reserves=False, reports=self._reports, readable=self._gate.readable
        )

    def _needs_no_login(self) -> bool:
        return False

    async def execute(self, prompt: str) -> str:
        async with working_folder() as folder, with_files(with_board(prompt)) as (text, files):
            try:
                return self._reporter.safe(await self._answer(text, files, folder))
            except MALFORMED as error:
                raise CommandError(f"cannot read what {self._name} wrote: {error!r}") from None

    @abstractmethod
    async def _answer(
        self, prompt: str, files: Mapping[Path, Attachment], folder: Path | None
    ) -> str: ...

    def _error(self, said: str, *, ends_the_run: bool) -> Exception:
        """What another attempt could not fix uses none, and leaves the run to be resumed."""
        return (FatalError if ends_the_run else CommandError)(
            f"{self._name} failed: {self._end_of(said)}"
        )


def _events(stdout: str) -> Iterator[Json]:
    for line in stdout.split("\n"):
        with suppress(ValueError, RecursionError):
            if isinstance(event := json.loads(line), dict):
                yield event


# Claude Code

_CLAUDE_OPTIONS = (
    *("--print", "--output-format", "stream-json", "--verbose", "--no-session-persistence"),
    # The copy's own settings, hooks, MCP servers and CLAUDE.md may be a worker's doing.
    *("--setting-sources", "user"),
)
_CLAUDE_SANDBOX = {
    "enabled": True,
    "autoAllowBashIfSandboxed": True,
    "allowUnsandboxedCommands": False,
}
_CLAUDE_TOOLS = {
    "bash": "Bash",
    "read": "Read",
    "write": "Edit",
    "edit": "Edit",
    "glob": "Glob",
    "grep": "Grep",
    "web_search": "WebSearch",
}
_MERGED = ("sandbox", "permissions")
# What one of its model calls is taken to cost. It looks at its limit only after each.
_CALL_USD = 0.25
# A reservation counts in these.
_USD = 1_000
_GO_ON = "You have begun this work already, and were interrupted. Look at the files, and go on."


class _ClaudeCode(_Driven):
    _reports = "cost"
    _options = _CLAUDE_OPTIONS
    _status = ("auth", "status")
    _how_to_log_in = "run `claude auth login`, or set ANTHROPIC_API_KEY"

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        permissions: Permissions,
        granted: Sequence[str],
    ) -> None:
        super().__init__(argv, env)
        _refuse_limits(argv[0], Permissions(only=permissions.only))
        # Or an "@path" in a prompt, which may be a worker's text, would fetch any file unasked.
        self._env["CLAUDE_CODE_DISABLE_ATTACHMENTS"] = "1"
        self._gate = Gate(permissions)
        self._own, self._settings = _apart_from_settings(self._argv[1:])
        self._allow = _claude_rules([*permissions.allow, *granted])
        # Nobody could answer.
        self._deny = _claude_rules([*permissions.deny, *permissions.ask])

    def _needs_no_login(self) -> bool:
        return bool(self._settings)

    def _command(self) -> list[str]:
        """Only the last --settings counts, so ours are merged into the user's."""
        sandbox, rules = (self._settings.get(key, {}) for key in ("sandbox", "permissions"))
        allow, deny, mode = self._allow, self._deny, "acceptEdits"
        sandbox = _CLAUDE_SANDBOX | sandbox
        if only_reads():
            allow = [rule for rule in allow if not rule.startswith("Bash")]
            deny, mode = [*deny, "Edit", "Write", "NotebookEdit"], "default"
            sandbox["autoAllowBashIfSandboxed"] = False
        rules = rules | {
            "allow": [*rules.get("allow", ()), *allow],
            "deny": [*rules.get("deny", ()), *deny],
        }
        settings = json.dumps(self._settings | {"sandbox": sandbox, "permissions": rules})
        options = [*self._options, "--permission-mode", mode, "--settings", settings]
        return [self._argv[0], *options, *self._own]

    async def _answer(
        self, prompt: str, files: Mapping[Path, Attachment], folder: Path | None
    ) -> str:
        argv = [*self._command(), *(f"--add-dir={path.parent}" for path in list(files)[:1])]
        call, text, spent = CURRENT.get(), prompt, 0.0
        while True:
            held = await _share_of_budget(call, spent) if call else None
            finished, result = await self._run_within(held, argv, text, folder)
            if not (held and result.get("subtype") == "error_max_budget_usd"):
                break
            text, spent = f"{prompt}\n\n{_GO_ON}", result["total_cost_usd"]
        if not result:
            raise self._failure(finished)
        if result["is_error"]:
            said = result.get("result") or str(result.get("errors") or result["subtype"])
            of_the_service = result.get("terminal_reason") == "api_error"
            raise self._error(
                said, ends_the_run=of_the_service and result.get("api_error_status") != 400
            )
        return str(result["result"])

    async def _run_within(
        self, held: Reservation | None, argv: list[str], prompt: str, folder: Path | None
    ) -> tuple[Finished, Json]:
        if held:
            argv = [*argv, f"--max-budget-usd={max(held.amount.usd - _CALL_USD, 1 / _USD):.4f}"]
        events: list[Json] = []
        result: Json = {}
        finished = None
        try:
            finished = await self._run(
                argv, prompt, folder, lambda out: events.extend(_events(out))
            )
            result = next((each for each in reversed(events) if each.get("type") == "result"), {})
            self._report_spending(result)
        finally:
            if held:
                if not result:
                    replies = {e["message"]["id"] for e in events if e.get("type") == "assistant"}
                    # Unless it ended before it began, one more call may have been in flight.
                    calls = len(replies) + bool(events or finished is None)
                    lost = Usage(cost_usd=min(calls * _CALL_USD, held.amount.usd))
                    report(UsageReported(Usage(calls=1, cost_usd=None if calls else 0), lost))
                held.release()
        if unfinished := self._report_tools(events, result):
            await anyio.to_thread.run_sync(_remove_drafts, unfinished, folder or Path.cwd())
        return finished, result

    def _report_spending(self, result: Json) -> None:
        # "usage" leaves out its subagents and its small model.
        for usage in result.get("modelUsage", {}).values():
            cached = usage["cacheReadInputTokens"]
            inputs = usage["inputTokens"] + usage["cacheCreationInputTokens"] + cached
            report_usage(inputs, usage["outputTokens"], cached, usage["costUSD"])
        if result and not result.get("modelUsage"):
            report_usage(0, 0, 0, result.get("total_cost_usd"))

    def _report_tools(self, events: list[Json], result: Json) -> list[str]:
        """Return the files that it was writing when it ended."""
        calls: dict[str, Json] = {}
        for event in events:
            said = event["message"]["content"] if event.get("type") in ("assistant", "user") else ()
            for block in said if isinstance(said, list) else ():
                if block["type"] == "tool_use":
                    calls[block["id"]] = block
                    self._reporter.report_call(block["id"], block["name"], block["input"])
                elif block["type"] == "tool_result" and (
                    use := calls.pop(block["tool_use_id"], None)
                ):
                    output, failed = answer_text(block.get("content")), bool(block.get("is_error"))
                    self._reporter.report_result(use["id"], use["name"], output, failed=failed)
        denied = [
            each for each in result.get("permission_denials", ()) if each["tool_name"] == "Bash"
        ]
        for each in () if only_reads() else denied[:1]:
            line = quote(self._reporter.safe(str(each["tool_input"].get("command"))))
            report(
                Notice(
                    f"{self._name} was refused the command {line}; permit it with --allow or an "
                    "allow rule, or give Claude Code its sandbox: install bubblewrap and socat"
                )
            )
        return [str(path) for use in calls.values() if (path := use["input"].get("file_path"))]


def _apart_from_settings(options: Sequence[str]) -> tuple[list[str], Json]:
    """Return the options without --settings, and what that one holds or names."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--settings", default="{}")
    try:
        known, others = parser.parse_known_args(options)
        is_text = (given := known.settings).lstrip().startswith("{")
        settings = json.loads(given if is_text else Path(given).expanduser().read_bytes())
        return others, settings | {k: {**settings[k]} for k in _MERGED if k in settings}
    except (ArgumentError, OSError, ValueError, TypeError, RecursionError) as error:
        raise TeamConfigError(f"cannot read Claude Code's --settings: {error}") from None


def _claude_rules(texts: Sequence[str]) -> list[str]:
    rules = list(map(Rule.parse, texts))
    return [
        # To Claude Code, a leading slash is the folder of its settings.
        theirs if rule.whole else f"{theirs}({'.' * (ours != 'bash' and each[0] == '/')}{each})"
        for rule in rules
        for ours, theirs in _CLAUDE_TOOLS.items()
        if rule.names(ours)
        for each in rule.spellings
        if each
    ] + [rule.tool for rule in rules if re.match("[A-Z]|mcp__", rule.tool)]


async def _share_of_budget(call: ActiveCall, spent: float) -> Reservation | None:
    """Reserve what is left of a cap on cost, less the shares of those that may run beside it.

    One that has `spent` its share must read all again, so it waits for all that is left.
    """
    if not (call.ledger and call.ledger.caps_cost):
        return None
    member, at_once = call.request.member, 1
    if call.messenger and call.task and not spent:
        others = call.messenger.other_tasks(call)
        undone = {call.task.id, *(task.id for task in others)}
        at_once += sum(undone.isdisjoint(task.depends_on) for task in others)
    at_once = min(at_once, member.role_concurrency or member.concurrency)
    room = (call.ledger.room - call.kept()).usd
    share, least = min(max(room / at_once, 2 * _CALL_USD), room), spent + _CALL_USD
    try:
        if share >= least:
            with clock_stopped():
                most = int(share * _USD)
                held = await reserve(call.ledger, lambda n: Amount(usd=n / _USD), most, call.kept)
            if held.amount.usd >= least:
                return held
            held.release()
        raise BudgetExhausted(f"the budget has less than the ${least:.2f} that Claude Code needs")
    except BudgetExhausted:
        if not spent:
            report_usage(0, 0, 0, 0)
        raise


def _remove_drafts(paths: Sequence[str], folder: Path) -> None:
    """Stopped in the middle of a write, it leaves a file that would count as its work."""
    for path in (Path(os.path.realpath(folder / each)) for each in paths):
        if path.is_relative_to(os.path.realpath(folder)) and path.parent.is_dir():
            for name in os.listdir(path.parent):
                if re.fullmatch(rf"{re.escape(path.name)}\.tmp\.\d+\.[0-9a-f]+", name):
                    (path.parent / name).unlink()


# Codex

_CODEX_OPTIONS = (
    *("exec", "--json", "--skip-git-repo-check", "--ephemeral"),
    # It is given the instructions as they were before any work.
    *("--config", "project_doc_max_bytes=0"),
)
_CODEX_SANDBOX = re.compile("-s$|--sandbox|--approve-for-me|--dangerously-bypass-approvals")
_CODEX_PROVIDER = re.compile("--oss|-p$|--profile|.*model_provider")
_CODEX_OUTAGE = re.compile(
    r"\b(40[1-3]|429|5\d\d)\b|usage limit|quota|log(ged)? ?in|sign in|disconnected|high demand",
    re.I,
)


class _Codex(_Driven):
    _reports = "tokens"
    _options = _CODEX_OPTIONS
    _status = ("login", "status")
    _how_to_log_in = "run `codex login`, or set CODEX_API_KEY"

    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        super().__init__(argv, env)
        self._own = self._argv[1:]

    def _needs_no_login(self) -> bool:
        """`codex login status` knows neither that key nor another provider."""
        if self._env.get("CODEX_API_KEY") or any(map(_CODEX_PROVIDER.match, self._own)):
            return True
        with suppress(OSError, ValueError, RuntimeError):
            home = Path(self._env.get("CODEX_HOME") or Path.home() / ".codex")
            config = tomllib.loads((home / "config.toml").read_text(encoding="utf-8"))
            return bool(config.get("profile") or config.get("model_provider", "openai") != "openai")
        return False

    async def _answer(
        self, prompt: str, files: Mapping[Path, Attachment], folder: Path | None
    ) -> str:
        images = (path for path, each in files.items() if each.media_type.startswith("image/"))
        argv = [self._argv[0], *self._options, *self._own]
        if not any(map(_CODEX_SANDBOX.match, self._own)):
            argv += ["-s", "read-only" if only_reads() else "workspace-write"]
        argv += [*(f"--image={path}" for path in images), "--", "-"]
        finished, answer, failure, done = await self._run(argv, prompt, folder), "", "", False
        for event in _events(finished.stdout):
            match event:
                case {"type": "item.completed", "item": {"type": "agent_message", "text": text}}:
                    answer = text
                case {"type": "item.completed", "item": item}:
                    self._report_item(item)
                case {"type": "turn.completed", "usage": usage}:
                    counts = (
                        usage[f"{kind}_tokens"] for kind in ("input", "output", "cached_input")
                    )
                    report_usage(next(counts), next(counts), next(counts), None)
                    done = True
                case {"type": "turn.failed", "error": {"message": message}}:
                    failure = message
        if failure:
            raise self._error(failure, ends_the_run=bool(_CODEX_OUTAGE.search(failure)))
        if finished.status or not done:
            raise self._failure(finished)
        return answer

    def _report_item(self, item: Json) -> None:
        if (kind := item["type"]) in ("command_execution", "file_change", "mcp_tool_call"):
            given = {k: item[k] for k in ("command", "changes", "tool", "arguments") if k in item}
            self._reporter.report_call(item["id"], kind, given)
            output = item.get("aggregated_output") or ""
            self._reporter.report_result(
                item["id"], kind, output, failed=item.get("status") != "completed"
            )
