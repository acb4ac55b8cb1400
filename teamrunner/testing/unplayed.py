"""Finding a call among those that one place in a recording has left."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import eq

from teamrunner.core.stages import CallRequest
from teamrunner.core.text import quote
from teamrunner.testing.asked import changed_by_user, diff
from teamrunner.testing.recording import Calls, Kind, Part, Run, Step


class Unplayed:
    """The steps and runs of one place. Texts are compared as `comparable` gives them.

    The earliest step that was asked the same is the one, since tools may call models at once.
    With `reworded`, the user's share of a step will do, and that function is told what differs.
    """

    def __init__(
        self,
        calls: Calls | None,
        label: str,
        comparable: Callable[[str], str] = str,
        reworded: Callable[[Callable[[], str]], None] | None = None,
    ) -> None:
        self.label = label
        self._reworded = reworded
        # A conversation repeats all its earlier turns at each step.
        self._comparable = cache(comparable)
        self._runs = list(calls.runs if calls else ())
        self._recorded = len(calls.steps) if calls else 0
        # By number, each with all that it was asked.
        self.steps: dict[int, tuple[Step, list[Part]]] = {}
        parts: list[Part] = []
        for number, step in enumerate(calls.steps if calls else (), 1):
            parts = parts[: step.kept] + step.asked
            self.steps[number] = step, parts

    def find(self, kind: Kind, parts: Sequence[Part]) -> Step | None:
        number = self._number_of(kind, parts)
        return self.steps[number][0] if number else None

    def take(self, kind: Kind, parts: Sequence[Part]) -> Step | None:
        if not (number := self._number_of(kind, parts)):
            return None
        step, recorded = self.steps.pop(number)
        old, new = self._plain(recorded), self._plain(parts)
        if self._reworded and not _same(old, new):
            self._reworded(lambda: f"{self.label}, step {number}\n{diff(old, new)}")
        return step

    def take_run(self, team: str, run_id: str, goal: str | None) -> Run | None:
        """Return the team's likeliest run. One with another goal will show that in a diff."""
        goal = goal and self._comparable(goal)

        def unlikeness(run: Run) -> tuple[bool, bool]:
            return run.run_id != run_id, (run.goal and self._comparable(run.goal)) != goal

        found = min((run for run in self._runs if run.team == team), key=unlikeness, default=None)
        self._runs = [run for run in self._runs if run is not found]
        return found

    def why_not(self, kind: Kind, parts: Sequence[Part]) -> str:
        """Say why `take` found nothing."""
        for number, (step, recorded) in self.steps.items():
            if step.kind == kind:
                old, new = self._plain(recorded), self._plain(parts)
                changes = diff(*_users_changes(old, new)) if self._reworded else diff(old, new)
                return f"{self.label}, step {number}: the prompt has changed\n{changes}"
        number = self._recorded - len(self.steps) + 1
        changes = diff([], self._plain(parts[-1:]))
        return f"{self.label}, step {number}: this {kind} call is not in the recording\n{changes}"

    def leftover(self) -> str | None:
        """Name something that was recorded here and not played, if there is any."""
        for number, (step, _) in self.steps.items():
            return f"{self.label}, step {number}: the recorded {step.kind} call was not made"
        for run in self._runs:
            return f"{self.label}: the recorded run of the team {quote(run.team)} was not started"
        return None

    def _number_of(self, kind: Kind, parts: Sequence[Part]) -> int | None:
        plain = self._plain(parts)
        left = {number: each for number, (step, each) in self.steps.items() if step.kind == kind}
        for number, recorded in left.items():
            if len(recorded) == len(plain) and _same(self._plain(recorded), plain):
                return number
        for number, recorded in left.items() if self._reworded else ():
            if eq(*_users_changes(self._plain(recorded), plain)):
                return number
        return None

    def _plain(self, parts: Sequence[Part]) -> list[Part]:
        return [(part[0], self._comparable(part[1]), self._comparable(part[-1])) for part in parts]


def _same(old: Sequence[Part], new: Sequence[Part]) -> bool:
    return [part[:2] for part in old] == [part[:2] for part in new]


def _users_changes(old: Sequence[Part], new: Sequence[Part]) -> tuple[list[Part], list[Part]]:
    return changed_by_user(old, new), changed_by_user(new, old)


def key_of(ask: CallRequest) -> tuple[str, str | None, int, int]:
    return ask.purpose.value, ask.task.id if ask.task else None, ask.attempt, ask.repeat


def label_of(member: str, purpose: str, task: str | None, attempt: int, repeat: int) -> str:
    subject = f"{purpose} of {quote(task)}" if task else purpose
    again = f", repeat {repeat}" if repeat else ""
    return f"{quote(member)}, {subject}, attempt {attempt}{again}"
