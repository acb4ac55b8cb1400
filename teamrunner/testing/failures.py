"""An exception as a recording holds it, and back, so that the engine treats both alike."""

from typing import Any

from teamrunner.core.errors import (
    BudgetExhausted,
    FatalError,
    LLMError,
    TeamRunnerError,
    UnfinishedError,
    describe,
    leaves,
    without_credentials,
)
from teamrunner.llm.protocol import (
    BadRequestError,
    ContextOverflowError,
    FatalLLMError,
    RefusalError,
    mark_billed,
    may_be_billed,
)
from teamrunner.testing.recording import Failure
from teamrunner.tools.toolbox import explain

# The first that fits. Only these are ever made from a file.
_KINDS: dict[Any, type[Exception]] = {
    "budget": BudgetExhausted,
    "fatal_llm": FatalLLMError,
    "overflow": ContextOverflowError,
    "refusal": RefusalError,
    "bad_request": BadRequestError,
    "fatal": FatalError,
    "llm": LLMError,
}


def failure_of(error: Exception) -> Failure:
    cause = next((leaf for leaf in leaves(error) if isinstance(leaf, FatalError)), error)
    kind: Any = next(
        (name for name, class_ in _KINDS.items() if isinstance(cause, class_)), "error"
    )
    try:
        # Uncut, so that a key is found whole, and the engine cuts it only once.
        message = "; ".join(map(explain, leaves(cause)))
    except Exception:  # Its own __str__ is broken.
        message = describe(cause)
    notes = next((leaf.notes for leaf in leaves(error) if isinstance(leaf, UnfinishedError)), "")
    return Failure(kind, without_credentials(message), may_be_billed(error), notes)


def error_of(failure: Failure) -> Exception:
    error = _KINDS.get(failure.kind, TeamRunnerError)(failure.message)
    if failure.notes:
        error = UnfinishedError(failure.message, failure.notes)
    mark_billed(error, failure.billed)
    return error
