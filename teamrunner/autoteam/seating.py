"""What members are called, and how the lead is told of them."""

import re
from collections.abc import Container, Sequence
from itertools import count

from teamrunner.core.limits import MAX_DESCRIPTION_CHARS
from teamrunner.core.text import cut

_MAX_SAFE_CHARS = 48


def safe_id(name: str) -> str:
    """Keep the letters, digits and underscores, in lower case, with hyphens for the rest."""
    return re.sub(r"\W+", "-", name.lower()).strip("-")[:_MAX_SAFE_CHARS].strip("-")


def free_id(stem: str, taken: Container[str]) -> str:
    ids = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(id_ for id_ in ids if id_ not in taken)


def introduction(description: str, needs: Sequence[str]) -> str:
    """Describe a worker. What it needs comes first, where a long description is not cut."""
    if needs:
        description = f"Needs the results of {', '.join(needs)}. {description}".rstrip()
    return cut(description, MAX_DESCRIPTION_CHARS // 2)
