"""An activity's ledger, which spends what the workflow's ledger lends it."""

from itertools import count
from typing import Any

import anyio
from anyio.lowlevel import checkpoint
from temporalio import activity
from temporalio.client import (
    WorkflowHandle,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.service import RPCError

from teamrunner.calls.reservations import borrowing_ledger
from teamrunner.core.budget import Amount, Ledger
from teamrunner.core.errors import FatalError
from teamrunner.core.events import BudgetLeft
from teamrunner.integrations.temporal.messages import DRAW, Draw
from teamrunner.integrations.temporal.outages import PASSING

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


def activity_ledger(room: BudgetLeft) -> Ledger:
    info, numbers = activity.info(), count(1)
    run = activity.client().get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)

    async def borrow(used: Amount, need: Amount) -> Amount:
        draw = Draw(activity_id=info.activity_id, number=next(numbers), used=used, need=need)
        tries = 1
        while not (credit := await _ask(run, draw)):
            # The server lets only ten updates wait at once, so calls do their waiting here.
            await anyio.sleep(min(_FIRST_PAUSE * tries, _LONGEST_PAUSE))
            tries += 1
            # A worker that replays the run hears a request ahead of the last call's end, and would
            # refuse it for ever. Now and then one goes on record, and the next comes after it.
            draw.insists = tries > 2 and tries.bit_count() == 1
        return credit

    return borrowing_ledger(Amount.up_to(room.tokens, room.cost_usd, room.calls), borrow)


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
