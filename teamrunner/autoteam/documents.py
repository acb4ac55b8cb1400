"""What saved plans and team files share: their kinds of value, and their reader and writer.

People edit both, so every error names the file and the key.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
)
from pydantic_core import ErrorDetails

from teamrunner.agents.files.bounded_yaml import (
    MAX_FILE_BYTES,
    YamlSyntaxError,
    parse_yaml,
    read_text,
)
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.limits import MAX_DESCRIPTION_CHARS, checked_id
from teamrunner.core.replies import UnusableReply, find_json
from teamrunner.core.text import clean, quote
from teamrunner.workspace.saving import replace_file

VERSION = 1
MAX_AGENTS = 200

Shape = TypeVar("Shape", bound=BaseModel)

# Text that is copied from a web page has no-break spaces in its indents and after its keys.
_PASTED_SPACES = re.compile(r"^[ \xa0-]*+(?:\w++:[ \xa0]*+)?", re.MULTILINE)
_STRAY_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_A_MAP = "keys with values"
# In the words of the file, not of Python. No value is shown, as one may be a misplaced secret.
_WANTED = {
    "model_type": _A_MAP,
    "dict_type": _A_MAP,
    "dataclass_type": _A_MAP,
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "list_type": "a list, such as [a, b]",
    "string_type": "text; put it in quotes if it holds a colon or a bracket",
}


class StrictModel(BaseModel):
    """Data that a person may have typed or changed, in which a stray key is a mistake."""

    model_config = ConfigDict(
        extra="forbid",
        str_strip_whitespace=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        revalidate_instances="always",
        use_attribute_docstrings=True,
        defer_build=True,
    )


def _located(value: object, validate: Callable[[object], object]) -> object:
    try:
        return validate(value)
    except TeamConfigError as error:
        raise ValueError(str(error)) from None


def _choice(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _names(value: Any) -> Any:
    return [name for name in value.split(",") if name.strip()] if isinstance(value, str) else value


# For a type that checks itself: pydantic adds the key to a ValueError, but not to our errors.
Located = WrapValidator(_located)
AnyCase = BeforeValidator(_choice)

Name = Annotated[str, AfterValidator(lambda name: checked_id("the name", name, ValueError))]
Names = Annotated[list[Name], BeforeValidator(_names, json_schema_input_type=list[str] | str)]
Text = Annotated[str, Field(max_length=MAX_DESCRIPTION_CHARS)]
Count = Annotated[int, Field(ge=1)]


@contextmanager
def at(place: object) -> Iterator[None]:
    """Put a file's name, or a key, before any `TeamConfigError` from the block."""
    try:
        yield
    except TeamConfigError as error:
        raise TeamConfigError(clean(f"{place}: {error}")) from None


def read_document(path: Path) -> dict[str, Any]:
    """Return the keys of a YAML or JSON file in a format that we know, less its version."""
    document = _parse(path, read_text(path))
    if not isinstance(document, dict):
        found = "is empty" if document is None else "holds no keys"
        raise TeamConfigError(f'{found}; it should start with "version: {VERSION}"')
    version = str(document.pop("version", VERSION)).strip()
    if version not in (f"{VERSION}", f"{VERSION}.0"):
        raise TeamConfigError(
            f"version: this teamrunner reads format {VERSION}, not {quote(version)}; "
            "a later format needs a later teamrunner"
        )
    return document


def write_document(path: Path, document: dict[str, Any], comment: str = "") -> None:
    """Write JSON if the name ends in .json, and otherwise YAML below the lines of `comment`."""
    document = {"version": VERSION, **document}
    if _is_json(path):
        text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    else:
        text = "".join(f"# {line}\n" for line in comment.splitlines())
        text += yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
    if len(data := text.encode()) > MAX_FILE_BYTES:
        raise TeamConfigError(f"would be over {MAX_FILE_BYTES:,} bytes; shorten the prompts")
    with at("would not load again, so make it smaller"):
        _parse(path, text)
    try:
        replace_file(path, data)
    except OSError as error:
        raise TeamConfigError(f"cannot be written: {error.strerror}") from None


def validated(shape: type[Shape], document: object) -> Shape:
    """Return the document as a `shape`, or raise `TeamConfigError` for its first mistake."""
    try:
        return shape.model_validate(document)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the spelling is the more useful news.
        first = min(error.errors(), key=lambda each: each["type"] not in _STRAY_KEY)
    place, problem = _explained(first, shape)
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{_shown(part)}" for part in place)
    raise TeamConfigError(f"{key.removeprefix('.')}: {problem}" if key else problem)


def _explained(error: ErrorDetails, shape: type[BaseModel]) -> tuple[Sequence[int | str], str]:
    kind, place = error["type"], error["loc"]
    if kind in _STRAY_KEY:
        valid = _schema_at(shape, place[:-1])["properties"]
        if place[-1] == "api_key" and "api_key_env" in valid:
            return place, "keys are never written in a file; name a variable in api_key_env"
        return place[:-1], unknown("key", str(place[-1]), valid)
    if kind in ("missing", "missing_argument"):
        return place[:-1], f'the key "{place[-1]}" is missing'
    if error["input"] is None:
        return place, "has no value; give it one, or take the key out"
    if kind in ("enum", "literal_error"):
        choices = dict.fromkeys(_schema_at(shape, place)["enum"])
        return place, unknown("choice", str(error["input"]), choices)
    if kind in _WANTED:
        return place, f"must be {_WANTED[kind]}"
    return place, error["msg"].removeprefix("Value error, ").replace("Input should", "must")


def _schema_at(shape: type[BaseModel], place: Sequence[int | str]) -> dict[str, Any]:
    root = shape.model_json_schema()

    def resolved(node: dict[str, Any]) -> Any:
        node = node.get("anyOf", [node])[0]
        return root["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node

    node: dict[str, Any] = root
    for part in place:
        inner = node.get("properties", {}).get(part)
        node = resolved(inner or node.get("items") or node["additionalProperties"])
    return node


def _shown(key: str) -> str:
    return key if key.isidentifier() and len(key) < 80 else quote(key)


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _parse(path: Path, text: str) -> object:
    # Spaces that no editor shows must not change a prompt, or break the syntax.
    text = "\n".join(line.rstrip() for line in text.split("\n"))
    return _parse_json(text.strip()) if _is_json(path) else _parse_yaml(text)


def _parse_yaml(text: str) -> object:
    text = _PASTED_SPACES.sub(lambda found: found[0].replace("\xa0", " "), text)
    try:
        # No schema of ours says what its values are.
        return parse_yaml(text, typed="extra_body")
    except YamlSyntaxError as error:
        tabs = "; indent with spaces, not tabs" if re.search(r"^ *\t", text, re.MULTILINE) else ""
        raise TeamConfigError(f"{error}{tabs}") from None


def _parse_json(text: str) -> object:
    try:
        found = find_json(text)
    except UnusableReply as error:
        raise TeamConfigError(str(error)) from None
    if text and [item.source for item in found] != [text]:
        raise TeamConfigError(
            "is not one JSON object; take out any ``` lines or comments around it. "
            "YAML goes in a file named .yaml"
        )
    if found and found[0].broken:
        raise TeamConfigError(found[0].broken)
    return found[0].value if found else None


class _Dumper(yaml.SafeDumper):
    """Writes as a person would: long text in blocks, and lists of names on one line."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        # YAML takes other separators than \n for line ends, unless they are escaped.
        plain = text.replace("\n", "").isprintable()
        style = '"' if not plain else "|" if "\n" in text else ">" if len(text) > 80 else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def items(self, items: list[object]) -> yaml.Node:
        names = all(isinstance(item, str) and len(item) < 40 for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=names)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)
