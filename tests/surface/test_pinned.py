"""The product against the stored listing of what it promises."""

import json
import re

import pytest

import teamrunner
from scripts.surface import COMMAND, LISTING, REFERENCE, ROOT, pin, reference
from scripts.surface.names import public_names
from teamrunner.cli.app import _status_of
from tests.support.model_server import ModelServer
from tests.support.obliging_model import oblige


def test_the_surface_is_as_pinned_and_as_the_reference_shows_it():
    names = public_names(ROOT)
    try:
        added = pin.additions(pin.read(LISTING), pin.all_facts(names))
    except pin.Broken as error:
        pytest.fail(str(error), pytrace=False)
    assert not added, f"these are new; if they are to be public, run `{COMMAND}`"
    current = REFERENCE.read_text(encoding="utf-8") == reference.page_of(names)
    assert current, f"docs/api.md is out of date; run `{COMMAND}`"


def test_what_the_package_exports_is_what_was_read_from_its_source():
    pinned = pin.read(LISTING)
    for name in teamrunner.__all__:
        assert name in pinned
        assert getattr(getattr(teamrunner, name), "__name__", name) == name


def test_the_commands_print_the_pinned_json(capsys):
    def printed(*arguments):
        assert _status_of([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    def fields(name):
        return set(re.findall(rf"^json {name}\.(\w+):", LISTING.read_text(), re.MULTILINE))

    with ModelServer(oblige) as server:
        model = ["--model", "openai/mock", "--base-url", server.url]
        result = printed("run", "A goal", "--run-id", "job", *model)
        assert printed("show", "job") == printed("resume", "job") == result
    for name, found in [
        ("TeamRunResult", result),
        ("Usage", result["usage"]),
        ("TeamTask", result["done_tasks"][0]),
        ("Attempt", result["done_tasks"][0]["history"][0]),
        ("RunInfo", printed("runs")[0]),
    ]:
        assert set(found) == fields(name)
