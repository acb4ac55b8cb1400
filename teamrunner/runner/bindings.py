"""Tying members to their executors."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from teamrunner.calls.executor import BuiltinExecutor, Execute, Resources
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.roster import MemberInfo, TeamMember
from teamrunner.core.text import quote

if TYPE_CHECKING:
    from teamrunner.workspace.secrets import HiddenFiles

Binding = BuiltinExecutor | Execute
# The attribute in which a function from `as_tool` holds itself and its team.
TEAM_MARK = "__teamrunner_team__"


@dataclass(frozen=True, slots=True)
class OpenBinding:
    """A member and its executor, ready for one run."""

    seat: MemberInfo
    execute: Execute
    workspace: Path | None
    may_run: Callable[[str], bool]
    secrets: Collection[str]
    hidden: "HiddenFiles | None" = None


def binding_for(member_id: str, executor: object) -> Binding:
    """Return what to call for the member, or raise `TeamConfigError` if it cannot be awaited."""
    if isinstance(executor, BuiltinExecutor):
        return executor
    if team := _team_in(executor):
        return team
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


def _team_in(executor: object) -> BuiltinExecutor | None:
    """A team's tool would pass off "did not finish" as a result, so its team is bound instead."""
    from teamrunner.runner.inner import InnerTeam
    from teamrunner.runner.runner import TeamRunner

    if isinstance(executor, TeamRunner):
        return InnerTeam(executor, {})
    match getattr(executor, TEAM_MARK, None):
        # A wrapper copies the mark, but must itself be called.
        case (marked, InnerTeam() as team) if marked is executor:
            return team
    return None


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


async def open_binding(
    member: TeamMember, binding: Binding, resources: Resources, *, caps_cost: bool
) -> OpenBinding:
    place = (member.id, member.role, member.concurrency, member.description, member.timeout)
    if not isinstance(binding, BuiltinExecutor):
        return OpenBinding(MemberInfo(*place), binding, None, _never, resources.secrets)
    opened = await binding._open(resources)
    rates = [_rates(model) for model in opened.models]
    if caps_cost and None in rates:
        model = opened.models[rates.index(None)]
        raise TeamConfigError(
            f"the budget caps cost, but the price of {getattr(model, 'model', 'the model')} for "
            f"{quote(member.id)} is unknown; give it with price=Price(input=..., output=...), "
            "or cap tokens instead"
        )
    price = next(filter(None, rates), (0, 0)) if opened.reserves else None
    seat = MemberInfo(
        *place,
        tools=opened.tools,
        own_workspace=binding._own_workspace,
        usd_per_token=price,
        runs_commands=opened.may_run is not None,
        context_tokens=opened.context_tokens,
        reads_cuts=opened.reads_cuts,
        writes=opened.writes,
    )
    may_run = opened.may_run or _never
    return OpenBinding(
        seat, opened.execute, binding.workspace, may_run, resources.secrets, opened.hidden
    )


def _never(command: str) -> bool:
    return False


def _rates(model: object) -> tuple[float, float] | None:
    max_cost = getattr(model, "max_cost", None)
    if max_cost is None or max_cost(0, 0) is None:
        return None
    return max_cost(1_000, 0) / 1_000, max_cost(0, 1_000) / 1_000
