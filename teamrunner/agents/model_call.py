"""One model call: which model takes it, its output cap, its budget, and its streamed text."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic

from teamrunner.calls.call import CURRENT, ActiveCall, clock_stopped, report
from teamrunner.calls.interception import INTERCEPTORS
from teamrunner.calls.reservations import Reservation, reserve
from teamrunner.core.budget import Amount
from teamrunner.core.content import max_tokens
from teamrunner.core.errors import BudgetExhausted, FatalError, describe
from teamrunner.core.events import Notice, TextDelta, UsageReported
from teamrunner.core.text import clean
from teamrunner.core.usage import Usage
from teamrunner.llm.client import HTTPModelClient
from teamrunner.llm.protocol import (
    STANDS_IN_FOR,
    BadRequestError,
    Complete,
    ContextOverflowError,
    FatalLLMError,
    LLMClient,
    LLMRequest,
    LLMResponse,
    Message,
    OutageError,
    intercepted,
    mark_billed,
    may_be_billed,
    model_name,
)
from teamrunner.llm.wire.messages import DEFAULT_CAP as MESSAGES_CAP
from teamrunner.tools.redaction import redact, split_unsettled

# A budget needs a cap on each reply. If the agent sets none, it is one of these.
DEFAULT_OUTPUT_CAP = 8_192
_AMPLE_OUTPUT_CAP = 16_000
_HIGHEST_OUTPUT_CAP = 64_000
_LOWEST_OUTPUT_CAP = 1_000
# A budget is ample if it has room for so many replies at the ample cap.
_AMPLE_REPLIES = 16
# Tokens that a provider adds: to a request, to each turn or call in it, and to explain tools.
_AROUND_A_REQUEST = 64
_AROUND_A_TURN = 16
_AROUND_TOOLS = 600
# No request can limit a search's results. This is taken for the most that one adds to the prompt.
_TOKENS_A_SEARCH = 20_000
# How long a model that has failed is skipped.
REST_SECONDS = 60
_TOO_FEW_TOKENS = "the budget left too few tokens for the whole reply"


@dataclass(slots=True)
class CountedTokens:
    """How many tokens a provider counted for a conversation's first `messages` and the reply."""

    messages: int = 0
    tokens: int = 0
    # The same for each fallback, by its id, since each model counts in its own way.
    by_others: dict[int, "CountedTokens"] = field(default_factory=dict)


@dataclass(slots=True)
class OutputCap:
    """What a conversation has learnt of the output cap to send."""

    tokens: int | None = None
    highest: int = _HIGHEST_OUTPUT_CAP


@dataclass(slots=True)
class Fallbacks:
    """An agent's fallback models and, by its id, until when each failed model is skipped."""

    clients: Sequence[LLMClient] = ()
    skipped_until: dict[int, float] = field(default_factory=dict)


class Models:
    """The models of one conversation: the first, and those that take its calls while it fails."""

    def __init__(self, first: LLMClient, fallbacks: Fallbacks, secrets: Collection[str]) -> None:
        self.first = first
        self.all = [first, *(each for each in fallbacks.clients if each is not first)]
        self._skipped_until = fallbacks.skipped_until
        self._secrets = secrets
        self._caps = {id(each): OutputCap() for each in self.all}

    async def call(self, request: LLMRequest, counted: CountedTokens | None) -> LLMResponse:
        """Give each model a short try. If none answers, wait for the first that may come back."""
        if len(self.all) == 1:
            return await call_model(
                self.first, request, counted, self._caps[id(self.first)], self._secrets
            )
        now, failures = monotonic(), list[tuple[LLMClient, FatalLLMError]]()
        order = sorted(self.all, key=lambda each: self._skipped_until.get(id(each), 0) > now)
        for client in order:
            try:
                return await self._call(client, replace(request, has_fallback=True), counted)
            except FatalLLMError as error:
                failures.append((client, error))
                if self._skipped_until.get(id(client), 0) <= now:
                    why = describe(error, partial(redact, secrets=self._secrets))
                    report(Notice(f"{model_name(client)} is passed over for now: {why}"))
                self._skipped_until[id(client)] = monotonic() + REST_SECONDS
                report(TextDelta("", restart=True))
        for client, failure in failures:
            if isinstance(failure, OutageError):
                return await self._call(client, request, counted)
        raise failures[0][1]

    async def _call(
        self, client: LLMClient, request: LLMRequest, counted: CountedTokens | None
    ) -> LLMResponse:
        if counted and client is not self.first:
            counted = counted.by_others.setdefault(id(client), CountedTokens())
        token = STANDS_IN_FOR.set(self.first)
        try:
            response = await call_model(
                client, request, counted, self._caps[id(client)], self._secrets
            )
        finally:
            STANDS_IN_FOR.reset(token)
        self._skipped_until.pop(id(client), None)
        return response


async def call_model(
    client: LLMClient,
    request: LLMRequest,
    counted: CountedTokens | None = None,
    learnt: OutputCap | None = None,
    secrets: Collection[str] = (),
) -> LLMResponse:
    """Make the call within the run's budget, or raise `BudgetExhausted`.

    A conversation that only grows passes the same `counted` each time, to reserve less. A cap that
    the agent did not ask for is raised if it cuts the reply, and lowered if it is refused.
    `secrets` are masked in the text that is streamed.
    """
    if (call := CURRENT.get()) is None:
        return _checked(await intercepted(client, request, client.complete))
    sender = _Sender(call, client, request, counted, secrets)
    if request.max_output_tokens:
        return await sender.send(request.max_output_tokens)
    learnt = learnt or OutputCap()
    cap, highest = learnt.tokens or _usual_cap(call, client), learnt.highest
    cut: LLMResponse | None = None
    cut_at, crowded = 0, False
    while True:
        try:
            response = await sender.send(cap, cut_at)
        except (BadRequestError, ContextOverflowError) as error:
            if not (cap and re.search(rf"max_\w*tokens|\b{cap}\b|Requested \d", str(error))):
                raise
            cap = highest = cap // 2
            crowded |= isinstance(error, ContextOverflowError)
            if cap >= max(_LOWEST_OUTPUT_CAP, cut_at + 1):
                continue
            if cut is None:
                raise
            response = cut
        # The room that this prompt leaves says nothing of a later one, after a summary.
        if not crowded and response is not cut and (cut or highest < learnt.highest):
            learnt.tokens, learnt.highest = cap, highest
        if response.stop != "length" or not _is_cut_by(cap, response):
            return response
        if crowded:
            return replace(response, stop="overflow")
        if cap == highest:
            return response
        cut, cut_at, cap = response, cap or MESSAGES_CAP, highest
        if call.streams:
            call.report(TextDelta("", restart=True))


def _usual_cap(call: ActiveCall, client: LLMClient) -> int | None:
    if not call.ledger:
        return None
    ample = Amount(_AMPLE_OUTPUT_CAP, _cost(client, 0, _AMPLE_OUTPUT_CAP) or 0, 0) * _AMPLE_REPLIES
    return _AMPLE_OUTPUT_CAP if call.ledger.room.covers(ample) else DEFAULT_OUTPUT_CAP


def _is_cut_by(cap: int | None, response: LLMResponse) -> bool:
    """Tell our cap, or the one that Messages always gets, from the model's own limit."""
    if response.usage is None:
        return cap is not None
    written = response.usage.output_tokens
    return written > cap * 0.9 if cap else written == MESSAGES_CAP


class _Sender:
    """Sends one request. Each try that may be billed is reserved and settled by itself."""

    def __init__(
        self,
        call: ActiveCall,
        client: LLMClient,
        request: LLMRequest,
        counted: CountedTokens | None,
        secrets: Collection[str],
    ) -> None:
        self._call = call
        self._client = client
        self._request = request
        self._counted = counted
        self._complete: Complete = client.complete
        if not isinstance(client, HTTPModelClient):
            self._complete = partial(_call_users_client, client)
        if call.streams and secrets:
            self._complete = partial(_masking_stream, self._complete, secrets)
        # Of the try that is under way.
        self._cap: int | None = None
        self._input = 0
        self._open = self._lowered = False
        self._reservation: Reservation | None = None

    async def send(self, cap: int | None, cut_at: int = 0) -> LLMResponse:
        """Reserve, call and settle. `cut_at` is a cap that is known to be too low."""
        request, counted = self._request, self._counted or CountedTokens()
        for interceptor in INTERCEPTORS.get():
            await interceptor.model_due(self._client, replace(request, max_output_tokens=cap))
        self._cap, self._input = cap, _most_input(request, counted) if self._call.ledger else 0
        if searches := request.max_searches:
            # After each search the provider reads the whole again, with the results so far.
            self._input = (searches + 1) * (self._input + searches * _TOKENS_A_SEARCH // 2)
        if (cap := await self._reserve()) is not None and cap <= cut_at:
            self._settle(None, billed=False)
            raise BudgetExhausted(_TOO_FEW_TOKENS)
        try:
            sent = replace(
                request, max_output_tokens=cap, on_text=self._stream, on_restart=self._restart
            )
            response = _checked(await intercepted(self._client, sent, self._complete))
        except BaseException as error:
            self._settle(None, billed=may_be_billed(error))
            raise
        self._settle(response.usage)
        if response.usage:
            counted.messages, counted.tokens = len(request.messages), response.usage.total_tokens
        if response.stop == "length" and self._lowered:
            raise BudgetExhausted(_TOO_FEW_TOKENS)
        return response

    async def _reserve(self) -> int | None:
        """Wait for room, and return the output cap."""
        if ledger := self._call.ledger:
            if ledger.caps_cost and _cost(self._client, 0, 0) is None:
                raise FatalError("the budget caps cost, but this model's price is unknown")
            cap = self._cap or DEFAULT_OUTPUT_CAP
            with clock_stopped():
                self._reservation = await reserve(ledger, self._most, cap, self._call.kept)
            self._lowered = self._reservation.cap < cap
        self._open = True
        return self._reservation.cap if self._reservation else self._cap

    def _settle(self, usage: Usage | None, *, billed: bool = True) -> None:
        """Settle the try. One that nobody counted keeps all that it reserved."""
        held, was_open = self._reservation, self._open
        self._reservation, self._open = None, False
        if usage:
            # A user's client may count only tokens, and `Usage` takes the rest for 0.
            if usage.total_tokens and not usage.calls:
                usage = replace(usage, calls=1)
            unpriced = None
            if held and held.amount.usd and usage.total_tokens and not usage.cost_usd:
                unpriced = Usage(
                    cost_usd=_cost(self._client, usage.input_tokens, usage.output_tokens)
                )
            self._call.report(UsageReported(usage, unpriced))
        elif billed and was_open:
            uncounted = Usage(calls=1, cost_usd=None if _cost(self._client, 0, 0) is None else 0.0)
            forfeited = Usage(self._input, held.cap, cost_usd=held.amount.usd) if held else None
            self._call.report(UsageReported(uncounted, forfeited))
        if held:
            held.release()

    async def _restart(self) -> int | None:
        self._settle(None)
        self._call.report(TextDelta("", restart=True))
        return await self._reserve()

    def _stream(self, text: str) -> None:
        if self._call.streams:
            self._call.report(TextDelta(clean(text)))

    def _most(self, cap: int) -> Amount:
        cost = _cost(self._client, self._input, cap, self._request.max_searches)
        return Amount(self._input + cap, cost or 0, 1)


async def _masking_stream(
    complete: Complete, secrets: Collection[str], request: LLMRequest
) -> LLMResponse:
    """Hold back each piece of text until it is known not to begin a secret."""
    show, restart, held = request.on_text, request.on_restart, ""
    assert show is not None
    assert restart is not None

    def on_text(piece: str) -> None:
        nonlocal held
        safe, held = split_unsettled(redact(held + piece, secrets), secrets)
        if safe:
            show(safe)

    async def on_restart() -> int | None:
        nonlocal held
        held = ""
        return await restart()

    reply = await complete(replace(request, on_text=on_text, on_restart=on_restart))
    if held:
        show(held)
    return reply


async def _call_users_client(client: LLMClient, request: LLMRequest) -> LLMResponse:
    """Call a user's client, which may have paid for other requests before one of ours failed."""
    try:
        return await client.complete(request)
    except BaseException as error:
        mark_billed(error, True)
        raise


def _checked(response: LLMResponse) -> LLMResponse:
    """Refuse what could be neither added up nor read back from a journal."""
    if not isinstance(response, LLMResponse) or not isinstance(response.message, Message):
        raise FatalError('the model client must return LLMResponse(Message("assistant", text))')
    if (usage := response.usage) is None:
        return response
    counts = (usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.calls)
    if not all(isinstance(count, int) for count in counts):
        raise FatalError(f"the model client must count in whole numbers, and returned {usage}")
    return response


def _cost(
    client: LLMClient, input_tokens: int, output_tokens: int, searches: int = 0
) -> float | None:
    if searches and isinstance(client, HTTPModelClient):
        return client.max_cost(input_tokens, output_tokens, searches)
    max_cost = getattr(client, "max_cost", None)
    cost: float | None = max_cost(input_tokens, output_tokens) if max_cost else None
    return cost


def _most_input(request: LLMRequest, counted: CountedTokens) -> int:
    """Take what no provider has counted at one token a byte, which no tokenizer exceeds."""
    new = request.messages[counted.messages :]
    # Reasoning that is sent back is input too. That of the counted reply was counted as its output.
    thoughts = [str(message.raw) for message in new[bool(counted.messages) :] if message.raw]
    turns = sum(map(_size, new)) + sum(map(_bytes, thoughts))
    if counted.messages:
        return counted.tokens + turns + _AROUND_A_REQUEST
    declared = [[tool.name, tool.description, tool.parameters] for tool in request.tools]
    shapes = json.dumps([declared, request.output_schema])
    around = _AROUND_A_REQUEST + (_AROUND_TOOLS if declared or request.max_searches else 0)
    return turns + _bytes(request.system) + len(shapes) + around


def _size(message: Message) -> int:
    calls = [f"{call.id}{call.name}{call.arguments}" for call in message.tool_calls]
    texts = [message.text + (message.tool_call_id or ""), *calls]
    files = sum(max_tokens(each) + _AROUND_A_TURN for each in message.attachments)
    return sum(_bytes(text) + _AROUND_A_TURN for text in texts) + files


def _bytes(text: str) -> int:
    return len(text.encode(errors="replace"))
