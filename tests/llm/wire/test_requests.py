"""The exact requests of each wire format."""

import json

import jsonschema
import pytest

from teamrunner.llm.client import llm_client
from teamrunner.llm.protocol import Message, ToolCall
from tests.support.model_calls import KEY, PRICE, VERDICT, WEATHER, Recorder, ask, client_for
from tests.support.model_server import Failure, ModelServer, Reply

pytestmark = pytest.mark.anyio

ARGUMENTS = '{"city": "Oslo"}'
CALLED = Message("assistant", "", (ToolCall("c1", "get_weather", ARGUMENTS),))
LAST_TURN = ask(
    "Weather?",
    CALLED,
    Message("tool", "down", tool_call_id="c1", is_error=True),
    "Answer now.",
    system="Be brief.",
    tools=[WEATHER],
    allow_tool_calls=False,
    output_schema={"type": "object", "properties": {}},
    max_output_tokens=100,
    temperature=0.5,
)
CLOSED = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
NAMED = {"name": "get_weather", "description": WEATHER.description}
FUNCTION = {"name": "get_weather", "arguments": ARGUMENTS}
SHAPE = {"name": "answer", "schema": CLOSED, "strict": True}
EXPECTED = {
    "chat": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Weather?"},
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "c1", "type": "function", "function": FUNCTION}],
            },
            {"role": "tool", "content": "down", "tool_call_id": "c1"},
            {"role": "user", "content": "Answer now."},
        ],
        "stream_options": {"include_usage": True},
        "max_completion_tokens": 100,
        "tools": [{"type": "function", "function": {**NAMED, "parameters": WEATHER.parameters}}],
        "tool_choice": "none",
        "response_format": {"type": "json_schema", "json_schema": SHAPE},
    },
    "responses": {
        "input": [
            {"type": "message", "role": "system", "content": "Be brief."},
            {"type": "message", "role": "user", "content": "Weather?"},
            {"type": "function_call", "call_id": "c1", **FUNCTION},
            {"type": "function_call_output", "call_id": "c1", "output": "down"},
            {"type": "message", "role": "user", "content": "Answer now."},
        ],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": 100,
        "tools": [{"type": "function", **NAMED, "parameters": WEATHER.parameters, "strict": False}],
        "tool_choice": "none",
        "text": {"format": {"type": "json_schema", **SHAPE}},
    },
    "messages": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Weather?"}]},
            {
                "role": "assistant",
                "content": [
                    {
                        "type": "tool_use",
                        "id": "c1",
                        "name": "get_weather",
                        "input": {"city": "Oslo"},
                    }
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "c1",
                        "content": "down",
                        "is_error": True,
                    },
                    {"type": "text", "text": "Answer now."},
                ],
            },
        ],
        "max_tokens": 100,
        "tools": [{**NAMED, "input_schema": WEATHER.parameters}],
        "tool_choice": {"type": "none"},
        "output_config": {"format": {"type": "json_schema", "schema": CLOSED}},
    },
}


def recorded(wire, reply=None, provider=None):
    transport = Recorder(reply)
    model = f"{provider or ('anthropic' if wire == 'messages' else 'openai')}/m"
    client = llm_client(model, api_key=KEY, price=PRICE, wire_format=wire, transport=transport)
    return client, transport.requests


async def test_a_request_with_every_part_is_written_exactly(wire):
    client, sent = recorded(wire)
    await client.complete(LAST_TURN)
    sent[0].body.pop("prompt_cache_key", None)
    assert sent[0].body == {"model": "m", "stream": True, "temperature": 0.5, **EXPECTED[wire]}


@pytest.mark.parametrize(
    ("wire", "name"), [("chat", "CreateChatCompletionRequest"), ("responses", "CreateResponse")]
)
async def test_requests_fit_openais_published_schema(outside_data, wire, name):
    document = json.loads((outside_data("openai-schema") / "schemas.json").read_bytes())
    published = jsonschema.Draft202012Validator(
        {**document, "$ref": f"#/components/schemas/{name}"}
    )
    client, sent = recorded(wire, Reply("So.", [("get_weather", ARGUMENTS)], reasoning="sealed"))
    thought = (await client.complete(ask())).message
    result = Message("tool", "fine", tool_call_id=thought.tool_calls[0].id)
    await client.complete(ask("hi", thought, result, tools=[WEATHER]))
    await client.complete(ask("hi", Message("assistant", "yes"), "go", output_schema=VERDICT))
    await client.complete(ask(output_schema={"type": "object"}))
    await client.complete(LAST_TURN)
    for request in sent:
        published.validate(request.body)
    assert not published.is_valid({**sent[-1].body, "tools": [{"type": "function"}]})


async def test_anthropic_caches_a_conversation_only_if_it_may_continue():
    client, sent = recorded("messages")
    await client.complete(ask("a", Message("assistant", " "), "b"))
    await client.complete(ask(tools=[WEATHER]))
    assert ["cache_control" in request.body for request in sent] == [False, True]
    assert (sent[0].turns, sent[0].cap) == ([("user", "ab")], 16_000)
    assert sent[0].headers["anthropic-version"] == "2023-06-01"


async def test_calls_with_one_system_prompt_share_a_cache_key():
    client, sent = recorded("responses")
    for system, prompt in (("A", "one"), ("A", "two"), ("B", "one")):
        await client.complete(ask(prompt, system=system))
    first, second, third = (request.body["prompt_cache_key"] for request in sent)
    assert first == second != third


async def test_deepseek_gets_a_reasoning_field_on_every_turn_with_calls():
    client, sent = recorded("chat", provider="deepseek")
    await client.complete(ask("hi", CALLED))
    assert sent[0].body["messages"][1]["reasoning_content"] == ""


async def test_a_cap_too_low_for_responses_cuts_the_reply_at_no_cost():
    client, sent = recorded("responses")
    response = await client.complete(ask(max_output_tokens=15))
    assert (response.stop, response.usage.total_tokens, sent) == ("length", 0, [])


async def test_the_cap_takes_its_other_name_when_a_server_asks_for_that():
    advice = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    with ModelServer([Failure(400, advice), "ok"]) as server:
        await client_for(server).complete(ask(max_output_tokens=7))
    assert server.requests[1].body["max_completion_tokens"] == 7
    assert "max_tokens" not in server.requests[1].body


async def test_a_completed_response_that_used_its_whole_cap_was_cut_off():
    client, _ = recorded("responses", Reply("part", output_tokens=20))
    stops = [(await client.complete(ask(max_output_tokens=cap))).stop for cap in (20, 21)]
    assert stops == ["length", "end"]


@pytest.mark.parametrize(
    ("model", "marks"), [("anthropic/mock", 2), ("mistralai/mistral-large", 0)]
)
async def test_claude_is_cached_through_openrouter(model, marks):
    client = llm_client(
        f"openrouter/{model}", api_key=KEY, price=PRICE, transport=(way := Recorder())
    )
    await client.complete(ask(system="Be brief.", tools=[WEATHER]))
    await client.complete(ask(system="Be brief."))
    assert [json.dumps(sent.body).count("cache_control") for sent in way.requests] == [
        marks,
        marks / 2,
    ]
    assert way.requests[0].system == "Be brief."


@pytest.mark.parametrize(("name", "marked"), [("gpt-6.2-sol", 1), ("gpt-5.6", 1), ("gpt-5.4", 0)])
async def test_the_system_prompt_leads_the_input_where_openai_caches_it(name, marked):
    client = llm_client(f"openai/{name}", api_key=KEY, price=PRICE, transport=(way := Recorder()))
    await client.complete(ask(system="Be brief."))
    [sent] = way.requests
    assert ("instructions" not in sent.body, sent.turns[0]) == (True, ("system", "Be brief."))
    assert json.dumps(sent.body).count("prompt_cache_breakpoint") == marked


@pytest.mark.parametrize(
    ("model", "mark"),
    [
        ("azure/gpt-6.2-sol", "prompt_cache_breakpoint"),
        ("anthropic/m", "cache_control"),
        ("openrouter/anthropic/m", "cache_control"),
    ],
)
async def test_cache_marks_that_a_server_refuses_are_left_out(model, mark):
    def answer(request):
        return Failure(400, f"Unknown field {mark}") if mark in json.dumps(request.body) else "ok"

    with ModelServer(answer) as server:
        client = llm_client(model, base_url=server.url, api_key=KEY, price=PRICE)
        await client.complete(ask(system="Be brief.", tools=[WEATHER]))
        refused = len(server.requests) - 1
        await client.complete(ask(system="Be brief.", tools=[WEATHER]))
    assert 0 < refused == len(server.requests) - 2
