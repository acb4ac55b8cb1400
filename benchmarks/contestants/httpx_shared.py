"""By hand, with one shared `httpx.AsyncClient` that may keep a connection for each slot."""

import httpx

from benchmarks.contestants.by_hand import HEADERS, body, text_of
from benchmarks.workload import TIMEOUT, gather


async def run(url: str, tasks: int, slots: int) -> list[str]:
    limits = httpx.Limits(max_connections=slots, max_keepalive_connections=slots)
    http = httpx.AsyncClient(base_url=url, headers=HEADERS, limits=limits, timeout=TIMEOUT)
    async with http:

        async def ask(role: str, prompt: str) -> str:
            async with http.stream("POST", "chat/completions", json=body(role, prompt)) as response:
                return await text_of(response.aiter_raw())

        return await gather(ask, tasks, slots)
