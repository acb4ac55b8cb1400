"""What real providers send, in each wire format, streamed and whole."""

import json

import httpx
import pytest

from teamrunner import Agent, Budget
from teamrunner.core.errors import LLMError
from teamrunner.llm.client import llm_client
from teamrunner.llm.protocol import (
    BadRequestError,
    ContextOverflowError,
    FatalLLMError,
    RefusalError,
)
from teamrunner.llm.wire.errors import read_error
from tests.support.agent_runs import agent_for, calling, run_tasks, runner_for
from tests.support.model_calls import KEY, PRICE, WEATHER, Recorder, ask, client_for
from tests.support.model_server import Failure, ModelServer, Raw, Reply
from tests.support.model_streams import sse

pytestmark = pytest.mark.anyio

JSON = {"content-type": "application/json"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=[False, True], ids=["streamed", "whole"])
def whole(request):
    return request.param


@pytest.fixture(scope="module")
def running():
    with ModelServer() as server:
        yield server


@pytest.fixture
def call(running, monkeypatch):
    """Return one call's response or error, and how many requests it made."""
    monkeypatch.setattr("teamrunner.llm.client.backoff", lambda failures: 0)

    async def call(wire, answer, request=None):
        running.answer, running.requests = answer, []
        try:
            outcome = await client_for(running, wire).complete(request or ask())
        except LLMError as error:
            outcome = error
        return outcome, len(running.requests)

    return call


def delivered(failure):
    """The error as an HTTP status, inside a 200 stream, and inside a whole 200."""
    return failure, Reply(error=failure), Reply(error=failure, whole=True)


async def test_content_in_parts_is_the_text_without_the_reasoning(call, whole):
    pieces, reply = [], Reply(["one ", "two"], reasoning="hmm", parts=True, whole=whole)
    response, sent = await call("chat", reply, ask(on_text=pieces.append))
    assert (response.message.text, "".join(pieces), sent) == ("one two", "one two", 1)


@pytest.mark.parametrize(
    ("wire", "body"),
    [
        ("chat", {"content": ["a", {"type": "reference", "reference_ids": [1]}, {"text": "b"}]}),
        ("responses", {"type": "message", "content": "ab"}),
        ("messages", {"type": "message", "content": "ab", "stop_reason": "end_turn"}),
    ],
)
async def test_content_is_read_as_text_or_parts_in_any_format(call, wire, body):
    if wire == "chat":
        body = {"choices": [{"message": body, "finish_reason": "stop"}]}
    elif wire == "responses":
        body = {"object": "response", "status": "completed", "output": [body]}
    response, _ = await call(wire, Raw(json.dumps(body).encode(), headers=JSON))
    assert response.message.text == "ab"


async def test_an_answer_that_looks_like_parts_stays_as_it_is(call, wire, whole):
    text = '[{"type": "text", "text": "a"}]'
    assert (await call(wire, Reply(text, whole=whole)))[0].message.text == text


STOPS = {
    "end": ["eos", "eos_token", "STOP", "end_turn", "stop_sequence", "COMPLETE"],
    "length": ["MAX_TOKENS", "max_length"],
    "overflow": ["model_context_window_exceeded", "model_length"],
    "refusal": ["SAFETY", "sensitive", "content_filter: RECITATION", "guardrail_intervened"],
    "bad_tool_call": ["function_call_filter: MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL"],
    "paused": ["pause_turn"],
    "other": ["incomplete", "stopped_early", "reasoning_deadline_exceeded"],
}


@pytest.mark.slow
@pytest.mark.parametrize("stop", STOPS)
async def test_a_stop_reason_is_read_in_any_engines_words(call, wire, whole, stop):
    # A response that says it is incomplete is so, whatever reason it gives.
    expected = "other" if (wire, stop) == ("responses", "end") else stop
    for word in STOPS[stop]:
        response, _ = await call(wire, Reply("text", stop=word, whole=whole))
        assert (response.stop, response.usage.total_tokens) == (expected, 15), word


async def test_a_reply_that_the_server_gave_up_is_asked_for_again(call):
    for word in ("insufficient_system_resource", "network_error", "abort"):
        response, _ = await call("chat", [Reply("par", stop=word), "whole"])
        assert response.message.text == "whole"


OVERFLOWS = [
    "prompt token count of 9000 exceeds the limit of 8192",
    "The input token count (9000) exceeds the maximum number of tokens allowed (8192).",
    "This model's maximum prompt length is 8192 but the request contains 9000 tokens.",
    "Please reduce the length of the messages or completion.",
    "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
    "Input length 9000 exceeds the maximum allowed input length of 8192 tokens.",
    "The number of tokens to keep from the initial prompt is greater than the context length",
    "invalid params, context window exceeds limit",
    "Your request exceeded model token limit: 8192 (requested: 9000)",
    "Prompt has 9000 tokens, but the configured context size is 8192 tokens",
    "Prompt exceeds max length",
    "Range of input length should be [1, 8192]",
    "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8192.",
    "This conversation has too many tokens for the model.",
]
NOT_OVERFLOWS = [
    "max_tokens is too large: 99999. This model supports at most 16384 completion tokens.",
    "max_tokens: 99999 > 64000, which is the maximum allowed number of output tokens",
    "Invalid 'input[3].call_id': string too long. Expected a string with maximum length 64.",
    "Invalid 'tools': array too long. Expected an array with maximum length 128.",
    "messages.1.content.0: Invalid `signature` in `thinking` block",
    "Invalid schema for function 'a': In context=('properties', 'limit'), 'if' is not permitted.",
    "tools.0.name: Input should have a maximum length of 64",
    "Input validation error: `max_new_tokens` must be <= 4096",
]


@pytest.mark.parametrize("words", OVERFLOWS + NOT_OVERFLOWS)
@pytest.mark.slow
async def test_an_overflow_is_known_in_any_wording(call, wire, words):
    for answer in delivered(Failure(400, words, "invalid_request_error")):
        error, _ = await call(wire, answer)
        assert type(error) is (ContextOverflowError if words in OVERFLOWS else BadRequestError)


async def test_a_gateways_wrapped_error_is_read_and_shown(call):
    raw = {"metadata": {"raw": json.dumps({"message": OVERFLOWS[0]})}}
    error, _ = await call("chat", Failure(400, "Provider returned error", more=raw))
    assert (type(error), "8192" in str(error)) == (ContextOverflowError, True)


async def test_a_rate_limit_or_a_deadline_that_speaks_of_context_is_no_overflow(call):
    for failure in (
        Failure(429, "Too many input tokens"),
        Failure(504, "context deadline exceeded"),
    ):
        assert (await call("chat", [failure, "ok"]))[0].message.text == "ok"


@pytest.mark.parametrize(("words", "kind"), [(200_000, ContextOverflowError), (9, BadRequestError)])
async def test_a_bare_400_is_an_overflow_if_the_request_is_larger_than_the_window(words, kind):
    transport = httpx.MockTransport(lambda request: httpx.Response(400))
    with pytest.raises(kind):
        await llm_client("openai/gpt-4o", api_key=KEY, transport=transport).complete(
            ask("word " * words)
        )


@pytest.mark.parametrize(
    ("failure", "written"),
    [
        (Failure(400, code="tool_use_failed", type="tool_use_failed"), ""),
        (Failure(400, more={"code": "tool_use_failed", "failed_generation": "<f>"}), "<f>"),
        (Failure(500, "error parsing tool call: raw='{'"), ""),
    ],
)
async def test_a_tool_call_that_the_server_cannot_read_is_a_broken_turn(
    call, wire, failure, written
):
    for answer in delivered(failure):
        response, sent = await call(wire, answer, ask(tools=[WEATHER]))
        assert (response.stop, response.message.text, sent) == ("bad_tool_call", written, 1)


async def test_a_gateways_error_for_a_malformed_call_is_a_broken_turn(call):
    ending = {"finish_reason": "error", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}
    assert (await call("chat", Raw(sse({"choices": [ending]}))))[0].stop == "bad_tool_call"


async def test_a_refusal_comes_with_its_reason(call, wire, whole):
    response, _ = await call(wire, Reply(refusal="Not that.", whole=whole))
    assert (response.stop, response.message.text) == ("refusal", "Not that.")
    response, _ = await call(wire, Reply(stop="refusal", whole=whole))
    assert (response.stop, "the reason" in response.message.text) == ("refusal", True)


@pytest.mark.parametrize(
    "failure",
    [
        Failure(400, "The prompt was filtered.", more={"code": "content_filter"}),
        Failure(400, "Flagged as violating our usage policy.", "invalid_prompt"),
        Failure(400, "Output blocked by content filtering policy", "invalid_request_error"),
    ],
)
async def test_a_filters_error_is_a_refusal_and_is_sent_once(call, wire, failure):
    for answer in delivered(failure):
        error, sent = await call(wire, answer)
        assert (type(error), failure.message in str(error), sent) == (RefusalError, True, 1)


async def test_a_rate_limit_inside_a_200_takes_nothing_from_the_budget(wire, whole):
    limited = Failure(message="Please try again in 1ms.", type="rate_limit_error")
    with ModelServer([*[Reply(error=limited, whole=whole)] * 3, "done"]) as server:
        runner = runner_for(Agent(client_for(server, wire)))
        result, _ = await run_tasks(runner, budget=Budget(max_cost_usd=0.1, max_calls=1))
    assert (result.stop_reason, result.usage.calls) == ("done", 1)


async def test_an_error_after_reasoning_that_was_not_shown_may_be_billed(call):
    restarts = []

    async def restart():
        restarts.append(None)

    begun = {"type": "response.output_item.added", "item": {"type": "reasoning"}}
    failed = {"type": "response.failed", "response": {"error": {"code": "server_error"}}}
    await call("responses", [Raw(sse(begun, failed)), "ok"], ask(on_restart=restart))
    assert len(restarts) == 1


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ({"type": "too_many_requests", "code": "too_many_requests"}, "RATE_LIMITED"),
        ({"code": "429", "message": "Slow down."}, "RATE_LIMITED"),
        ({"type": "tokens", "status_code": 429}, "RATE_LIMITED"),
        ({"status": "RESOURCE_EXHAUSTED"}, "RATE_LIMITED"),
        ({"code": "server_is_overloaded"}, "RATE_LIMITED"),
        ({"status": "UNAVAILABLE"}, "UNAVAILABLE"),
        ({"code": "server_error"}, "TRANSIENT"),
    ],
)
def test_an_error_inside_a_200_is_read_as_its_status_would_be(error, kind):
    assert read_error({"error": error}).kind.name == kind


async def test_groqs_own_field_for_usage_and_errors_is_read(call):
    text = {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}
    counted = {"x_groq": {"usage": {"prompt_tokens": 7, "completion_tokens": 2}}}
    cut = Raw(sse({**text, "x_groq": {"error": "over_capacity"}}))
    response, sent = await call("chat", [cut, Raw(sse({**text, **counted}))])
    assert (response.usage.total_tokens, sent) == (9, 2)


async def test_a_402_is_retried_only_if_other_requests_hold_the_credit(call, wire):
    held = {"code": 402, "metadata": {"reason": "in_flight_budget_exhausted"}}
    for answer in (*delivered(Failure(402, more=held)), Failure(402, retry_after=0.001)):
        assert (await call(wire, [answer, "ok"]))[0].message.text == "ok"
    error, sent = await call(wire, Failure(402, "Insufficient credits"))
    assert (type(error), sent) == (FatalLLMError, 1)


RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "45s"}


@pytest.mark.parametrize(
    ("body", "headers", "seconds"),
    [
        ([{"error": {"code": 429, "message": "Over quota.", "details": [RETRY_INFO]}}], {}, 45),
        ({"error": {"message": "Please retry in 12.5s."}}, {}, 12.5),
        ({"error": {"code": "429", "message": "Please retry after 33 seconds."}}, {}, 33),
        ({"statusCode": 429, "message": "Try again in 2 minutes."}, {}, 120),
        ({"error": {"message": "Please try again in 1m2.5s. Need more?"}}, {}, 62.5),
        ({"error": {"message": "Please try again in 250ms."}}, {}, 0.25),
        ({"error": {"metadata": {"headers": {"Retry-After": "120"}}}}, {}, 120),
        ({}, {"x-ms-retry-after-ms": "1500"}, 1.5),
        ({"error": {"message": "Please retry in 9s."}}, {"retry-after": "3"}, 3),
        ({"error": {"message": "The limit is 45 in 60 seconds. Try again later."}}, {}, None),
    ],
)
def test_a_delay_is_read_wherever_the_provider_puts_it(body, headers, seconds):
    assert read_error(body, 429, headers).retry_after == seconds


async def test_a_delay_of_hours_in_the_body_is_a_quota(call, wire):
    error, sent = await call(wire, Failure(429, "Please try again in 2h3m4s.", retry_after=None))
    assert (type(error), "7,384 seconds" in str(error), sent) == (FatalLLMError, True, 1)


NEEDS_RESPONSES = [
    Failure(400, "Function tools with reasoning_effort are not supported. Use /v1/responses."),
    Failure(404, "This model is only supported in v1/responses and not in v1/chat/completions."),
]


def lookup(word: str) -> str:
    """Look a word up."""
    return f"{word} found"


@pytest.mark.parametrize("failure", NEEDS_RESPONSES)
async def test_an_agent_switches_to_responses_when_a_gateway_asks_for_that(failure):
    answer = calling(("lookup", {"word": "a"}))
    with ModelServer(lambda sent: failure if sent.wire == "chat" else answer(sent)) as server:
        result, _ = await run_tasks(runner_for(agent_for(server, tools=[lookup], price=PRICE)))
    assert (result.output, result.rounds) == ("a found", 1)
    assert [sent.wire for sent in server.requests] == ["chat", "responses", "responses"]


async def test_a_gateway_without_responses_shows_both_errors():
    with ModelServer([NEEDS_RESPONSES[0], Failure(404, "no such path")]) as server:
        with pytest.raises(FatalLLMError, match=r"no such path.*reasoning_effort"):
            await client_for(server, None).complete(ask())
        assert len(server.requests) == 2


async def test_a_format_that_the_user_chose_is_kept(call):
    error, sent = await call("chat", NEEDS_RESPONSES[0])
    assert (type(error), sent) == (BadRequestError, 1)


@pytest.mark.parametrize(
    ("model", "counted", "stop"),
    [("ollama/m", 2_050, "overflow"), ("ollama/m", 5_030, "end"), ("openai/m", 2_050, "end")],
)
async def test_a_prompt_that_ollama_cut_in_silence_is_an_overflow(model, counted, stop):
    transport = Recorder(Reply("ok", input_tokens=counted))
    client = llm_client(model, api_key=KEY, price=PRICE, transport=transport)
    assert (await client.complete(ask("word " * 5_000))).stop == stop
