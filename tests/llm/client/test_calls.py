"""A call, its retries and its errors, alike in all three wire formats."""

import dataclasses
import json
import logging
import traceback
from itertools import repeat

import pytest

from teamrunner.core.errors import FatalError, LLMError
from teamrunner.core.usage import Usage
from teamrunner.llm.protocol import (
    BadRequestError,
    ContextOverflowError,
    FatalLLMError,
    Message,
    RefusalError,
)
from tests.support.model_calls import KEY, VERDICT, WEATHER, ask, client_for
from tests.support.model_server import Failure, ModelServer, Raw, Reply
from tests.support.model_streams import STREAMS

pytestmark = pytest.mark.anyio

CALLS = [("get_weather", {"city": "Zürich"}), ("get_weather", {"city": "東京"})]


@pytest.fixture
def anyio_backend(wire):
    """A wire format does no I/O, so one back end for each covers both."""
    return "trio" if wire == "responses" else "asyncio"


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("teamrunner.llm.client.backoff", lambda failures: 0)


async def call(wire, answer, request=None, split=None, **options):
    """Return one call's response or error, and the requests that it made."""
    with ModelServer(answer, split=split) as server:
        try:
            outcome = await client_for(server, wire, **options).complete(request or ask())
        except LLMError as error:
            outcome = error
        await server.until(lambda: server.open_connections == 0)
    return outcome, server.requests


@pytest.mark.parametrize("split", [None, pytest.param(1, marks=pytest.mark.slow), 7])
async def test_text_calls_and_usage_arrive_whole_however_the_stream_is_split(wire, split):
    deltas, pieces = ["one\u2028", "two\u0085 ", "🙂\r\n\n", "data: [DONE]"], []
    counts = {"input_tokens": 1000, "cached_tokens": 600, "cache_write_tokens": 100}
    reply = Reply(deltas, CALLS, "hmm", output_tokens=50, **counts)
    response, _ = await call(wire, reply, ask(on_text=pieces.append), split)
    assert (pieces, response.message.text, response.stop) == (deltas, "".join(deltas), "end")
    assert [(c.name, json.loads(c.arguments)) for c in response.message.tool_calls] == CALLS
    cost = (300 * 2 + 600 * 0.2 + 100 * 2.5 + 50 * 10) / 1e6
    assert response.usage == Usage(1000, 50, 600, 1, pytest.approx(cost))


async def test_a_request_holds_what_was_asked_for_and_no_temperature(wire):
    request = ask("a", Message("assistant", "b"), "c\ud800", system="s", max_output_tokens=99)
    _, [sent] = await call(wire, "ok", request)
    assert sent.turns == [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c?")]
    assert (sent.cap, sent.body["model"], sent.body["stream"]) == (99, "mock", True)
    assert "temperature" not in sent.body
    assert KEY in sent.headers.get("authorization", "") + sent.headers.get("x-api-key", "")


async def test_reasoning_goes_back_after_a_journal_and_only_to_its_author(wire):
    first, _ = await call(wire, Reply("so", CALLS, reasoning="sealed thought"))
    turn = dataclasses.replace(first.message, raw=json.loads(json.dumps(first.message.raw)))
    results = [Message("tool", f"r{n}", tool_call_id=c.id) for n, c in enumerate(turn.tool_calls)]
    _, [sent] = await call(wire, "ok", ask("hi", turn, *results, tools=[WEATHER]))
    assert sent.tool_results == ["r0", "r1"]
    assert json.dumps(sent.body).count("sealed thought") == 1
    assert all(json.dumps(sent.body).count(f'"{c.id}"') == 2 for c in turn.tool_calls)

    other = "chat" if wire == "messages" else "messages"
    _, [sent] = await call(other, "ok", ask("hi", turn, *results, tools=[WEATHER]))
    assert "sealed thought" not in json.dumps(sent.body)
    assert ("assistant", "so") in sent.turns


@pytest.mark.parametrize("reasoning", [None, "hmm"])
async def test_broken_arguments_reach_the_caller_but_never_go_back(wire, reasoning):
    first, _ = await call(wire, Reply("", [("get_weather", '{"city": oops')], reasoning))
    [made] = first.message.tool_calls
    assert made.arguments == '{"city": oops'
    result = Message("tool", "not JSON", tool_call_id=made.id, is_error=True)
    _, [sent] = await call(wire, "ok", ask("hi", first.message, result))
    assert "oops" not in json.dumps(sent.body)


@pytest.mark.parametrize(
    ("sent", "stop"), [("length", "length"), ("refusal", "refusal"), ("novel", "other")]
)
async def test_a_turn_that_is_not_whole_has_its_usage_and_no_calls(wire, sent, stop):
    response, _ = await call(wire, Reply("part", CALLS, stop=sent))
    assert (response.stop, response.message.text, response.message.tool_calls) == (stop, "part", ())
    assert response.usage.total_tokens == 15


@pytest.mark.parametrize(
    "counts",
    [{"usage": False}, {"output_tokens": -1}, {"input_tokens": 0}, {"output_tokens": 10**400}],
)
async def test_missing_or_impossible_usage_is_none(wire, counts):
    response, _ = await call(wire, Reply("ok", **counts))
    assert (response.message.text, response.usage) == ("ok", None)


async def test_a_turn_that_may_call_tools_carries_no_schema(wire):
    _, [open_turn] = await call(wire, "ok", ask(tools=[WEATHER], output_schema=VERDICT))
    last = ask(tools=[WEATHER], output_schema=VERDICT, allow_tool_calls=False)
    _, [last_turn] = await call(wire, "ok", last)
    assert (open_turn.schema, open_turn.tools) == (None, ["get_weather"])
    assert list(last_turn.schema["properties"]) == ["feedback", "ok"]
    assert last_turn.tools == ["get_weather"]
    assert last_turn.body["tool_choice"] in ("none", {"type": "none"})


@pytest.mark.parametrize(
    ("fault", "billed"),
    [
        *((Failure(status), False) for status in (408, 409, 429, 500, 503, 529)),
        (Failure(400, headers={"x-should-retry": "true"}), False),
        (Failure(500, "could not parse: authentication_error insufficient_quota"), False),
        (Raw(b"<html>Bad gateway</html>", 502), False),
        (Raw(status=None), True),
        (Raw(b""), True),
        (Reply("void", cut=True), True),
        (Reply("void", error=Failure(type="overloaded_error")), True),
        (Raw(b'{"error": {"code": 502}}', headers={"content-type": "application/json"}), False),
        (Reply(error=Failure(type="rate_limit_error")), False),
    ],
)
async def test_a_transient_fault_is_retried_and_a_billed_one_restarts(wire, fault, billed):
    pieces = []

    async def restart():
        pieces.clear()
        return 50

    request = ask(max_output_tokens=100, on_text=pieces.append, on_restart=restart)
    response, sent = await call(wire, [fault, "ok"], request)
    assert (response.message.text, pieces) == ("ok", ["ok"])
    assert [each.cap for each in sent] == [100, 50 if billed else 100]


async def test_a_stream_that_ends_cleanly_before_its_last_event_is_not_a_reply(wire):
    content, _, _ = STREAMS[wire](Reply("APPROVED"), 1)
    error, sent = await call(wire, Raw(content), max_retries=2)
    assert len(sent) == 3
    assert "failed after 3 tries: the reply was cut off" in str(error)


def body(status, data):
    return Raw(json.dumps(data).encode(), status, {"content-type": "application/json"})


MONTHLY_CAP = {
    "type": "rate_limit_error",
    "details": {"error_code": "enforced_spend_limit_reached"},
}


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (Failure(401), FatalLLMError, "_API_KEY"),
        (Failure(403), FatalLLMError, "refused access"),
        (body(400, [{"error": {"message": "API key not valid."}}]), FatalLLMError, "the key"),
        (Failure(402), FatalLLMError, "credit"),
        (Failure(429, type="insufficient_quota"), FatalLLMError, "credit"),
        (body(429, {"error": {"code": "project_spend_limit_exceeded"}}), FatalLLMError, "credit"),
        (body(429, {"error": MONTHLY_CAP}), FatalLLMError, "credit"),
        (Failure(400, "Your credit balance is too low"), FatalLLMError, "credit"),
        (Reply(error=Failure(type="insufficient_quota")), FatalLLMError, "credit"),
        (Failure(429, retry_after=7200), FatalLLMError, "7,200 seconds"),
        (Failure(404), FatalLLMError, "not found at http://127.0.0.1"),
        (Raw(b"<html>", headers={"content-type": "text/html"}), FatalLLMError, "base URL"),
        (Failure(400, "prompt is too long: 300000 tokens"), ContextOverflowError, "300000"),
        (Failure(500, type="exceed_context_size_error"), ContextOverflowError, "too long"),
        (Reply(error=Failure(type="context_length_exceeded")), ContextOverflowError, "too long"),
        (Failure(413), ContextOverflowError, "too long"),
        (Failure(400, "no good"), BadRequestError, "HTTP 400: no good"),
        (Failure(403, "This model requires moderation"), RefusalError, "moderation"),
        (Failure(500, headers={"x-should-retry": "false"}), LLMError, "HTTP 500"),
        (Raw(status=307, headers={"location": "/elsewhere"}), LLMError, "redirect"),
        (Raw(repeat(b"x" * 9999), 400), BadRequestError, "xxx..."),
    ],
)
async def test_a_permanent_fault_is_named_and_not_retried(wire, fault, kind, words):
    error, sent = await call(wire, fault)
    assert (type(error), len(sent)) == (kind, 1)
    assert isinstance(error, FatalError) == (kind is FatalLLMError)
    assert words in str(error)
    assert len(str(error)) < 1000


@pytest.mark.parametrize(
    "fault",
    [
        Failure(401, f"bad key {KEY}"),
        Failure(500, "x" * 580 + KEY),
        Raw(f"\x1b[2J{KEY}".encode(), 502),
        Reply(error=Failure(message=KEY)),
        Raw(headers={f"bad header {KEY}": ""}),
    ],
)
async def test_a_key_that_the_server_echoes_shows_nowhere(wire, fault, caplog):
    with caplog.at_level(logging.INFO, "teamrunner"):
        error, sent = await call(wire, fault, max_retries=1)
    shown = "".join(traceback.format_exception(error)) + caplog.text
    assert "[key]" in str(error)
    assert KEY[:8] not in shown
    assert "\x1b" not in shown
    assert error.__context__ is None
    assert ("retried" in caplog.text) == (len(sent) == 2)


async def test_a_refused_optional_parameter_is_dropped_and_remembered(wire):
    def answer(request):
        refused = "temperature" in request.body
        return Failure(400, "'temperature' is not supported") if refused else "ok"

    with ModelServer(answer) as server:
        client = client_for(server, wire, max_retries=0)
        for _ in range(2):
            assert (await client.complete(ask(temperature=0.4))).message.text == "ok"
    assert [sent.body.get("temperature") for sent in server.requests] == [0.4, None, None]


async def test_a_parameter_is_sent_again_if_dropping_it_did_not_help(wire):
    with ModelServer([*[Failure(400, "bad prompt: the temperature is")] * 2, "ok"]) as server:
        client = client_for(server, wire)
        with pytest.raises(LLMError, match="bad prompt"):
            await client.complete(ask(temperature=0))
        await client.complete(ask(temperature=0))
    assert [sent.body.get("temperature") for sent in server.requests] == [0, None, 0]


async def test_the_output_cap_is_never_dropped(wire):
    refusal = Failure(400, "unsupported: max_tokens, max_completion_tokens, max_output_tokens")
    error, sent = await call(wire, refusal, ask(max_output_tokens=64))
    assert isinstance(error, LLMError)
    assert {each.cap for each in sent} == {64}


async def test_a_refused_schema_falls_back_to_plainer_json_for_that_schema_alone(wire):
    def answer(request):
        refused = request.schema and "feedback" in request.schema["properties"]
        return Failure(400, "Invalid schema") if refused else "{}"

    with ModelServer(answer) as server:
        client = client_for(server, wire)
        for schema in (VERDICT, VERDICT, WEATHER.parameters):
            await client.complete(ask(output_schema=schema))
    assert [bool(sent.schema) for sent in server.requests] == [True, False, False, True]
    plain = server.requests[1]
    has_json_mode = wire != "messages"
    assert ("json_object" in json.dumps(plain.body)) == has_json_mode
    assert ("JSON" in plain.prompt) == has_json_mode


def endless_text(wire, text):
    events = STREAMS[wire](Reply(text), 1)[0].split(b"\n\n")
    return Raw(repeat(next(event for event in events if text.encode() in event) + b"\n\n"))


@pytest.mark.slow
async def test_an_endless_reply_is_refused_at_the_limit(wire):
    error, sent = await call(wire, endless_text(wire, "z" * 500_000))
    assert "over 16,000,000 characters" in str(error)
    assert len(sent) == 1


@pytest.mark.parametrize(
    ("piece", "words"),
    [(b"x" * 999, "event"), (b"data: x\n" * 999, "event"), (b": idle\n\n" * 999, "stream")],
)
async def test_an_endless_event_or_stream_is_refused(wire, piece, words, monkeypatch):
    monkeypatch.setattr("teamrunner.llm.wire.sse.MAX_EVENT_BYTES", 10_000)
    monkeypatch.setattr("teamrunner.llm.client.MAX_STREAM_BYTES", 100_000)
    error, _ = await call(wire, Raw(repeat(piece)))
    assert words in str(error)
    assert "0,000 bytes" in str(error)


@pytest.mark.parametrize("depth", [65, 500, 100_000])
async def test_a_deep_event_is_refused(wire, depth):
    deep = b'data: {"a":' + b"[" * depth + b"]" * depth + b"}\n\n"
    error, _ = await call(wire, Raw(deep), max_retries=0)
    assert "malformed" in str(error)


async def test_a_whole_reply_is_kept_though_the_body_never_ends(wire, monkeypatch):
    monkeypatch.setattr("teamrunner.llm.client._LINGER_SECONDS", 0.02)
    content, _, end = STREAMS[wire](Reply("ok"), 1)
    for lingering in (Raw([content + end, 3600.0]), Raw(content + end, cut=True)):
        response, sent = await call(wire, lingering)
        assert (response.message.text, response.usage.total_tokens, len(sent)) == ("ok", 15, 1)


async def test_an_error_in_the_callers_callback_reaches_the_caller(wire):
    def refuse(text):
        raise KeyError(text)

    with ModelServer(Reply("mine", stall=True)) as server:
        with pytest.raises(KeyError, match="mine"):
            await client_for(server, wire).complete(ask(on_text=refuse))
        await server.until(lambda: server.open_connections == 0)
