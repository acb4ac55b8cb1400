"""The built-in model client: one request, from `complete` to the socket and back.

In the order of this file:

- `HTTPModelClient` is what users hold. `_Endpoint` is the state that all its calls share.
- `_Call` is one `complete`. It tries until there is a reply, or `_Retries` says to give up.
- `_Body` writes the request, and writes it again without what the server refuses.
- `_Exchange` is one try: one HTTP request, and its response read within limits of time and size.
- `_Pool` holds one event loop's connections.

What the JSON of a request, a reply or an error means is in `wire/`, and when a try may go is in
`rate_limits.py`.
"""

import errno
import json
import logging
import os
import random
import re
import socket
import ssl
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any, Self, cast
from urllib.parse import quote

import anyio
import httpx
from anyio.lowlevel import EventLoopToken, current_token

from teamrunner.calls.call import CURRENT, clock_stopped
from teamrunner.calls.interception import keep_secret, offline
from teamrunner.calls.log import logger
from teamrunner.core.content import MODEL_MEDIA_TYPES
from teamrunner.core.errors import LLMError, TeamConfigError, describe, leaves
from teamrunner.core.limits import MAX_REPLY_CHARS, check_count, check_seconds
from teamrunner.core.usage import Usage
from teamrunner.llm.credentials import APIKey
from teamrunner.llm.prices import Listing, Price, Pricing, Tariff, Terms, listing
from teamrunner.llm.protocol import (
    INTERCEPTED,
    BadRequestError,
    ContextOverflowError,
    FatalLLMError,
    LLMRequest,
    LLMResponse,
    Message,
    OutageError,
    RefusalError,
    intercepted,
    mark_billed,
)
from teamrunner.llm.providers import Target, WireFormat, resolve
from teamrunner.llm.rate_limits import RateLimiter, Semaphore
from teamrunner.llm.wire import WIRES
from teamrunner.llm.wire.base import MALFORMED, Json, Reader, Turn, Wire, decode, encode, merge
from teamrunner.llm.wire.errors import MAX_WAIT_SECONDS, Fault, Kind, read_error
from teamrunner.llm.wire.sse import EventSplitter, check_size
from teamrunner.workspace.environment import is_loopback, proxy_for

if TYPE_CHECKING:
    import httpcore

    from teamrunner.llm.local.model import LocalModel

_OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)
# The fields of a request that change its price.
_TERMS_FIELDS = ("service_tier", "speed", "inference_geo")


def llm_client(
    model: str,
    *,
    base_url: str | None = None,
    api_key: APIKey | None = None,
    wire_format: WireFormat | None = None,
    extra_headers: Mapping[str, str] | None = None,
    extra_body: Mapping[str, Any] | None = None,
    max_concurrency: int | None = None,
    requests_per_minute: int | None = None,
    tokens_per_minute: int | None = None,
    max_retries: int = 12,
    timeout: float | None = None,
    price: Price | None = None,
    transport: httpx.AsyncBaseTransport | None = None,
) -> "HTTPModelClient":
    """Return a client for `model`, which is "provider/name". Nothing is opened until it is used.

    All calls on the client share its limits.

    Args:
        base_url: The endpoint, if not the provider's own or the one in its usual variable.
        api_key: The key, if not the one in the provider's usual variable; `""` sends none.
            For a token that expires, a function, sync or async, which is asked for each request.
        wire_format: `"chat"`, `"responses"` or `"messages"`, if not the provider's usual one.
        extra_headers: Sent with each request.
        extra_body: JSON fields that are merged into each request. `None` takes a field out.
        max_concurrency: Requests in flight. `None` is 256, or 4 for Ollama.
        requests_per_minute: Requests begun in any 60 seconds, retries included.
        tokens_per_minute: The same for tokens, which replies in flight can pass.
        max_retries: For each call. The default waits out an outage of about three minutes.
        timeout: Seconds that a reply may go without growing. `None` is 600, or 1,800 for Ollama
            and local models.
        price: In place of the listed one.
        transport: Carries every request, and stays the caller's to close.

    Raises:
        TeamConfigError: The provider is unknown, the key is missing or a setting is malformed.
    """
    target = resolve(model, base_url, api_key, wire_format, extra_headers, extra_body)
    for name, count in (
        ("max_concurrency", max_concurrency),
        ("requests_per_minute", requests_per_minute),
        ("tokens_per_minute", tokens_per_minute),
    ):
        if count is not None:
            check_count(name, count)
    check_count("max_retries", max_retries, least=0)
    check_seconds("timeout", timeout)
    if price is not None and not isinstance(price, Price):
        raise TeamConfigError(f"price must be Price(input=..., output=...), not {price!r}")
    if transport is not None and not isinstance(transport, httpx.AsyncBaseTransport):
        kind = type(transport).__name__
        raise TeamConfigError(f"transport must be an httpx.AsyncBaseTransport, not {kind}")
    # A local model works on one request at a time, however many it is sent.
    slots = (target.url and max_concurrency) or target.provider.concurrency
    endpoint = _Endpoint(
        target,
        slots=Semaphore(slots),
        rate=RateLimiter(requests_per_minute, tokens_per_minute),
        max_retries=max_retries,
        timeout=timeout or target.provider.timeout,
        price=price,
        route=transport,
    )
    return HTTPModelClient(endpoint)


class HTTPModelClient:
    """An `LLMClient` for one model. Only `llm_client` makes one.

    Each `async with client:` and each call is a user. The connections, and a local model's server,
    open with the first user and close with the last. Any number of event loops may use it at once.
    """

    def __init__(self, endpoint: "_Endpoint") -> None:
        self._endpoint = endpoint
        self._target = endpoint.target

    @property
    def model(self) -> str:
        """The model, as "provider/name"."""
        return self._target.model

    @property
    def context_tokens(self) -> int | None:
        """The model's context window, for prompt and reply together, or `None` if unknown.

        It blocks to load the list of models, and a local model's is unknown, until the client
        has been opened.
        """
        return self._endpoint.context_tokens

    def max_cost(self, input_tokens: int, output_tokens: int, searches: int = 0) -> float | None:
        """Return the most dollars that such a call can cost, or `None` if that is unknown.

        It assumes the highest tier and rate that the call can meet, and rises once a gateway has
        charged more. It blocks to load the list of prices, unless the client has been opened.
        """
        pricing = self._endpoint.pricing
        most = pricing.max_cost(input_tokens, output_tokens)
        return None if most is None else most + searches * pricing.search_fee

    async def complete(self, request: LLMRequest) -> LLMResponse:
        """Return the model's next turn. Only a whole turn, with `stop="end"`, has tool calls.

        Raises:
            FatalLLMError: No call can succeed. It is an `OutageError` if a later one may.
            ContextOverflowError: The conversation is too long.
            RefusalError: A content filter refused the request.
            BadRequestError: The request is invalid, or has an attachment that cannot be sent.
            LLMError: Any other failure that retries did not fix.
        """
        keep_secret(self._target.secrets)
        if INTERCEPTED.get():
            return await self._endpoint.complete(request)
        return await intercepted(self, request, self._endpoint.complete)

    async def __aenter__(self) -> Self:
        await self._endpoint.enter(current_token())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._endpoint.leave(current_token())

    def __repr__(self) -> str:
        return f"<HTTPModelClient {self.model} at {self._target.address}>"


def target_of(client: object) -> Target | None:
    """Return a built-in client's address and keys, or `None` for a user's own client."""
    return client._target if isinstance(client, HTTPModelClient) else None  # noqa: SLF001


def check_can_search(target: Target, error: type[Exception] = BadRequestError) -> None:
    if not target.can_search:
        raise error(
            f"{target.model} has no web search of its provider's; use a model of OpenAI, Azure or "
            "Anthropic, outside Chat Completions, or give the agent an MCP server that searches"
        )


# A thread that waits for another's import gets half a module if that fails, as with no file free.
_LOADING = threading.Lock()


@dataclass(eq=False, repr=False)
class _Endpoint:
    """What one client's calls share: its settings, limits and prices, and a pool for each loop."""

    target: Target
    slots: Semaphore
    rate: RateLimiter
    max_retries: int
    timeout: float
    price: Price | None
    # The caller's transport, or else the route that is found when the client first opens.
    route: "Route | httpx.AsyncBaseTransport | None"

    def __post_init__(self) -> None:
        self.dialect = _Dialect(WIRES[self.target.provider.wire](self.target))
        self.has_answered = False
        self.local: LocalModel | None = None
        if self.target.url is None:
            from teamrunner.llm.local import model

            self.local = model.LocalModel(self.target.name)
        self._pools: dict[EventLoopToken, _Pool] = {}
        self._prices_loaded = self._may_send = False

    @property
    def context_tokens(self) -> int | None:
        return self.local.context_tokens if self.local else self._listing.context_tokens

    @cached_property
    def pricing(self) -> Pricing:
        target = self.target
        provider = target.provider
        if self.price or target.free:
            return Pricing(Tariff.flat(self.price or Price(0, 0)), search_fee=provider.search_fee)
        at_vertex = target.prefix == "vertex" and target.region != "global"
        regional = at_vertex or target.host.endswith(".api.openai.com")
        tier, speed, geo = (str(target.body.get(name, "")) for name in _TERMS_FIELDS)
        asked = Terms(tier, speed, geo not in ("", "global")) if tier or speed or geo else None
        return Pricing(
            self._listing.tariff, provider.price_id, regional, asked, provider.search_fee
        )

    @cached_property
    def _listing(self) -> Listing:
        target = self.target
        # No provider's host is this machine, so all its ports can share one look at the list.
        url = "" if target.url is None or is_loopback(target.host) else target.address
        if not target.provider.price_id or (self.price and not url):
            return Listing()
        return listing(target.provider.price_id, url, target.name)

    async def complete(self, request: LLMRequest) -> LLMResponse:
        call, loop = None, current_token()
        try:
            pool = await self.enter(loop)
            try:
                call = _Call(self, pool, request)
                return await call.run()
            finally:
                await self.leave(loop)
        except BaseException as error:
            # A cancellation too, which may find the call still waiting for its turn.
            mark_billed(error, call is not None and call.billed)
            raise

    async def enter(self, loop: EventLoopToken) -> "_Pool":
        """Add a user of this event loop's pool, and open the pool if it is the first."""
        pool = self._pools.get(loop) or self._pools.setdefault(loop, _Pool(self.target))
        pool.users += 1
        if pool.resources is None:
            try:
                with clock_stopped():
                    async with pool.lock:
                        pool.resources = pool.resources or await self._open(pool)
            except BaseException:
                await self.leave(loop)
                raise
        return pool

    async def leave(self, loop: EventLoopToken) -> None:
        """Remove a user of this event loop's pool, and close the pool if it was the last."""
        if (pool := self._pools.get(loop)) is None:
            return
        try:
            if pool.users == 1 and (resources := pool.resources):
                pool.resources = None
                # A new user waits, so that a local model is never loaded twice at once.
                async with pool.lock:
                    with anyio.CancelScope(shield=True):
                        await resources.aclose()
        finally:
            pool.users -= 1
            if not pool.users:
                del self._pools[loop]

    async def _open(self, pool: "_Pool") -> AsyncExitStack | None:
        """Return what is to be closed later, or `None` in a replay, which sends nothing."""
        replaying = offline()
        if not (self._prices_loaded and (replaying or self._may_send)):
            try:
                await anyio.to_thread.run_sync(self._load, replaying)
            except OSError as error:
                if error.errno not in _OUT_OF_FILES:
                    raise
                raise _error(Kind.NO_FILES, describe(error), self) from None
        if replaying:
            return None
        resources = AsyncExitStack()
        if self.local:
            server = await resources.enter_async_context(self.local.serve())
            pool.target = replace(self.target, url=httpx.URL(server.base_url), key=server.api_key)
            pool.prepared.clear()
        resources.push_async_callback(pool.aclose)
        return resources

    def _load(self, replaying: bool) -> None:
        with _LOADING:
            _ = self._listing
            self._prices_loaded = True
            if not (replaying or self.route):
                self.route = find_route(self.target.url)
        if not replaying and self.target.credentials:
            self.target.credentials.load()
        self._may_send |= not replaying


# One call, through all its tries

_PROBE = LLMRequest(messages=[Message("user", "Say OK.")])
_PROBE_CAP = 16
_PROBE_SECONDS = 120
_WARN_AFTER_FAILURES = 5
# Lower counts are not those of a full context, but of a server that does not count.
_LEAST_KEPT_TOKENS = 256
_ASKS_FOR_RESPONSES = re.compile(r"v1/responses\b|responses api|unsupported_api_for_model")


class _Call:
    """One `complete`. `billed` says whether the provider may bill for a try not yet settled."""

    __slots__ = ("_cap", "_endpoint", "_pool", "_request", "billed")

    def __init__(self, endpoint: _Endpoint, pool: "_Pool", request: LLMRequest) -> None:
        self.billed = False
        self._endpoint = endpoint
        self._pool = pool
        self._request = request
        self._cap = request.max_output_tokens

    async def run(self) -> LLMResponse:
        endpoint, request = self._endpoint, self._request
        if request.max_searches:
            check_can_search(target := endpoint.dialect.wire.target)
            if target.provider.wire == "chat":
                endpoint.dialect = _responses(target)
        body = _Body(endpoint.dialect, request, endpoint.local)
        retries: _Retries | None = None
        why_switched = ""
        with ExitStack() as stack:
            while True:
                if self._cap is not None and self._cap < body.dialect.wire.least_cap:
                    # The server would refuse so low a cap, and raising it could break a budget.
                    return LLMResponse(Message("assistant", ""), Usage(), "length")
                outcome = await self._try(body, self._cap, request.on_text, endpoint.timeout)
                if isinstance(outcome, Turn):
                    body.remember_refusals()
                    if why_switched:
                        endpoint.dialect = body.dialect
                    return self._response(body.dialect.wire, outcome)

                fault, reason = outcome, _reason(outcome, self._pool.target)
                if fault.kind is Kind.BAD_CALL:
                    return LLMResponse(Message("assistant", fault.output), None, "bad_tool_call")
                if responses := _responses_if_asked(fault, body.dialect.wire.target):
                    body = _Body(responses, request, endpoint.local)
                    why_switched = f"; Responses was tried because Chat Completions said {reason}"
                    self._log(logging.INFO, "model needs the Responses format", reason=reason)
                elif fault.kind is Kind.INVALID and (name := body.drop_refused(fault.body)):
                    event = "model refused a parameter"
                    self._log(logging.INFO, event, parameter=name, reason=reason)
                elif fault.kind in _RETRIED:
                    if retries is None:
                        retries = _Retries(endpoint.max_retries, has_fallback=request.has_fallback)
                        # From the first failure on, the time that passes is the provider's doing.
                        stack.enter_context(clock_stopped())
                    await self._wait_to_retry(retries, fault, reason, body.dialect)
                else:
                    window = endpoint.context_tokens
                    if fault.kind is Kind.INVALID and window and body.tokens > window:
                        fault.kind = Kind.OVERFLOW
                    raise _error(fault.kind, reason + why_switched, endpoint)
                await self._settle()

    async def _try(
        self, body: "_Body", cap: int | None, on_text: Callable[[str], None] | None, seconds: float
    ) -> Turn | Fault:
        """Send the request once, in its turn.

        A fault is returned, not raised, so that no error is chained to text that may hold a key.
        """
        endpoint, pool, wire = self._endpoint, self._pool, body.dialect.wire
        content, route, fresh = body.write(cap), endpoint.route, False
        assert route is not None
        while True:
            exchange = _Exchange(content, wire.reader(), on_text, seconds)
            try:
                async with endpoint.slots:
                    await endpoint.rate.admit(body.tokens)
                    turn = await pool.send(exchange, wire, route, fresh)
            except Fault as fault:
                if not (fresh := fault.kind is Kind.STALE):
                    return fault
            else:
                if turn.tokens:
                    endpoint.rate.count(turn.tokens.input + turn.tokens.output - body.tokens)
                return turn
            finally:
                self.billed |= exchange.billed
                # A proxy for plain HTTP answers a wrong address with a 5xx of its own.
                if exchange.status and not (exchange.status >= 500 and self._behind_proxy()):
                    endpoint.has_answered = True

    def _behind_proxy(self) -> bool:
        route = self._endpoint.route
        proxied = isinstance(route, Route) and route.proxy is not None
        return proxied and self._endpoint.target.address.startswith("http:")

    async def _wait_to_retry(
        self, retries: "_Retries", fault: Fault, reason: str, dialect: "_Dialect"
    ) -> None:
        """Return when the next try may go, or raise if there is to be none."""
        endpoint = self._endpoint
        wait = retries.count(fault, endpoint.has_answered)
        if fault.kind is Kind.RATE_LIMITED:
            endpoint.rate.pause(wait)
        if not retries.exhausted:
            level = logging.WARNING if retries.failures == _WARN_AFTER_FAILURES else logging.INFO
            self._log(level, "model call retried", reason=reason, wait=round(wait, 3))
            if fault.kind is not Kind.RATE_LIMITED:
                await anyio.sleep(wait)
        await retries.probe_if_due(fault, lambda: self._probe(dialect))
        if not retries.exhausted:
            return

        if fault.kind not in _AMBIGUOUS:
            raise _error(fault.kind, reason, endpoint)
        target = endpoint.target
        tries = f" after {retries.failures} tries" if retries.failures > 1 else ""
        if retries.provider_is_up:
            raise LLMError(f"{target.model} failed{tries}: {reason}")
        fix = "try again later" if endpoint.has_answered else f"check the address, {target.address}"
        raise OutageError(f"{target.model} is unavailable, and failed{tries}: {reason}; {fix}")

    async def _probe(self, dialect: "_Dialect") -> bool:
        """Return whether the provider answers a tiny request, which the call's budget covers."""
        await self._settle()
        cap = min(self._cap or _PROBE_CAP, _PROBE_CAP)
        seconds = min(self._endpoint.timeout, _PROBE_SECONDS)
        outcome = await self._try(_Body(dialect, _PROBE, None), cap, None, seconds)
        return isinstance(outcome, Turn) or outcome.kind not in _RETRIED

    async def _settle(self) -> None:
        """Have the caller pay for a try that may have been billed, and reserve for the next."""
        if self.billed and self._request.on_restart:
            self.billed = False
            self._cap = await self._request.on_restart()

    def _response(self, wire: Wire, turn: Turn) -> LLMResponse:
        usage, stop = None, wire.stop(turn, self._cap)
        if tokens := turn.tokens:
            cost = self._endpoint.pricing.cost(tokens, turn.terms, turn.charged)
            if turn.searches and cost is not None and turn.charged is None:
                cost += turn.searches * self._endpoint.pricing.search_fee
            usage = Usage(tokens.input, tokens.output, tokens.cache_read, 1, cost)
            if wire.provider.truncates and _was_truncated(self._request, tokens.input):
                stop = "overflow"
        # A tool call that was cut off can look whole, and must not be run.
        calls = turn.calls if stop == "end" else ()
        raw = wire.signed_raw(turn.raw) if stop in ("end", "paused") else None
        return LLMResponse(
            Message("assistant", turn.text, calls, raw=raw), usage, stop, turn.search
        )

    def _log(self, level: int, event: str, **details: object) -> None:
        if call := CURRENT.get():
            task_id = call.task and call.task.id
            details |= {"run_id": call.run_id, "member_id": call.member_id, "task_id": task_id}
        if log := logger(level, model=self._endpoint.target.model):
            (log.info if level == logging.INFO else log.warning)(event, **details)


def _responses_if_asked(fault: Fault, target: Target) -> "_Dialect | None":
    """Return the Responses format if a Chat Completions server says that the request needs it."""
    refused = fault.kind in (Kind.INVALID, Kind.MODEL)
    asked = target.may_switch and refused and _ASKS_FOR_RESPONSES.search(fault.body)
    return _responses(target) if asked else None


def _responses(target: Target) -> "_Dialect":
    provider = replace(target.provider, wire="responses")
    return _Dialect(WIRES["responses"](replace(target, provider=provider, may_switch=False)))


def _was_truncated(request: LLMRequest, input_tokens: int) -> bool:
    """Return whether the server counted too few tokens to have read the whole prompt."""
    # No word takes less than a token. A template may leave out the model's own reasoning.
    texts = (request.system, *(m.text for m in request.messages if m.role != "assistant"))
    return _LEAST_KEPT_TOKENS <= input_tokens < sum(len(text.split()) for text in texts)


# When to retry, and what to raise

# The faults that the provider's state, or the request itself, may cause.
_AMBIGUOUS = (Kind.TRANSIENT, Kind.UNAVAILABLE, Kind.RATE_LIMITED)
_RETRIED = (*_AMBIGUOUS, Kind.UNREACHABLE, Kind.NO_FILES)
_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 30
# For a server that has never answered, which is likelier absent than busy, and for lack of files.
_FEW_RETRIES = 3
# Slow failures, such as time-outs, end a call's tries sooner than their number would.
_MAX_OUTAGE_SECONDS = 600
_PROBE_AFTER_FAILURES = 6
# For a call that another model can take.
_FALLBACK_RETRIES, _FALLBACK_SECONDS = 2, 15
_MAX_REASON_CHARS = 600
# A shorter key, such as "x" for a server that ignores it, would match inside ordinary words.
_SHORT_KEY_CHARS = 8


class _Retries:
    """Counts one call's failed tries, and says whether there is to be another.

    An outage must end a run and use no attempt. An error that one request provokes must use one,
    or it would end every resume too. They look alike, so a run's call sends a tiny request, the
    probe. If that is answered, the provider is up, and one more try decides.

    Attributes:
        provider_is_up: What the last probe found, or `None` before the first.
    """

    def __init__(self, limit: int, *, has_fallback: bool = False) -> None:
        self.failures = 0
        self._has_fallback = has_fallback
        self._probe_due = False
        self.provider_is_up: bool | None = None
        self._limit = self._left = min(limit, _FALLBACK_RETRIES) if has_fallback else limit
        self._deadline = anyio.current_time() + _MAX_OUTAGE_SECONDS

    @property
    def exhausted(self) -> bool:
        # A probe that failed takes the place of the last try.
        failed_probe = self._probe_due and self.provider_is_up is False
        return self._left <= (1 if failed_probe else 0)

    def count(self, fault: Fault, has_answered: bool) -> float:
        """Count a failure, and return the seconds to wait before the next try."""
        self.failures += 1
        wait = backoff(self.failures)
        if (asked := fault.retry_after) is not None:
            # A server that asks again and again for a second would use the tries up in no time.
            wait = max(asked, min(wait, asked * 2 ** min(self.failures - 1, 16)))
        if anyio.current_time() + wait > self._deadline:
            self._limit = min(self._limit, self.failures)
        limit = self._limit
        if not has_answered or fault.kind is Kind.NO_FILES:
            limit = min(limit, 1 if fault.kind is Kind.UNREACHABLE else _FEW_RETRIES)
        hopeless = self.provider_is_up or wait > MAX_WAIT_SECONDS
        self._left = 0 if hopeless else limit + 1 - self.failures
        if self._has_fallback:
            self._left = 0 if max(wait, fault.seconds) > _FALLBACK_SECONDS else self._left
            return wait
        self._probe_due = fault.kind in _AMBIGUOUS and self._left == 1
        if fault.kind is Kind.TRANSIENT and not self.provider_is_up:
            # This kind is the likeliest to be the request's doing, and each try may be billed.
            self._probe_due |= self._left <= 0 or self.failures == _PROBE_AFTER_FAILURES
        return wait

    async def probe_if_due(self, fault: Fault, probe: Callable[[], Awaitable[bool]]) -> None:
        if self._probe_due and CURRENT.get():
            self.provider_is_up = await probe()
        elif self._probe_due and fault.kind is Kind.TRANSIENT:
            # Outside a run no attempt is at stake, so the kind of error decides.
            self.provider_is_up = True


def backoff(failures: int) -> float:
    """Return the seconds to wait after so many failures, if the server named none."""
    longest = min(_FIRST_BACKOFF * 2.0 ** min(failures - 1, 16), _LONGEST_BACKOFF)
    return longest * random.uniform(0.75, 1)


def _reason(fault: Fault, target: Target) -> str:
    """Put a fault into one short, printable line that holds none of the target's secrets."""
    text = str(fault)
    for key in sorted(target.secrets, key=len, reverse=True):
        pattern = re.escape(key) if len(key) >= _SHORT_KEY_CHARS else rf"\b{re.escape(key)}\b"
        text = re.sub(pattern, "[key]", text)
    shown = "".join(c if c.isprintable() else " " for c in text[:_MAX_REASON_CHARS])
    reason = " ".join(shown.split()) + ("..." if len(text) > _MAX_REASON_CHARS else "")
    return f"{reason} [request {fault.request_id}]" if fault.request_id else reason


def _error(kind: Kind, reason: str, endpoint: _Endpoint) -> LLMError:
    """Make the error that the caller gets, with the way to fix it."""
    target = endpoint.target
    model, address, variables = target.model, target.address, target.provider.key_variables
    ollama, pull = target.prefix == "ollama", f"`ollama pull {target.name}`"
    match kind:
        case Kind.OVERFLOW:
            return ContextOverflowError(f"the conversation is too long for {model}: {reason}")
        case Kind.KEY:
            source = f"the key in {' or '.join((*variables[:1], 'api_key'))}"
            source = "the credentials and what they permit" if target.credentials else source
            return FatalLLMError(f"{model} refused access; check {source} ({reason})")
        case Kind.QUOTA:
            return FatalLLMError(f"{model} is out of credit or quota; check the account ({reason})")
        case Kind.MODEL:
            fix = f"get it with {pull}" if ollama else "check the model's name and the base URL"
            return FatalLLMError(f"{model} was not found at {address}; {fix} ({reason})")
        case Kind.UNREACHABLE:
            fix = "check the address, the network and any proxy"
            if "CERTIFICATE_VERIFY_FAILED" in reason:
                fix = "to trust a private authority, set SSL_CERT_FILE to its certificate"
            elif ollama:
                fix = f"start Ollama with `ollama serve`, and get the model with {pull}"
            error = OutageError if endpoint.has_answered else FatalLLMError
            return error(f"cannot reach {address} for {model}: {reason}; {fix}")
        case Kind.NO_FILES:
            return FatalLLMError(
                f"cannot call {model}, as this process has too many open files ({reason}); "
                "raise `ulimit -n`, lower max_concurrency, or let runs share one Agent"
            )
        case Kind.REFUSED:
            return RefusalError(f"{model} refused the request: {reason}")
        case Kind.INVALID:
            return BadRequestError(f"{model} failed: {reason}")
    return LLMError(f"{model} failed: {reason}")


# Writing the request

_BYTES_PER_TOKEN = 4
_MAX_SCHEMAS_KEPT = 128
_CACHE_MARKS, _EFFORT = "cache marks", "effort"
_ABOUT_EFFORT = re.compile(r"effort|(parameter|argument|field|input)\W+(\w+\W+)?reasoning\b")
_OTHER_CAP = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_UNSUPPORTED = re.compile("unsupported|not supported|unrecognized|unknown|not permitted")
_ABOUT_FORMAT = re.compile(
    r"schema|grammar|structured output|json.(mode|object)|[_.]format|_config"
)


@dataclass(slots=True)
class _Dialect:
    """The wire format that a server speaks, and what it has been found to refuse."""

    wire: Wire
    refused: frozenset[str] = frozenset()
    # By an output schema's JSON text, those of its `Wire.schema_forms` that are not yet refused.
    forms: dict[bytes, list[Json | None]] = field(default_factory=dict)

    def forms_of(self, schema: bytes) -> list[Json | None]:
        if (forms := self.forms.get(schema)) is None:
            if len(self.forms) >= _MAX_SCHEMAS_KEPT:
                self.forms.clear()
            forms = self.forms[schema] = self.wire.schema_forms(json.loads(schema))
        return forms


class _Body:
    """One call's request body. `tokens` is about how many its text takes, once it is written."""

    __slots__ = (
        "_forms",
        "_json",
        "_local",
        "_refused",
        "_request",
        "_schema",
        "dialect",
        "tokens",
    )

    def __init__(self, dialect: _Dialect, request: LLMRequest, local: "LocalModel | None") -> None:
        self.dialect = dialect
        if (messages := dialect.wire.with_fitting_ids(request.messages)) is not request.messages:
            request = replace(request, messages=messages)
        self._request = request
        self._local = local
        self._refused = dialect.refused
        # Several servers never call a tool while the reply is held to a schema.
        may_call = (request.tools or request.max_searches) and request.allow_tool_calls
        schema = None if may_call else request.output_schema
        self._schema = b"" if schema is None else encode(schema)
        self._forms = dialect.forms_of(self._schema) if self._schema else []

    def write(self, cap: int | None) -> bytes:
        wire, request = self.dialect.wire, self._request
        body = self._json = wire.body(request, cap, _CACHE_MARKS not in self._refused)
        if request.temperature is not None:
            body["temperature"] = request.temperature
        if self._forms:
            wire.ask_for_json(body, self._forms[0])
        if request.effort and _EFFORT not in self._refused:
            wire.ask_for_effort(body, request.effort)
        for name in self._refused:
            if (value := body.pop(name, None)) is not None and name in _OTHER_CAP:
                body[_OTHER_CAP[name]] = value
        if wire.target.body:
            merge(body, wire.target.body)
        if self._local:
            for name in body.keys() & {"messages", "tools"}:
                body[name] = self._local.escape(body[name])
        content = encode(body)
        size = len(content)
        for message in request.messages:
            for attachment in message.attachments:
                if attachment.media_type in MODEL_MEDIA_TYPES:
                    # The length of its base64 says nothing of its tokens.
                    size -= len(attachment.data) * 4 // 3
        self.tokens = size // _BYTES_PER_TOKEN
        return content

    def drop_refused(self, error: str) -> str | None:
        """Leave out the optional part that a server's error names, if any, and return its name."""
        wire = self.dialect.wire
        if self._request.effort and _EFFORT not in self._refused and _ABOUT_EFFORT.search(error):
            self._refused |= {_EFFORT}
            return _EFFORT
        # What the user has put there is not ours to leave out.
        names = [n for n in wire.optional if n in self._json and n not in wire.target.body]
        # A cap only changes its name, once, and never just because its value is too high.
        renamed = not self._refused.isdisjoint(_OTHER_CAP)
        if "max_completion_tokens" in error and _UNSUPPORTED.search(error) and not renamed:
            names += [name for name in _OTHER_CAP if name in self._json]
        for name in names:
            if re.search(rf"\b{name}\b", error):
                self._refused |= {name}
                return name
        if wire.cache_mark in error and _CACHE_MARKS not in self._refused:
            self._refused |= {_CACHE_MARKS}
            return _CACHE_MARKS
        if self._forms and wire.format_field in self._json and _ABOUT_FORMAT.search(error):
            self._forms = self._forms[1:]
            return wire.format_field
        return None

    def remember_refusals(self) -> None:
        """Have later calls leave out what this one did, now that it is known to have helped."""
        dialect = self.dialect
        if self._refused is not dialect.refused:
            dialect.refused |= self._refused
        if len(self._forms) < len(dialect.forms.get(self._schema, ())):
            dialect.forms[self._schema] = self._forms


# One try

MAX_ERROR_BYTES = 65_536
MAX_STREAM_BYTES = 256_000_000
# However steadily a reply trickles in, a try lasts at most this many time-outs.
MAX_TIMEOUTS_A_TRY = 12
_LINGER_SECONDS = 1
# A connection that fails later than this was alive, and the server may have done the work.
_STALE_SECONDS = 1
_ERROR_BODY_SECONDS = 10
_MAX_BUFFERED_CHUNKS = 20_000
_REQUEST_ID_HEADERS = ("request-id", "x-request-id", "x-amzn-requestid", "apim-request-id")
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
# httpx lets some errors of the socket and of TLS through as they are.
_NETWORK_ERRORS = (httpx.HTTPError, OSError, anyio.BrokenResourceError, anyio.EndOfStream)


class _Upload(httpx.AsyncByteStream):
    """A request's content, which knows whether it has been sent.

    httpx's own stream is a generator, which trio warns of if a cancelled write abandons it.
    """

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.sent = self._read = False

    def __aiter__(self) -> Self:
        self._read = False
        return self

    async def __anext__(self) -> bytes:
        if self._read:
            raise StopAsyncIteration
        self.sent = self._read = True
        return self.content


class _Exchange:
    """One HTTP request and its response.

    Attributes:
        status: The response's, or 0 if none came.
        reusable: Whether the connection is fit for another request.
    """

    def __init__(
        self, content: bytes, reader: Reader, on_text: Callable[[str], None] | None, timeout: float
    ) -> None:
        self.upload = _Upload(content)
        self.status = 0
        self.reusable = self._unbilled = False
        self._reader = reader
        self._on_text = on_text
        self._timeout = timeout
        self._splitter = EventSplitter()
        # A response's body that is not a stream of events.
        self._body = bytearray()
        # Why the response ended early, if it did.
        self._cut_off = ""

    @property
    def billed(self) -> bool:
        """Whether the model may have begun to work, so that the provider may bill for it."""
        return not self._unbilled and (self.status < 300 if self.status else self.upload.sent)

    async def run(
        self, transport: httpx.AsyncBaseTransport, request: httpx.Request, reused: bool
    ) -> Turn:
        """Return the reply, or raise `Fault`."""
        began, response = monotonic(), None
        try:
            with anyio.CancelScope(deadline=anyio.current_time() + self._timeout) as scope:
                try:
                    response = await transport.handle_async_request(request)
                except _NETWORK_ERRORS as error:
                    stale = reused and monotonic() - began < _STALE_SECONDS
                    raise _no_response(error, stale) from None
                self.status = response.status_code
                await self._read(response, scope)
            if scope.cancelled_caught:
                self._cut_off = f"the reply stalled (timeout={self._timeout:g} seconds)"
            if response and self.status >= 300:
                raise read_error(self._error_body(response), self.status, response.headers)
            if response and self._body and not self._cut_off:
                self._take_whole(response)
            return self._turn()
        except Fault as fault:
            fault.seconds, fault.request_id = monotonic() - began, _request_id(response)
            # Gateways send their 200 early, and then the provider's error inside the stream.
            refused = bool(fault.body) and not self._reader.size
            self._unbilled = refused or fault.kind in (Kind.UNREACHABLE, Kind.NO_FILES, Kind.STALE)
            raise

    async def _read(self, response: httpx.Response, scope: anyio.CancelScope) -> None:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        chunks = aiter(response.stream)
        try:
            if self.status < 300:
                await self._read_reply(response, chunks, scope)
            else:
                await self._read_error(chunks, scope)
        except BaseException:
            await _abandon(response, chunks)
            raise
        if self._cut_off:
            await _abandon(response, chunks)
        else:
            await response.aclose()
            self.reusable = True

    async def _read_reply(
        self, response: httpx.Response, chunks: AsyncIterator[bytes], scope: anyio.CancelScope
    ) -> None:
        reader, timeout = self._reader, self._timeout
        last_deadline = scope.deadline + timeout * (MAX_TIMEOUTS_A_TRY - 1)
        received, size, grew_at, streamed = 0, 0, monotonic(), True
        while (chunk := await self._next(chunks)) is not None:
            if not received:
                streamed = _is_event_stream(response, chunk)
            if (received := received + len(chunk)) > MAX_STREAM_BYTES:
                raise Fault(Kind.FINAL, f"the stream is over {MAX_STREAM_BYTES:,} bytes")
            if reader.done:
                continue
            if streamed:
                for data in self._splitter.feed(chunk):
                    self._take(data)
            else:
                self._body += chunk
                check_size(len(self._body))
            if reader.done:
                # Reading on to the end of the body lets the connection be used again.
                scope.deadline = anyio.current_time() + _LINGER_SECONDS
            elif reader.size > size and monotonic() - grew_at > timeout / 100:
                # Keep-alives add nothing to the reply, so they buy no time.
                size, grew_at = reader.size, monotonic()
                scope.deadline = min(anyio.current_time() + timeout, last_deadline)

    async def _read_error(self, chunks: AsyncIterator[bytes], scope: anyio.CancelScope) -> None:
        scope.deadline = min(scope.deadline, anyio.current_time() + _ERROR_BODY_SECONDS)
        while (chunk := await self._next(chunks)) is not None:
            self._body += chunk
            if len(self._body) >= MAX_ERROR_BYTES:
                self._cut_off = "the error is too long"
                return

    async def _next(self, chunks: AsyncIterator[bytes]) -> bytes | None:
        try:
            return await anext(chunks, None)
        except _NETWORK_ERRORS as error:
            self._cut_off = f"the reply was cut off ({_explain(error)})"
            return None

    def _take(self, data: bytes) -> None:
        """Give one event to the reader, and the text that it adds to the caller."""
        reader = self._reader
        if reader.done or data == b"[DONE]":
            reader.done = True
            return
        try:
            event = decode(data)
            if isinstance(event, list) or event.get("error") or event.get("type") == "error":
                raise read_error(event)
            text = reader.take(event)
        except MALFORMED as error:
            raise _malformed(error) from None
        if reader.size > MAX_REPLY_CHARS:
            raise Fault(Kind.FINAL, f"the reply is over {MAX_REPLY_CHARS:,} characters")
        if text and self._on_text:
            self._on_text(text)

    def _take_whole(self, response: httpx.Response) -> None:
        if not self._body.lstrip().startswith((b"{", b"[")):
            kind = response.headers.get("content-type", "something else")
            raise Fault(Kind.MODEL, f"the server sent {kind}, not a model's reply")
        self._take(bytes(self._body))

    def _turn(self) -> Turn:
        if not self._reader.done and not self._cut_off:
            # The last event may lack its blank line.
            for data in self._splitter.feed(b"\n\n"):
                self._take(data)
        try:
            turn = self._reader.turn()
        except MALFORMED as error:
            raise _malformed(error) from None
        if turn is None:
            raise Fault(Kind.TRANSIENT, self._cut_off or "the reply was cut off before its end")
        return turn

    def _error_body(self, response: httpx.Response) -> object:
        if self.status < 400:
            return "a redirect, which is not followed; give the final address as base_url"
        body = bytes(self._body[:MAX_ERROR_BYTES])
        try:
            return decode(body)
        except ValueError:
            return body.decode(errors="replace") or response.reason_phrase


def _request_id(response: httpx.Response | None) -> str:
    given = (response.headers.get(name, "") for name in _REQUEST_ID_HEADERS) if response else ()
    return next((each for each in given if re.fullmatch(r"[\w.:-]{1,100}", each, re.ASCII)), "")


def _no_response(error: Exception, stale: bool) -> Fault:
    if lack := _lack_of_files(error):
        return Fault(Kind.NO_FILES, describe(lack))
    if isinstance(error, _NOT_SENT):
        return Fault(Kind.UNREACHABLE, _explain(error))
    return Fault(Kind.STALE if stale else Kind.TRANSIENT, f"no response came ({_explain(error)})")


def _lack_of_files(error: BaseException) -> OSError | None:
    """Find the process's own limit behind an error that blames the network."""
    for leaf in leaves(error):
        if isinstance(leaf, OSError) and leaf.errno in _OUT_OF_FILES:
            return leaf
        if isinstance(leaf, socket.gaierror) or getattr(leaf, "errno", None) == errno.EBUSY:
            # A resolver that can open nothing says that the name is unknown or, with mDNS, busy.
            try:
                os.close(os.open(os.devnull, os.O_RDONLY))
            except OSError as lack:
                return lack if lack.errno in _OUT_OF_FILES else None
        if (cause := leaf.__cause__ or leaf.__context__) and (found := _lack_of_files(cause)):
            return found
    return None


def _explain(error: BaseException) -> str:
    """httpx's errors often have no text of their own, and their cause has."""
    while not str(error) and (cause := error.__cause__ or error.__context__):
        if not isinstance(cause, Exception):
            break
        error = cause
    return describe(error)


def _is_event_stream(response: httpx.Response, first_chunk: bytes) -> bool:
    if first_chunk.startswith((b"data:", b"event:")):
        return True
    kind = response.headers.get("content-type", "")
    return "json" not in kind and "html" not in kind


def _malformed(error: Exception) -> Fault:
    return Fault(Kind.TRANSIENT, f"the reply is malformed ({describe(error)})")


async def _abandon(response: httpx.Response, chunks: AsyncIterator[bytes]) -> None:
    # A cancelled read ends all of httpx's nested generators. Closing one leaves the rest open.
    with anyio.CancelScope() as scope, suppress(StopAsyncIteration, *_NETWORK_ERRORS):
        scope.cancel()
        for _ in range(_MAX_BUFFERED_CHUNKS):
            await anext(chunks)
    with anyio.CancelScope(shield=True):
        await response.aclose()


# Connections

_IDLE_SECONDS = 30
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=_IDLE_SECONDS)
# An exchange keeps its own time once connected.
_EXTENSIONS = {"timeout": {"connect": 10.0}}


@dataclass(frozen=True, slots=True)
class Route:
    """How connections are made: the certificates to trust, and the proxy to go through."""

    tls: ssl.SSLContext
    proxy: httpx.Proxy | None

    def transport(self) -> httpx.AsyncHTTPTransport:
        if self.proxy is None:
            return _DirectTransport(self.tls)
        return httpx.AsyncHTTPTransport(verify=self.tls, proxy=self.proxy, limits=_ONE_CONNECTION)


class _DirectTransport(httpx.AsyncHTTPTransport):
    """httpx's transport without its pool of one, which took a tenth of a call's processor time.

    It stays that class, so that a test which mocks httpx never reaches the real provider.
    """

    def __init__(self, tls: ssl.SSLContext) -> None:
        super().__init__(verify=tls)
        self._pool = cast("httpcore.AsyncConnectionPool", _Connection(tls))


class _Connection:
    """Takes one request at a time, and connects again if the server has hung up since the last."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._open: httpcore.AsyncHTTPConnection | None = None

    async def handle_async_request(self, request: "httpcore.Request") -> "httpcore.Response":
        if self._open is None or not self._open.is_available() or self._open.has_expired():
            from httpcore import AsyncHTTPConnection

            await self.aclose()
            self._open = AsyncHTTPConnection(request.url.origin, self._tls)
        return await self._open.handle_async_request(request)

    async def aclose(self) -> None:
        if self._open:
            with anyio.CancelScope(shield=True):
                await self._open.aclose()


def find_route(url: httpx.URL | None) -> Route:
    """Read the environment's proxies and certificates. Blocks, or raises `TeamConfigError`."""
    try:
        # Certificates are slow to load, and plain HTTP needs none.
        secure = url is not None and url.scheme == "https"
        tls = httpx.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    except OSError as error:
        if error.errno in _OUT_OF_FILES:
            raise
        raise TeamConfigError(f"cannot read the certificates in SSL_CERT_FILE: {error}") from None
    try:
        proxy = proxy_for(url.scheme, url.host, url.netloc.decode()) if url else None
        route = Route(tls, httpx.Proxy(proxy) if proxy else None)
        # The first transport imports httpcore, which is better done here than on the event loop.
        route.transport()
    except (ValueError, httpx.InvalidURL):
        raise TeamConfigError(
            'HTTPS_PROXY, HTTP_PROXY or ALL_PROXY must be a URL like "http://proxy:3128"'
        ) from None
    except ImportError:
        raise TeamConfigError('a SOCKS proxy needs: pip install "httpx[socks]"') from None
    return route


class _Pool:
    """One event loop's connections to one server, each in a transport of its own.

    httpx's own pool looks at every connection for every request, and stalls at about a hundred.

    Attributes:
        target: The client's, with a local model's address and key once that is served.
        resources: What to close after the last of the `users`; `None` unless the pool is open.
        lock: Held while the pool opens or closes.
        prepared: For each wire format in use, the URL and the headers that all its requests share.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.users = 0
        self.resources: AsyncExitStack | None = None
        self.lock = Semaphore(1)
        self.prepared: dict[Wire, tuple[httpx.URL, list[tuple[bytes, bytes]]]] = {}
        # Each with the time of its last use, the oldest first.
        self._idle: deque[tuple[float, httpx.AsyncBaseTransport]] = deque()

    async def send(
        self, exchange: _Exchange, wire: Wire, route: Route | httpx.AsyncBaseTransport, fresh: bool
    ) -> Turn:
        """Run the exchange on an idle connection, or on a new one if none is idle or `fresh`."""
        url, headers = self.prepared.get(wire) or self._prepare(wire)
        upload = exchange.upload
        if self.target.credentials:
            headers = await self._authorised(url, headers, upload.content)
        headers = [*headers, (b"content-length", b"%d" % len(upload.content))]
        request = httpx.Request("POST", url, headers=headers, stream=upload, extensions=_EXTENSIONS)
        if not isinstance(route, Route):
            # A caller's own transport serves every request, and is never closed here.
            return await exchange.run(route, request, reused=False)

        idle = self._idle
        # httpx sees that a connection has expired only on reuse, which a burst's may never get.
        while idle and monotonic() - idle[0][0] > _IDLE_SECONDS:
            await _close(idle.popleft()[1])
        if idle and fresh:
            # The new one takes its place, so that there are never more connections than slots.
            await _close(idle.popleft()[1])
        reused = bool(idle) and not fresh
        transport = idle.pop()[1] if reused else route.transport()
        try:
            return await exchange.run(transport, request, reused)
        finally:
            if exchange.reusable:
                idle.append((monotonic(), transport))
            else:
                await _close(transport)

    async def _authorised(
        self, url: httpx.URL, headers: list[tuple[bytes, bytes]], content: bytes
    ) -> list[tuple[bytes, bytes]]:
        target, given = self.target, {name.decode(): value.decode() for name, value in headers}
        assert target.credentials
        try:
            given |= await target.credentials.headers(url, given, content)
        except Exception as error:
            reason = _reason(Fault(Kind.KEY, describe(error)), target)
            raise OutageError(f"cannot get a key for {target.model}: {reason}") from None
        keep_secret(target.secrets)
        return [(name.encode(), value.encode()) for name, value in given.items()]

    def _prepare(self, wire: Wire) -> tuple[httpx.URL, list[tuple[bytes, bytes]]]:
        target = self.target
        base, key, name = target.url, target.key, target.provider.key_header
        assert base is not None
        project = target.project or (target.credentials and target.credentials.project)
        path = target.provider.path.format(
            project=project, region=target.region, name=quote(target.name, safe="@")
        )
        url = base.copy_with(path=base.path.rstrip("/") + (path or wire.path))
        headers = {
            "host": url.netloc.decode(),
            "user-agent": "teamrunner",
            "content-type": "application/json",
            "accept-encoding": "identity",
            **wire.headers,
        }
        if key:
            headers[name] = f"Bearer {key}" if name == "authorization" else key
        headers |= target.headers
        self.prepared[wire] = url, [(k.encode(), value.encode()) for k, value in headers.items()]
        return self.prepared[wire]

    async def aclose(self) -> None:
        # The stack closes the rest even if asyncio's own cancellation interrupts one.
        async with AsyncExitStack() as stack:
            while self._idle:
                stack.push_async_callback(self._idle.pop()[1].aclose)


async def _close(transport: httpx.AsyncBaseTransport) -> None:
    with anyio.CancelScope(shield=True):
        await transport.aclose()
