"""Run a page's Python blocks, or a script, with every model's calls sent to a mock server.

python -m tests.support.docs_runner PORT FILE
"""

import ast
import asyncio
import inspect
import re
import runpy
import sys
import textwrap
import types
from pathlib import Path

import httpx

from teamrunner.llm import client

_BLOCK = re.compile(
    r"^(?P<skip> *<!-- not tried -->\n+)?(?P<fence> *`{3,})(?P<language>\w*).*\n"
    r"(?P<code>(?:.*\n)*?)(?P=fence) *$",
    re.MULTILINE,
)


def blocks(text):
    """Yield each Python block that should run, padded so that its line numbers are the page's."""
    for block in _BLOCK.finditer(text):
        if block["language"] == "python" and not block["skip"]:
            yield "\n" * text.count("\n", 0, block.start("code")) + textwrap.dedent(block["code"])


class _ToMock(httpx.AsyncHTTPTransport):
    """Changes only where a request goes, so wire formats and prices stay the provider's."""

    def __init__(self, port):
        super().__init__(verify=False, limits=httpx.Limits(max_keepalive_connections=0))
        self._port = port

    async def handle_async_request(self, request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=self._port)
        return await super().handle_async_request(request)


def _redirect_models(port):
    real_resolve = client.resolve

    def resolve(model, base_url, api_key, wire):
        if isinstance(model, str):
            model = re.sub("^local/", "ollama/", model)
            if model.startswith("azure/"):
                base_url = base_url or f"http://127.0.0.1:{port}"
        return real_resolve(model, base_url, api_key or "a-key-for-the-mock", wire)

    client.resolve = resolve
    client.find_route = lambda url: _ToMock(port)


def _run_page(page):
    # A real module, since pydantic, dataclasses and @tool look names up in theirs.
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    with asyncio.Runner() as runner:
        for source in blocks(page.read_text(encoding="utf-8")):
            code = compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(pending := eval(code, vars(module))):
                runner.run(pending)


if __name__ == "__main__":
    _, port, name = sys.argv
    sys.argv = [name]
    _redirect_models(int(port))
    if name.endswith(".md"):
        _run_page(Path(name))
    else:
        sys.path.insert(0, str(Path(name).parent))
        runpy.run_path(name, run_name="__main__")
