"""A member's executor: checking one when it is bound, and opening it for a run."""

import inspect
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from teamrunner.calls.executor import BuiltinExecutor, Execute, Opened, Resources
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.roster import MemberInfo, TeamMember
from teamrunner.core.text import quote

Binding = BuiltinExecutor | Execute


@dataclass(frozen=True, slots=True)
class OpenMember:
    """A member and its executor, ready for one run. `built_in` is false for other people's code."""

    info: MemberInfo
    executor: Opened
    built_in: bool = False
    workspace: Path | None = None


def binding_for(member_id: str, executor: object) -> Binding:
    """Return what to call for the member, or raise `TeamConfigError` if it cannot be awaited."""
    if isinstance(executor, BuiltinExecutor):
        return executor
    subject = f"the executor for {quote(member_id)}"
    if isinstance(executor, type):
        raise TeamConfigError(f"{subject} is the class {executor.__name__}; pass an instance of it")
    execute = getattr(executor, "execute", executor)
    if not callable(execute):
        if hasattr(executor, "session_for_agent"):
            raise TeamConfigError(
                f"{subject} is an Agent; use bind_agent, or pass agent.session_for_agent(...)"
            )
        raise TeamConfigError(
            f"{subject} must be an async function or have `async def execute(self, prompt)`, "
            f"and a {type(executor).__name__} is neither"
        )
    if inspect.isasyncgenfunction(execute):
        raise TeamConfigError(f"{subject} yields its answer; have it return the whole text")
    if is_sync(execute):
        raise TeamConfigError(
            f"{subject} is not async; define it with `async def`, "
            "and run blocking code in it through anyio.to_thread.run_sync"
        )
    # Found only by its reply, this would cost a whole run for each attempt.
    if _returned_by(execute) in ("TeamRunResult", "TeamResult"):
        raise TeamConfigError(
            f"{subject} returns a result, not text; bind a TeamRunner itself, or a function "
            "that raises unless the result is a success, and returns its output"
        )
    try:
        inspect.signature(execute, follow_wrapped=False).bind("prompt")
    except TypeError as error:
        raise TeamConfigError(
            f"{subject} must take the prompt as its one argument ({error}); "
            "it can read all else from current_call()"
        ) from None
    except ValueError:
        pass  # Compiled code may have no signature.
    found: Execute = execute
    return found


def _returned_by(function: object) -> object:
    # A wrapper copies the annotations, and may return something else.
    if hasattr(function, "__wrapped__") or not inspect.isroutine(function):
        return None
    hint = getattr(function, "__annotations__", {}).get("return")
    return getattr(hint, "__name__", hint)


def is_sync(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    if not (inspect.isroutine(function) or inspect.iscoroutinefunction(function)):
        function = type(function).__call__
    # A lambda cannot be declared async, so it is taken on trust.
    return (
        inspect.isroutine(function)
        and getattr(function, "__name__", "") != "<lambda>"
        and not inspect.iscoroutinefunction(function)
        and not inspect.iscoroutinefunction(inspect.unwrap(function))
    )


async def open_member(
    member: TeamMember, binding: Binding, resources: Resources, *, caps_cost: bool
) -> OpenMember:
    place = (member.id, member.role, member.concurrency, member.description, member.timeout)
    if not isinstance(binding, BuiltinExecutor):
        return OpenMember(MemberInfo(*place), Opened(binding))
    opened = await binding.open(resources)
    rates = [_rates(model) for model in opened.models]
    if caps_cost and None in rates:
        model = opened.models[rates.index(None)]
        raise TeamConfigError(
            f"the budget caps cost, but the price of {getattr(model, 'model', 'the model')} for "
            f"{quote(member.id)} is unknown; give it with price=Price(input=..., output=...), "
            "or cap tokens instead"
        )
    info = MemberInfo(
        *place,
        tools=opened.tools,
        usd_per_token=next(filter(None, rates), (0, 0)) if opened.reserves else None,
        runs_commands=opened.may_run is not None,
        context_tokens=opened.context_tokens,
        reads_cuts=opened.reads_cuts,
        writes=opened.writes,
        quotes=opened.quotes,
        small=opened.small,
        instructions=zlib.crc32(opened.instructions.encode(errors="replace")),
    )
    return OpenMember(info, opened, opened.reports is None, binding.workspace)


def _rates(model: object) -> tuple[float, float] | None:
    max_cost = getattr(model, "max_cost", None)
    if max_cost is None or max_cost(0, 0) is None:
        return None
    return max_cost(1_000, 0) / 1_000, max_cost(0, 1_000) / 1_000
