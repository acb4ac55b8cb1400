"""The ceilings on a run, and amounts of what they limit."""

import math
from dataclasses import dataclass

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import check_count, check_not_huge, check_seconds
from teamrunner.core.usage import Usage


@dataclass(frozen=True, slots=True)
class Budget:
    """The most that a run may spend. Raises `TeamConfigError` for a limit that is not above 0.

    Built-in sessions never pass it. Other executors reserve nothing, so their calls in flight can.

    Attributes:
        max_total_tokens: Input and output tokens, cached ones included.
        max_cost_usd: Dollars. Every model's price must be known.
        max_calls: Model calls, and calls of other executors.
        max_seconds: Running time, after which the calls in flight are cancelled.
    """

    max_total_tokens: int | None = None
    max_cost_usd: float | None = None
    max_calls: int | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        for name in ("max_total_tokens", "max_calls"):
            if (count := getattr(self, name)) is not None:
                check_count(name, count)
        check_seconds("max_seconds", self.max_seconds)
        check_not_huge("max_cost_usd", cost := self.max_cost_usd)
        if cost is not None and (type(cost) not in (int, float) or not 0 < cost < math.inf):
            raise TeamConfigError(f"max_cost_usd must be dollars above 0, or None, not {cost!r}")


@dataclass(frozen=True, slots=True)
class Amount:
    """Tokens, dollars and calls. Where there is no limit, the room left is infinite."""

    tokens: float = 0
    usd: float = 0
    calls: float = 0

    @classmethod
    def of(cls, usage: Usage) -> "Amount":
        return cls(usage.total_tokens, usage.cost_usd or 0, usage.calls)

    @classmethod
    def up_to(cls, *limits: float | None) -> "Amount":
        return cls(*(math.inf if limit is None else limit for limit in limits))

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens + other.tokens, self.usd + other.usd, self.calls + other.calls)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens - other.tokens, self.usd - other.usd, self.calls - other.calls)

    def __mul__(self, times: float) -> "Amount":
        return Amount(self.tokens * times, self.usd * times, self.calls * times)

    def __or__(self, other: "Amount") -> "Amount":
        """The greater of each."""
        return Amount(
            max(self.tokens, other.tokens), max(self.usd, other.usd), max(self.calls, other.calls)
        )

    def __and__(self, other: "Amount") -> "Amount":
        """The lesser of each."""
        return Amount(
            min(self.tokens, other.tokens), min(self.usd, other.usd), min(self.calls, other.calls)
        )

    def covers(self, need: "Amount") -> bool:
        """Say whether there is this much room. A limit that is used up covers nothing."""
        fits = need.tokens <= self.tokens and need.usd <= self.usd and need.calls <= self.calls
        return fits and min(self.tokens, self.usd, self.calls) > 0


NOTHING = Amount()
ONE_CALL = Amount(calls=1)
