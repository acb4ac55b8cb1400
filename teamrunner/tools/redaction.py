"""Taking secrets out of text that a model or a person will see, and the mask out of files."""

import re
from collections.abc import Collection, Iterable, Iterator
from json.encoder import encode_basestring

from teamrunner.tools.tool import ToolError
from teamrunner.workspace.secrets import (
    MAX_VALUES,
    MIN_SECRET_CHARS,
    private_key_lines,
    worth_masking,
)

MASK = "[redacted]"
# How a model that was refused the mask says that it means the very text.
_LITERAL = "[redacted!]"
_CONTEXT_CHARS = 200


def redact(text: str, secrets: Iterable[str]) -> str:
    """Replace each secret, as it is and as JSON spells it. A dummy such as `not-needed` stays."""
    found = _found_in(text, secrets)
    return _pattern(found).sub(MASK, text) if found else text


def split_unsettled(text: str, secrets: Iterable[str]) -> tuple[str, str]:
    """Split a streamed text into what is safe to show, and an end that may begin a secret."""
    safe = len(text)
    for secret in tuple(secrets):
        if len(secret) >= MIN_SECRET_CHARS:
            start = text.find(secret[0], max(len(text) - len(secret), 0), safe)
            while start >= 0 and not secret.startswith(text[start:]):
                start = text.find(secret[0], start + 1, safe)
            safe = start if start >= 0 else safe
    return text[:safe], text[safe:]


class Mask:
    """The secrets that are kept from one call: all of `secrets`, which may grow, but the `opened`.

    A private key joins them when the call meets it, since its file may have any name.

    Attributes:
        shown: Whether the call has met the mask in a secret's place. Until then it is mere text.
    """

    def __init__(
        self, secrets: Collection[str] = (), opened: Collection[str] = (), *, shown: bool = False
    ) -> None:
        self._secrets = secrets
        self._opened = opened
        self._met: set[str] = set()
        self.shown = shown
        self._refused = False

    def __iter__(self) -> Iterator[str]:
        return (secret for secret in (*self._secrets, *self._met) if secret not in self._opened)

    def hide(self, text: str) -> str:
        self._met.update(private_key_lines(text)[: MAX_VALUES - len(self._met)])
        masked = redact(text, self)
        self.shown |= masked != text
        return masked

    def original(self, part: str, text: str) -> str:
        """Return the piece of `text` that reads as `part` once it is masked."""
        hidden = _pattern([MASK, *_found_in(text, self)]).pattern
        match = re.search(f"(?:{hidden})".join(map(re.escape, part.split(MASK))), text)
        return match[0] if match else part

    def restore(self, new: str, old: str = "") -> str:
        """Return `new`, which is to replace `old`, with each secret back in its mask's place.

        A mask is known by the text before it on its line. Raises `ToolError` for one that may
        stand for a secret, and is not known.
        """
        found = _found_in(old, self) if MASK in new else []
        if found:
            meanings: dict[str, set[str]] = {}
            masked, stood_for = redact(old, found), _pattern([MASK, *found]).findall(old)
            for match, meaning in zip(_pattern([MASK]).finditer(masked), stood_for, strict=False):
                meanings.setdefault(_before(match), set()).add(meaning)

            def meant(match: re.Match[str]) -> str:
                if len(choices := meanings.get(_before(match), set())) != 1:
                    raise self._refusal()
                return next(iter(choices))

            new = _pattern([MASK]).sub(meant, new)
        elif self.shown and new.count(MASK) > old.count(MASK):
            raise self._refusal()
        return new.replace(_LITERAL, MASK) if self._refused else new

    def _refusal(self) -> ToolError:
        self._refused = True
        return ToolError(
            f"Nothing was done: {MASK} stands for a secret that is kept from you, and must not "
            "take its place. Use edit on the text around it, or have the code read the secret "
            f"from where it is. If you mean that very text, write {_LITERAL} for it."
        )


def _found_in(text: str, secrets: Iterable[str]) -> list[str]:
    if len(text) < MIN_SECRET_CHARS:
        return []
    return [
        spelling
        for secret in tuple(secrets)
        for spelling in {secret, encode_basestring(secret)[1:-1]}
        if spelling in text and worth_masking(secret)
    ]


def _pattern(texts: Iterable[str]) -> re.Pattern[str]:
    # Longest first, since one secret may hold another.
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _before(match: re.Match[str]) -> str:
    start = match.string[max(match.start() - _CONTEXT_CHARS, 0) : match.start()]
    return re.split(r"[\r\n]", start)[-1].strip()
