"""The providers' own SDKs and our client read the same bytes alike."""

import json
from dataclasses import replace

import anyio
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from teamrunner.core.errors import LLMError
from tests.support.model_calls import KEY, ask, client_for
from tests.support.model_server import Failure, ModelServer, Reply

anthropic = pytest.importorskip("anthropic")

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "hi"}]
CALLS = [("get_weather", {"city": "Zürich"}), ("get_time", {})]
REPLIES = {
    "text": Reply(["one\u2028", "two 🙂\r\n", "data: x"]),
    "calls": Reply("So.", CALLS, reasoning="hmm"),
    "cached": Reply("ok", input_tokens=1_000, cached_tokens=600, cache_write_tokens=100),
    "cut off": Reply("par", stop="length"),
    "refused": Reply(refusal="No."),
    "filtered": Reply("par", stop="refusal"),
}
STOPS = {
    **dict.fromkeys(["stop", "tool_calls", "completed", "end_turn", "tool_use"], "end"),
    **dict.fromkeys(["length", "max_output_tokens", "max_tokens"], "length"),
    **dict.fromkeys(["content_filter", "refusal"], "refusal"),
}
# Their class for each status, and ours once the retries are over.
ERRORS = {
    400: ("BadRequestError", "BadRequestError"),
    401: ("AuthenticationError", "FatalLLMError"),
    403: ("PermissionDeniedError", "FatalLLMError"),
    404: ("NotFoundError", "FatalLLMError"),
    409: ("ConflictError", "LLMError"),
    422: ("UnprocessableEntityError", "BadRequestError"),
    429: ("RateLimitError", "OutageError"),
    500: ("InternalServerError", "LLMError"),
    502: ("InternalServerError", "OutageError"),
}


def chat(sdk, streamed):
    if streamed:
        state = ChatCompletionStreamState()
        for chunk in sdk.chat.completions.create(model="m", messages=HELLO, stream=True):
            state.handle_chunk(chunk)
        reply = state.current_completion_snapshot
    else:
        reply = sdk.chat.completions.create(model="m", messages=HELLO)
    [choice], usage = reply.choices, reply.usage
    said = choice.message
    return (
        said.refusal or said.content or "",
        [(c.id, c.function.name, json.loads(c.function.arguments)) for c in said.tool_calls or ()],
        (usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens),
        "refusal" if said.refusal else STOPS[choice.finish_reason],
    )


def responses(sdk, streamed):
    reply = sdk.responses.create(model="m", input="hi", stream=streamed)
    if streamed:
        last = list(reply)[-1]
        if last.type == "error":
            raise openai.OpenAIError(last.message)
        reply = last.response
    parts = [part for item in reply.output if item.type == "message" for part in item.content]
    refusal = "".join(part.refusal for part in parts if part.type == "refusal")
    calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
    reason = reply.incomplete_details.reason if reply.incomplete_details else reply.status
    return (
        refusal or reply.output_text,
        [(call.call_id, call.name, json.loads(call.arguments)) for call in calls],
        (usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens),
        "refusal" if refusal else STOPS[reason],
    )


def messages(sdk, streamed):
    request = {"model": "m", "messages": HELLO, "max_tokens": 100}
    if streamed:
        with sdk.messages.stream(**request) as stream:
            reply = stream.get_final_message()
    else:
        reply = sdk.messages.create(**request)
    text, usage = "".join(b.text for b in reply.content if b.type == "text"), reply.usage
    cached = usage.cache_read_input_tokens
    return (
        reply.stop_details.explanation if reply.stop_details else text,
        [
            (block.id, block.name, block.input)
            for block in reply.content
            if block.type == "tool_use"
        ],
        (
            usage.input_tokens + usage.cache_creation_input_tokens + cached,
            usage.output_tokens,
            cached,
        ),
        STOPS[reply.stop_reason],
    )


@pytest.fixture(scope="module")
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="module")
def sdks(server):
    options = {"api_key": KEY, "max_retries": 1}
    with (
        openai.OpenAI(base_url=server.url, **options) as one,
        anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), **options) as other,
    ):
        yield {"chat": (chat, one), "responses": (responses, one), "messages": (messages, other)}


@pytest.fixture
def both(server, sdks, wire):
    """Return what the SDK and our client made of an answer, each with its number of requests."""

    def ours():
        response = anyio.run(client_for(server, wire, max_retries=1).complete, ask())
        said, usage = response.message, response.usage
        calls = [(call.id, call.name, json.loads(call.arguments)) for call in said.tool_calls]
        counts = (usage.input_tokens, usage.output_tokens, usage.cached_tokens)
        return said.text, calls, counts, response.stop

    def outcome(read):
        server.requests = []
        try:
            return read(), len(server.requests)
        except (LLMError, openai.OpenAIError, anthropic.AnthropicError) as error:
            return error, len(server.requests)

    def both(answer, streamed):
        server.answer, (theirs, sdk) = answer, sdks[wire]
        return outcome(lambda: theirs(sdk, streamed)), outcome(ours)

    return both


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("name", REPLIES)
def test_text_calls_usage_and_the_stop_are_read_alike(both, name, streamed):
    theirs, ours = both(replace(REPLIES[name], whole=not streamed), streamed)
    assert ours == theirs


@pytest.mark.parametrize("status", ERRORS)
def test_the_same_statuses_are_retried_and_give_errors_of_a_kind(both, status):
    failure = Failure(status, "the reason", headers={"retry-after-ms": "1"})
    (theirs, their_tries), (ours, our_tries) = both(failure, streamed=True)
    assert (type(theirs).__name__, type(ours).__name__) == ERRORS[status]
    assert our_tries == their_tries
    assert "the reason" in str(theirs)
    assert "the reason" in str(ours)


def test_an_error_inside_a_stream_is_an_error_to_both(both):
    failure = Failure(message="the reason", type="invalid_request_error")
    for error, _ in both(Reply("part", error=failure), streamed=True):
        assert isinstance(error, Exception)
        assert "the reason" in str(error)


def test_the_same_headers_are_taken_from_the_environment(server, wire, monkeypatch):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, name.lower())
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, f"X-Team: {name}\nX-Place: a:b")
    server.answer, server.requests = "ok", []
    if wire == "messages":
        sdk = anthropic.Anthropic(base_url=server.url.removesuffix("/v1"))
    else:
        sdk = openai.OpenAI(base_url=server.url)
    with sdk:
        {"chat": chat, "responses": responses, "messages": messages}[wire](sdk, streamed=True)
    anyio.run(client_for(server, wire, api_key=None).complete, ask())
    names = [
        "authorization",
        "x-api-key",
        "openai-organization",
        "openai-project",
        "x-team",
        "x-place",
    ]
    theirs, ours = ([sent.headers.get(name) for name in names] for sent in server.requests)
    assert ours == theirs
    assert ours[-1] == "a:b"
