"""Taking secrets out of text that a model or a person will see."""

from collections.abc import Iterable
from json.encoder import encode_basestring

# Anything shorter is a placeholder such as "none", and replacing it would garble ordinary text.
MIN_SECRET_CHARS = 8


def redact(text: str, secrets: Iterable[str]) -> str:
    """Replace each secret, as it is and as JSON spells it."""
    # Longest first, since one secret may hold another.
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_CHARS:
            for spelling in (secret, encode_basestring(secret)[1:-1]):
                text = text.replace(spelling, "[redacted]")
    return text


def split_unsettled(text: str, secrets: Iterable[str]) -> tuple[str, str]:
    """Part a text that will go on into what is safe to show, and an end that may begin a secret."""
    safe = len(text)
    for secret in secrets:
        if len(secret) >= MIN_SECRET_CHARS:
            start = text.find(secret[0], max(len(text) - len(secret), 0), safe)
            while start >= 0 and not secret.startswith(text[start:]):
                start = text.find(secret[0], start + 1, safe)
            safe = start if start >= 0 else safe
    return text[:safe], text[safe:]
