"""Telling the user why a call failed for good, and what to do about it."""

import re

from teamrunner.core.errors import LLMError
from teamrunner.llm.faults import Fault, Kind
from teamrunner.llm.protocol import ContextOverflowError, FatalLLMError
from teamrunner.llm.providers import Target

_MAX_REASON_CHARS = 600
# A shorter key, such as "x" for a server that ignores it, would match inside ordinary words.
_SHORT_KEY_CHARS = 8


def mark_billed(error: BaseException, billed: bool) -> None:
    """Note on an error or a cancellation whether the try that it ends may have cost anything."""
    if billed != may_be_billed(error):
        vars(error)["_billed"] = billed


def may_be_billed(error: BaseException) -> bool:
    return getattr(error, "_billed", True)


def reason(fault: Fault, key: str) -> str:
    """Put a fault into one short, printable line that does not hold the key."""
    text = str(fault)
    if key:
        pattern = re.escape(key) if len(key) >= _SHORT_KEY_CHARS else rf"\b{re.escape(key)}\b"
        text = re.sub(pattern, "[key]", text)
    shown = "".join(c if c.isprintable() else " " for c in text[:_MAX_REASON_CHARS])
    return " ".join(shown.split()) + ("..." if len(text) > _MAX_REASON_CHARS else "")


def failure(fault: Fault, why: str, target: Target, tries: int, reached: bool) -> LLMError:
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
            error = LLMError if reached else FatalLLMError
            return error(f"cannot reach {place} for {model}: {why}; {mend}")
    return LLMError(f"{model} failed{f' after {tries} tries' if tries > 1 else ''}: {why}")
