"""Serving an ASGI application on loopback, in the test's own event loop."""

import asyncio
import socket
from contextlib import asynccontextmanager, nullcontext

import httpx
import uvicorn


async def by_token(request):
    """A token is its tenant's name."""
    return request.headers.get("authorization", "").removeprefix("Bearer ") or None


@asynccontextmanager
async def served(app):
    """Give the address of the application, or of the one that `app(address)` makes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = app(url) if getattr(app, "__name__", "") == "at" else app
        config = uvicorn.Config(app, ws="none", log_config=None, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        server.capture_signals = nullcontext
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield url
        finally:
            server.should_exit = True
            await serving


def client_of(url, tenant="north"):
    headers = {"Authorization": f"Bearer {tenant}"} if tenant else {}
    return httpx.AsyncClient(base_url=url, headers=headers, timeout=60, trust_env=False)


async def until(client, key, status):
    async with asyncio.timeout(60):
        while True:
            if (run := (await client.get(f"/runs/{key}")).json()).get("status") == status:
                return run
            await asyncio.sleep(0.05)
