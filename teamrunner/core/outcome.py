"""Why a run ends, once it has nothing in flight and nothing that it may start."""

from teamrunner.core.errors import listed
from teamrunner.core.events import StopReason
from teamrunner.core.evidence import feedback_of
from teamrunner.core.limits import TRIES
from teamrunner.core.state import RunState


def outcome(state: RunState) -> tuple[StopReason, str | None]:
    """Return the stop reason, and what went wrong if that needs words."""
    stopping, course, pipeline = state.stopping, state.course, state.pipeline
    if stopping and (stopping.reason == "error" or not state.finished):
        return stopping.reason, stopping.error
    if state.finished:
        return "done", None
    planning = not course.planned or state.may_replan
    if course.failure and len(course.failures) == TRIES:
        return "error", f"the lead gave no usable plan in {TRIES} tries: {course.failure.reason}"
    if (output := state.board.output) and output.error and pipeline.is_exhausted(output):
        return "error", f"the lead gave no usable output in {TRIES} tries: {output.error}"
    # Only the budget can be what holds back a call that is due.
    writing = state.board.all_done and state.lacks_output and pipeline.output_is_open
    if state.out_of_budget or planning or writing or pipeline.has_work_waiting:
        return "budget", None
    if stuck := pipeline.review_failures:
        reason = next(iter(stuck.values()))[-1].reason
        return "error", f"no verdict on {listed(stuck)} in {TRIES} reviews: {reason}"
    if course.failed_checks:
        return "checks_failed", feedback_of(course.failed_checks)
    return "max_rounds", None
