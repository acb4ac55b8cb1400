"""Ids as parts of branch names. No two ids share a name, even where file names ignore case."""

import re
from urllib.parse import unquote

_UNSAFE = re.compile(r"[^a-z0-9_.-] | (?<![A-Za-z0-9])\. | \.(?=lock|\Z)", re.VERBOSE)
# A branch is a file, and a file's name has at most 255 bytes.
_MAX_PART_CHARS = 200


def escape(id_: str) -> str:
    """Write a capital as "+" and its small letter, and what else git may refuse as %xx."""
    text = _UNSAFE.sub(_escaped, id_)
    if len(text) <= _MAX_PART_CHARS:
        return text
    parts = (text[at : at + _MAX_PART_CHARS] for at in range(0, len(text), _MAX_PART_CHARS))
    return "=/=".join(parts)


def unescape(name: str) -> str:
    text = re.sub(r"\+([a-z])", lambda found: found[1].upper(), name.replace("=/=", ""))
    return unquote(text, errors="surrogatepass")


def _escaped(found: re.Match[str]) -> str:
    if "A" <= found[0] <= "Z":
        return "+" + found[0].lower()
    return "".join(f"%{byte:02x}" for byte in found[0].encode(errors="surrogatepass"))
