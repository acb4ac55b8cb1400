"""What tokens cost: by the user's own price, or by the list in genai-prices."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, fields
from datetime import UTC, datetime
from functools import cache, lru_cache
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from teamrunner.core.errors import TeamConfigError

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo

_HOUR = 3_600
_REGIONAL_MARKUP = 1.1
_PREMIUM = ("priority", "fast", "ultrafast")


class Tokens(NamedTuple):
    """A call's tokens. Those read from a cache and those written to one are part of `input`."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0


class Terms(NamedTuple):
    """How a call was served, where that changes its price. An account's settings can choose it."""

    service_tier: str = ""
    speed: str = ""
    # Kept inside one region, as Anthropic's `inference_geo` and OpenAI's regional hosts do.
    regional: bool = False


@dataclass(frozen=True, slots=True)
class Price:
    """What a model costs, in US dollars.

    Attributes:
        input: For a million tokens of prompt.
        output: For a million tokens of reply, reasoning included.
        cache_read: For a million read from a prompt cache, if not as `input`.
        cache_write: For a million written to one, if not as `input`.
        per_call: A fee for each call.
        per_search: The fee for a web search, if not the provider's usual one.

    Raises:
        TeamConfigError: An amount is negative or not a number.
    """

    input: float
    output: float
    _: KW_ONLY
    cache_read: float | None = None
    cache_write: float | None = None
    per_call: float = 0.0
    per_search: float | None = None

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

    def __init__(
        self,
        tiers_at: Callable[[float], _Tiers],
        under: Callable[[Terms], "Tariff | None"] | None = None,
    ) -> None:
        self._tiers_at = tiers_at
        self._under = under
        self._coming: set[tuple[int, Price]] = set()
        self._coming_until = 0.0

    @classmethod
    def flat(cls, price: Price) -> "Tariff":
        return cls(lambda _: ((0, price),))

    def under(self, terms: Terms) -> "Tariff | None":
        """Return the prices on these terms, or `None` if they are higher and not listed."""
        return self._under(terms) if self._under else self

    def _price(self, input_tokens: int) -> Price:
        tiers = self._tiers_at(time.time())
        for start, price in reversed(tiers):
            if input_tokens > start:
                return price
        return tiers[0][1]

    @property
    def search_fee(self) -> float | None:
        return self._price(0).per_search

    def cost(self, tokens: Tokens) -> float:
        return _cost(self._price(tokens.input), tokens)

    def max_cost(self, input_tokens: int, output_tokens: int) -> float:
        """Return the cost at the dearest tier that such a prompt can reach, within the next day."""
        if (now := time.time()) > self._coming_until:
            self._coming = {tier for n in range(26) for tier in self._tiers_at(now + n * _HOUR)}
            self._coming_until = now + _HOUR
        return max(
            _cost(price, Tokens(input_tokens, output_tokens, read, written))
            for start, price in self._coming
            if start == 0 or input_tokens > start
            for read, written in ((0, 0), (input_tokens, 0), (0, input_tokens))
        )


class Pricing:
    """What one client's calls cost: what the provider says that it charged, or else the tariff.

    A request does not show on which terms it will be served. So `max_cost` assumes the dearest
    that an account can have as its default until a reply has shown them, and then those seen.
    `asked` are terms that every request asks for.
    """

    def __init__(
        self,
        tariff: Tariff | None,
        provider_id: str = "",
        regional: bool = False,
        asked: Terms | None = None,
        search_fee: float | None = None,
    ) -> None:
        listed = tariff.search_fee if tariff else None
        self.search_fee = (search_fee or 0) if listed is None else listed
        self._tariff = tariff
        self._regional = regional
        self._seen: frozenset[Tariff | None] = frozenset()
        self._markup = 1.0
        dearest = Terms(
            "priority" if provider_id == "openai" else "", "", provider_id == "anthropic"
        )
        self._possible = {self._under(Terms()), self._under(dearest) or self._under(Terms())}
        self._asked = (self._under(asked),) if asked else ()
        if asked:
            self._possible.add(self._under(asked._replace(regional=dearest.regional)))

    def cost(self, tokens: Tokens, terms: Terms, charged: float | None) -> float | None:
        """Return a call's dollars, or `None` if they cannot be known."""
        tariff = self._under(terms)
        if charged is not None:
            tariff = tariff or self._tariff
            if tariff and (most := tariff.max_cost(tokens.input, tokens.output)):
                self._markup = max(self._markup, charged / most)
        if tariff not in self._seen:
            # A cheaper tier that is full falls back to the standard one.
            self._seen |= {tariff, self._under(Terms())}
        return tariff.cost(tokens) if tariff and charged is None else charged

    def max_cost(self, input_tokens: int, output_tokens: int) -> float | None:
        most = 0.0
        for tariff in (*(self._seen or self._possible), *self._asked):
            if tariff is None:
                return None
            most = max(most, tariff.max_cost(input_tokens, output_tokens))
        return most * self._markup

    def _under(self, terms: Terms) -> Tariff | None:
        if self._regional:
            terms = terms._replace(regional=True)
        return self._tariff and self._tariff.under(terms)


class Listing(NamedTuple):
    """What genai-prices lists for a model."""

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
    variants = {item for variant in model.price_variants or () for item in variant.when.items()}

    @cache
    def priced(variant: tuple[tuple[str, str], ...], regional: bool) -> Tariff:
        # The library's own sum takes as long as the rest of a call, so only its rates are used.
        @lru_cache(32)
        def in_minute(minute: float) -> _Tiers:
            rates = model.get_prices(datetime.fromtimestamp(minute * 60, UTC), dict(variant))
            return _tiers(rates, _REGIONAL_MARKUP if regional else 1)

        return Tariff(lambda when: in_minute(when // 60), under)

    @lru_cache(32)
    def under(terms: Terms) -> Tariff | None:
        given = (("service_tier", terms.service_tier), ("speed", terms.speed))
        if any(item[1] in _PREMIUM and item not in variants for item in given):
            return None
        return priced(tuple(item for item in given if item in variants), terms.regional)

    return priced((), False)


def _tiers(rates: Any, markup: float) -> _Tiers:
    parts = (rates.input_mtok, rates.output_mtok, rates.cache_read_mtok, rates.cache_write_mtok)
    starts = {0} | {tier.start for part in parts for tier in getattr(part, "tiers", ())}
    fee = float(rates.requests_kcount or 0) / 1_000
    searches = getattr(rates, "web_searches_kcount", None)
    fees = {"per_call": fee} | ({} if searches is None else {"per_search": float(searches) / 1_000})
    tiers = []
    for start in sorted(starts):
        plain, output, read, written = (_rate(part, start, markup) for part in parts)
        price = Price(plain or 0, output or 0, cache_read=read, cache_write=written, **fees)
        tiers.append((start, price))
    return tuple(tiers)


def _rate(part: Any, start: int, markup: float) -> float | None:
    if hasattr(part, "tiers"):
        part = [part.base, *(tier.price for tier in part.tiers if tier.start <= start)][-1]
    return None if part is None else float(part) * markup


def _cost(price: Price, tokens: Tokens) -> float:
    # In this order, rounding cannot lift a cost over the `max_cost` of the same tokens.
    prompt = tokens.input * price.input
    if price.cache_read is not None:
        prompt += tokens.cache_read * (price.cache_read - price.input)
    if price.cache_write is not None:
        prompt += tokens.cache_write * (price.cache_write - price.input)
    return (prompt + tokens.output * price.output) / 1e6 + price.per_call
