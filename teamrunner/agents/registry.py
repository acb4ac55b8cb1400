"""Agent definitions, found by name."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from teamrunner.agents.definition import BUILTIN, AgentDefinition
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.limits import MAX_ID_CHARS
from teamrunner.core.text import clean, quote


class SkippedFile(NamedTuple):
    """A file, or one agent in a file of several, that was not loaded.

    Attributes:
        path: The file, or a folder that could not be listed.
        cause: Why, in words for a person.
    """

    path: Path
    cause: str


@dataclass(frozen=True, slots=True)
class LoadReport:
    """What `AgentRegistry.load` found.

    Attributes:
        loaded: Every definition, under the name that `get` finds it by.
        skipped: What was not a definition, or could not be read.
        warnings: Settings that were ignored or changed. Each starts with a path.
    """

    loaded: tuple[AgentDefinition, ...]
    skipped: tuple[SkippedFile, ...]
    warnings: tuple[str, ...]


class AgentRegistry:
    """The definitions that a team can be made from. It starts with lead, worker and reviewer.

    Iterating gives the definitions, and `in` takes a name.
    """

    def __init__(self) -> None:
        self._definitions = {definition.name: definition for definition in BUILTIN}
        self._sources: dict[str, Path] = {}

    def load(self, path: str | os.PathLike[str]) -> LoadReport:
        """Register the definitions in a file, or in a folder at any depth.

        Each replaces any definition that had its name before this call. Where the files repeat a
        name, later ones become `name-2`, `name-3` and so on. A file that cannot be read is
        reported and stops no other. Raises `TeamConfigError`, and registers nothing, if the path
        does not exist or holds too many files. It blocks while it reads.
        """
        # Only programs that load files pay for importing YAML.
        from teamrunner.agents.files.formats import read_definitions

        found, skipped, warnings = read_definitions(_existing(path))
        loaded = []
        for source, definition in _with_unique_names(found, warnings):
            earlier = self._sources.get(definition.name)
            if earlier and os.path.realpath(earlier) != os.path.realpath(source):
                warnings.append(f"{source}: {quote(definition.name)} replaces the one in {earlier}")
            self.register(definition)
            self._sources[definition.name] = source
            loaded.append(definition)
        unread = tuple(SkippedFile(*each) for each in skipped)
        return LoadReport(tuple(loaded), unread, tuple(map(clean, warnings)))

    def register(self, definition: AgentDefinition) -> None:
        """Add a definition, in place of any of its name, or raise `TeamConfigError`."""
        if not isinstance(definition, AgentDefinition):
            raise TeamConfigError(
                f"register takes an AgentDefinition, not {type(definition).__name__}"
            )
        self._definitions[definition.name] = definition
        self._sources.pop(definition.name, None)

    def get(self, name: str) -> AgentDefinition:
        """Return a definition, or raise `TeamConfigError` with the nearest name."""
        if name not in self:
            raise TeamConfigError(unknown("agent", str(name), self._definitions))
        return self._definitions[name]

    def source(self, name: str) -> Path | None:
        """Return the file that a definition came from, if any. Raises as `get` does."""
        return self._sources.get(self.get(name).name)

    def __iter__(self) -> Iterator[AgentDefinition]:
        return iter(tuple(self._definitions.values()))

    def __len__(self) -> int:
        return len(self._definitions)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._definitions


def _existing(path: object) -> Path:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text:
        raise TeamConfigError(f"load takes the path of a file or folder, not {path!r:.80}")
    expanded = os.path.expanduser(text)
    try:
        os.stat(expanded)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise TeamConfigError(clean(f"no agents can be loaded from {expanded}: {cause}")) from None
    return Path(expanded)


def _with_unique_names(
    found: list[tuple[Path, AgentDefinition]], warnings: list[str]
) -> Iterator[tuple[Path, AgentDefinition]]:
    # A made-up name must not take one that a later file really has.
    taken = {definition.name for _, definition in found}
    first: dict[str, tuple[Path, Iterator[int]]] = {}
    for source, definition in found:
        name = definition.name
        if name not in first:
            first[name] = source, count(2)
            yield source, definition
            continue
        other, numbers = first[name]
        stem = name[: MAX_ID_CHARS - 10]
        unique = next(new for n in numbers if (new := f"{stem}-{n}") not in taken)
        taken.add(unique)
        warnings.append(f"{source}: {quote(name)} is also in {other}; this one is {quote(unique)}")
        yield source, replace(definition, name=unique)
