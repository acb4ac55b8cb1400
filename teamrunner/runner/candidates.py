"""`Consensus`, and finding what one candidate is like, for `core/consensus.py` to compare."""

import hashlib
import inspect
import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import anyio.to_thread
from pydantic_core import to_jsonable_python

from teamrunner.core.answers import is_refusal, states_an_answer
from teamrunner.core.consensus import REFUSAL, TEST_TRIES, likeness_of_reply
from teamrunner.core.errors import FatalError, TeamConfigError, describe, leaves
from teamrunner.core.limits import check_count
from teamrunner.core.roster import Quorum
from teamrunner.core.stages import GoalContext
from teamrunner.core.tasks import Likeness, TeamTask, functions_of
from teamrunner.runner.checks import NO_SANDBOX, Checker, name_of, takes_two_arguments
from teamrunner.runner.members import OpenMember, is_sync

if TYPE_CHECKING:
    from teamrunner.workspace.git.changes import ChangedFile

MAX_CANDIDATES = 25
_LACKS = "a candidate lacks a function that an earlier one has"
Key = Callable[[TeamTask, Path | None], object]


@dataclass(frozen=True, slots=True)
class Consensus:
    """Makes each attempt out of independent candidates, which must agree.

    Attributes:
        candidates: The most that are drawn for one attempt, from 2 to 25.
        quorum: How many must be alike, 2 or more. By default a majority.
        key: A function, sync or async, of the task and the candidate's workspace. Those for which
            it returns equal data are alike, and `None` is like no other. By default, candidates
            are compared by their final answer, or by how their Python functions behave.

    Raises:
        TeamConfigError: A value cannot work.
    """

    candidates: int = 5
    quorum: int | None = None
    key: Key | None = None

    def __post_init__(self) -> None:
        check_count("candidates", self.candidates, least=2)
        if self.candidates > MAX_CANDIDATES:
            raise TeamConfigError(
                f"candidates must be {MAX_CANDIDATES} at most, not {self.candidates}"
            )
        quorum = self.candidates // 2 + 1 if self.quorum is None else self.quorum
        check_count("quorum", quorum, least=2)
        if quorum > self.candidates:
            raise TeamConfigError(
                f"a quorum of {quorum} cannot be met by {self.candidates} candidates"
            )
        object.__setattr__(self, "quorum", quorum)
        if self.key is not None and not (callable(self.key) and takes_two_arguments(self.key)):
            raise TeamConfigError(
                f"key must be a function of (task, workspace), not {self.key!r:.80}"
            )


def quorum_of(consensus: Consensus | None) -> Quorum | None:
    if consensus is None:
        return None
    assert consensus.quorum
    return Quorum(
        consensus.candidates, consensus.quorum, name_of(consensus.key) if consensus.key else None
    )


@dataclass(frozen=True, slots=True)
class Comparison:
    """One candidate, and all that it takes to find its `Likeness`.

    Attributes:
        paths: The files that it has changed in `workspace`, and `files` the Python among them.
    """

    task: TeamTask
    context: GoalContext
    workspace: Path | None
    paths: Sequence[str]
    files: "Sequence[ChangedFile]"
    checker: Checker
    worker: OpenMember | None
    mask: Callable[[str], str]

    async def by_default(self) -> Likeness:
        result, attempt = self.task.result or "", self.task.history[-1]
        if not (self.paths or "def " in result or functions_of(attempt)):
            return likeness_of_reply(result)
        from teamrunner.checks import behaviour

        in_thread = anyio.to_thread.run_sync
        orders = "\n\n".join([self.context.goal, self.task.description, self.task.acceptance or ""])
        if self.paths:
            found = await in_thread(
                behaviour.functions_in_files, self.paths, self.files, self.workspace, orders
            )
        else:
            found = await in_thread(
                behaviour.functions_in_result, result, orders, self.context.given
            )
        if not (found or self.paths):
            return (
                Likeness("void", why=_LACKS) if functions_of(attempt) else likeness_of_reply(result)
            )
        if not 0 < len(found) <= behaviour.MAX_FUNCTIONS:
            what = f"up to {behaviour.MAX_FUNCTIONS} Python functions"
            return Likeness("prose", why=f"with no key=, only a change to {what} can be compared")
        as_asked = await in_thread(behaviour.are_as_asked, found, orders)
        if not as_asked and states_an_answer(result):
            return Likeness("prose", why="an answer that comes with code cannot be compared")
        may_run, sandbox = await self.checker.sandbox_for(self.worker)
        if not may_run:
            return Likeness("prose", why=f"the code was not run, as {NO_SANDBOX}")
        names, signatures = [each.name for each in found], functions_of(attempt)
        if not {each.partition("(")[0] for each in signatures}.issubset(names):
            return Likeness("void", why=_LACKS)
        if len(names) > len(signatures):
            signatures = tuple(self.mask(each.signature) for each in found)
        if tests := await in_thread(behaviour.read_tests, attempt.blind_tests, names, orders):
            likeness = await behaviour.behaviour_of(found, tests, orders, sandbox, self.mask)
            return replace(likeness, functions=signatures, as_asked=as_asked)
        if len(attempt.blind_tests) < TEST_TRIES:
            examples = await in_thread(behaviour.examples_of, names, orders)
            return Likeness("untested", functions=signatures, tests=len(examples))
        why = "no usable blind tests were written for the code"
        return Likeness("prose", functions=signatures, why=why)

    async def by_key(self, key: Key, seconds: float | None) -> Likeness:
        """A key that raises or hangs makes the candidate like no other."""
        if not self.paths and is_refusal(self.task.result or ""):
            return REFUSAL
        name, arguments = name_of(key), (deepcopy(self.task), self.workspace)
        try:
            with anyio.move_on_after(seconds):
                if is_sync(key):
                    value = await anyio.to_thread.run_sync(key, *arguments, abandon_on_cancel=True)
                else:
                    value = key(*arguments)
                value = await value if inspect.isawaitable(value) else value
                if value is None or (isinstance(value, str) and not value.strip()):
                    return Likeness("void", why=f"the key {name} gave nothing")
                return Likeness("answer", value=_digest(name, value))
        except Exception as error:
            if any(isinstance(leaf, FatalError) for leaf in leaves(error)):
                raise
            return Likeness("void", why=f"the key {name} failed with {describe(error, self.mask)}")
        return Likeness("void", why=f"the key {name} did not end within {seconds:g} seconds")


def _digest(name: str, value: object) -> str:
    """Write a key's value so that it is the same in another process, and holds no secret."""

    def plain(item: object) -> object:
        if isinstance(item, set | frozenset):
            return sorted(map(text_of, item))
        return item.hex() if isinstance(item, bytes) else to_jsonable_python(item)

    def text_of(item: object) -> str:
        return json.dumps(item, sort_keys=True, default=plain)

    try:
        return hashlib.sha256(text_of(value).encode()).hexdigest()
    except (TypeError, ValueError) as error:
        raise FatalError(
            f"the key {name} must return data, such as text or numbers: {error}"
        ) from None
