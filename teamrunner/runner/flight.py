"""The driver's side of one call, from its start to its end."""

import math
from typing import TYPE_CHECKING

import anyio

from teamrunner.core.budget import NOTHING, Amount
from teamrunner.core.commands import CallRequest, Purpose
from teamrunner.core.events import Activity, StepSaved, UsageReported
from teamrunner.core.usage import Usage

if TYPE_CHECKING:
    from teamrunner.runner.driver import Driver

_CALL_OF_UNKNOWN_COST = Usage(calls=1, cost_usd=None)
_CALL_ALREADY_PRICED = Usage(calls=1)


class Flight:
    """A `CallHost`. It keeps the call's clock, and counts the call if nothing inside it did."""

    __slots__ = (
        "_ask",
        "_driver",
        "_pauses",
        "_scope",
        "_seconds_left",
        "_uncounted",
        "journaled",
        "ledger",
        "streams",
    )

    def __init__(self, driver: "Driver", ask: CallRequest, scope: anyio.CancelScope) -> None:
        self.ledger = driver.ledger
        self.streams = bool(driver.feeds)
        self.journaled = driver.journal is not None
        self._driver = driver
        self._ask = ask
        self._scope: anyio.CancelScope | None = scope
        self._pauses = 0
        self._seconds_left = math.inf
        self._uncounted = None if ask.member.usd_per_token else _CALL_OF_UNKNOWN_COST
        if ask.member.timeout is not None:
            driver.watchdog.watch(scope, ask.member.timeout)

    @property
    def began(self) -> float:
        return self._driver.state.started.time

    def report(self, activity: Activity) -> None:
        if self._uncounted and isinstance(activity, UsageReported):
            self._uncounted = None if activity.usage.calls else _CALL_ALREADY_PRICED
        self._driver.report(self._ask, activity)

    async def save(self, step: object) -> None:
        if journal := self._driver.journal:
            self.report(StepSaved(step))
            await journal.flush()

    def kept(self) -> Amount:
        allowance = self._driver.state.allowance
        working = self._ask.purpose is Purpose.WORK
        return allowance.kept_for_reviews() if allowance and working else NOTHING

    def stop_clock(self) -> None:
        if self._driver.off_loop():
            self._driver.on_loop(self.stop_clock)
            return
        if parent := self._driver.parent:
            parent._host.stop_clock()
        self._pauses += 1
        if self._scope and self._pauses == 1:
            self._seconds_left = self._driver.watchdog.pause(self._scope)

    def start_clock(self) -> None:
        if self._driver.off_loop():
            self._driver.on_loop(self.start_clock)
            return
        if parent := self._driver.parent:
            parent._host.start_clock()
        self._pauses -= 1
        if self._scope and not self._pauses:
            self._driver.watchdog.watch(self._scope, self._seconds_left)

    def end(self) -> None:
        if self._scope:
            self._driver.watchdog.forget(self._scope)
        # The scope goes on to the slot's next call, which a straggler from this one must not touch.
        self._scope = None
        if self._uncounted:
            self._driver.report(self._ask, UsageReported(self._uncounted))
