"""The HTML file: the facts, the script that draws them, and a policy that allows nothing else."""

import json
from base64 import b64encode
from collections.abc import Iterator
from hashlib import sha256
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from teamrunner.cli.output import harmless, one_line
from teamrunner.cli.report.facts import Facts
from teamrunner.core.text import cut

# How a file is known to be a report, which the next one may replace.
MARK = b'<meta name="generator" content="teamrunner report">'

MAX_TEXT_CHARS = 100_000
MAX_TOTAL_CHARS = 20_000_000
_MIN_TEXT_CHARS = 400
_STYLES = ("page", "charts", "details")
_SCRIPTS = ("dom", "words", "summary", "timeline", "graph", "tables", "details", "main")


def page_of(facts: Facts) -> str:
    """Return the report as HTML, in ASCII."""
    limit = _text_limit(facts)
    facts = _cut_texts(facts, limit) | {"cutTo": limit if limit < MAX_TEXT_CHARS else None}
    style = "".join(_asset(f"{name}.css") for name in _STYLES)
    script = "".join(_asset(f"{name}.js") for name in _SCRIPTS)
    return Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        title=_as_html(f"{facts['label']}: {one_line(facts['goal'], 100)}"),
        headline=_as_html(facts["headline"]),
        # With no "<", nothing in the facts can close their element or open a comment.
        facts=json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _text_limit(facts: Facts) -> int:
    """Return the length to cut texts to, so that a browser still opens the file with ease."""
    lengths, limit = list(_lengths(facts)), MAX_TEXT_CHARS
    while limit > _MIN_TEXT_CHARS and sum(min(n, limit) for n in lengths) > MAX_TOTAL_CHARS:
        limit = max(limit // 2, _MIN_TEXT_CHARS)
    return limit


def _lengths(value: object) -> Iterator[int]:
    if isinstance(value, str):
        yield len(value)
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _lengths(each)


def _cut_texts(value: Any, limit: int) -> Any:
    if isinstance(value, str):
        return harmless(cut(value, limit))
    if isinstance(value, dict):
        return {name: _cut_texts(each, limit) for name, each in value.items()}
    return [_cut_texts(each, limit) for each in value] if isinstance(value, list) else value


def _as_html(text: str) -> str:
    return escape(text).encode("ascii", "xmlcharrefreplace").decode()


def _asset(name: str) -> str:
    return (files("teamrunner.cli.report") / "assets" / name).read_text(encoding="ascii")


def _hash(source: str) -> str:
    return b64encode(sha256(source.encode()).digest()).decode()
