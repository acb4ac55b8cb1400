"""The built-in model client."""

import logging
from contextlib import AsyncExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Self

import anyio
import httpx

from teamrunner.calls.call import CURRENT, clock_stopped
from teamrunner.calls.interception import keep_secret, offline
from teamrunner.calls.log import logger
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import check_count, check_seconds
from teamrunner.core.usage import Usage
from teamrunner.llm.connections import Connections, Route, find_route
from teamrunner.llm.drafting import Draft, Drafter
from teamrunner.llm.failures import failure, mark_billed, reason
from teamrunner.llm.faults import Fault, Kind
from teamrunner.llm.intercepted import SHOWN, intercepted
from teamrunner.llm.link import Charge, Link
from teamrunner.llm.pacing import Pacer, backoff
from teamrunner.llm.prices import Listing, Price, Tariff, listing
from teamrunner.llm.protocol import LLMRequest, LLMResponse, Message
from teamrunner.llm.providers import Target, WireFormat, resolve
from teamrunner.llm.wire import WIRES
from teamrunner.llm.wire.base import Turn
from teamrunner.workspace.environment import is_loopback

if TYPE_CHECKING:
    from teamrunner.llm.local import LocalModel

# A server that has never answered is more likely absent than busy.
_RETRIES_UNTIL_REACHED = 1
_RETRIED = (Kind.PASSING, Kind.BUSY, Kind.UNREACHABLE)
_UNSENT = (Kind.UNREACHABLE, Kind.STALE)


def llm_client(
    model: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    wire_format: WireFormat | None = None,
    max_concurrency: int | None = None,
    requests_per_minute: int | None = None,
    tokens_per_minute: int | None = None,
    max_retries: int = 6,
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
        max_retries: For each call.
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


class HTTPModelClient:
    """An `LLMClient` for one model. Only `llm_client` makes one.

    Each `async with client:` and each call is a user. The connections, and a local model's server,
    open with the first user and close with the last. It serves one event loop at a time.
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
        self._slots = slots
        self._pacer = pacer
        self._max_retries = max_retries
        self._timeout = timeout
        self._own_price = price
        self._source: Route | httpx.AsyncBaseTransport | None = transport
        self._local: LocalModel | None = None
        if target.url is None:
            from teamrunner.llm import local

            self._local = local.LocalModel(target.name)
        self._wire = WIRES[target.provider.wire](target)
        self._drafter = Drafter(self._wire, self._local.escape if self._local else None)
        self._users = 0
        self._link: Link | None = None
        self._changing: anyio.Lock | None = None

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
        tariff = self._listing.tariff
        return tariff.max_cost(input_tokens, output_tokens) if tariff else None

    async def complete(self, request: LLMRequest) -> LLMResponse:
        """Return the model's next turn. Only a whole turn, with `stop="end"`, has tool calls.

        Raises `FatalLLMError` if no call can succeed, `ContextOverflowError` if the conversation
        is too long, and `LLMError` for any other failure that retries did not mend.
        """
        keep_secret([self._target.key])
        if SHOWN.get():
            return await self._send(request)
        return await intercepted(self, request, self._send)

    async def __aenter__(self) -> Self:
        unreachable = offline()
        if unreachable and "_listing" not in vars(self):
            await anyio.to_thread.run_sync(lambda: self._listing)
        self._users += 1
        if self._link is None and not unreachable:
            self._changing = self._changing or anyio.Lock()
            try:
                with clock_stopped():
                    async with self._changing:
                        self._link = self._link or await self._open()
            except BaseException:
                await self.__aexit__()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        if self._users or (changing := self._changing) is None:
            return
        link, self._link = self._link, None
        try:
            if link:
                # A new user waits, so that a local model is never loaded twice at once.
                changing.acquire_nowait()
                try:
                    await link.aclose()
                finally:
                    changing.release()
        finally:
            # A lock belongs to its event loop, and the next user may come on another.
            if not self._users and not changing.locked():
                self._changing = None

    def __repr__(self) -> str:
        return f"<HTTPModelClient {self.model} at {self._target.place}>"

    @cached_property
    def _listing(self) -> Listing:
        target, own = self._target, self._own_price and Tariff.flat(self._own_price)
        # No provider's host is this machine, so all its ports can share one look at the list.
        url = "" if target.url is None or is_loopback(target.url.host) else target.place
        if not target.provider.price_id or (own and not url):
            return Listing(own or Tariff.flat(Price(0, 0)))
        listed = listing(target.provider.price_id, url, target.name)
        return listed._replace(tariff=own or listed.tariff)

    def _load(self) -> Route | httpx.AsyncBaseTransport:
        _ = self._listing
        return self._source or find_route(self._target.url)

    async def _open(self) -> Link:
        if self._source is None or "_listing" not in vars(self):
            self._source = await anyio.to_thread.run_sync(self._load)
        url, key, slots = self._target.url, self._target.key, self._slots
        async with AsyncExitStack() as stack:
            if self._local:
                endpoint = await stack.enter_async_context(self._local.serve())
                url, key = httpx.URL(endpoint.base_url), endpoint.api_key
                slots = min(slots, endpoint.slots)
            assert url is not None
            connections = Connections(self._source, slots)
            return Link(
                self._wire, url, key, connections, self._pacer, self._timeout, stack.pop_all()
            )

    async def _send(self, request: LLMRequest) -> LLMResponse:
        charge = Charge()
        try:
            async with self:
                assert self._link is not None
                return await self._complete(request, self._link, charge)
        except BaseException as error:
            # A cancellation too, which may find the call still waiting for its turn.
            mark_billed(error, charge.possible)
            raise

    async def _complete(self, request: LLMRequest, link: Link, charge: Charge) -> LLMResponse:
        draft, cap = Draft(self._drafter, request), request.max_output_tokens
        failures, fresh = 0, False
        while True:
            if cap is not None and cap < self._wire.least_cap:
                # The server would refuse so low a cap, and raising it could break a budget.
                return LLMResponse(Message("assistant", ""), Usage(), "length")
            try:
                turn = await link.send(draft.write(cap), request.on_text, fresh, charge)
            except Fault as caught:
                fault = caught
            else:
                draft.accepted()
                return self._response(turn, cap)

            # Out here no error is chained to the fault, whose text may hold the key.
            why = reason(fault, link.key)
            if fault.kind in _UNSENT:
                charge.possible = False
            if fresh := fault.kind is Kind.STALE:
                continue
            if fault.kind is Kind.INVALID and (part := draft.give_way(fault.words)):
                self._log("model refused a parameter", parameter=part, reason=why)
            else:
                failures += 1
                await self._wait_or_give_up(fault, why, failures, link.reached)
            if charge.possible and request.on_restart:
                charge.possible = False
                cap = await request.on_restart()

    async def _wait_or_give_up(self, fault: Fault, why: str, failures: int, reached: bool) -> None:
        retries = self._max_retries
        if fault.kind is Kind.UNREACHABLE and not reached:
            retries = min(retries, _RETRIES_UNTIL_REACHED)
        wait = backoff(failures) if fault.wait is None else fault.wait
        if fault.kind is Kind.BUSY:
            self._pacer.cool_down(wait)
        if fault.kind not in _RETRIED or failures > retries:
            raise failure(fault, why, self._target, failures, reached)
        self._log("model call retried", reason=why, wait=round(wait, 3))
        if fault.kind is not Kind.BUSY:
            with clock_stopped():
                await anyio.sleep(wait)

    def _response(self, turn: Turn, cap: int | None) -> LLMResponse:
        usage = None
        if tokens := turn.tokens:
            cost = tariff.cost(tokens) if (tariff := self._listing.tariff) else None
            usage = Usage(tokens.input, tokens.output, tokens.cache_read, 1, cost)
        if (stop := self._wire.stop(turn, cap)) != "end":
            # A call that was cut off can look whole, and must not be run.
            return LLMResponse(Message("assistant", turn.text), usage, stop)
        raw = self._wire.sign(turn.raw)
        return LLMResponse(Message("assistant", turn.text, turn.calls, raw=raw), usage)

    def _log(self, event: str, **details: object) -> None:
        if call := CURRENT.get():
            task_id = call.task and call.task.id
            details |= {"run_id": call.run_id, "member_id": call.member_id, "task_id": task_id}
        if log := logger(logging.INFO, model=self.model):
            log.info(event, **details)
