"""The limits that all calls on a client share, on any thread: calls at once, and rates."""

import random
import threading
from collections import OrderedDict, deque
from contextlib import suppress
from time import monotonic

import anyio
from anyio.lowlevel import EventLoopToken, current_token

from teamrunner.calls.call import clock_stopped

_MINUTE = 60


class Semaphore:
    """A fair semaphore for any number of event loops. Waiting for it stops the call's clock."""

    def __init__(self, size: int) -> None:
        self._available = size
        self._waiting: OrderedDict[anyio.Event, EventLoopToken] = OrderedDict()
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        with self._lock:
            if self._available:
                self._available -= 1
                return
            self._waiting[turn := anyio.Event()] = current_token()
        try:
            with clock_stopped():
                await turn.wait()
        except BaseException:
            with self._lock:
                handed_over = self._waiting.pop(turn, None) is None
            if handed_over:
                self._release()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._release()

    def _release(self) -> None:
        with self._lock:
            if not self._waiting:
                self._available += 1
                return
            turn, loop = self._waiting.popitem(last=False)
        # If its loop has ended, the waiter was cancelled and has passed its turn on.
        with suppress(anyio.RunFinishedError):
            loop.try_run_sync_soon(turn.set)


class _Window:
    """A sliding window: how many requests or tokens were used in the last minute."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._uses: deque[tuple[float, int]] = deque()
        self._total = 0

    def add(self, amount: int) -> None:
        self._uses.append((monotonic() + _MINUTE, amount))
        self._total += amount

    def delay(self, amount: int) -> float:
        """Return the seconds until a use expires, or 0 if `amount` fits or nothing was used."""
        now = monotonic()
        while self._uses and self._uses[0][0] <= now:
            self._total -= self._uses.popleft()[1]
        return self._uses[0][0] - now if self._uses and self._total + amount > self._limit else 0


class RateLimiter:
    """Holds requests to the rates for a minute, and back altogether after a 429."""

    def __init__(self, requests_per_minute: int | None, tokens_per_minute: int | None) -> None:
        self._requests = _Window(requests_per_minute) if requests_per_minute else None
        self._tokens = _Window(tokens_per_minute) if tokens_per_minute else None
        self._paused_until = 0.0
        self._spread = 0.0
        self._queue = Semaphore(1)
        # Only the head of the queue reads the windows, but any reply may add to one.
        self._lock = threading.Lock()

    async def admit(self, tokens: int) -> None:
        """Wait until a request with a prompt of about `tokens` may go, and count it."""
        if self._requests is None and self._tokens is None:
            if monotonic() < self._paused_until:
                with clock_stopped():
                    await self._wait_out_pause()
            return
        with clock_stopped():
            while True:
                await self._wait_out_pause()
                # In turn, so that small requests cannot starve a large one.
                async with self._queue:
                    while delay := self._delay(tokens):  # noqa: ASYNC110 (only time makes room)
                        await anyio.sleep(delay)
                    if monotonic() >= self._paused_until:
                        if self._requests:
                            self._requests.add(1)
                        self.count(tokens)
                        return

    def count(self, tokens: int) -> None:
        """Count tokens that a request used beyond those it was admitted with."""
        if self._tokens and tokens > 0:
            with self._lock:
                self._tokens.add(tokens)

    def pause(self, seconds: float) -> None:
        """Hold every request back for so long."""
        if (until := monotonic() + seconds) > self._paused_until:
            self._paused_until, self._spread = until, seconds / 4

    async def _wait_out_pause(self) -> None:
        # Each call wakes at its own moment, so that they don't all meet the limit again at once.
        while (left := self._paused_until - monotonic()) > 0:  # noqa: ASYNC110
            await anyio.sleep(left + random.uniform(0, self._spread))

    def _delay(self, tokens: int) -> float:
        with self._lock:
            return max(
                self._requests.delay(1) if self._requests else 0,
                self._tokens.delay(tokens) if self._tokens else 0,
            )
