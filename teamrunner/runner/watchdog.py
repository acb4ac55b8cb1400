"""The time-outs of all a run's calls on one timer, which costs far less than one for each."""

import math

import anyio


class Watchdog:
    """Cancels each scope that it watches once that scope's time is used up."""

    def __init__(self) -> None:
        self._deadlines: dict[anyio.CancelScope, float] = {}
        self._alarm = anyio.CancelScope()
        self._alarm_at = math.inf

    def watch(self, scope: anyio.CancelScope, seconds: float) -> None:
        self._deadlines[scope] = deadline = anyio.current_time() + seconds
        if deadline < self._alarm_at:
            self._alarm_at = self._alarm.deadline = deadline

    def forget(self, scope: anyio.CancelScope) -> None:
        self._deadlines.pop(scope, None)

    def pause(self, scope: anyio.CancelScope) -> float:
        """Stop watching the scope, and return the seconds that it had left."""
        return self._deadlines.pop(scope, math.inf) - anyio.current_time()

    async def run(self) -> None:
        while True:
            now = anyio.current_time()
            for scope in [scope for scope, at in self._deadlines.items() if at <= now]:
                del self._deadlines[scope]
                scope.cancel()
            self._alarm_at = min(self._deadlines.values(), default=math.inf)
            with anyio.CancelScope(deadline=self._alarm_at) as self._alarm:
                await anyio.sleep_forever()
