"""The kinds of value that plans and team files share."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WrapValidator,
)

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import MAX_DESCRIPTION_CHARS, checked_id

MAX_AGENTS = 200


class Edited(BaseModel):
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
