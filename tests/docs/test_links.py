"""Every relative link of the manual leads somewhere, and every page is linked to."""

import re
from collections import Counter
from itertools import pairwise
from urllib.parse import unquote, urlsplit

from tests.support.manual import PAGES, ROOT, name_of, tokens_of


def links_of(page):
    """Yield the file and the anchor of each relative link and image."""
    for token in tokens_of(page):
        for part in token.children or ():
            target = part.attrs.get("href") or part.attrs.get("src")
            if target and not (url := urlsplit(target)).scheme:
                file = page.parent / unquote(url.path) if url.path else page
                yield file.resolve(), url.fragment


def anchors_of(page):
    """Yield the anchors that GitHub gives the headings."""
    seen = Counter()
    for opening, heading in pairwise(tokens_of(page)):
        if opening.type == "heading_open":
            words = "".join(part.content for part in heading.children).lower()
            anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def test_every_link_and_anchor_resolves():
    broken = [
        f"{name_of(page)}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {readme, *(file for file, _ in links_of(readme))} == set()
