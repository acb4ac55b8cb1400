"""Fitting a prompt into a model's context window, and keeping whatever had to be cut."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from teamrunner.core.roster import MemberInfo
from teamrunner.core.text import code_fence, fence, not_the_users

DEFAULT_CONTEXT_TOKENS = 128_000
# At three bytes a token, a prompt takes half the window. The rest is for tools and the reply.
_BYTES_PER_TOKEN = 1.5
# A member that can read the rest is shown this part of the room of each log, as all of it is paid.
_LOG_SHARE, _LEAST_LOG_BYTES = 1 / 40, 2_000
# The latest logs of a list get so many such parts between them, and older ones only their ends.
_LIST_SHARES, _OLD_LOG_BYTES = 4, 640
_MARK_BYTES = 160
_LEAST_BYTES = 2 * _MARK_BYTES
_MAY_BE_THE_USERS = frozenset({"user-guidance", "follow-up", "question", "excerpt"})


@dataclass(slots=True)
class Quote:
    """Outside text, in a tag or else in backticks, after a `heading` that is never cut.

    Of a `log`, such as a command's output, the end matters most.
    """

    name: str
    text: str
    tag: str | None
    heading: str = ""
    log: bool = False

    def around(self, text: str) -> str:
        if self.tag not in _MAY_BE_THE_USERS:
            text = not_the_users(text)
        if self.tag is None:
            return self.heading + code_fence(text)
        return fence(self.tag, self.heading + text)


# Text that stays whole, a quote, or a list of quotes that count as one when room is shared out.
Part = str | Quote | list[Quote]


class Window:
    """The room for one prompt to one member. `cuts` has the whole of each text that did not fit."""

    __slots__ = ("_reads_cuts", "_room", "cuts", "small")

    def __init__(self, member: MemberInfo) -> None:
        self.cuts: dict[str, str] = {}
        self._room = int((member.context_tokens or DEFAULT_CONTEXT_TOKENS) * _BYTES_PER_TOKEN)
        self._reads_cuts = member.reads_cuts
        self.small = member.small

    def fit(self, parts: Sequence[Part]) -> str:
        """Join the parts. Short quotes stay whole, and the long ones share what room is left."""
        whole = "\n\n".join([p if isinstance(p, str) else _whole(p) for p in parts if p])
        if _size(whole) <= min(self._room, self._log_limit if self._reads_cuts else self._room):
            return whole
        listed = [[part] if isinstance(part, Quote) else part for part in parts if part]
        fixed = sum(_size(part) + 2 for part in listed if isinstance(part, str))
        needs = [sum(self._needs(p)) + sum(map(_frame, p)) for p in listed if isinstance(p, list)]
        share = _fair_share(needs, max(self._room - fixed, self._room // 4))
        return "\n\n".join(p if isinstance(p, str) else self._within(p, share) for p in listed)

    @property
    def _log_limit(self) -> int:
        return max(int(self._room * _LOG_SHARE), _LEAST_LOG_BYTES)

    def _needs(self, quotes: list[Quote]) -> list[int]:
        needs, left = [], self._log_limit * _LIST_SHARES
        for quote in reversed(quotes):
            size = _size(quote.text)
            if quote.log and self._reads_cuts:
                size = min(size, self._log_limit, max(left, _OLD_LOG_BYTES))
                left -= size
            needs.append(size)
        return needs[::-1]

    def _within(self, quotes: list[Quote], room: int) -> str:
        needs, frames = self._needs(quotes), sum(map(_frame, quotes))
        limit = _fair_share(needs, room - frames)
        if len(quotes) > 1 and limit < _LEAST_BYTES and sum(needs) + frames > room:
            # There are too many for each to get a piece that says anything.
            name = f"{quotes[0].name} to {quotes[-1].name}"
            return self._within([Quote(name, _whole(quotes), "excerpt", log=quotes[0].log)], room)
        return "\n\n".join(
            quote.around(self._cut(quote, max(min(need, limit), _LEAST_BYTES)))
            for quote, need in zip(quotes, needs, strict=True)
        )

    def _cut(self, quote: Quote, limit: int) -> str:
        text = quote.text
        if _size(text) <= limit:
            return text
        self.cuts[quote.name] = text
        data, kept = text.encode(errors="replace"), limit - _MARK_BYTES
        first = kept // 3 if quote.log else kept - kept // 3
        head, tail = (end.decode(errors="ignore") for end in (data[:first], data[first - kept :]))
        name = json.dumps(quote.name, ensure_ascii=False)
        mark = f"{len(text) - len(head) - len(tail):,} characters cut from {name}"
        if self._reads_cuts:
            mark += f"; to read them, call read_cut with that name and offset {len(head)}"
        return f"{head}\n[... {mark} ...]\n{tail}"


def _whole(part: Quote | list[Quote]) -> str:
    return part.around(part.text) if isinstance(part, Quote) else "\n\n".join(map(_whole, part))


def _size(text: str) -> int:
    """Count bytes, which follow tokens in every script as characters do not."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _frame(quote: Quote) -> int:
    return _size(quote.around("")) + 2


def _fair_share(sizes: list[int], total: int) -> int:
    """Find the most that any one may have, if the small ones stay whole and all fit `total`."""
    left = total
    for index, size in enumerate(sorted(sizes)):
        if size > (share := left // (len(sizes) - index)):
            return share
        left -= size
    return total
