import pytest

from teamrunner.runner import run
from tests.support.docs_runner import as_a_reader


@pytest.fixture
def server(tmp_path):
    with as_a_reader(tmp_path) as server:
        yield server


@pytest.fixture
def mishaps(monkeypatch):
    """Each failed attempt and each run that was not done: a run returns these, and raises none."""
    found, result_of = [], run.result_of

    def note(state):
        result = result_of(state)
        attempts = (attempt for task in state.board.tasks.values() for attempt in task.history)
        found.extend(attempt.error for attempt in attempts if attempt.error)
        if not result.success:
            found.append(result.stop_reason)
        return result

    monkeypatch.setattr(run, "result_of", note)
    return found
