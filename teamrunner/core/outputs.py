"""Reading a run's output as the caller's own model."""

import json
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from teamrunner.core.errors import describe
from teamrunner.core.replies import UnusableReply, check_size, find_json, without_reasoning
from teamrunner.core.text import clean, cut

Model = TypeVar("Model", bound=BaseModel)

_MAX_REASON_CHARS = 2_000


def read_output(reply: str, model: type[Model]) -> tuple[str, Model]:
    """Return the JSON in a reply and the object that it stands for, or raise `UnusableReply`."""
    check_size(reply)
    text = without_reasoning(reply)
    # With no object or list in it, the reply may still be a root model's string or number.
    sources = [
        item.source if item.broken else clean(json.dumps(item.value, ensure_ascii=False))
        for item in find_json(text)
    ] or [text]
    fitting: dict[str, Model] = {}
    reason = ""
    for source in sorted(sources, key=len):
        try:
            fitting[source] = model.model_validate_json(source)
        except ValidationError as error:
            reason = "; ".join(
                f"{'.'.join(map(str, problem['loc'])) or 'the reply'}: {problem['msg']}"
                for problem in error.errors()
            )
        except Exception as error:  # A caller's validator may raise anything.
            reason = describe(error)
    if len(fitting) > 1:
        raise UnusableReply("the reply holds more than one JSON answer")
    if not fitting:
        raise UnusableReply(cut(f"the JSON does not fit the schema: {reason}", _MAX_REASON_CHARS))
    return fitting.popitem()
