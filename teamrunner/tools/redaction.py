"""Taking secrets out of text that a model or a person will see."""

import json
from collections.abc import Iterable

# Anything shorter is a placeholder such as "none", and replacing it would garble ordinary text.
MIN_SECRET_CHARS = 8


def redact(text: str, secrets: Iterable[str]) -> str:
    """Replace each secret, as it is and as JSON spells it."""
    # Longest first, since one secret may hold another.
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_CHARS:
            for spelling in (secret, json.dumps(secret, ensure_ascii=False)[1:-1]):
                text = text.replace(spelling, "[redacted]")
    return text
