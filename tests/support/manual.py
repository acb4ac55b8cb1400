"""The manual's pages and their code blocks, as a Markdown parser sees them."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
NOT_TRIED = "<!-- not tried -->"


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str
    tried: bool

    @property
    def in_place(self):
        """The text, padded so that its line numbers are the page's."""
        return "\n" * self.line + self.text


def name_of(path):
    return path.relative_to(ROOT).as_posix()


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """Return every block, fenced or indented, at any depth."""
    tokens = tokens_of(page)
    return [
        Block(page, token.map[0] + 1, token.info, token.content, last.content.strip() != NOT_TRIED)
        for last, token in zip([*tokens[-1:], *tokens], tokens, strict=False)
        if token.type in ("fence", "code_block")
    ]


def to_run(page, language):
    return [block for block in blocks(page) if block.language == language and block.tried]
