"""Keeps a sample on this machine, in case a library has telemetry that no setting turned off."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def loopback_only() -> Iterator[None]:
    """Refuse every host but 127.0.0.1, and raise at the end too, as a library may hide errors."""
    refused = []

    def guarded(function: Callable[..., Any], host_of: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            if (host := host_of(*args, **options)) not in ("127.0.0.1", b"127.0.0.1"):
                refused.append(host)
                raise PermissionError(f"a benchmark may not reach {host}")
            return function(*args, **options)

        return call

    # An audit hook would slow each library by how often it calls `id` or looks at frames.
    look_up, connect = socket.getaddrinfo, socket.socket.connect
    socket.getaddrinfo = guarded(look_up, lambda host, *_, **__: host)
    socket.socket.connect = guarded(connect, lambda _, address: address[0])
    try:
        yield
    finally:
        socket.getaddrinfo, socket.socket.connect = look_up, connect
    if refused:
        raise PermissionError(f"the contestant tried to reach {refused}")
