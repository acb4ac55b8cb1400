"""A run's output: reading it as the caller's own model, and noticing one that drops the results."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, RootModel, ValidationError

from teamrunner.core.errors import describe
from teamrunner.core.replies import Found, UnusableReply, check_size, find_json, without_reasoning
from teamrunner.core.text import clean, cut, quote

Model = TypeVar("Model", bound=BaseModel)

_MAX_REASON_CHARS = 2_000
_MAX_PROBLEMS = 1_000
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_WRAPPED = re.compile(r'\{\s*+"[^"\\]*+"\s*+:\s*+(\{.*\})\s*\}', re.DOTALL)
# A result may be hollow if it is under the first, and what it combines is over the second.
_SHORT_CHARS, _SUBSTANTIAL_CHARS = 300, 100
# About three words of English, or five Chinese characters.
_PHRASE_BYTES = 16
_NOT_WORDS = re.compile(r"\W+")
_NUMBER = re.compile(r"\w*\d\w+|\w+\d\w*")
_FIGURE = re.compile(r"\d[\d ]*\w*")
_WITHIN_A_SENTENCE = re.compile(r"(?<=[\w,] )\w\w+")


def read_output(reply: str, model: type[Model]) -> tuple[str, Model]:
    """Return the JSON in a reply and the object that it stands for, or raise `UnusableReply`."""
    check_size(reply)
    text = without_reasoning(reply, unopened=True)
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1].strip()
    # A root model's answer may be a string, a number or a list of numbers, which is not sought.
    sources = [] if text.startswith('"') else [_strict(item) for item in find_json(text)]
    fitting: dict[str, Model] = {}
    reason = ""
    for source in sorted(sources or [clean(text)], key=len):
        try:
            answer = _unwrapped(source, model)
            fitting[answer] = _validated(answer, model)
        except UnusableReply as error:
            reason = str(error)
        except ValidationError as error:
            reason = _problems(error)
        except Exception as error:  # A caller's validator may raise anything.
            reason = describe(error)
    if len(fitting) > 1:
        raise UnusableReply("the reply holds more than one JSON answer")
    if not fitting:
        raise UnusableReply(cut(f"the JSON does not fit the schema: {reason}", _MAX_REASON_CHARS))
    return fitting.popitem()


def _unwrapped(source: str, model: type[BaseModel]) -> str:
    """Take an answer out of `{"result": ...}`, if every key inside it is the model's."""
    if issubclass(model, RootModel) or not (wrapped := _WRAPPED.fullmatch(source)):
        return source
    keys = _keys_of(model).keys()
    match list(json.loads(source).items()):
        case [(key, answer)] if key not in keys and answer and answer.keys() <= keys:
            # A validator may take such a key for its own.
            with suppress(ValidationError, UnusableReply):
                _validated(source, model)
                return source
            return wrapped[1]
    return source


def _validated(source: str, model: type[Model]) -> Model:
    output = model.model_validate_json(source)
    value = json.loads(source)
    if model.model_fields and isinstance(value, dict) and not isinstance(output, RootModel):
        if not output.model_fields_set & model.model_fields.keys():
            raise UnusableReply(f"it has none of the keys {', '.join(_keys_of(model))}")
        if value.get("type") == "object" and "properties" in value.keys() - _keys_of(model).keys():
            raise UnusableReply("it is the schema itself; give the values")
    _check_nothing_dropped(value, output)
    return output


def _check_nothing_dropped(value: Any, parsed: object) -> None:
    """Pydantic ignores a misplaced key, and gives the field that it was meant for its default."""
    if isinstance(parsed, RootModel):
        parsed = parsed.root
    if isinstance(value, list) and isinstance(parsed, list | tuple):
        for pair in zip(value, parsed, strict=False):
            _check_nothing_dropped(*pair)
    elif isinstance(value, dict) and isinstance(parsed, dict):
        for pair in zip(value.values(), parsed.values(), strict=False):
            _check_nothing_dropped(*pair)
    elif isinstance(value, dict) and isinstance(parsed, BaseModel):
        keys = _keys_of(type(parsed))
        for key, item in value.items():
            if key in keys:
                _check_nothing_dropped(item, getattr(parsed, keys[key]))
                continue
            given = set(map(_folded, (key, *_keys_in(item))))
            for wanted, field in keys.items():
                if field in parsed.model_fields_set:
                    continue
                a_list_for_it = item and type(item) is list is type(getattr(parsed, field, None))
                if {_folded(wanted), _folded(field)} & given or (
                    a_list_for_it and _is_ignored(key, parsed)
                ):
                    raise UnusableReply(f"there is no key {quote(key)}; give {quote(wanted)}")


def _keys_in(value: Any) -> Iterator[str]:
    for key, item in value.items() if isinstance(value, dict) else ():
        yield key
        yield from _keys_in(item)


def _is_ignored(key: str, parsed: BaseModel) -> bool:
    """Whether that is sure. An alias or a validator may take a key that is no field's name."""
    model = type(parsed)
    return not (
        key in (*model.model_fields, *(parsed.model_extra or ()))
        or model.__pydantic_decorators__.model_validators
        or any(not isinstance(f.validation_alias, str | None) for f in model.model_fields.values())
    )


def _keys_of(model: type[BaseModel]) -> dict[str, str]:
    """Return each field's name, by its key in JSON."""
    return {
        field.validation_alias if isinstance(field.validation_alias, str) else name: name
        for name, field in model.model_fields.items()
    }


def _folded(key: str) -> str:
    return re.sub(r"[\W_]", "", key).casefold()


def _strict(item: Found) -> str:
    """Keep JSON that is valid as it was written, since a float would round a long decimal."""
    try:
        if not item.broken:
            json.loads(item.source)
    except ValueError:
        return clean(json.dumps(item.value, ensure_ascii=False))
    return clean(item.source)


def _problems(error: ValidationError) -> str:
    if error.error_count() > _MAX_PROBLEMS:
        return f"{error.error_count():,} values are wrong"
    return "; ".join(
        f"{'.'.join(map(str, problem['loc'])) or 'the reply'}: {problem['msg']}"
        for problem in error.errors()
    )


def is_hollow(result: str, combined: Sequence[str], asked: str) -> bool:
    """Say whether a result is far shorter than those that it stands for, and has nothing of theirs.

    It goes by form, in any language: a phrase, a number or a name from them is enough. So is a
    bare figure, which may be their sum, or a word of what was `asked`, which may be a choice.
    """
    if len(result) > _SHORT_CHARS or sum(map(len, combined)) < max(
        _SUBSTANTIAL_CHARS, 2 * len(result)
    ):
        return False
    words = _NOT_WORDS.sub(" ", result).strip().casefold()
    if _FIGURE.fullmatch(words) or words in _NOT_WORDS.sub(" ", asked).casefold().split():
        return False
    names = [word for word in _WITHIN_A_SENTENCE.findall(result) if word[0].isupper()]
    marks = [f" {word.casefold()} ".encode() for word in (words, *names, *_NUMBER.findall(result))]
    own = words.encode()
    marks += [own[at : at + _PHRASE_BYTES] for at in range(len(own) - _PHRASE_BYTES + 1)]
    theirs = _NOT_WORDS.sub(" ", f" {' '.join(combined)} ").casefold().encode()
    return not any(mark in theirs for mark in marks)
