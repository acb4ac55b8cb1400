"""`timeout` is how long a reply may go without growing. Time is virtual."""

import anyio
import httpx
import pytest

from teamrunner import LLMError, llm_client
from tests.support.model_calls import ask
from tests.support.model_server import Reply
from tests.support.model_streams import STREAMS


class Endless(httpx.AsyncByteStream):
    """Sends the same bytes every second."""

    def __init__(self, chunk):
        self.chunk = chunk

    def __aiter__(self):
        return self

    async def __anext__(self):
        await anyio.sleep(1)
        return self.chunk


@pytest.fixture
def seconds_until_stalled(virtually):
    def run(wire, respond):
        async def main():
            transport = httpx.MockTransport(respond)
            options = {"wire_format": wire, "timeout": 10, "max_retries": 0}
            with pytest.raises(LLMError, match=r"stalled \(timeout=10 seconds\)"):
                await llm_client("ollama/m", transport=transport, **options).complete(ask())

        return virtually(main)[1]

    return run


def test_a_server_that_never_responds_times_out(seconds_until_stalled):
    assert seconds_until_stalled("chat", lambda _: anyio.sleep_forever()) == 10


@pytest.mark.parametrize(
    "filler", [b": keep-alive\n\n", b'data: {"type": "ping", "choices": []}\n\n', b""]
)
def test_keep_alives_buy_no_time(seconds_until_stalled, wire, filler):
    assert seconds_until_stalled(wire, lambda _: httpx.Response(200, stream=Endless(filler))) == 10


def test_a_growing_reply_outlives_the_timeout_twelve_times_at_most(seconds_until_stalled, wire):
    events = STREAMS[wire](Reply("zz"), 1)[0].split(b"\n\n")
    delta = next(event for event in events if b"zz" in event) + b"\n\n"
    assert seconds_until_stalled(wire, lambda _: httpx.Response(200, stream=Endless(delta))) == 120
