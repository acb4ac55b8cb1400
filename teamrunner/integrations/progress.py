"""A run's progress in one line, for callers that wait."""

from teamrunner.core import events as ev


class Progress:
    """The ids of the run's `tasks`, how many are `done`, and the latest `news`."""

    def __init__(self) -> None:
        self.news = "starting"
        self.tasks: set[str] = set()
        self.done = 0
        self._lands = False

    @property
    def line(self) -> str:
        return f"{self.done} of {len(self.tasks)} done: {self.news}" if self.tasks else self.news

    def apply(self, event: ev.Event) -> bool:
        """Take the run's next event, and say whether it is news."""
        if news := self._news_in(event):
            self.news = news
        return bool(news)

    def _news_in(self, event: ev.Event) -> str | None:
        match event:
            case ev.RunStarted():
                self._lands = event.verification.isolated
                self.tasks.update(task.id for task in event.tasks if task.status != "done")
                return f"run {event.run_id} started"
            case ev.LeadAsked():
                return "planning"
            case ev.Planned():
                self.tasks.update(task.id for task in event.tasks)
                self.tasks.difference_update(id_ for task in event.tasks for id_ in task.replaces)
                return "planned"
            case ev.TaskPosted():
                self.tasks.add(event.task_id)
            case ev.TaskStarted():
                which = f"attempt {event.attempt}"
                which += f", candidate {event.candidate}" if event.candidate else ""
                return f"{event.task_id} started by {event.member_id} ({which})"
            case ev.TaskSubmitted():
                return f"{event.task_id} is in review"
            case ev.TaskFailed():
                return f"{event.task_id} {'is blocked' if event.blocked else 'failed'}"
            case ev.TaskRejected():
                return f"{event.task_id} was rejected"
            case ev.TaskApproved() if self._lands:
                return f"{event.task_id} was approved"
            case ev.TaskApproved() | ev.TaskLanded():
                self.done += 1
                return f"{event.task_id} is done"
            case ev.CallWaiting():
                return f"{event.task_id or 'the plan'} waits for a person's answer"
            case ev.FinalChecksStarted():
                return "running the final checks"
        return None
