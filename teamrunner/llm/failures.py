"""When a call has failed for good, and telling the user why and what to do about it."""

import re

import anyio

from teamrunner.core.errors import LLMError
from teamrunner.llm.faults import MAX_WAIT_SECONDS, Fault, Kind
from teamrunner.llm.protocol import (
    BadRequestError,
    ContextOverflowError,
    FatalLLMError,
    OutageError,
    RefusalError,
)
from teamrunner.llm.providers import Target

_MAX_REASON_CHARS = 600
# A shorter key, such as "x" for a server that ignores it, would match inside ordinary words.
_SHORT_KEY_CHARS = 8

# The faults that the provider's state, or the request itself, may cause.
_AMBIGUOUS = (Kind.PASSING, Kind.DOWN, Kind.BUSY)
RETRIED = (*_AMBIGUOUS, Kind.UNREACHABLE, Kind.NO_FILES)
# For a server that has never answered, which is more likely absent than busy, and for our own lack.
_FEW_RETRIES = 3
# Slow failures, such as time-outs, end a call's tries sooner than their number would.
_MAX_OUTAGE_SECONDS = 600
_PROBE_AFTER_FAILURES = 6


class Retries:
    """One call's failed tries, and whether there is to be another.

    An outage must end a run and use no attempt. An error that one request provokes must use one,
    or it would end every resume too. They look alike, so when `probe_due`, a run's call sends a
    tiny request and sets `serving` to whether that was answered. If so, one more try decides.
    """

    __slots__ = ("_deadline", "_left", "_limit", "failures", "probe_due", "serving")

    def __init__(self, limit: int) -> None:
        self.failures = 0
        self.probe_due = False
        self.serving: bool | None = None
        self._limit = self._left = limit
        self._deadline = 0.0

    @property
    def over(self) -> bool:
        # A probe that failed takes the place of the last try.
        return self._left <= (self.serving is False and self.probe_due)

    def count(self, fault: Fault, reached: bool, backoff: float) -> float:
        """Count a failure, and return the seconds to wait before the next try."""
        self.failures += 1
        now, wait = anyio.current_time(), backoff
        if fault.wait is not None:
            # A server that asks again and again for a second would use the tries up in no time.
            wait = max(fault.wait, min(backoff, fault.wait * 2 ** min(self.failures - 1, 16)))
        self._deadline = self._deadline or now + _MAX_OUTAGE_SECONDS
        if now + wait > self._deadline:
            self._limit = min(self._limit, self.failures)
        limit = self._limit
        if not reached or fault.kind is Kind.NO_FILES:
            limit = min(limit, 1 if fault.kind is Kind.UNREACHABLE else _FEW_RETRIES)
        self._left = 0 if self.serving or wait > MAX_WAIT_SECONDS else limit + 1 - self.failures
        self.probe_due = fault.kind in _AMBIGUOUS and self._left == 1
        if fault.kind is Kind.PASSING and not self.serving:
            # This kind is the likeliest to be the request's doing, and each try may be billed.
            self.probe_due |= self._left <= 0 or self.failures == _PROBE_AFTER_FAILURES
        return wait

    def failure(self, fault: Fault, why: str, target: Target, reached: bool) -> LLMError:
        if fault.kind not in _AMBIGUOUS:
            return failure(fault, why, target, reached)
        tries = f" after {self.failures} tries" if self.failures > 1 else ""
        if self.serving:
            return LLMError(f"{target.model} failed{tries}: {why}")
        advice = "try again later" if reached else f"check the address, {target.place}"
        return OutageError(f"{target.model} is unavailable, and failed{tries}: {why}; {advice}")


def mark_billed(error: BaseException, billed: bool) -> None:
    """Note on an error or a cancellation whether the try that it ends may have cost anything."""
    if billed != may_be_billed(error):
        vars(error)["_billed"] = billed


def may_be_billed(error: BaseException) -> bool:
    return getattr(error, "_billed", True)


def reason(fault: Fault, target: Target) -> str:
    """Put a fault into one short, printable line that holds none of the target's secrets."""
    text = str(fault)
    for key in sorted(target.secrets, key=len, reverse=True):
        pattern = re.escape(key) if len(key) >= _SHORT_KEY_CHARS else rf"\b{re.escape(key)}\b"
        text = re.sub(pattern, "[key]", text)
    shown = "".join(c if c.isprintable() else " " for c in text[:_MAX_REASON_CHARS])
    return " ".join(shown.split()) + ("..." if len(text) > _MAX_REASON_CHARS else "")


def failure(fault: Fault, why: str, target: Target, reached: bool) -> LLMError:
    """Make the error that a caller gets. `reached` says whether the server has ever answered."""
    model, place, variables = target.model, target.place, target.provider.key_variables
    ollama, pull = target.prefix == "ollama", f"`ollama pull {target.name}`"
    match fault.kind:
        case Kind.OVERFLOW:
            return ContextOverflowError(f"the conversation is too long for {model}: {why}")
        case Kind.KEY:
            source = " or ".join((*variables[:1], "api_key"))
            return FatalLLMError(f"{model} refused access; check the key in {source} ({why})")
        case Kind.QUOTA:
            return FatalLLMError(f"{model} is out of credit or quota; check the account ({why})")
        case Kind.MODEL:
            mend = f"get it with {pull}" if ollama else "check the model's name and the base URL"
            return FatalLLMError(f"{model} was not found at {place}; {mend} ({why})")
        case Kind.UNREACHABLE:
            mend = "check the address, the network and any proxy"
            if "CERTIFICATE_VERIFY_FAILED" in why:
                mend = "to trust a private authority, set SSL_CERT_FILE to its certificate"
            elif ollama:
                mend = f"start Ollama with `ollama serve`, and get the model with {pull}"
            error = OutageError if reached else FatalLLMError
            return error(f"cannot reach {place} for {model}: {why}; {mend}")
        case Kind.NO_FILES:
            return FatalLLMError(
                f"cannot call {model}, as this process has too many open files ({why}); "
                "raise `ulimit -n`, lower max_concurrency, or let runs share one Agent"
            )
        case Kind.REFUSED:
            return RefusalError(f"{model} refused the request: {why}")
        case Kind.INVALID:
            return BadRequestError(f"{model} failed: {why}")
    return LLMError(f"{model} failed: {why}")
