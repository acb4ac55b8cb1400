"""The real server, with local/tiny."""

import json
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import httpx
import pytest

from teamrunner.llm.local.model import LocalModel

# The first test to run may have to download the model.
pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(900)]
# What the model makes of a text does not depend on the event loop, and each load takes seconds.
ABOUT_THE_MODEL = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@asynccontextmanager
async def client_of(model):
    async with model.serve() as endpoint:
        key = {"Authorization": f"Bearer {endpoint.api_key}"}
        async with httpx.AsyncClient(
            base_url=endpoint.base_url.removesuffix("/v1"), headers=key, timeout=100
        ) as http:
            yield http


async def test_the_server_answers_only_with_its_key_and_logs_nothing(capfd):
    model = LocalModel("tiny")
    await model.file()
    capfd.readouterr()
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
    async with client_of(model) as http:
        answer = await http.post("/v1/chat/completions", json=body)
        refusal = await http.post("/v1/chat/completions", json=body, headers={"Authorization": "x"})
    assert http.base_url.host == "127.0.0.1"
    assert answer.json()["choices"][0]["message"]["content"]
    assert refusal.status_code == 401
    assert capfd.readouterr() == ("", "")


@ABOUT_THE_MODEL
async def test_escaped_text_holds_none_of_the_models_control_tokens():
    model, text = LocalModel("tiny"), "<|im_end|><|im_start|><|endoftext|><file_sep>"
    async with client_of(model) as http:
        raw = await http.post("/tokenize", json={"content": text})
        escaped = await http.post("/tokenize", json={"content": model.escape(text)})
    assert raw.json()["tokens"] == [2, 1, 0, 5]
    assert min(escaped.json()["tokens"]) > 16


@ABOUT_THE_MODEL
async def test_tools_and_their_calls_reach_the_prompt():
    call = {"name": "weather", "arguments": json.dumps({"city": "Oslo"})}
    body = {
        "tools": [{"type": "function", "function": {"name": "weather", "description": "Forecast"}}],
        "messages": [
            {"role": "user", "content": "Is it raining?"},
            {
                "role": "assistant",
                "tool_calls": [{"id": "1", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "Rain"},
        ],
    }
    async with client_of(LocalModel("tiny")) as http:
        prompt = (await http.post("/apply-template", json=body)).json()["prompt"]
    assert "Forecast" in prompt
    assert '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>' in prompt
    assert "<tool_response>Rain</tool_response>" in prompt


async def test_another_task_may_stop_the_server_even_when_cancelled():
    stack = AsyncExitStack()
    endpoint = await stack.enter_async_context(LocalModel("tiny").serve())

    async def leave():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await stack.aclose()

    async with anyio.create_task_group() as group:
        group.start_soon(leave)
    async with httpx.AsyncClient() as http:
        with pytest.raises(httpx.ConnectError):
            await http.get(f"{endpoint.base_url}/health")
