"""Where a run's time and money went."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import pairwise

from teamrunner.cli.report.spans import History, Span, Spend
from teamrunner.core.usage import Usage

_ACTIVITIES = (
    *("plan", "approval", "work", "wasted", "check", "review", "land", "output", "final"),
    "other",
)


@dataclass(slots=True)
class Share:
    seconds: float = 0.0
    spend: Spend = field(default_factory=Spend)


def by_activity(history: History) -> dict[str, Share]:
    """Split the running time and the cost, so that each adds up to the run's.

    Calls that overlap share those seconds equally. `other` has what belongs to no call.
    """
    shares: defaultdict[str, Share] = defaultdict(Share)
    clock = _shared_clock(history.spans)
    for span in history.spans:
        share = shares["wasted" if span.wasted else span.kind]
        share.seconds += clock[span.end] - clock[span.start]
        for usage in span.usages:
            share.spend.add(usage)
    idle = history.seconds - sum(share.seconds for share in shares.values())
    shares["other"] = Share(max(idle, 0), spend_of(history.late))
    return {name: shares[name] for name in _ACTIVITIES if name in shares}


def spend_of(usages: Iterable[Usage]) -> Spend:
    spend = Spend()
    for usage in usages:
        spend.add(usage)
    return spend


def measure(history: History) -> str:
    """Name what to compare calls by: dollars, unless tokens without a price would skew them."""
    usages = [event.usage for event in history.usages]
    skewed = any(usage.total_tokens and usage.cost_usd is None for usage in usages)
    if not skewed and any(usage.cost_usd for usage in usages):
        return "usd"
    return "tokens" if any(usage.total_tokens for usage in usages) else "calls"


def rows(spans: Sequence[Span]) -> list[int]:
    """Give each span the first row of its member's lane that is free when it starts."""
    busy: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    free: defaultdict[str, list[int]] = defaultdict(list)
    found = []
    for span in spans:
        taken, vacant = busy[span.member_id], free[span.member_id]
        while taken and taken[0][0] <= span.start:
            heappush(vacant, heappop(taken)[1])
        found.append(heappop(vacant) if vacant else len(taken))
        heappush(taken, (span.end, found[-1]))
    return found


def _shared_clock(spans: Sequence[Span]) -> dict[float, float]:
    """Return, for each start and end, the reading of a clock that n calls slow down n times."""
    changes = Counter(span.start for span in spans)
    changes.subtract(span.end for span in spans)
    moments = sorted(changes)
    clock, in_flight = dict.fromkeys(moments, 0.0), 0
    for before, after in pairwise(moments):
        in_flight += changes[before]
        clock[after] = clock[before] + ((after - before) / in_flight if in_flight else 0)
    return clock
