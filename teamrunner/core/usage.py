"""Tokens, calls and money spent."""

from dataclasses import dataclass

from pydantic import computed_field


@dataclass(frozen=True, slots=True)
class Usage:
    """What was spent. `cached_tokens` is the part of `input_tokens` that was read from a cache.

    `cost_usd` is `None` if the price of any call that it covers is unknown.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    calls: int = 0
    cost_usd: float | None = 0.0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total_tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        if self is NO_USAGE:
            return other
        ours, theirs = self.cost_usd, other.cost_usd
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.calls + other.calls,
            None if ours is None or theirs is None else ours + theirs,
        )


NO_USAGE = Usage()
