import pytest

from teamrunner import BoardError, TaskStatus, TeamTaskBoard, Verdict
from tests.support.teams import ids

MOVES = {
    "complete": lambda board: board.complete("a", "result"),
    "approve": lambda board: board.approve("a"),
    "reject": lambda board: board.reject("a", "feedback"),
}


def test_the_statuses_are_exactly_five():
    assert list(TaskStatus) == ["todo", "in-progress", "in-review", "done", "rejected"]


def test_a_task_goes_through_rejection_to_done_and_frees_its_dependent():
    board = TeamTaskBoard()
    first = board.post("A")
    second = board.post("B", depends_on=iter([first]))
    task = board.claim("ann")
    assert (task.id, second, board.claim("bob")) == ("task-1", "task-2", None)
    board.complete(first, "draft")
    board.reject(first, "longer")
    assert board.by_status("rejected") == [task]
    assert board.claim("bob") is task
    board.complete(first, "final")
    board.approve(first)
    assert [(a.member_id, a.result, a.verdict) for a in task.history] == [
        ("ann", "draft", Verdict(False, "longer")),
        ("bob", "final", Verdict(True)),
    ]
    assert board.claim("ann") is board.get(second)
    assert (len(board), ids(board), board.by_assignee("bob")) == (2, [first, second], [task])
    assert board.stats() == dict.fromkeys(TaskStatus, 0) | {"done": 1, "in-progress": 1}


def test_only_its_assignee_can_claim_a_task():
    board = TeamTaskBoard()
    board.post("A", assignee="ann", depends_on=None)
    assert board.claim("bob") is None
    assert board.claim("ann").description == "A"


@pytest.mark.parametrize(
    ("status", "before", "legal"),
    [
        ("todo", [], []),
        ("in-progress", [], ["complete"]),
        ("in-review", ["complete"], ["approve", "reject"]),
        ("done", ["complete", "approve"], []),
        ("rejected", ["complete", "reject"], []),
    ],
)
def test_an_illegal_move_raises_and_changes_nothing(status, before, legal):
    board = TeamTaskBoard()
    board.post("A", id="a")
    if status != "todo":
        board.claim("ann")
    for move in before:
        MOVES[move](board)
    unchanged = repr(board.get("a")), board.stats()
    for move in MOVES.keys() - legal:
        with pytest.raises(BoardError, match=f"cannot {move}.*it is {status}"):
            MOVES[move](board)
    assert (repr(board.get("a")), board.stats()) == unchanged


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda board: board.post(""), "empty"),
        (lambda board: board.post("B", id="alpha"), "two tasks"),
        (lambda board: board.post("B", depends_on="ghost"), "ghost"),
        (lambda board: board.post("B", id="b", depends_on=["b"]), "cycle"),
        (lambda board: board.get("alpah"), 'did you mean "alpha"'),
        (lambda board: board.by_status("in_review"), 'did you mean "in-review"'),
        (lambda board: board.complete("alpha", None), "must be text"),
        (lambda board: board.reject("alpha", None), "must be text"),
    ],
)
def test_a_mistake_is_named(misuse, message):
    board = TeamTaskBoard()
    board.post("A", id="alpha")
    with pytest.raises(BoardError, match=message):
        misuse(board)
    assert len(board) == 1
