"""By hand, with one aiohttp session."""

import aiohttp

from benchmarks.contestants.by_hand import HEADERS, body, text_of
from benchmarks.workload import gather


async def run(url: str, tasks: int, slots: int) -> list[str]:
    connector = aiohttp.TCPConnector(limit=slots)
    async with aiohttp.ClientSession(connector=connector, headers=HEADERS) as http:

        async def ask(role: str, prompt: str) -> str:
            async with http.post(f"{url}/chat/completions", json=body(role, prompt)) as response:
                return await text_of(response.content.iter_any())

        return await gather(ask, tasks, slots)
