"""Giving each call context variables of its own, as a task of its own would."""

import types
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")


@types.coroutine
def in_context(
    context: Context, coroutine: Coroutine[Any, Any, T]
) -> Generator[Any, Any, tuple[T, bool]]:
    """Run each step of the coroutine in `context`. Return its result, and whether it waited."""
    resume: Callable[[Any], Any] = coroutine.send
    value: Any = None
    waited = False
    while True:
        try:
            waiting_for = context.run(resume, value)
        except StopIteration as end:
            return end.value, waited
        waited = True
        try:
            resume, value = coroutine.send, (yield waiting_for)
        except BaseException as error:
            resume, value = coroutine.throw, error
