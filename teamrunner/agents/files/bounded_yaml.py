"""Reading a file and its YAML within limits, with nothing guessed or silently dropped."""

import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import yaml

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import MAX_NESTING
from teamrunner.core.text import quote

MAX_FILE_BYTES = 1_000_000
# Both count an alias as all that it stands for, so a small file cannot unfold into a huge one.
MAX_VALUES = 50_000
MAX_CHARS = 4_000_000

Value: TypeAlias = "str | list[Value] | dict[str, Value] | None"

_PARSER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_JSON_SCALAR = re.compile(r"(?ai)true|false|-?(0|[1-9]\d{0,30})(\.\d+)?(e[-+]?\d{1,2})?")
# What comes along when text is pasted, and the parser's own complaint does not name.
_PASTED = {
    r":\xa0": 'after ":" it needs a plain space, not a no-break one',
    r"\A\s*```": "take out the ``` lines",
    r"\x1b\[": "take out the terminal's colour codes",
}


class YamlSyntaxError(TeamConfigError):
    """The text is not YAML, as opposed to YAML that is too large or ambiguous."""


def read_text(path: Path) -> str:
    """Return a UTF-8 file's text, or raise `TeamConfigError` with the cause but not the path."""
    try:
        status = os.stat(path)
        # Opening a pipe would wait for a writer.
        if not stat.S_ISREG(status.st_mode):
            raise TeamConfigError("not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise TeamConfigError(
                f"has {status.st_size:,} bytes; shorten it to {MAX_FILE_BYTES:,} or fewer"
            )
        with open(path, encoding="utf-8-sig") as file:
            return file.read(MAX_FILE_BYTES)
    except UnicodeDecodeError:
        raise TeamConfigError("not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise TeamConfigError(f"cannot be read: {error.strerror}") from None


def parse_yaml(text: str, first_line: int = 1, typed: str | None = None) -> Value:
    """Return one YAML document. Every scalar but null stays text: `no` and `1.10` are as typed.

    Only under the key `typed` are numbers, true and false read as JSON would read them.

    Raises `TeamConfigError`, naming the line, for bad syntax, a repeated key or a passed limit.
    """
    try:
        return _Builder(yaml.parse(text, _PARSER), first_line, typed).document()
    except yaml.MarkedYAMLError as error:
        line = first_line + (error.problem_mark.line if error.problem_mark else 0)
        problem = f"line {line}: not valid YAML: {error.problem}"
    except (yaml.YAMLError, ValueError) as error:
        problem = f"not valid YAML: {str(error).splitlines()[0]}"
    hints = [hint for sign, hint in _PASTED.items() if re.search(sign, text)]
    raise YamlSyntaxError("; ".join([problem, *hints]))


class _Builder:
    """Builds values from the parser's events, so that limits hold before the rest is read."""

    def __init__(self, events: Iterator[yaml.Event], first_line: int, typed: str | None) -> None:
        self._typed, self._is_typed = typed, False
        self._events = events
        self._first_line = first_line
        self._anchors: dict[str, tuple[Value, int, int, int]] = {}
        self._values = self._chars = self._deepest = 0

    def document(self) -> Value:
        found: Value = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, 1)) is not None:
                if found is not None:
                    raise TeamConfigError(f"{self._at(event)}: a second document; keep to one")
                found = value
        return found

    def _value(self, event: yaml.Event, depth: int) -> Value:
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise YamlSyntaxError(f"{self._at(event)}: quote a value that starts with *")
            value, values, chars, height = self._anchors[event.anchor]
            self._count(event, values, chars, depth + height)
            return value
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise YamlSyntaxError(f"{self._at(event)}: quote a value that starts with !")

        values, chars, deepest = self._values, self._chars, self._deepest
        self._deepest = depth
        self._count(event, 1, len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.ScalarEvent):
            # The quotes or brackets would become part of the value.
            if event.implicit[0] and re.match(r"""\s+["'\[{]""", event.value):
                raise YamlSyntaxError(
                    f"{self._at(event)}: a no-break space is before a quote or a bracket; "
                    "type a plain one"
                )
            value = None if event.implicit[0] and event.value in _NULLS else event.value
            if self._is_typed and event.implicit[0] and _JSON_SCALAR.fullmatch(event.value):
                value = json.loads(event.value.lower())
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._children()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            size = self._values - values, self._chars - chars, self._deepest - depth
            self._anchors[event.anchor] = value, *size
        self._deepest = max(deepest, self._deepest)
        return value

    def _mapping(self, depth: int) -> dict[str, Value]:
        own: dict[str, Value] = {}
        for event in self._children():
            outer, self._is_typed = self._is_typed, False
            key = self._value(event, depth)
            if not isinstance(key, str):
                raise YamlSyntaxError(f"{self._at(event)}: a key must be text")
            # As pasted from a web page. Such a line would fall out of the map that it is under.
            if key[:1].isspace() and getattr(event, "implicit", (False,))[0]:
                raise YamlSyntaxError(f"{self._at(event)}: indented with a no-break space")
            if key in own:
                raise TeamConfigError(f"{self._at(event)}: {quote(key)} is given twice; keep one")
            self._is_typed = outer or key == self._typed
            own[key] = value = self._value(next(self._events), depth)
            self._is_typed = outer
            if key == "<<" and not all(isinstance(base, dict) for base in _as_list(value)):
                raise YamlSyntaxError(f"{self._at(event)}: << takes a map or a list of maps")
        inherited: dict[str, Value] = {}
        for base in _as_list(own.pop("<<", [])):
            assert isinstance(base, dict)
            inherited |= {k: v for k, v in base.items() if k not in own and k not in inherited}
        return inherited | own

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, event: yaml.Event, values: int, chars: int, depth: int) -> None:
        self._values += values
        self._chars += chars
        self._deepest = max(self._deepest, depth)
        if depth > MAX_NESTING:
            raise TeamConfigError(f"{self._at(event)}: nested over {MAX_NESTING} levels deep")
        if self._values > MAX_VALUES or self._chars > MAX_CHARS:
            raise TeamConfigError(
                f"{self._at(event)}: over {MAX_VALUES:,} values or {MAX_CHARS:,} characters, "
                "counting what aliases stand for"
            )

    def _at(self, event: yaml.Event) -> str:
        return f"line {self._first_line + (event.start_mark.line if event.start_mark else 0)}"


def _as_list(value: Value) -> list[Value]:
    return value if isinstance(value, list) else [value]
