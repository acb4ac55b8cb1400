"""Replies as particular servers write them, and replies that no server should."""

import json
from itertools import pairwise
from pathlib import Path

import anyio
import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from teamrunner.core.errors import LLMError
from teamrunner.llm.client import llm_client
from teamrunner.llm.protocol import ContextOverflowError, FatalLLMError, Message
from teamrunner.llm.wire.sse import EventSplitter
from tests.support.model_calls import ask
from tests.support.model_server import Reply
from tests.support.model_streams import STREAMS, sse

CAPTURES = Path(__file__).parents[2] / "data" / "llama-server"
DONE = b"data: [DONE]\n\n"


def exchange(wire, content, status=200, kind="text/event-stream"):
    """Return the response to `content`, and the body in which its turn is then sent back."""
    bodies = []

    async def answer(request):
        bodies.append(json.loads(await request.aread()))
        return httpx.Response(status, content=content, headers={"content-type": kind})

    async def twice():
        transport = httpx.MockTransport(answer)
        client = llm_client("ollama/m", wire_format=wire, transport=transport, max_retries=0)
        response = await client.complete(ask())
        await client.complete(ask("hi", response.message, Message("user", "more")))
        return response, bodies[1]

    return anyio.run(twice)


def captured(name, status=200):
    wire = "chat" if name.startswith("openai") else "messages"
    kind = "application/json" if name.endswith(".json") else "text/event-stream"
    return exchange(wire, (CAPTURES / name).read_bytes(), status, kind)[0]


def deltas(*each, finish="stop"):
    chunks = [{"choices": [{"delta": delta}]} for delta in each]
    return sse(*chunks, {"choices": [{"delta": None, "finish_reason": finish}]}) + DONE


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_llama_servers_captured_replies_are_read(api):
    for name in ("stream_tool_call.sse", "tool_call.json"):
        response = captured(f"{api}_{name}")
        [call] = response.message.tool_calls
        assert json.loads(call.arguments) == {
            "path": "/path/to/hello.txt",
            "content": "hello world",
        }
        usage = response.usage
        assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (212, 211, 44)
    cut = captured(f"{api}_tool_call_truncated.json")
    assert (cut.stop, cut.message.tool_calls) == ("length", ())
    with pytest.raises(ContextOverflowError):
        captured(f"{api}_context_overflow_http400.json", 400)


def test_llama_servers_captured_errors_are_read():
    with pytest.raises(FatalLLMError, match="Invalid API Key"):
        captured("openai_wrong_key_http401.json", 401)
    with pytest.raises(LLMError, match="parse error"):
        captured("openai_invalid_json_http500.json", 500)


@pytest.mark.parametrize(
    "marks",
    [
        ({"index": 0, "id": "a"}, {"index": 0, "id": "b"}),
        ({"id": ""}, {}),
        ({"index": 0, "id": "a"}, {"index": 1, "id": "a"}),
    ],
)
def test_geminis_calls_stay_apart_and_its_signature_goes_back(marks):
    signature = {"google": {"thought_signature": "sig"}}
    first = {
        **marks[0],
        "function": {"name": "f", "arguments": '{"n":1}'},
        "extra_content": signature,
    }
    second = {**marks[1], "function": {"name": "f", "arguments": ""}}
    response, back = exchange("chat", deltas({"tool_calls": [first]}, {"tool_calls": [second]}))
    assert [call.arguments for call in response.message.tool_calls] == ['{"n":1}', "{}"]
    assert len({call.id for call in response.message.tool_calls} - {""}) == 2
    assert [c.get("extra_content") for c in back["messages"][1]["tool_calls"]] == [signature, None]


def test_openrouters_reasoning_blocks_go_back_whole():
    text, sealed = (
        {"type": "reasoning.text", "index": 0},
        {"type": "reasoning.encrypted", "data": "x"},
    )
    fragments = [{**text, "text": "a"}, {**text, "text": "b"}, {**text, "signature": "s"}, sealed]
    _, back = exchange("chat", deltas(*({"reasoning_details": [each]} for each in fragments)))
    assert back["messages"][1]["reasoning_details"] == [
        {**text, "text": "ab", "signature": "s"},
        sealed,
    ]


def test_an_error_as_the_finish_reason_is_an_error():
    with pytest.raises(LLMError, match="ended in an error"):
        exchange("chat", deltas({"content": "APPROVED"}, finish="error"))


def test_a_refusal_field_is_a_refusal_and_a_null_finish_is_an_end():
    refused, _ = exchange("chat", deltas({"refusal": "No."}))
    assert (refused.stop, refused.message.text) == ("refusal", "No.")
    assert exchange("chat", deltas({"content": "a"}, finish=None))[0].stop == "end"


def test_usage_takes_in_geminis_reasoning_and_deepseeks_cache():
    counts = {
        "prompt_tokens": 10,
        "completion_tokens": 5,
        "total_tokens": 115,
        "prompt_cache_hit_tokens": 4,
    }
    usage = exchange("chat", sse({"usage": counts}) + deltas({"content": "a"}))[0].usage
    assert (usage.output_tokens, usage.cached_tokens) == (105, 4)


def test_broken_characters_are_replaced():
    stream = (
        b'data: {"choices": [{"delta": {"content": "a\\ud83d\xffb"}, "finish_reason": "stop"}]}'
    )
    assert exchange("chat", stream)[0].message.text == "a?\ufffdb"


def test_commentary_goes_back_with_its_phase_but_is_not_the_answer():
    def said(phase, text):
        content = [{"type": "output_text", "text": text}]
        return {"type": "message", "role": "assistant", "phase": phase, "content": content}

    output = [said("commentary", "Let me see."), said("final_answer", "{}")]
    end = {"type": "response.completed", "response": {"status": "completed", "output": output}}
    response, back = exchange("responses", sse(end))
    assert (response.message.text, back["input"][1:3]) == ("{}", output)


def test_a_failed_response_is_classified_by_its_error():
    failed = {"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}}
    with pytest.raises(ContextOverflowError):
        exchange("responses", sse(failed))


def streamed(wire, reply):
    content, _, end = STREAMS[wire](reply, 1)
    return content + end


def test_empty_thinking_goes_back_with_its_signature():
    _, back = exchange("messages", streamed("messages", Reply("a", reasoning="")))
    thought = {"type": "thinking", "thinking": "", "signature": "signed-1"}
    assert back["messages"][1]["content"] == [thought, {"type": "text", "text": "a"}]


def test_a_reply_that_broke_its_schema_is_discarded():
    reply = Reply("{", [("f", {})], stop="schema_enforcement_failed")
    response, _ = exchange("messages", streamed("messages", reply))
    assert (response.message, response.stop) == (Message("assistant", ""), "other")


@given(st.sampled_from([b"\n", b"\r", b"\r\n"]), st.sets(st.integers(0, 80)))
def test_events_are_the_same_for_any_line_ending_and_any_split(ending, cuts):
    stream = "\ufeffdata: é\n\n: note\nevent: x\ndata:a\ndata: b\u2028\n\n\nid: 1\n\ndata: c\n\n"
    data, splitter = stream.encode().replace(b"\n", ending), EventSplitter()
    edges = [0, *sorted(cuts), None]
    events = [e for a, b in pairwise(edges) for e in splitter.feed(data[a:b])]
    assert [event.decode() for event in events] == ["é", "a\n b\u2028", "c"]


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_a_chunk_that_looks_like_a_whole_event_may_end_an_earlier_one(ending):
    chunks = [b"event: x\ndata: a\n\n", b"data: b\n", b"data: c\n\n", b"data: ", b"data: d\n\n"]
    splitter = EventSplitter()
    events = [splitter.feed(chunk.replace(b"\n", ending)) for chunk in chunks]
    assert events == [[b"a"], [], [b"b\n c"], [], [b"data: d"]]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0)
    for key in keys:
        yield value, key
        yield from places(value[key])


@settings(max_examples=300)
@given(data=st.data())
@pytest.mark.slow
def test_a_mangled_stream_gives_a_sound_turn_or_an_llm_error(wire_streams, data):
    wire = data.draw(st.sampled_from(["chat", "responses", "messages"]))
    events = [json.loads(line) for line in wire_streams[wire]]
    spots = list(places(events))
    junk = st.sampled_from([None, -1, 2.5, True, "", "x", [], [None], {}, {"a": []}])
    for number in data.draw(st.sets(st.integers(0, len(spots) - 1), min_size=1, max_size=3)):
        holder, key = spots[number]
        holder[key] = data.draw(junk)
    try:
        response, _ = exchange(
            wire, b"".join(f"data: {json.dumps(e)}\n\n".encode() for e in events)
        )
    except LLMError:
        return
    calls = response.message.tool_calls
    texts = [response.message.text, *(part for c in calls for part in (c.id, c.name, c.arguments))]
    assert all(isinstance(text, str) for text in texts)


@pytest.fixture(scope="module")
def wire_streams():
    reply = Reply(["a", "b"], [("f", {"x": 1})], reasoning="r")
    lines = {wire: streamed(wire, reply).splitlines() for wire in STREAMS}
    return {w: [line[6:] for line in lines[w] if line.startswith(b"data: {")] for w in lines}
