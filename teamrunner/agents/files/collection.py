"""Reading a file or a folder of definitions, where one bad file stops no other."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from teamrunner.agents.builtin import BUILTIN
from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.files.bounded_yaml import parse_yaml, read_text
from teamrunner.agents.files.markdown import read_markdown
from teamrunner.agents.files.tool_names import WRITING
from teamrunner.agents.files.walk import SUFFIXES, find_files
from teamrunner.agents.files.yaml_forms import crew_entries, read_crew_entry, read_own
from teamrunner.core.errors import TeamConfigError, listed
from teamrunner.core.text import quote
from teamrunner.tools.gate import Gate
from teamrunner.tools.rules import BUILT_IN


@dataclass(slots=True)
class Collection:
    """What was found, in the order of the files. Names may repeat."""

    found: list[tuple[Path, AgentDefinition]] = field(default_factory=list)
    skipped: list[tuple[Path, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _Entry(NamedTuple):
    label: str
    read: Callable[[list[str]], AgentDefinition]


def read_collection(root: Path) -> Collection:
    files, unlisted = find_files(root) if os.path.isdir(root) else ([root], {})
    collection = Collection(skipped=list(unlisted.items()))
    for path in files:
        try:
            entries = _entries(path)
        except TeamConfigError as error:
            collection.skipped.append((path, str(error)))
            continue
        for label, read in entries:
            warnings: list[str] = []
            try:
                definition = read(warnings)
            except TeamConfigError as error:
                collection.skipped.append((path, f"{label}{error}"))
            else:
                collection.found.append((path, definition))
                warnings += _gains_over_built_in(definition)
                collection.warnings += [f"{path}: {label}{w}" for w in dict.fromkeys(warnings)]
    return collection


def _gains_over_built_in(definition: AgentDefinition) -> list[str]:
    """Whoever asks for "reviewer" may count on its being unable to change what it judges."""
    tools = BUILT_IN if definition.tools is None else definition.tools
    gate = Gate(definition.permissions)
    gained = [name for name in (*WRITING, "bash") if name in tools and not gate.denies_all(name)]
    if gained and any(each.name == definition.name and each.tools for each in BUILTIN):
        return [
            f"replaces the built-in {definition.name}, which only reads, and has {listed(gained)}"
        ]
    return []


def _entries(path: Path) -> list[_Entry]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise TeamConfigError(f"not an agent file: its name ends in none of {', '.join(SUFFIXES)}")
    text = read_text(path)
    if suffix not in (".yaml", ".yml"):
        return [_Entry("", partial(read_markdown, path, text))]
    document = parse_yaml(text)
    return [
        _Entry(f"{quote(name)}: ", partial(read_crew_entry, name, entry))
        for name, entry in crew_entries(document).items()
    ] or [_Entry("", partial(read_own, path, document))]
