"""Showing each model call to the interceptors, once, whoever makes it."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial

from teamrunner.calls.interception import INTERCEPTORS
from teamrunner.llm.protocol import LLMClient, LLMRequest, LLMResponse

Complete = Callable[[LLMRequest], Awaitable[LLMResponse]]

# Set inside a call that was shown, since a user's client may hand it on to a built-in one.
SHOWN: ContextVar[bool] = ContextVar("teamrunner.shown", default=False)


async def intercepted(client: LLMClient, request: LLMRequest, complete: Complete) -> LLMResponse:
    if not (interceptors := INTERCEPTORS.get()):
        return await complete(request)
    for interceptor in reversed(interceptors):
        complete = partial(interceptor.model, client, complete)
    token = SHOWN.set(True)
    try:
        return await complete(request)
    finally:
        SHOWN.reset(token)


def model_name(client: LLMClient) -> str:
    """Return "provider/name", or whatever a user's client goes by."""
    name = getattr(client, "model", None)
    return name if isinstance(name, str) else type(client).__name__
