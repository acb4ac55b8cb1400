"""The stored listing of the documented contract, so that no break of it is an accident."""

import re
from dataclasses import is_dataclass
from pathlib import Path
from typing import get_args

from pydantic import TypeAdapter

import teamrunner
from scripts.surface import COMMAND
from scripts.surface.facts import Facts, command_facts, json_facts, python_facts
from scripts.surface.names import Name
from teamrunner.autoteam.team_file import team_file_schema
from teamrunner.cli.app import app
from teamrunner.cli.output import Status
from teamrunner.core.events import BaseEvent

Listing = dict[str, str]

_HEADER = f"""\
# What the manual documents. `{COMMAND}` writes it. See docs/compatibility.md.
"""
# What `--json` prints and `Team.execute` returns. Public classes inside them are found from there.
_OUTPUTS = ("TeamRunResult", "TeamResult", "RunInfo")
_LAST_PART = re.compile(r"(\([^(]*\)|[. ][^. (]*)$")


class Broken(Exception):
    """Something that was promised has gone or changed."""


def all_facts(names: list[Name]) -> Listing:
    return dict(
        [
            *python_facts(names),
            *command_facts(app),
            *((f"exit status {status.value}", status.name.lower()) for status in Status),
            *_output_facts(),
            *json_facts("file team", team_file_schema(), typed=True),
            *json_facts("file plan", teamrunner.TeamPlan.model_json_schema(), typed=True),
        ]
    )


def _output_facts() -> Facts:
    shapes = [(f"json {name}", getattr(teamrunner, name)) for name in _OUTPUTS]
    shapes.append(("event", BaseEvent))
    for event in get_args(teamrunner.Event):
        shapes.append((f"event {event.__dataclass_fields__['type'].default}", event))
    # The list grows while it is read.
    for path, shape in shapes:
        schema = TypeAdapter(shape).json_schema(mode="serialization")
        inside = {name: getattr(teamrunner, name, None) for name in schema.get("$defs", ())}
        named = [name for name, found in inside.items() if is_dataclass(found) or name in _OUTPUTS]
        shapes += [new for name in named if (new := (f"json {name}", inside[name])) not in shapes]
        if path.startswith("event "):
            for shared in (*BaseEvent.__dataclass_fields__, "type"):
                del schema["properties"][shared]
        # What an event holds in a class that is not public is no part of the contract.
        private = [
            name
            for name, found in inside.items()
            if found is None and "properties" in schema["$defs"][name]
        ]
        for name in private if path.startswith("event ") else ():
            schema["$defs"][name] = {"type": "object"}
        yield from json_facts(path, schema, named=named)


def read(file: Path) -> Listing:
    lines = file.read_text(encoding="utf-8").splitlines()
    return dict(line.split(": ", 1) for line in lines if line and not line.startswith("#"))


def breaks(pinned: Listing, now: Listing) -> list[str]:
    """Say what has gone or changed, and what is newly required of callers."""
    found = [
        f"{key} has changed from `{was}` to `{now[key]}`" if key in now else f"{key} is gone"
        for key, was in pinned.items()
        if now.get(key) != was
    ]
    for key, fact in now.items():
        if key not in pinned and fact.endswith("required") and _LAST_PART.sub("", key) in pinned:
            found.append(f"{key} is new, and required")
    return found


def additions(pinned: Listing, now: Listing) -> list[str]:
    """Return what is not pinned yet, or raise `Broken`."""
    if found := breaks(pinned, now):
        raise Broken(
            "These break programs that follow the manual. If they were never released, run "
            f"`{COMMAND} --break`. Else do so only if users gain by it, with the upgrade step in "
            "CHANGELOG.md:\n  " + "\n  ".join(found)
        )
    return [key for key in now if key not in pinned]


def extend(file: Path, now: Listing, *, breaking: bool = False) -> list[str]:
    """Write the listing and return what is new, or raise `Broken` and leave the file as it is."""
    pinned = read(file)
    added = [key for key in now if key not in pinned] if breaking else additions(pinned, now)
    lines = "".join(f"{key}: {fact}\n" for key, fact in now.items())
    file.write_text(_HEADER + lines, encoding="utf-8")
    return added
