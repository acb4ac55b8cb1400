"""Markdown as a tree of plain elements. No HTML is ever made, so none can slip through."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

from teamrunner.cli.output import harmless

# Text, or a tag with its attributes and children.
Node = str | list[Any]

_MARKUP = re.compile(r"^ *(#{1,6} |[-*+>] |\d+[.)] |```|\|)|\*\*|`|\]\(", re.M)
_WEB = re.compile(r"(https?://|mailto:)", re.I)
_TAGS = {"code_inline": "code", "code_block": "pre", "fence": "pre"}
_MAX_DEPTH = 30


def document_of(text: str) -> list[Node] | None:
    """Return the text as nodes, or `None` if it is better shown as it is."""
    if not _MARKUP.search(text):
        return None
    try:
        return _nodes(_parser().parse(text))
    except RecursionError:
        return None


@cache
def _parser() -> MarkdownIt:
    options = {"html": False, "maxNesting": 2 * _MAX_DEPTH}
    return MarkdownIt("commonmark", options).enable(["table", "strikethrough"])


def _nodes(tokens: Iterable[Token], depth: int = 0) -> list[Node]:
    stack: list[list[Any]] = [[]]
    for token in tokens:
        inside = stack[-1]
        if token.level + depth > _MAX_DEPTH:
            # The parser would drop what is nested much deeper.
            raise RecursionError
        if token.hidden:
            continue
        if token.nesting > 0:
            attributes = {"start": token.attrs["start"]} if "start" in token.attrs else {}
            inside.append(node := [token.tag, attributes])
            if token.tag == "a":
                node[:] = _link(str(token.attrs["href"]))
            stack.append(node)
        elif token.nesting < 0:
            stack.pop()
        elif token.type == "inline":
            inside += _nodes(token.children or (), token.level)
        elif token.type == "image":
            inside.append([*_link(str(token.attrs["src"])), harmless(f"[image: {token.content}]")])
        elif token.type in _TAGS:
            inside.append([_TAGS[token.type], {}, harmless(token.content)])
        elif token.tag:
            inside.append([token.tag, {}])
        elif token.content:
            inside.append(harmless(token.content))
    return stack[0]


def _link(address: str) -> list[Any]:
    if not _WEB.match(address):
        return ["span", {"title": address}]
    return ["a", {"href": address, "title": address, "rel": "noreferrer", "target": "_blank"}]
