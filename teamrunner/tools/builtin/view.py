"""A workspace as one call sees it: less its secrets, and with what the call has read of it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from teamrunner.core.text import quote
from teamrunner.tools.builtin.paths import Place, locate, locate_writable, spellings
from teamrunner.tools.builtin.reads import Reads
from teamrunner.tools.redaction import Mask
from teamrunner.tools.tool import ToolError
from teamrunner.workspace.secrets import holds_secret


@dataclass(frozen=True, slots=True)
class View:
    """A search shows only `readable` paths. A secret file is hidden unless it is `opened`."""

    root: Path
    readable: Callable[[str], bool]
    opened: Callable[[str], bool]
    reads: Reads
    mask: Mask
    created: set[str] = field(default_factory=set)

    def locate(self, path: str, *, writable: bool = False) -> Place:
        """Return where `path` leads, or raise `ToolError` if the call may not go there."""
        place = (locate_writable if writable else locate)(self.root, path)
        for name in spellings(self.root, path):
            if self.hides(name, place) and os.path.isfile(place.path):
                raise ToolError(
                    f"Refused: {quote(name)} may hold secrets, so it is hidden. To open it, the "
                    f"operator can add the rule 'read({name})' to Permissions(allow=[...]), "
                    "or pass it to --allow."
                )
        return place

    def hides(self, name: str, place: Place) -> bool:
        return holds_secret(name, place.path) and not (name in self.created or self.opened(name))
