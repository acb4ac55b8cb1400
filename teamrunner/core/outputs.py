"""Reading a run's output as the caller's own model."""

import json
import re
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from teamrunner.core.errors import describe
from teamrunner.core.replies import Found, UnusableReply, check_size, find_json, without_reasoning
from teamrunner.core.text import clean, cut

Model = TypeVar("Model", bound=BaseModel)

_MAX_REASON_CHARS = 2_000
_MAX_PROBLEMS = 1_000
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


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
            fitting[source] = model.model_validate_json(source)
        except ValidationError as error:
            reason = _problems(error)
        except Exception as error:  # A caller's validator may raise anything.
            reason = describe(error)
    if len(fitting) > 1:
        raise UnusableReply("the reply holds more than one JSON answer")
    if not fitting:
        raise UnusableReply(cut(f"the JSON does not fit the schema: {reason}", _MAX_REASON_CHARS))
    return fitting.popitem()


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
