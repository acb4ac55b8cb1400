"""The simulation's books of what was asked, answered and said, and the rules that they show."""

from collections import defaultdict
from dataclasses import dataclass, field
from random import Random

from teamrunner import Question, Verdict
from teamrunner.core import events as ev
from teamrunner.core.stages import CallRequest, Purpose


def questions_of(case, request):
    """Return what a call asks whenever it is made, in groups that it asks at once."""
    rng = Random(f"{case.seed} {request.id} asks")
    if request.purpose is Purpose.APPROVE:
        return [[Question(id=request.id, kind="plan", text="?")]] if case.asking else []
    return [
        [
            Question(id=f"{request.id} {group}.{n}", kind=rng.choice(["text", "tool"]), text="?")
            for n in range(rng.randint(1, 2))
        ]
        for group in range(2)
        if rng.random() < case.asking
    ]


def asked(question):
    return ev.QuestionAsked(question, (question.id,) if question.kind == "tool" else ())


def answer_to(question, text="yes"):
    value = f"[{text} to {question.id}]" if question.kind == "text" else Verdict(text == "yes")
    return ev.QuestionAnswered(question.id, value)


@dataclass(eq=False)
class Call:
    """A call in flight. `waits` says for each question whether an approver is at it."""

    request: CallRequest
    to_ask: list
    waits: dict = field(default_factory=dict)
    has_slot: bool = True
    has_noted: bool = False

    @property
    def needs_the_inbox(self):
        return not (self.has_slot or any(self.waits.values()))


class Conversation:
    """What people and members have said, and who has been shown it."""

    def __init__(self, seen):
        self.seen = seen
        self.questions, self.asker, self.answers = {}, {}, {}
        # By id, the calls that must not start again without an answer.
        self.parked = {}
        self.guidance, self.follow_ups, self.warnings = [], [], []
        # The guidance that each call has been shown, by its id, and that any has.
        self.shown, self.ever_shown = defaultdict(set), set()
        # By task id: who has given a result, and the last call that did.
        self.workers, self.last_work = defaultdict(set), {}

    def hear(self, event):
        match event:
            case ev.QuestionAsked(question=question):
                assert question.id not in self.questions, "a question is announced twice"
                self.questions[question.id], self.asker[question.id] = question, event
            case ev.QuestionAnswered(question_id=id_):
                assert id_ not in self.answers, "a second answer counts"
                self.answers[id_] = event.answer
                self.parked.pop(self.asker[id_].call, None)
            case ev.CallContinued(answered=True):
                assert event.question_id in self.answers, "a call goes on with no answer"
            case ev.GuidanceGiven():
                assert all(event.text != each.text for each in self.guidance), "said twice"
                self.guidance.append(event)
            case ev.FollowedUp():
                assert event.message not in self.follow_ups, "a follow-up counts twice"
                self.follow_ups.append(event.message)
            case ev.Notice():
                self.warnings.append(event.message)

    def bears_on(self, task_id, reader):
        sees_all = reader is None or reader in self.seen.outputs
        return sees_all or task_id in (None, reader, *self.seen.stands_for[reader])

    def users_guidance(self, task_id):
        return [g for g in self.guidance if not g.member_id and self.bears_on(g.for_task, task_id)]

    def missed(self, task_id, call_id):
        return [g for g in self.users_guidance(task_id) if g.text not in self.shown[call_id]]

    def show(self, request, text):
        """Note what a member reads, in its prompt or in mid-call."""
        for each in self.guidance:
            if each.text not in text:
                continue
            self.shown[request.id].add(each.text)
            self.ever_shown.add(each.text)
            assert self.bears_on(each.for_task, request.task_id), "guidance goes to another task"
            if request.purpose is Purpose.REVIEW:
                assert each.member_id not in self.workers[request.task_id], (
                    "a worker instructs its reviewer"
                )

    def check_start(self, request):
        if self.parked.pop(request.id, None):
            is_free = request.purpose is Purpose.APPROVE or request.steps
            assert is_free, "a call that waited starts again with no answer"
        if request.member.id == ev.ENGINE:
            return
        self.shown.pop(request.id, None)
        self.show(request, request.prompt)
        assert request.steps or not self.missed(request.task_id, request.id), "guidance is left out"
        assert all(each in request.prompt for each in self.follow_ups), "a follow-up is left out"
        for id_, answer in self.answers.items():
            asker = self.asker[id_]
            if isinstance(answer, str) and self.bears_on(asker.task_id, request.task_id):
                assert (answer in request.prompt) is (asker.call != request.id), "an answer is lost"

    def note_cut(self, call):
        if call.needs_the_inbox and self.answers.keys().isdisjoint(call.waits):
            self.parked[call.request.id] = call

    def check_the_end(self, result):
        open_ids = {question.id for question in result.questions}
        assert not open_ids & self.answers.keys(), "an answered question is open"
        assert open_ids or result.stop_reason != "waiting", "the run waits for nothing"
        if result.success:
            assert not open_ids, "a finished run has a question"
            for text in {each.text for each in self.users_guidance(None)} - self.ever_shown:
                assert any(text in each for each in self.warnings), "guidance is silently ignored"
