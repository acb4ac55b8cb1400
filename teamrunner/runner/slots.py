"""Long-lived tasks that make a run's calls, which costs far less than a task for each call."""

from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from teamrunner.runner.contexts import in_context

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")


class Slots(Generic[Job, Outcome]):
    """Starts every job at once, on a slot that is free or else on a new one. It sets no limit.

    `do` gets a scope whose cancellation ends that job alone. `done` gets the job's outcome, or
    `None` after such a cancellation, and may submit more jobs. Each job has its own copy of
    `variables`, so that what it sets, such as a tenant or a span, never reaches the next.
    """

    def __init__(
        self,
        group: TaskGroup,
        variables: Context,
        do: Callable[[Job, anyio.CancelScope], Coroutine[Any, Any, Outcome]],
        done: Callable[[Job, Outcome | None], None],
    ) -> None:
        self._group = group
        self._variables = variables
        self._do = do
        self._done = done
        self._jobs: deque[Job] = deque()
        self._asleep: list[anyio.Event] = []
        # Slots that are on their way to the queue, and will each take one job.
        self._coming = 0

    def submit(self, job: Job) -> None:
        self._jobs.append(job)
        if len(self._jobs) > self._coming:
            self._coming += 1
            if self._asleep:
                self._asleep.pop().set()
            else:
                self._group.start_soon(self._serve, name="teamrunner slot")

    async def _serve(self) -> None:
        try:
            await self._take_jobs()
        except anyio.get_cancelled_exc_class():
            # A task that ends cancelled leaves its frames, and so the run, in a reference cycle.
            if not self._group.cancel_scope.cancel_called:
                raise

    async def _take_jobs(self) -> None:
        while True:
            with anyio.CancelScope() as scope:
                waited = False
                while not scope.cancel_called:
                    # Executors that never wait must not keep other tasks out. But yielding after
                    # every job has all slots free their objects, then all allocate, and that
                    # sets off the garbage collector several times as often.
                    await (checkpoint_if_cancelled() if waited else checkpoint())
                    while not self._jobs:
                        self._coming -= 1
                        self._asleep.append(wake := anyio.Event())
                        await wake.wait()
                    self._coming -= 1
                    job = self._jobs.popleft()
                    outcome, waited = await in_context(self._variables.copy(), self._do(job, scope))
                    self._finish(job, outcome)
            if scope.cancelled_caught:
                self._finish(job, None)

    def _finish(self, job: Job, outcome: Outcome | None) -> None:
        self._coming += 1
        self._done(job, outcome)
