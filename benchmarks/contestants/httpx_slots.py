"""The floor: one bare httpx transport for each slot."""

import asyncio
import ssl
from contextlib import AsyncExitStack
from functools import partial

import httpx

from benchmarks.contestants.by_hand import HEADERS, body, text_of
from benchmarks.workload import Ask, finish, goal, plan


async def run(url: str, tasks: int, slots: int) -> list[str]:
    endpoint, results = httpx.URL(f"{url}/chat/completions"), []

    async def call(transport: httpx.AsyncHTTPTransport, role: str, prompt: str) -> str:
        request = httpx.Request("POST", endpoint, headers=HEADERS, json=body(role, prompt))
        response = await transport.handle_async_request(request)
        text = await text_of(response.stream)
        await response.aclose()
        return text

    async def serve(ask: Ask) -> None:
        for task in waiting:
            results.append(await finish(ask, task))

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    async with AsyncExitStack() as stack:
        asks = [
            partial(call, await stack.enter_async_context(httpx.AsyncHTTPTransport(verify=tls)))
            for _ in range(slots)
        ]
        waiting = iter(await plan(asks[0], goal(tasks)))
        await asyncio.gather(*map(serve, asks))
    return results
