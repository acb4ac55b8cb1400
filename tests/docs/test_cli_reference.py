"""docs/cli.md, and the pages that it hands two commands to, against the real flags."""

import re

import pytest
import typer

from teamrunner.cli.app import app
from tests.support.manual import PAGES, ROOT

GROUP = typer.main.get_command(app)
OWN_PAGES = {"serve": "mcp-server.md", "ui": "page.md", "report": "page.md", "eval": "eval.md"}
# Those of bash, git, uvicorn and other programs, and of the project's scripts.
OTHER_PAGES = ("CONTRIBUTING.md", "benchmarks.md", "command-executors.md", "services.md")


def read(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def sections():
    found = re.findall(r"^## (`teamrunner (\w+).*?)(?=^## |\Z)", read("cli.md"), re.M | re.S)
    return {
        name: text + (read(OWN_PAGES[name]) if name in OWN_PAGES else "") for text, name in found
    }


def options_of(command):
    words = ((word, each) for each in command.params for word in (*each.opts, *each.secondary_opts))
    return {word: each for word, each in words if word.startswith("-")}


def flags_in(text):
    """Return the flags in each piece of inline code that opens with one, or with the command."""
    pieces = re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", text))
    ours = " ".join(piece for piece in pieces if piece.startswith(("-", "teamrunner ")))
    return set(re.findall(r"(?<!\S)--?[a-z][\w-]*", ours))


def test_each_command_has_a_section():
    assert sections().keys() == GROUP.commands.keys()


@pytest.mark.parametrize("name", GROUP.commands)
def test_a_commands_section_names_each_of_its_flags(name):
    named = flags_in(sections()[name])
    if name in ("serve", "eval"):
        # It is described by how it differs from `run`.
        of_run = options_of(GROUP.commands["run"]).keys()
        assert of_run - options_of(GROUP.commands[name]).keys() <= named
        named |= of_run
    options = options_of(GROUP.commands[name])
    assert not [word for word, option in options.items() if named.isdisjoint(option.opts)]


@pytest.mark.parametrize("name", GROUP.commands)
def test_its_table_has_only_its_flags_and_their_real_defaults(name):
    options = options_of(GROUP.commands[name])
    for first, rest in re.findall(r"^\| (`-.*?) \|(.*)", sections()[name], re.M):
        for word in flags_in(first):
            default, stated = options[word].default, rest.partition("|")[0].strip(" `")
            if default or stated.isdigit():
                assert stated == str(default), word


def test_no_page_names_a_flag_that_is_not_there():
    real = {word for each in (GROUP, *GROUP.commands.values()) for word in options_of(each)}
    for page in PAGES:
        if page.name not in OTHER_PAGES:
            named = flags_in(page.read_text(encoding="utf-8"))
            assert {word for word in named if word.startswith("--")} <= {*real, "--help"}, page
