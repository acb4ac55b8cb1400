"""All three wire formats against llama.cpp's own server, with a real model."""

import json
import shutil
import socket
import subprocess
import time
from datetime import date
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Literal

import anyio
import httpx
import pytest
from pydantic import BaseModel, Field

from teamrunner.core.content import Attachment
from teamrunner.llm.client import llm_client
from teamrunner.llm.local.model import LocalModel
from teamrunner.llm.protocol import BadRequestError, ContextOverflowError, FatalLLMError, Message
from tests.support.model_calls import KEY, WEATHER, ask, client_for

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(900)]

QUESTIONS = [
    "Get the weather in London.",
    "Call get_weather for the city Paris.",
    "What is the weather in Paris? Use the get_weather tool.",
    "What is the weather in Paris?",
    "Use your tool to find the weather in Rome.",
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def running():
    if not (shutil.which("llama-server") and find_spec("xllamacpp")):
        yield None
        return
    model = anyio.run(LocalModel("tiny").file)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --api-key {KEY} --jinja -c 1024 -np 1 -t 1"
    command = ["llama-server", "-m", str(model), *options.split(), "--flash-attn", "off"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_healthy(port):
                assert process.poll() is None, "llama-server did not start"
                time.sleep(0.1)
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}/v1")
        finally:
            process.kill()


def is_healthy(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.fixture
def server(running, require):
    require(running, "llama-server or the extra `local`")
    return running


async def test_a_conversation_streams_and_is_counted(server, wire):
    pieces = []
    turns = ("Hello.", Message("assistant", "Hello!"), "Write a long story about a dragon.")
    options = {"system": "Be helpful.", "temperature": 0, "max_output_tokens": 16}
    response = await client_for(server, wire).complete(
        ask(*turns, on_text=pieces.append, **options)
    )
    assert len(pieces) > 1
    assert "".join(pieces) == response.message.text
    assert response.usage.input_tokens > 20
    assert (response.usage.output_tokens, response.stop) == (16, "length")


async def test_a_tool_is_called_and_its_result_is_taken(server, wire):
    options = {"tools": [WEATHER], "temperature": 0, "max_output_tokens": 48}
    async with client_for(server, wire) as client:
        # So small a model does not make one whole call for every wording.
        for question in QUESTIONS:
            first = await client.complete(ask(question, **options))
            if first.message.tool_calls:
                break
        call = first.message.tool_calls[0]
        assert call.name == "get_weather"
        assert isinstance(json.loads(call.arguments), dict)
        result = Message("tool", "Sunny, 21 degrees.", tool_call_id=call.id)
        options["max_output_tokens"] = 16  # Only what the server read is judged.
        second = await client.complete(ask(question, first.message, result, **options))
    assert second.usage.input_tokens > first.usage.input_tokens
    assert second.usage.cached_tokens > 0


class Answer(BaseModel):
    colour: Literal["teal", "mauve"]
    word: str = Field(max_length=5)
    code: str = Field(pattern=r"^[0-9]{2}$")


HELD = ask(
    "Answer in JSON.", output_schema=Answer.model_json_schema(), max_output_tokens=80, temperature=0
)


class Awkward(BaseModel):
    day: date
    code: str = Field(pattern=r"\d+")
    essay: str = Field(max_length=100_000)


async def test_a_reply_is_held_to_the_whole_schema(server):
    client = llm_client("ollama/tiny", base_url=server.url, api_key=KEY)
    Answer.model_validate_json((await client.complete(HELD)).message.text)


async def test_a_schema_with_no_grammar_is_sent_again_without_its_patterns(server):
    client = llm_client("ollama/tiny", base_url=server.url, api_key=KEY, max_retries=0)
    schema = Awkward.model_json_schema()
    request = ask("Say hi.", output_schema=schema, max_output_tokens=16, temperature=0)
    assert '"day"' in (await client.complete(request)).message.text


async def test_the_embedded_model_answers_through_the_same_client(require):
    require(find_spec("xllamacpp"), "the extra `local`")
    response = await llm_client("local/tiny").complete(HELD)
    Answer.model_validate_json(response.message.text)
    assert (response.usage.cost_usd, response.stop) == (0, "end")


async def test_a_wrong_key_and_an_overflow_are_told_apart(server, wire):
    with pytest.raises(FatalLLMError, match="check the key"):
        await client_for(server, wire, api_key="wrong-key").complete(ask())
    with pytest.raises(ContextOverflowError):
        await client_for(server, wire).complete(ask("word " * 2000))


async def test_a_model_without_vision_refuses_an_image_at_once(server, wire):
    turn = Message("user", "What is this?", attachments=(Attachment(b"GIF89a", "image/gif"),))
    with pytest.raises(BadRequestError, match="image input is not supported"):
        await client_for(server, wire, max_retries=0).complete(ask(turn))
