"""The page: its script, a policy that allows nothing else and, in a report, the run's facts."""

import json
import time
from base64 import b64encode
from collections.abc import Iterator
from hashlib import sha256
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

import anyio.to_thread

from teamrunner.cli.journal import RunRef
from teamrunner.cli.output import harmless, one_line
from teamrunner.cli.report.facts import Facts, facts_of
from teamrunner.cli.report.markdown import document_of
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import cut, quote
from teamrunner.store.protocol import unknown_run

# How a file is known to be a report, which the next one may replace.
MARK = b'<meta name="generator" content="teamrunner report">'

MAX_TEXT_CHARS = 100_000
MAX_TOTAL_CHARS = 20_000_000
_MIN_TEXT_CHARS = 400
# Nobody may approve, or copy, what was shortened.
_WHOLE = ("questions", "output", "next")
_STYLES = ("page", "charts", "details")
_SCRIPTS = ("dom", "words", "summary", "timeline", "graph", "tables", "details", "live", "main")


async def read_facts(run: RunRef, after: int = 0) -> Facts:
    """Return how a run stands. Calls that had ended by the event `after` come with no details."""
    # In this order, a run that ends or reads a message meanwhile is not taken for one that died.
    if (first := await run.store.read(run.run_id)).owned and not first.events:
        raise TeamConfigError(f"the run {quote(run.run_id)} has only just begun; try again")
    unread = [each.message for each in await run.store.unread(run.run_id)]
    if not (events := await run.store.events(run.run_id)):
        raise unknown_run(run.run_id)
    now = time.time() if first.owned else None
    return await anyio.to_thread.run_sync(lambda: _fit(facts_of(run, events, unread, now, after)))


def page_of(facts: Facts | None) -> str:
    """Return a report as HTML, in ASCII. With no facts it is the live page, which asks for them."""
    style = "".join(_asset(f"{name}.css") for name in _STYLES)
    script = "".join(_asset(f"{name}.js") for name in _SCRIPTS)
    title = f"{facts['label']}: {one_line(facts['goal'], 100)}" if facts else "teamrunner"
    return Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        connect="'none'" if facts else "'self'",
        title=_as_html(title),
        headline=_as_html(facts["headline"] if facts else ""),
        # With no "<", nothing in the facts can close their element or open a comment.
        facts=json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _fit(facts: Facts) -> Facts:
    """Cut texts so that a browser still opens them with ease, and read those in Markdown."""
    lengths, limit = list(_lengths(facts)), MAX_TEXT_CHARS
    while limit > _MIN_TEXT_CHARS and sum(min(n, limit) for n in lengths) > MAX_TOTAL_CHARS:
        limit = max(limit // 2, _MIN_TEXT_CHARS)
    facts = {
        name: _cut_texts(value, MAX_TOTAL_CHARS if name in _WHOLE else limit)
        for name, value in facts.items()
    }
    for span in facts["spans"]:
        is_result = span["kind"] in ("work", "output") and span["outcome"] == "ok"
        if is_result and (nodes := document_of(span.get("details", {}).get("text", ""))):
            span["details"]["document"] = nodes
    output = facts["output"]
    facts["document"] = document_of(output) if len(output) <= 5 * MAX_TEXT_CHARS else None
    return facts | {"cutTo": limit if limit < MAX_TEXT_CHARS else None}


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
