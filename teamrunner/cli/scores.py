"""What `teamrunner eval` found for each team, as a table and as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from teamrunner.cli.output import dollars, duration, one_line
from teamrunner.core.tasks import Assurance
from teamrunner.core.usage import NO_USAGE, Usage

# A pending case has no result yet, through no fault of the team's.
Outcome = Literal["right", "wrong", "not_done", "pending"]
_SCORED: tuple[Outcome, ...] = ("right", "wrong", "not_done")
_Z_95 = 1.96


@dataclass(frozen=True, slots=True)
class Score:
    """How one team did on one case. `run_id` is `None` if its run has not begun."""

    case: str
    outcome: Outcome = "pending"
    reason: str = ""
    output: str = ""
    run_id: str | None = None
    usage: Usage = NO_USAGE
    seconds: float = 0
    assurance: Assurance = "unverified"


@dataclass(slots=True)
class Tally:
    """One team's scores, by the case's name."""

    team: str
    scores: dict[str, Score] = field(default_factory=dict)

    def count(self, *outcomes: Outcome) -> int:
        return sum(score.outcome in outcomes for score in self.scores.values())

    @property
    def usage(self) -> Usage:
        return sum((score.usage for score in self.scores.values()), NO_USAGE)

    @property
    def seconds(self) -> float:
        return sum(score.seconds for score in self.scores.values())

    def shares(self) -> dict[str, tuple[int, int]]:
        """Return each count that has an interval, with what it is a share of."""
        shares: dict[str, tuple[int, int]] = {
            each: (self.count(each), self.count(*_SCORED)) for each in _SCORED
        }
        return shares | {"right_when_done": (self.count("right"), self.count("right", "wrong"))}

    def as_json(self) -> dict[str, Any]:
        return {
            "team": self.team,
            **{each: self.count(each) for each in _SCORED},
            "pending": self.count("pending"),
            "intervals": {name: interval(*share) for name, share in self.shares().items()},
            **_spending(self.usage, self.seconds),
            "results": [
                {
                    "id": score.case,
                    "outcome": score.outcome,
                    "reason": score.reason,
                    "output": score.output,
                    "run_id": score.run_id,
                    "assurance": score.assurance,
                    **_spending(score.usage, score.seconds),
                }
                for score in self.scores.values()
            ],
        }


def _spending(usage: Usage, seconds: float) -> dict[str, Any]:
    return {"tokens": usage.total_tokens, "cost_usd": usage.cost_usd, "seconds": round(seconds, 3)}


def interval(count: int, total: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a share, which holds for few cases too."""
    if not total:
        return 0, 1
    squared = _Z_95**2
    middle = count + squared / 2
    reach = _Z_95 * math.sqrt(count * (total - count) / total + squared / 4)
    low, high = ((middle + side) / (total + squared) for side in (-reach, reach))
    return abs(round(low, 4)), round(high, 4)


def table(tallies: Sequence[Tally]) -> str:
    """Lay the teams out side by side, one in each column."""
    pending = any(tally.count("pending") for tally in tallies)
    columns = [["", *(name.replace("_when_", " when ") for name in tallies[0].shares())]]
    columns[0] += [*["pending"] * pending, "tokens", "cost", "time"]
    for tally in tallies:
        usage = tally.usage
        columns.append(
            [
                one_line(tally.team),
                *(_share(*share) for share in tally.shares().values()),
                *[f"{tally.count('pending'):,}"] * pending,
                f"{usage.total_tokens:,}",
                dollars(usage.cost_usd).removeprefix("cost "),
                duration(tally.seconds),
            ]
        )
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("   ".join(row).rstrip() for row in zip(*padded, strict=True))


def _share(count: int, total: int) -> str:
    if not total:
        return "-"
    low, high = interval(count, total)
    return f"{count:,} of {total:,} ({low:.0%} to {high:.0%})"
