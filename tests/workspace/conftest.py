import os
import select

import anyio
import pytest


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
        while select.select([self.fd], [], [], 10)[0]:
            if not os.read(self.fd, 1):
                return True
        return False


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


@pytest.fixture
def lifeline(workspace):
    line = Lifeline(workspace)
    yield line
    os.close(line.fd)
