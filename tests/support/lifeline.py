"""Knowing that a command has started, and that all its processes are gone, with no clock."""

import os
import select
from unittest.mock import patch

import anyio


class Lifeline:
    """A FIFO that a command's processes hold open, so that its end shows that all are gone."""

    hold = "exec 3> lifeline; sleep 60 & echo >&3;"

    def __init__(self, folder):
        os.mkfifo(folder / "lifeline")
        self.fd = os.open(folder / "lifeline", os.O_RDONLY | os.O_NONBLOCK)

    async def held(self):
        await anyio.wait_readable(self.fd)
        assert os.read(self.fd, 1) == b"\n"

    def released(self):
        while select.select([self.fd], [], [], 60)[0]:
            if not os.read(self.fd, 1):
                return True
        return False

    async def time_out(self, seconds, running):
        """Await a command whose time-out of `seconds` comes as soon as it holds the line."""
        scope, real = anyio.CancelScope(), anyio.move_on_after

        async def expire():
            await self.held()
            scope.cancel()

        with patch("anyio.move_on_after", lambda delay: scope if delay == seconds else real(delay)):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(expire)
                return await running

    def close(self):
        os.close(self.fd)
