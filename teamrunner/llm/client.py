"""The built-in model client."""

import logging
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import anyio
import httpx
from anyio.lowlevel import EventLoopToken, current_token

from teamrunner.calls.call import CURRENT, clock_stopped
from teamrunner.calls.interception import keep_secret, offline
from teamrunner.calls.log import logger
from teamrunner.core.errors import TeamConfigError, describe
from teamrunner.core.limits import check_count, check_seconds
from teamrunner.core.usage import Usage
from teamrunner.llm.connections import Connections, Route, find_route
from teamrunner.llm.drafting import Draft, Drafter
from teamrunner.llm.exchange import Exchange
from teamrunner.llm.failures import RETRIED, Retries, failure, mark_billed, reason
from teamrunner.llm.faults import OUT_OF_FILES, Fault, Kind
from teamrunner.llm.intercepted import SHOWN, intercepted
from teamrunner.llm.link import BYTES_PER_TOKEN, Charge, Link
from teamrunner.llm.pacing import Pacer, Semaphore, backoff
from teamrunner.llm.prices import Listing, Price, Pricing, Tariff, listing
from teamrunner.llm.protocol import LLMRequest, LLMResponse, Message
from teamrunner.llm.providers import Target, WireFormat, resolve
from teamrunner.llm.wire import WIRES
from teamrunner.llm.wire.base import Turn, Wire
from teamrunner.workspace.environment import is_loopback

if TYPE_CHECKING:
    from teamrunner.llm.local import LocalModel

_UNSENT = (Kind.UNREACHABLE, Kind.NO_FILES, Kind.STALE)
_WARN_AFTER_FAILURES = 5
_PROBE = LLMRequest(messages=[Message("user", "Say OK.")])
_PROBE_CAP = 16
_PROBE_SECONDS = 120
# Lower counts are not those of a full context, but of a server that does not count.
_LEAST_KEPT_TOKENS = 256
# A thread that waits for another's import gets half a module if that fails, as with no file free.
_LOADING = threading.Lock()


def llm_client(
    model: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    wire_format: WireFormat | None = None,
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
        wire_format: `"chat"`, `"responses"` or `"messages"`, if not the provider's usual one.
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
    target = resolve(model, base_url, api_key, wire_format)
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
    return HTTPModelClient(
        target,
        slots=max_concurrency or target.provider.concurrency,
        pacer=Pacer(requests_per_minute, tokens_per_minute),
        max_retries=max_retries,
        timeout=timeout or target.provider.timeout,
        price=price,
        transport=transport,
    )


@dataclass(slots=True)
class _Users:
    """A client's users on one event loop, to which connections belong."""

    count: int = 0
    link: Link | None = None
    changing: Semaphore = field(default_factory=lambda: Semaphore(1))


class HTTPModelClient:
    """An `LLMClient` for one model. Only `llm_client` makes one.

    Each `async with client:` and each call is a user. The connections, and a local model's server,
    open with the first user and close with the last. Any number of event loops may use it at once.
    """

    def __init__(
        self,
        target: Target,
        *,
        slots: int,
        pacer: Pacer,
        max_retries: int,
        timeout: float,
        price: Price | None,
        transport: httpx.AsyncBaseTransport | None,
    ) -> None:
        self._target = target
        self._max_concurrency = slots
        self._pacer = pacer
        self._max_retries = max_retries
        self._timeout = timeout
        self._own_price = price
        self._source: Route | httpx.AsyncBaseTransport | None = transport
        self._local: LocalModel | None = None
        if target.url is None:
            from teamrunner.llm import local

            self._local = local.LocalModel(target.name)
        wire = WIRES[target.provider.wire](target)
        self._drafter = Drafter(wire, self._local.escape if self._local else None)
        # Whether the endpoint has ever answered.
        self._reached = False
        self._users: dict[EventLoopToken, _Users] = {}
        self._slots: Semaphore | None = None
        self._lock = threading.Lock()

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
        return self._local.context_tokens if self._local else self._listing.context_tokens

    def max_cost(self, input_tokens: int, output_tokens: int) -> float | None:
        """Return the most dollars that a call of so many tokens can cost, or `None` if unknown.

        It blocks to load the list of prices, unless the client has been opened.
        """
        return self._pricing.max_cost(input_tokens, output_tokens)

    async def complete(self, request: LLMRequest) -> LLMResponse:
        """Return the model's next turn. Only a whole turn, with `stop="end"`, has tool calls.

        Raises:
            FatalLLMError: No call can succeed. It is an `OutageError` if a later one may.
            ContextOverflowError: The conversation is too long.
            RefusalError: A content filter refused the request.
            LLMError: Any other failure that retries did not fix.
        """
        keep_secret(self._target.secrets)
        if SHOWN.get():
            return await self._send(request)
        return await intercepted(self, request, self._send)

    async def __aenter__(self) -> Self:
        await self._enter(current_token())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._leave(current_token())

    def __repr__(self) -> str:
        return f"<HTTPModelClient {self.model} at {self._target.place}>"

    async def _enter(self, loop: EventLoopToken) -> Link | None:
        unreachable = offline()
        if unreachable and "_listing" not in vars(self):
            await anyio.to_thread.run_sync(lambda: self._listing)
        users = self._users.get(loop) or self._users.setdefault(loop, _Users())
        users.count += 1
        if users.link is None and not unreachable:
            try:
                with clock_stopped():
                    async with users.changing:
                        users.link = users.link or await self._open()
            except BaseException:
                await self._leave(loop)
                raise
        return users.link

    async def _leave(self, loop: EventLoopToken) -> None:
        if (users := self._users.get(loop)) is None:
            return
        if users.count == 1 and (link := users.link):
            users.link = None
            try:
                # A new user waits, so that a local model is never loaded twice at once.
                async with users.changing:
                    await link.aclose()
            finally:
                await self._leave(loop)
            return
        users.count -= 1
        if not users.count:
            del self._users[loop]

    @cached_property
    def _listing(self) -> Listing:
        target = self._target
        # No provider's host is this machine, so all its ports can share one look at the list.
        url = "" if target.url is None or is_loopback(target.url.host) else target.place
        if not target.provider.price_id or (self._own_price and not url):
            return Listing()
        return listing(target.provider.price_id, url, target.name)

    @cached_property
    def _pricing(self) -> Pricing:
        target = self._target
        if self._own_price or target.free:
            return Pricing(Tariff.flat(self._own_price or Price(0, 0)))
        regional = target.host.endswith(".api.openai.com")
        return Pricing(self._listing.tariff, target.provider.price_id, regional)

    def _load(self) -> Route | httpx.AsyncBaseTransport:
        with _LOADING:
            _ = self._listing
            return self._source or find_route(self._target.url)

    async def _open(self) -> Link:
        target, slots = self._target, self._max_concurrency
        if self._source is None or "_listing" not in vars(self):
            try:
                self._source = await anyio.to_thread.run_sync(self._load)
            except OSError as error:
                if error.errno not in OUT_OF_FILES:
                    raise
                fault = Fault(Kind.NO_FILES, describe(error))
                raise failure(fault, str(fault), target, self._reached) from None
        async with AsyncExitStack() as stack:
            if self._local:
                endpoint = await stack.enter_async_context(self._local.serve())
                target = replace(target, url=httpx.URL(endpoint.base_url), key=endpoint.api_key)
                slots = min(slots, endpoint.slots)
            with self._lock:
                self._slots = self._slots or Semaphore(slots)
            connections = Connections(self._source)
            return Link(target, connections, self._slots, self._pacer, stack.pop_all())

    async def _send(self, request: LLMRequest) -> LLMResponse:
        charge, loop = Charge(), current_token()
        try:
            link = await self._enter(loop)
            try:
                assert link is not None
                return await self._complete(request, link, charge)
            finally:
                await self._leave(loop)
        except BaseException as error:
            # A cancellation too, which may find the call still waiting for its turn.
            mark_billed(error, charge.possible)
            raise

    async def _complete(self, request: LLMRequest, link: Link, charge: Charge) -> LLMResponse:
        draft, cap = Draft(self._drafter, request), request.max_output_tokens
        retries, switched_for = Retries(self._max_retries), ""
        with ExitStack() as stack:
            while True:
                wire = draft.drafter.wire
                if cap is not None and cap < wire.least_cap:
                    # The server would refuse so low a cap, and raising it could break a budget.
                    return LLMResponse(Message("assistant", ""), Usage(), "length")
                body = draft.write(cap)
                outcome = await self._try(link, wire, body, request.on_text, self._timeout, charge)
                if isinstance(outcome, Turn):
                    draft.accepted()
                    if switched_for:
                        self._drafter = draft.drafter
                    if self._target.prefix == "ollama" and _lost_its_start(request, outcome):
                        outcome = replace(outcome, stop="overflow")
                    return self._response(wire, outcome, cap)

                fault, why = outcome, reason(outcome, link.target)
                if fault.kind is Kind.BAD_CALL:
                    return LLMResponse(Message("assistant", fault.written), None, "bad_tool_call")
                if responses := draft.drafter.asked_for(fault):
                    draft, switched_for = Draft(responses, request), why
                    self._log(logging.INFO, "model needs the Responses format", reason=why)
                elif fault.kind is Kind.INVALID and (part := draft.give_way(fault.words)):
                    self._log(logging.INFO, "model refused a parameter", parameter=part, reason=why)
                elif fault.kind in RETRIED:
                    # From the first failure on, the time that passes is the provider's doing.
                    stack.enter_context(clock_stopped())
                    await self._wait(retries, fault, why)
                    if retries.probe_due and CURRENT.get():
                        cap = await _reserve_again(request, charge, cap)
                        retries.serving = await self._probe(link, draft.drafter, cap, charge)
                    elif retries.probe_due and fault.kind is Kind.PASSING:
                        # Outside a run no attempt is at stake, so the kind of error decides.
                        retries.serving = True
                    if retries.over:
                        raise retries.failure(fault, why, self._target, self._reached)
                else:
                    window = self.context_tokens
                    if (
                        fault.kind is Kind.INVALID
                        and window
                        and len(body) > window * BYTES_PER_TOKEN
                    ):
                        fault.kind = Kind.OVERFLOW
                    if switched_for:
                        why += f"; Responses was tried because Chat Completions said {switched_for}"
                    raise failure(fault, why, self._target, self._reached)
                cap = await _reserve_again(request, charge, cap)

    async def _try(
        self,
        link: Link,
        wire: Wire,
        body: bytes,
        on_text: Callable[[str], None] | None,
        seconds: float,
        charge: Charge,
    ) -> Turn | Fault:
        """Return a fault, not raise it, so that no error is chained to text that may hold a key."""
        fresh = False
        while True:
            exchange = Exchange(wire.reader(), on_text, seconds)
            try:
                return await link.send(wire, body, exchange, charge, fresh=fresh)
            except Fault as fault:
                if fault.kind in _UNSENT:
                    charge.possible = False
                if not (fresh := fault.kind is Kind.STALE):
                    return fault
            finally:
                # A proxy for plain HTTP answers a wrong address with a 5xx of its own.
                if exchange.status and not (exchange.status >= 500 and self._behind_proxy()):
                    self._reached = True

    def _behind_proxy(self) -> bool:
        proxy = self._source.proxy if isinstance(self._source, Route) else None
        return proxy is not None and self._target.place.startswith("http:")

    async def _wait(self, retries: Retries, fault: Fault, why: str) -> None:
        wait = retries.count(fault, self._reached, backoff(retries.failures + 1))
        if fault.kind is Kind.BUSY:
            self._pacer.cool_down(wait)
        if retries.over:
            return
        level = logging.WARNING if retries.failures == _WARN_AFTER_FAILURES else logging.INFO
        self._log(level, "model call retried", reason=why, wait=round(wait, 3))
        if fault.kind is not Kind.BUSY:
            await anyio.sleep(wait)

    async def _probe(self, link: Link, drafter: Drafter, cap: int | None, charge: Charge) -> bool:
        """Return whether the provider answers a tiny request, which the call's budget covers."""
        body = Draft(drafter, _PROBE).write(min(cap or _PROBE_CAP, _PROBE_CAP))
        seconds = min(self._timeout, _PROBE_SECONDS)
        outcome = await self._try(link, drafter.wire, body, None, seconds, charge)
        return isinstance(outcome, Turn) or outcome.kind not in RETRIED

    def _response(self, wire: Wire, turn: Turn, cap: int | None) -> LLMResponse:
        usage = None
        if tokens := turn.tokens:
            cost = self._pricing.cost(tokens, turn.terms, turn.charged)
            usage = Usage(tokens.input, tokens.output, tokens.cache_read, 1, cost)
        if (stop := wire.stop(turn, cap)) != "end":
            # A call that was cut off can look whole, and must not be run.
            return LLMResponse(Message("assistant", turn.text), usage, stop)
        raw = wire.sign(turn.raw)
        return LLMResponse(Message("assistant", turn.text, turn.calls, raw=raw), usage)

    def _log(self, level: int, event: str, **details: object) -> None:
        if call := CURRENT.get():
            task_id = call.task and call.task.id
            details |= {"run_id": call.run_id, "member_id": call.member_id, "task_id": task_id}
        if log := logger(level, model=self.model):
            (log.info if level == logging.INFO else log.warning)(event, **details)


def _lost_its_start(request: LLMRequest, turn: Turn) -> bool:
    """Ollama cuts a prompt to its context without a word, and counts only what it kept."""
    # No word takes less than a token. A template may leave out the model's own reasoning.
    texts = (request.system, *(m.text for m in request.messages if m.role != "assistant"))
    words = sum(len(text.split()) for text in texts)
    return turn.tokens is not None and _LEAST_KEPT_TOKENS <= turn.tokens.input < words


async def _reserve_again(request: LLMRequest, charge: Charge, cap: int | None) -> int | None:
    """Settle the latest try if it may have been billed, and return the cap for the next."""
    if not (charge.possible and request.on_restart):
        return cap
    charge.possible = False
    return await request.on_restart()
