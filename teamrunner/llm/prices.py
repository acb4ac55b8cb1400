"""What tokens cost: by the user's own price, or by the list in genai-prices."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, fields
from datetime import UTC, datetime
from functools import lru_cache
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from teamrunner.core.errors import TeamConfigError

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo

_HOUR = 3_600


class Tokens(NamedTuple):
    """A call's tokens. Those read from a cache and those written to one are part of `input`."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0


@dataclass(frozen=True, slots=True)
class Price:
    """What a model costs, in US dollars.

    Attributes:
        input: For a million tokens of prompt.
        output: For a million tokens of reply, reasoning included.
        cache_read: For a million read from a prompt cache, if not as `input`.
        cache_write: For a million written to one, if not as `input`.
        per_call: A fee for each call.

    Raises:
        TeamConfigError: An amount is negative or not a number.
    """

    input: float
    output: float
    _: KW_ONLY
    cache_read: float | None = None
    cache_write: float | None = None
    per_call: float = 0.0

    def __post_init__(self) -> None:
        for part in fields(self):
            amount = getattr(self, part.name)
            if amount is None and part.default is None:
                continue
            if type(amount) not in (int, float) or not 0 <= amount < math.inf:
                raise TeamConfigError(f"Price.{part.name} must be from 0 up, not {amount!r}")


# Prices, each for prompts of more than so many tokens, in rising order from 0.
_Tiers = tuple[tuple[int, Price], ...]


class Tariff:
    """A model's prices, which may depend on the time and on the length of the prompt."""

    def __init__(self, tiers_at: Callable[[float], _Tiers]) -> None:
        self._tiers_at = tiers_at
        self._coming: set[tuple[int, Price]] = set()
        self._coming_until = 0.0

    @classmethod
    def flat(cls, price: Price) -> "Tariff":
        return cls(lambda _: ((0, price),))

    def _price(self, input_tokens: int) -> Price:
        tiers = self._tiers_at(time.time())
        for start, price in reversed(tiers):
            if input_tokens > start:
                return price
        return tiers[0][1]

    def cost(self, tokens: Tokens) -> float:
        return _cost(self._price(tokens.input), tokens)

    def max_cost(self, input_tokens: int, output_tokens: int) -> float:
        """The cost at the dearest tier that such a prompt can reach, within the next day."""
        if (now := time.time()) > self._coming_until:
            self._coming = {tier for n in range(26) for tier in self._tiers_at(now + n * _HOUR)}
            self._coming_until = now + _HOUR
        return max(
            _cost(price, Tokens(input_tokens, output_tokens, read, written))
            for start, price in self._coming
            if start == 0 or input_tokens > start
            for read, written in ((0, 0), (input_tokens, 0), (0, input_tokens))
        )


class Listing(NamedTuple):
    """What is known of a model."""

    tariff: Tariff | None = None
    context_tokens: int | None = None


def listed_tariff(provider_id: str, url: str, name: str) -> Tariff | None:
    return listing(provider_id, url, name).tariff


@lru_cache(256)
def listing(provider_id: str, url: str, name: str) -> Listing:
    """Look a model up by its host, or else by its provider. The first look at each is slow."""
    listed, providers = _load_list(), [provider_id]
    with suppress(LookupError):
        providers.insert(0, listed.find_provider(None, None, url).id)
    for provider in providers:
        with suppress(LookupError):
            model = listed.find_provider_model(name, None, provider, None)[1]
            return Listing(_tariff(model), model.context_window)
    return Listing()


def _load_list() -> "DataSnapshot":
    from genai_prices.data_snapshot import DataSnapshot

    # An import would hold all the models, about 4 MB, for the life of the process.
    spec = find_spec("genai_prices.data")
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(data := module_from_spec(spec))
    return DataSnapshot(data.providers, from_auto_update=False)


def _tariff(model: "ModelInfo") -> Tariff:
    # The library's own sum takes as long as the rest of a call, so only its rates are used.
    known: dict[int, _Tiers] = {}

    def tiers_at(when: float) -> _Tiers:
        rates = model.get_prices(datetime.fromtimestamp(when, UTC))
        if id(rates) not in known:
            known[id(rates)] = _tiers(rates)
        return known[id(rates)]

    return Tariff(tiers_at)


def _tiers(rates: Any) -> _Tiers:
    parts = (rates.input_mtok, rates.output_mtok, rates.cache_read_mtok, rates.cache_write_mtok)
    starts = {0} | {tier.start for part in parts for tier in getattr(part, "tiers", ())}
    fee = float(rates.requests_kcount or 0) / 1_000
    tiers = []
    for start in sorted(starts):
        plain, output, read, written = (_rate(part, start) for part in parts)
        price = Price(plain or 0, output or 0, cache_read=read, cache_write=written, per_call=fee)
        tiers.append((start, price))
    return tuple(tiers)


def _rate(part: Any, start: int) -> float | None:
    if hasattr(part, "tiers"):
        part = [part.base, *(tier.price for tier in part.tiers if tier.start <= start)][-1]
    return None if part is None else float(part)


def _cost(price: Price, tokens: Tokens) -> float:
    # In this order, rounding cannot lift a cost over the `max_cost` of the same tokens.
    prompt = tokens.input * price.input
    if price.cache_read is not None:
        prompt += tokens.cache_read * (price.cache_read - price.input)
    if price.cache_write is not None:
        prompt += tokens.cache_write * (price.cache_write - price.input)
    return (prompt + tokens.output * price.output) / 1e6 + price.per_call
