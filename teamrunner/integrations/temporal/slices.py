"""An activity's side of a budget: it spends its slice, and asks the workflow for more."""

import math
from functools import partial
from itertools import count
from typing import Any

import anyio
from anyio.lowlevel import checkpoint, current_token
from temporalio import activity
from temporalio.client import (
    WorkflowHandle,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.service import RPCError

from teamrunner.calls.meter import Meter
from teamrunner.core.budget import NOTHING, Amount
from teamrunner.core.errors import FatalError
from teamrunner.core.events import BudgetLeft
from teamrunner.core.usage import Usage
from teamrunner.integrations.temporal.messages import DRAW, Draw
from teamrunner.integrations.temporal.outages import PASSING

# Sums of dollars round differently here and in the workflow, and a slice of $0 covers nothing.
_MARGIN = Amount(usd=1e-9)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class SliceMeter(Meter):
    """Shows the whole run's room, and reserves only from the slice."""

    def __init__(self, room: BudgetLeft) -> None:
        super().__init__(None, None)
        limits = (room.tokens, room.cost_usd, room.calls)
        self._left = Amount.up_to(*limits)
        self._unlimited = Amount(*(math.inf if limit is None else 0 for limit in limits))
        self._slice = self._spent = NOTHING
        self._numbers = count(1)
        self._drawing = anyio.Lock(fast_acquire=True)
        self._loop = current_token()
        info = activity.info()
        self._id = info.activity_id
        self._run = activity.client().get_workflow_handle(
            info.workflow_id or "", run_id=info.workflow_run_id
        )

    def charge(self, usage: Usage) -> None:
        super().charge(usage)
        self._spent += Amount.of(usage)

    def _free(self) -> Amount:
        return (self._slice | self._unlimited) - self._spent - self._reserved

    async def _top_up(self, need: Amount) -> None:
        if current_token() != self._loop:
            # A sync tool is running a team on an event loop of its own.
            draw_there = partial(anyio.from_thread.run, self._top_up, need, token=self._loop)
            await anyio.to_thread.run_sync(draw_there)
            return
        async with self._drawing:
            if self._free().covers(need):
                return
            # The workflow takes back the rest as soon as it hears, so none of it may be spent.
            self._slice = used = self._spent + self._reserved
            draw = Draw(
                activity_id=self._id, number=next(self._numbers), used=used, need=need + _MARGIN
            )
            for tries in count(1):
                # A worker that replays the run hears a draw ahead of the last call's end, and would
                # refuse it for ever. Now and then one goes on record, and the next comes after it.
                draw.insists = tries > 2 and tries.bit_count() == 1
                if granted := await _ask(self._run, draw):
                    self._slice = granted
                    return
                # The server lets only ten updates wait at once, so calls do their waiting here.
                await anyio.sleep(min(_FIRST_PAUSE * tries, _LONGEST_PAUSE))


async def _ask(run: WorkflowHandle[Any, Any], draw: Draw) -> Amount | None:
    try:
        granted = await run.execute_update(DRAW, draw.model_dump_json())
    except WorkflowUpdateFailedError:
        return None
    except WorkflowUpdateRPCTimeoutOrCancelledError:
        # Temporal's client turns a cancellation into this too.
        await checkpoint()
        return None
    except RPCError as error:
        if error.status in PASSING:
            return None
        raise FatalError(f"cannot draw on the run's budget: {error.message}") from None
    return Amount(*granted) if granted else None
