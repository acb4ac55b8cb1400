"""Each kind of change is made to a small product, and the pin must tell breaks from additions."""

from functools import cache

import pytest
from pydantic import TypeAdapter

from scripts.surface import pin
from scripts.surface.facts import command_facts, json_facts, python_facts
from scripts.surface.names import public_names
from tests.support.repositories import put

LIBRARY = """
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, Protocol, TypedDict, Unpack
from pydantic import BaseModel, Field

__all__ = ["Busy", "Colour", "Order", "Pen", "Painter", "Size", "paint"]
_COATS = 2
Finish = Literal["matt", "gloss"]

class Busy(OSError): ...
class Colour(StrEnum):
    RED = "red"
    BLUE = "blue"
@dataclass
class Size:
    width: int
    height: int = 1
class Order(BaseModel):
    count: int = Field(default=1)
class Painter(Protocol):
    def begin(self) -> None: ...
class Basics(TypedDict, total=False):
    primer: str
class Options(Basics, total=False):
    brush: str
class Receipt:
    def total(self) -> int: ...
class Pen:
    def __init__(self):
        self.ink = 1
    async def draw(self, **options: Unpack[Options]) -> Receipt: ...
    def __len__(self): ...
    def _clean(self): ...
def paint(wall, colour, coats=_COATS, *, finish: Finish = "matt"): ...
"""
PROGRAM = """
from typing import Annotated, Literal
from pydantic import BaseModel
from typer import Option, Typer

app = Typer(add_completion=False)
@app.callback()
def main(): ...
@app.command()
def mix(
    name: str,
    litres: Annotated[int, Option("--litres", "-l", envvar="LITRES")] = 1,
    base: Literal["oil", "water"] = "oil",
): ...
@app.command()
def stir(): ...

class Tin(BaseModel):
    weight: float
    lid: Literal["on", "off"] = "on"
class Shelf(BaseModel):
    tins: list[Tin]
"""


def facts_of_library(source, folder):
    empty = ("__init__.py", "events.py", "integrations/__init__.py")
    put(folder / "teamrunner", dict.fromkeys(empty, "") | {"testing.py": source})
    return dict(python_facts(public_names(folder)))


def facts_of_program(source):
    exec(source, made := {})
    schema = TypeAdapter(made["Shelf"]).json_schema()
    return dict([*command_facts(made["app"]), *json_facts("file", schema, typed=True)])


@pytest.fixture(scope="module")
def change(tmp_path_factory):
    """Give the facts before and after one edit."""

    @cache
    def facts_of(source):
        if "Typer" in source:
            return facts_of_program(source)
        return facts_of_library(source, tmp_path_factory.mktemp("source"))

    def edit(old, new):
        source = LIBRARY if old in LIBRARY else PROGRAM
        assert source.count(old) == 1
        return facts_of(source), facts_of(source.replace(old, new))

    return edit


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"Size", ', "", "testing.Size is gone"),
        ("def draw", "def sketch", "testing.Pen.draw is gone"),
        ("async def", "def", "Pen.draw has changed from `async method` to `method`"),
        ("self.ink", "self._ink", "Pen.ink is gone"),
        ("__len__", "_length", "Pen supports len() is gone"),
        ("def total", "def sum", "Receipt.total is gone"),
        ("(OSError)", "(ValueError)", "Busy is OSError is gone"),
        ("(wall, ", "(surface, ", "paint(wall) is gone"),
        ("wall, colour", "colour, wall", "`position 1, required` to `position 2, required`"),
        ("coats=_COATS, *", "*, coats=_COATS", "to `keyword, default 2`"),
        ("(wall, ", "(wall, /, ", "paint(wall) is gone"),
        ("_COATS = 2", "_COATS = 3", "`position 3, default 2` to `position 3, default 3`"),
        ("coats=_COATS", "coats", "to `position 3, required`"),
        ("*, finish", "*, ladder, finish", "paint(ladder) is new, and required"),
        (', "gloss"', "", "paint(finish) = 'gloss' is gone"),
        ("brush: str", "roller: str", "Pen.draw(brush) is gone"),
        ("primer: str", "sealer: str", "Pen.draw(primer) is gone"),
        ("height: int = 1", "height: int = 2", "Size(height) has changed"),
        ("default=1", "default=2", "`keyword, default 1` to `keyword, default 2`"),
        ('BLUE = "blue"', "", "Colour.BLUE is gone"),
        ('"red"', '"crimson"', "Colour.RED has changed"),
        ("def begin", "def end(self): ...\n    def begin", "Painter.end is new, and required"),
        ("def stir", "def shake", "teamrunner stir is gone"),
        ('"--litres"', '"--liters"', "teamrunner mix --litres is gone"),
        (', "-l"', "", "teamrunner mix -l is gone"),
        ('"LITRES"', '"VOLUME"', "or $VOLUME"),
        (")] = 1", ")] = 5", "default 5"),
        ("Annotated[int", "Annotated[bool", "to `flag"),
        (', "water"', "", "--base = water is gone"),
        ("name: str,", "name: str, maker: str,", "teamrunner mix #2 is new, and required"),
        ("weight:", "mass:", "file.tins[].weight is gone"),
        ("weight: float", "weight: str", "`number, required` to `string, required`"),
        ('= "on"', '= "off"', 'default "off"'),
        (', "off"', "", "file.tins[].lid = off is gone"),
        ("tins: list", "room: str\n    tins: list", "file.room is new, and required"),
    ],
)
def test_it_is_a_break(change, old, new, complaint):
    assert complaint in "\n".join(pin.breaks(*change(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "added"),
    [
        ("_clean", "_wipe", []),
        ("_clean(self)", "fill(self, ink)", ["testing.Pen.fill", "testing.Pen.fill(ink)"]),
        ("*, finish", "*, ladder=None, finish", ["testing.paint(ladder)"]),
        ("BLUE =", 'TEAL = "teal"\n    BLUE =', ["testing.Colour.TEAL"]),
        ("def stir()", "def stir(turns: int = 3)", ["teamrunner stir --turns"]),
        (', "off"', ', "off", "lost"', ["file.tins[].lid = lost"]),
    ],
)
def test_it_is_no_break(change, old, new, added):
    assert pin.additions(*change(old, new)) == added


def test_the_listing_takes_additions_and_a_break_only_when_told_to(change, tmp_path):
    before, after = change("_clean", "clean")
    (listing := tmp_path / "pinned.txt").touch()
    pin.extend(listing, before)
    assert pin.extend(listing, after) == ["testing.Pen.clean"]
    with pytest.raises(pin.Broken, match=r"break programs(?s:.*)Pen\.clean is gone"):
        pin.extend(listing, before)
    assert pin.read(listing) == after
    pin.extend(listing, before, breaking=True)
    assert pin.read(listing) == before
