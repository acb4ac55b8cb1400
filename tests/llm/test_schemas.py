import json
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import AnyUrl, BaseModel, Field, RootModel

from teamrunner.llm.client import llm_client
from teamrunner.llm.schemas import ANTHROPIC, OPENAI, strict
from tests.support.model_calls import KEY, PRICE, VERDICT, Recorder, ask


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    # Named like keywords, which they are not.
    title: str
    default: bool


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(min_length=2)
    boss: Cat = Field(description="Who rules")
    name: str = Field("home", max_length=8)
    site: AnyUrl | None = None


class Tree(BaseModel):
    children: list["Tree"]


class Scores(BaseModel):
    by_name: dict[str, int]


class Pair(BaseModel):
    both: tuple[int, str]


class Anything(BaseModel):
    value: Any


CAT = {"kind": "cat", "lives": 3}
HOME = {
    "pets": [CAT, {"kind": "dog", "title": "Dr", "default": True}],
    "boss": CAT,
    "name": "x",
    "site": None,
}


@pytest.mark.parametrize("subset", [OPENAI, ANTHROPIC])
def test_a_rewritten_schema_takes_the_same_values_with_no_refused_keyword(subset):
    original = Home.model_json_schema()
    schema = strict(original, subset)
    assert original == Home.model_json_schema()
    jsonschema.validate(HOME, schema)
    for wrong in ({**HOME, "extra": 1}, {**HOME, "boss": {**CAT, "kind": "dog"}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schema)
    for keyword in ("oneOf", "discriminator", "maxLength", "const", "format"):
        assert f'"{keyword}"' not in json.dumps(schema)
    assert list(schema["properties"]) == list(Home.model_fields)
    assert schema["properties"]["name"]["description"] == '(default: "home") (maxLength: 8)'
    assert schema["properties"]["boss"] == {
        "description": "Who rules",
        "anyOf": [{"$ref": "#/$defs/Cat"}],
    }


def test_openai_requires_every_field_and_anthropic_takes_no_bounds():
    openai, anthropic = (strict(Cat.model_json_schema(), s) for s in (OPENAI, ANTHROPIC))
    assert (openai["required"], anthropic["required"]) == (["kind", "lives"], ["kind"])
    assert openai["properties"]["lives"]["maximum"] == 9
    assert set(anthropic["properties"]["lives"]) == {"type", "description"}


def test_only_openai_takes_recursion():
    schema = strict(Tree.model_json_schema(), OPENAI)
    assert schema["type"] == "object"
    jsonschema.validate({"children": [{"children": []}]}, schema)
    assert strict(Tree.model_json_schema(), ANTHROPIC) is None


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("provider", "schema", "asked"),
    [
        *(
            ("gemini", model.model_json_schema(), "json_object")
            for model in (Scores, Pair, Anything)
        ),
        ("gemini", RootModel[list[int]].model_json_schema(), None),
        ("gemini", VERDICT, "json_schema"),
        ("deepseek", VERDICT, "json_object"),
        ("ollama", Scores.model_json_schema(), "json_schema"),
    ],
)
async def test_a_schema_that_cannot_be_sent_falls_back_to_json_mode(provider, schema, asked):
    transport = Recorder()
    client = llm_client(f"{provider}/m", api_key=KEY, price=PRICE, transport=transport)
    await client.complete(ask(output_schema=schema))
    assert transport.requests[0].body.get("response_format", {}).get("type") == asked
