"""The errors that callers see, and the wording that they share."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from teamrunner.core.text import clean, cut, quote

_MAX_NAMES_LISTED = 20
_MAX_ERROR_CHARS = 2_000
_MAX_SCANNED_CHARS = 100_000
# What a connection's address gives away. In each, the first group stays and the rest is masked.
_CREDENTIALS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # A password may hold any character unescaped, so it runs to the last "@". But not a port.
        r"""(://[^\s/:@]{0,256}+:)(?!\d++/)[^\s"<>]{1,1024}(?=@)""",
        # A token in the place of the user.
        r"(://)[^\s/:@]{16,1024}+(?=@)",
        r"""([?&;][\w.-]{0,40}(?:key|token|secret|sig|signature|credential|auth|pass)=)[^\s&;#"'<>]+""",
        r"""((?:password|passwd|pwd|secret) ?= ?)(?:'[^']*+'|"[^"]*+"|\{[^}]*+\}|[^\s&;"']+)""",
    )
)


class TeamRunnerError(Exception):
    """The base of every error that teamrunner raises."""


class TeamConfigError(TeamRunnerError):
    """The set-up is wrong. Raised before any call is paid for."""


class PlanError(TeamRunnerError):
    """The lead gave no usable plan in three tries, or the plan in `tasks=` is not usable."""


class BoardError(TeamRunnerError):
    """A move on a task board is not allowed, or names a task that is not there."""


class RunBusyError(TeamRunnerError):
    """The run has an owner, in this process or another."""


class InboxError(TeamRunnerError):
    """A run cannot take an answer or guidance: it is too late, too long, or for nothing there."""


class OutputError(TeamRunnerError):
    """A run's output does not fit the model that `TeamRunResult.parsed` was given."""


class LLMError(TeamRunnerError):
    """A model call failed, after any retries."""


class FatalError(TeamRunnerError):
    """A failure that no retry can fix. Raise it in an executor or tool to end the run at once."""


class UnfinishedError(TeamRunnerError):
    """An executor gave up before its answer. The attempt fails, and the next gets the `notes`."""

    def __init__(self, reason: str, notes: str = "") -> None:
        super().__init__(reason)
        self.notes = notes


class TaskBlocked(TeamRunnerError):
    """Raise this in a worker's executor or tool to say why its task cannot be done honestly.

    The task gets no further attempts. Unless the lead replans, the run ends with `blocked`.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class PlanRefused(TeamRunnerError):
    """Raise this in `approve_plan` to end the run with `plan_refused`."""


class BudgetExhausted(FatalError):
    """A model call does not fit the budget. The run stops, and no attempt is used."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that there is no `kind` called `name`, and offer the nearest or the valid names."""
    # Imported late, since only a mistake needs it.
    from difflib import get_close_matches

    names = list(known)
    missing = f"no {kind} {quote(name)}"
    if nearest := get_close_matches(name[:200], names[:1_000], n=1):
        return f"{missing}; did you mean {quote(nearest[0])}?"
    return f"{missing}; choose from {listed(names)}" if names else f"{missing}; there are none"


def listed(names: Iterable[str]) -> str:
    """Quote the first few names, and count the rest."""
    names = list(names)
    shown = ", ".join(map(quote, names[:_MAX_NAMES_LISTED]))
    more = len(names) - _MAX_NAMES_LISTED
    return f"{shown} and {more:,} more" if more > 0 else shown


def leaves(error: BaseException) -> Iterator[BaseException]:
    """Yield the error itself or, from a group, each error inside it."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    else:
        yield error


def without_credentials(text: str) -> str:
    """Mask the passwords and keys in URLs and connection strings."""
    for pattern in _CREDENTIALS:
        text = pattern.sub(r"\1[redacted]", text)
    return text


def describe(error: BaseException, redact: Callable[[str], str] = str) -> str:
    """Put an exception into bounded text that is fit to store. `redact` masks known secrets.

    Our own messages need no class name before them.
    """
    parts = []
    for leaf in leaves(error):
        name, message = type(leaf).__name__, ""
        with suppress(Exception):  # Its own __str__ may be broken.
            message = str(leaf)
        if not message:
            parts.append(name)
        else:
            parts.append(message if isinstance(leaf, TeamRunnerError) else f"{name}: {message}")
    # Masked before the cut that counts, which could leave half of a secret.
    text = "; ".join(parts)
    if (over := len(text) - _MAX_SCANNED_CHARS) > 0:
        text = text[: _MAX_SCANNED_CHARS // 2] + text[_MAX_SCANNED_CHARS // 2 + over :]
    return clean(cut(without_credentials(redact(text)), _MAX_ERROR_CHARS))
