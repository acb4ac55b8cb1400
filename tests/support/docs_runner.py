"""Run a page's Python blocks, or an example, in this process and against a mock model."""

import ast
import asyncio
import inspect
import re
import runpy
import sys
import types
from contextlib import contextmanager

import httpx
import pytest

from teamrunner.cli.flags import EXAMPLE_MODEL
from teamrunner.llm import client
from tests.support.manual import to_run
from tests.support.model_server import ModelServer
from tests.support.obliging_model import oblige
from tests.support.repositories import isolate


class _ToMock(httpx.AsyncHTTPTransport):
    """Changes only where a request goes, so wire formats and prices stay the provider's."""

    def __init__(self, port):
        super().__init__(verify=False, limits=httpx.Limits(max_keepalive_connections=0))
        self._port = port

    async def handle_async_request(self, request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=self._port)
        return await super().handle_async_request(request)


@contextmanager
def as_a_reader(folder):
    """Work in an empty folder, with a home of its own and every model sent to the mock."""
    real_resolve = client.resolve

    def resolve(model, base_url, api_key, *more):
        if isinstance(model, str):
            model = re.sub("^local/", "ollama/", model)
            if model.startswith("azure/"):
                base_url = base_url or server.url
        return real_resolve(model, base_url, api_key or "a-key-for-the-mock", *more)

    with ModelServer(oblige) as server, pytest.MonkeyPatch.context() as patch:
        isolate(patch, folder)
        (folder / "work").mkdir()
        patch.chdir(folder / "work")
        patch.setenv("TEAMRUNNER_MODEL", EXAMPLE_MODEL)
        patch.setattr(client, "resolve", resolve)
        patch.setattr(client, "find_route", lambda url: _ToMock(server.port))
        # Any other request for a real host ends at the mock too.
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            patch.setenv(name, f"http://127.0.0.1:{server.port}")
        patch.setenv("no_proxy", "127.0.0.1")
        yield server


def run_python(page):
    """Run the blocks in turn, as one program in which `await` needs no function around it.

    Returns the program's module.
    """
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        # A real module, since pydantic, dataclasses and @tool look names up in theirs.
        patch.setitem(sys.modules, "__main__", module := types.ModuleType("__main__"))
        for block in to_run(page, "python"):
            code = compile(block.in_place, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(pending := eval(code, vars(module))):
                runner.run(pending)
    return module


def run_script(file, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(file), *arguments])
        patch.setattr(sys, "path", [str(file.parent), *sys.path])
        runpy.run_path(str(file), run_name="__main__")
