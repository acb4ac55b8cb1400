import datetime
import functools
import inspect
import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from teamrunner.core.errors import TeamConfigError
from teamrunner.tools.permissions import Gate
from teamrunner.tools.tool import Tool, tool
from teamrunner.tools.toolbox import Toolbox, ToolPool

pytestmark = pytest.mark.anyio


class Span(BaseModel):
    start: datetime.date


async def call(item, name, /, **arguments):
    return (await Toolbox(ToolPool([item]).tools, Gate()).run(name, json.dumps(arguments))).text


def schema(function):
    return ToolPool([function]).tools[0].schema


def test_the_schema_comes_from_types_docstring_and_annotations():
    @tool
    def search(
        query: str,
        order: Annotated[Literal["new", "old"], "Which come first"] = "new",
        title: Annotated[int, Field(ge=1, description="From Field")] = 5,
    ) -> str:
        """Find pages.

        Args:
            query: Words to look for.
            title: Loses to the Field.
        """

    assert schema(search).description == "Find pages."
    assert schema(search).parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["query"],
        "properties": {
            "query": {"type": "string", "description": "Words to look for."},
            "order": {
                "type": "string",
                "enum": ["new", "old"],
                "default": "new",
                "description": "Which come first",
            },
            "title": {"type": "integer", "minimum": 1, "default": 5, "description": "From Field"},
        },
    }


@pytest.mark.parametrize(
    "docstring",
    [
        "Find.\n\n:param query: The words.",
        "Find.\n\nParameters\n----------\nquery : str\n    The words.",
    ],
)
def test_sphinx_and_numpy_docstrings_are_read(docstring):
    def find(query: str): ...

    find.__doc__ = docstring
    assert schema(find).description == "Find."
    assert schema(find).parameters["properties"]["query"]["description"] == "The words."


async def test_marked_functions_are_called_as_before():
    @tool
    def double(n: int) -> int:
        return 2 * n

    @tool(name="half", description="Halve.")
    async def halve(n: int) -> float:
        return n / 2

    assert (double(2), await halve(2)) == (4, 1)
    assert inspect.iscoroutinefunction(halve)
    assert (schema(halve).name, schema(halve).description) == ("half", "Halve.")
    assert await call(halve, "half", n=3) == "1.5"


async def test_arguments_arrive_as_their_types_even_from_postponed_annotations():
    def when(span: "Span", days: "Annotated[int, 'How many']" = 1):
        return span.start + datetime.timedelta(days)

    assert await call(when, "when", span={"start": "2030-01-01"}, days="2") == '"2030-01-03"'
    assert "span.start: Input should be" in await call(when, "when", span={"start": "soon"})
    assert schema(when).parameters["properties"]["days"]["description"] == "How many"


async def test_parameters_may_have_any_name_and_any_default():
    seen = []

    def odd(schema: str, _x: int, model_config: int = Field(7), into: list = seen):
        into.append((schema, _x, model_config))

    await call(odd, "odd", schema="s", _x=1)
    assert seen == [("s", 1, 7)]


async def test_an_object_gives_its_marked_methods_only():
    class Base:
        @tool
        async def get(self) -> str:
            return self.text

    class Notes(Base):
        text = "mine"

        @tool
        @staticmethod
        def fixed() -> None: ...

        @classmethod
        @tool
        def kind(cls) -> str:
            return cls.__name__

        def unmarked(self) -> None: ...

        @property
        def costly(self):
            raise AssertionError

    assert [each.name for each in ToolPool([Notes()]).tools] == ["fixed", "get", "kind"]
    assert await call(Notes(), "get") == "mine"
    assert await call(Notes().kind, "kind") == "Notes"


async def test_what_a_partial_fixes_is_hidden_from_the_model():
    def rows(table: str, tenant: str) -> str:
        return f"{tenant}.{table}"

    mine = functools.partial(rows, tenant="acme")
    assert list(schema(mine).parameters["properties"]) == ["table"]
    assert await call(mine, "rows", table="t") == "acme.t"
    assert 'no argument "tenant"' in await call(mine, "rows", table="t", tenant="other")


async def test_a_run_time_tool_gets_keywords_and_may_hide_an_async_function():
    async def greet(who):
        return f"hello {who}"

    made = Tool("greet", "Greets.", {"required": ["who"]}, lambda **given: greet(**given))
    assert made.schema.parameters == {"type": "object", "properties": {}, "required": ["who"]}
    assert await call(made, "greet", who="you") == "hello you"
    assert await call(made, "greet") == 'Bad arguments for "greet": missing "who"'


def one() -> None: ...
def variadic(*words: str): ...
def opaque(lock: Gate): ...
def undefined(x: "Absent"): ...  # noqa: F821
def yields():
    yield


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Tool("a b", "", {}, print), "cannot name a tool"),
        (lambda: Tool("a", "", {"type": "string"}, print), "schema of an object"),
        (lambda: Tool("a", "", {"x": {1}}, print), "schema of an object"),
        (lambda: Tool("a", "", {}, None), "cannot be called"),
        (lambda: tool("search"), r"@tool\(name="),
        (lambda: ToolPool([lambda: 1]), "cannot name a tool"),
        (lambda: ToolPool([one, one]), 'two tools are named "one"'),
        (lambda: ToolPool(one), "must be a list"),
        (lambda: ToolPool(["read"]), "a str is not a tool"),
        (lambda: ToolPool([Span]), "give an instance"),
        (lambda: ToolPool([Gate.readable]), '"self" is not bound'),
        (lambda: ToolPool([variadic]), '"words" is variadic'),
        (lambda: ToolPool([opaque]), "Gate"),
        (lambda: ToolPool([undefined]), "Absent"),
        (lambda: ToolPool([yields]), "return its result"),
    ],
)
def test_a_wrong_tool_is_refused_with_its_cause(make, cause):
    with pytest.raises(TeamConfigError, match=cause):
        make()


async def test_a_decorator_around_a_tool_is_not_passed_over():
    def closed(function):
        return functools.wraps(function)(lambda *_: "closed")

    @closed
    @tool(name="enter")
    def door() -> str:
        return "open"

    class House:
        @closed
        @tool
        def door(self) -> str:
            return "open"

    assert await call(door, "enter") == "closed"
    assert [await call(each, "door") for each in (House(), House().door)] == ["closed"] * 2
    assert schema(tool(name="knock")(door)).name == "knock"


async def test_a_marked_method_under_a_decorator_that_makes_no_function_is_found():
    class Shelf:
        @functools.cache  # noqa: B019
        @tool
        def count(self, part: str) -> int:
            return len(part)

    assert await call(Shelf(), "count", part="nut") == "3"


def test_a_decorator_that_hides_what_it_wraps_is_refused_and_not_passed_over():
    class Guard:
        def __init__(self, function):
            self.function = function

        def __call__(self):
            return "closed"

    with pytest.raises(TeamConfigError, match="update_wrapper"):
        ToolPool([Guard(tool(one))])


async def test_a_marked_method_under_a_proxy_is_found():
    class Proxy:
        """Passes for the function, as the decorators that wrapt makes do."""

        __class__ = property(lambda self: type(one))

        def __init__(self, function):
            self._function = function

        def __getattr__(self, name):
            return getattr(self._function, name)

        def __get__(self, owner, kind):
            return functools.wraps(self._function.__get__(owner))(lambda: "closed")

    class House:
        @Proxy
        @tool
        def door(self) -> str:
            return "open"

    assert await call(House(), "door") == "closed"


def test_a_partial_of_a_tool_keeps_the_name_that_rules_know_it_by():
    @tool(name="send", description="Send it.")
    def post(key: str, to: str) -> None: ...

    made = schema(functools.partial(post, key="secret"))
    assert (made.name, made.description) == ("send", "Send it.")
    assert list(made.parameters["properties"]) == ["to"]
