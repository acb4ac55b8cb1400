"""The soak's orders, and the account of how each ended. It keeps counts, so that it cannot grow."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from benchmarks.workload import calls_in, goal
from teamrunner import LLMError, PlanError, TeamRunResult, TeamTask, Usage

# What the mock model reports for each whole reply.
INPUT_TOKENS, OUTPUT_TOKENS = 200, 100
LARGEST_PLAN = 10
# How the client's errors begin, once its retries have run out.
_GAVE_UP, _OUTAGE = "openai/gpt-4o-mini failed", "openai/gpt-4o-mini is unavailable"
_MOST_NAMED = 10


def tasks_in(order: int) -> int:
    """Most plans are small. Every twentieth is long enough to have a task rejected."""
    return LARGEST_PLAN if order % 20 == 0 else 1 + order % 2


def asks(order: int) -> bool:
    return order % 5 == 1


def draws_candidates(order: int) -> bool:
    """Small plans only: the mock mends a draft that it is shown, and candidates start afresh."""
    return order % 7 == 3 and tasks_in(order) < LARGEST_PLAN


def calls_of(order: int) -> int:
    """Two candidates agree, so they add one call to each task."""
    return calls_in(tasks_in(order)) + draws_candidates(order) * tasks_in(order)


def goal_of(order: int) -> str:
    return f"{goal(tasks_in(order))} For order {order}."


def wanted(order: int) -> list[str]:
    return [
        f"{'DRAFT' if item % 10 else 'MENDED'} {'word ' * 100}order {order} item {item}"
        for item in range(1, tasks_in(order) + 1)
    ]


@dataclass(slots=True)
class Ledger:
    """Each run is `right`, `gave_up` (its retries ran out, and it said so) or `lost`."""

    runs: Counter[str] = field(default_factory=Counter)
    usage: Usage = field(default_factory=Usage)
    agreed: int = 0
    # Runs that got no plan raise, and so report no usage.
    unplanned: int = 0
    # Runs that an outage ended. It cancels their other calls, which the server may yet answer.
    outages: int = 0
    losses: list[str] = field(default_factory=list)

    def enter(self, order: int, result: TeamRunResult) -> None:
        self.usage += result.usage
        outputs, tokens = wanted(order), calls_of(order) * (INPUT_TOKENS + OUTPUT_TOKENS)
        if not result.success:
            if _gave_up(result, outputs):
                self.runs["gave_up"] += 1
                self.outages += _OUTAGE in (result.error or "")
            else:
                self._lose(order, f"it ended with {result.stop_reason}: {result.error}")
        elif result.output != "\n\n".join(outputs):
            self._lose(order, f"its output is wrong, and ends {result.output[-40:]!r}")
        elif result.usage.total_tokens != tokens:
            self._lose(order, f"it counted {result.usage.total_tokens} tokens, not {tokens}")
        else:
            self.runs["right"] += 1
            self.agreed += all(task.assurance == "agreed" for task in result.done_tasks)

    def enter_error(self, order: int, error: Exception) -> None:
        if isinstance(error.__cause__ if isinstance(error, PlanError) else error, LLMError):
            self.runs["gave_up"] += 1
            self.unplanned += 1
        else:
            self._lose(order, f"it raised {error!r}")

    def problems(self, runs: int, seen: dict[str, Any]) -> list[str]:
        """Return what is amiss after so many runs, given the counts of the server."""
        found = list(self.losses)
        if missing := runs - self.runs["right"] - self.runs["gave_up"]:
            found.append(f"{missing} of {runs} runs were lost")
        # The server refuses the client's probes, which are no part of the workload.
        answered = sum(count for kind, count in seen["calls"].items() if kind != "unknown")
        faults = Counter(seen["faults"])
        ours = self.usage.input_tokens, self.usage.output_tokens
        theirs = answered * INPUT_TOKENS, answered * OUTPUT_TOKENS
        if ours > theirs or (ours < theirs and not self.outages):
            found.append(f"the results count {ours} tokens, and the server {theirs}")
        # A reply that began may be billed. So may a request that a new connection dropped.
        begun = answered + faults["cut"] + faults["error event"]
        least, most = answered if self.unplanned else begun, begun + faults["dropped"]
        if not self.outages and not least <= self.usage.calls <= most:
            found.append(f"the results count {self.usage.calls} calls, not {least} to {most}")
        return found

    def _lose(self, order: int, why: str) -> None:
        self.runs["lost"] += 1
        if len(self.losses) < _MOST_NAMED:
            self.losses.append(f"order {order}: {why}")


def _gave_up(result: TeamRunResult, outputs: list[str]) -> bool:
    """Whether every task is there, rightly done or else held up by a failure of the model."""

    def blames_the_model(task: TeamTask) -> bool:
        return any(_GAVE_UP in (attempt.error or "") for attempt in task.history)

    done, error = {task.result for task in result.done_tasks}, result.error or ""
    return (
        done <= set(outputs)
        and len(done) + len(result.rejected_tasks) + len(result.unfinished_tasks) == len(outputs)
        and all(map(blames_the_model, result.rejected_tasks))
        and (not result.unfinished_tasks or _GAVE_UP in error or _OUTAGE in error)
    )
