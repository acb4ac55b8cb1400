"""Short ways to make a client and a request in tests of the model client."""

import json

import httpx

from teamrunner.core.tool_schema import ToolSchema
from teamrunner.llm.client import llm_client
from teamrunner.llm.prices import Price
from teamrunner.llm.protocol import LLMRequest, Message
from tests.support.model_server import Reply, Request
from tests.support.model_streams import STREAMS

KEY = "sk-test-0123456789abcdef"
PRICE = Price(input=2, output=10, cache_read=0.2, cache_write=2.5)
WEATHER = ToolSchema(
    "get_weather",
    "Get the weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
VERDICT = {
    "type": "object",
    "properties": {"feedback": {"type": "string", "maxLength": 40}, "ok": {"type": "boolean"}},
    "required": ["feedback", "ok"],
}


def client_for(server, wire="chat", **options):
    model = "anthropic/mock" if wire == "messages" else "openai/mock"
    options = {"api_key": KEY, "price": PRICE, **options}
    return llm_client(model, base_url=server.url, wire_format=wire, **options)


def ask(*turns, **options):
    turns = [Message("user", turn) if isinstance(turn, str) else turn for turn in turns or ["hi"]]
    return LLMRequest(messages=turns, **options)


class Recorder(httpx.AsyncBaseTransport):
    """A transport that stands in for any host, with no network: it records and answers."""

    def __init__(self, reply=None):
        self.reply = reply or Reply("ok")
        self.requests = []
        self.closed = False

    async def handle_async_request(self, request):
        body = json.loads(await request.aread())
        self.requests.append(seen := Request(1, str(request.url), dict(request.headers), body))
        content, _, end = STREAMS[seen.wire](self.reply, 1)
        return httpx.Response(200, content=content + end)

    async def aclose(self):
        self.closed = True
