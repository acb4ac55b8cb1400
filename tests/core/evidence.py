"""The simulation's own books of what vouches for each task, kept from what its calls answered."""

from teamrunner.core.stages import Purpose
from teamrunner.core.tasks import CheckResult

ORDER = ["unverified", "reviewed", "agreed", "checked"]


def check_results(request, verification, rng, *, passed):
    """What the engine's checks might give: free ones, the caller's, and the task's own."""
    if request.task is None:
        return tuple(CheckResult(name, passed, "output") for name in verification.final_checks)
    free = [CheckResult("examples", True, "", "examples", rng.random() < 0.5)] * rng.randint(0, 1)
    names = filter(None, [*verification.checks, request.task.check])
    if not passed:
        return (*free, CheckResult("check", False, "output"))
    return (*free, *(CheckResult(name, True, "output") for name in names))


class Evidence:
    def __init__(self, case):
        self.case = case
        self.callers_lines = {task["check"] for task in case.plan if case.ready_plan}
        # By task id: its own check, whether that failed before the work, and its grade once done.
        self.line, self.failed_before, self.grades = {}, {}, {}
        # What has seen each task's latest work, and the tasks whose files may have been changed.
        self.passed, self.approved, self.touched = {}, set(), set()

    def check_start(self, request):
        if request.purpose is not Purpose.WORK:
            return
        id_, line = request.task_id, self.line[request.task_id]
        is_due = bool(line) and line not in self.callers_lines and id_ not in self.touched
        assert request.needs_baseline == is_due, "the lead's check is not run once, before the work"
        self.touched.add(id_)
        self.passed[id_] = set()
        self.approved.discard(id_)

    def hear(self, request, reply):
        if request.purpose is Purpose.CHECK and reply:
            self.passed[request.task_id] = {
                *self.case.verification.checks,
                self.line[request.task_id],
            }
        elif reply == "APPROVED":
            self.approved.add(request.task_id)

    def note_done(self, id_):
        self.grades[id_] = self.grade(id_)

    def may_land(self, id_):
        required = self.case.config.require or "unverified"
        is_enough = ORDER.index(self.grade(id_)) >= ORDER.index(required)
        return is_enough or bool(self.case.verification.final_checks)

    def grade(self, id_):
        counting = set(self.case.verification.checks)
        if (line := self.line[id_]) and (line in self.callers_lines or self.failed_before.get(id_)):
            counting.add(line)
        unchecked = "reviewed" if id_ in self.approved else "unverified"
        return "checked" if counting & self.passed[id_] else unchecked

    def check_the_end(self, result, tasks, counted, unlanded, *, whole_passed):
        """`counted` are the ids of the done tasks that the result rests on."""
        for task in tasks:
            assert task.assurance == self.grades.get(task.id, "unverified"), "a task's false grade"
        weakest = min((self.grades[id_] for id_ in counted), key=ORDER.index, default="unverified")
        grade = "checked" if whole_passed else weakest
        assert result.assurance == grade, "a result's false grade"
        is_enough = ORDER.index(grade) >= ORDER.index(self.case.config.require or "unverified")
        assert is_enough or not result.success, "done below the required grade"
        is_held = not all(map(self.may_land, unlanded))
        assert result.stop_reason != "low_assurance" or is_held or not is_enough
