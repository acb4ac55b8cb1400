"""What a report says of a run, read from the file with no browser."""

import shutil
import time
from pathlib import Path

import anyio
import anyio.to_thread
import pytest

from teamrunner import Budget, FatalError, PlanError, SQLiteStore, Verdict, current_call
from teamrunner.cli.journal import RunRef
from teamrunner.cli.report import page
from teamrunner.cli.report.facts import facts_of as facts_from
from tests.cli.report.runs import (
    facts_in,
    failed_run,
    journal_of,
    paid,
    picky,
    report_of,
    retimed,
)
from tests.store.recording import stored_runner
from tests.support.teams import Script, echo, hang, plan, task
from tests.support.verified import says_good

FORMAT_1 = Path(__file__).parents[2] / "data" / "format-1" / "journal" / "runs.db"


def facts_of(store, run_id="job"):
    return facts_in(report_of(store, run_id))


def column(rows, key):
    return {row.get("id") or row["name"]: row[key] for row in rows}


def dollars(rows):
    return {name: spend["usd"] for name, spend in column(rows, "spend").items() if "usd" in spend}


def test_a_failed_run_names_the_task_its_last_feedback_and_what_it_blocked(tmp_path):
    facts = facts_of(failed_run(tmp_path))
    assert facts["headline"] == '"bad" did not pass in 2 attempts, which blocked 2 other tasks.'
    assert facts["causes"] == [
        {
            "task": 1,
            "title": "was rejected by reviewer on attempt 2",
            "text": "fault 2",
            "telling": "",
        }
    ]
    assert [t["status"] for t in facts["tasks"]] == ["done", "rejected", "blocked", "blocked"]
    assert [t["depth"] for t in facts["tasks"]] == [0, 1, 2, 3]


def test_cost_adds_up_by_member_by_task_and_by_activity(tmp_path):
    facts = facts_of(failed_run(tmp_path))
    assert facts["spend"] == {"usd": 7.75, "tokens": 315, "output": 30, "calls": 6}
    assert dollars(facts["members"]) == {"worker": 7, "reviewer": 0.75}
    assert dollars(facts["tasks"]) == {"a": 1.25, "bad": 6.5}
    assert dollars(facts["activities"]) == {"work": 1, "wasted": 6, "review": 0.75}


def test_a_member_with_no_price_does_not_hide_what_the_others_cost(tmp_path):
    facts = facts_of(journal_of(tmp_path, paid, [task("a")], reviewer=Script("APPROVED")))
    assert (facts["measure"], facts["spend"]["usd"], facts["spend"]["unpriced"]) == ("usd", 1, True)


def test_with_no_price_at_all_tokens_are_the_measure(tmp_path):
    async def unpriced(prompt):
        current_call().report_usage(input_tokens=5)
        return "result"

    facts = facts_of(journal_of(tmp_path, unpriced, [task("a")], reviewer=Script("APPROVED")))
    assert facts["measure"] == "tokens"


def test_calls_that_overlap_share_the_time_and_get_rows_of_their_own(tmp_path):
    store = journal_of(tmp_path, echo, [task("a"), task("b")], reviewer=picky, concurrency=2)
    moments = {"task_submitted": 8, "review_started": 9, "task_approved": 11, "run_ended": 12}
    now = 0

    def time_of(event):
        nonlocal now
        return 100 + (now := moments.get(event.type, now))

    facts = facts_of(retimed(store, time_of))
    assert column(facts["activities"], "seconds") == {"work": 8, "review": 2, "other": 2}
    assert [(s["start"], s["end"], s["row"]) for s in facts["spans"]] == [
        *((0, 8, row) for row in (0, 1)),
        *((9, 11, row) for row in (0, 1)),
    ]


async def refuse(tasks):
    return Verdict(False, "Too costly")


@pytest.mark.parametrize(
    ("settings", "headline", "cause"),
    [
        ({"worker": Script(OSError("no disk"))}, '"a" did not pass', "failed on attempt 3"),
        ({"options": {"checks": [says_good]}}, '"a" did not pass', 'the check "says_good"'),
        ({"options": {"final_checks": [says_good]}}, 'final check "says_good"', "Say good."),
        ({"worker": Script(FatalError("no credit"))}, "An error stopped", "no credit"),
        ({"reviewer": Script("Hm")}, "An error stopped", "got no verdict"),
        ({"run": {"approve_plan": refuse}}, "The plan was refused.", "Too costly"),
        ({"worker": hang, "run": {"budget": Budget(max_seconds=0.01)}}, "used up the time", ""),
        (
            {"run": {"budget": Budget(max_calls=1)}, "tasks": [task("a"), task("b")]},
            "The budget (1 call) had no room for the next call. It can be resumed.",
            "",
        ),
    ],
)
def test_each_way_of_failing_is_explained(tmp_path, settings, headline, cause):
    facts = facts_of(journal_of(tmp_path, **{"worker": echo, "tasks": [task("a")]} | settings))
    assert facts["label"] == "Not done"
    assert headline in facts["headline"]
    said = " ".join(f"{each['title']} {each['text']}" for each in facts["causes"])
    assert cause in said if cause else not said


def test_a_run_with_no_plan_keeps_each_of_the_leads_replies(tmp_path):
    with pytest.raises(PlanError):
        journal_of(tmp_path, echo, lead=Script("one", "two", "three"))
    facts = facts_of(SQLiteStore(tmp_path / "runs.db"))
    assert "no usable plan" in facts["causes"][0]["text"]
    assert [span["details"]["reply"] for span in facts["spans"]] == ["one", "two", "three"]


def test_a_replaced_task_leads_to_its_replacement_and_is_no_cause_of_failure(tmp_path):
    lead = Script(plan(task("bad"), task("z", "bad")), plan(task("new", replaces=["bad"])))
    store = journal_of(tmp_path, paid, lead=lead, reviewer=picky, max_rounds=1, max_replans=1)
    facts = facts_of(store)
    assert facts["headline"].endswith("vouches for all of it. The lead replaced 1 failed task.")
    assert column(facts["tasks"], "depth") == {"bad": 0, "new": 1, "z": 2}
    assert (facts["tasks"][0]["status"], facts["tasks"][0]["replacedBy"]) == ("replaced", [2])


def test_a_running_run_has_its_open_calls_go_on_to_now(tmp_path):
    store = SQLiteStore(tmp_path / "runs.db")

    async def look(prompt):
        seen.append((time.time(), await anyio.to_thread.run_sync(facts_of, store)))
        return "result"

    seen = []
    journal_of(tmp_path, look, [task("a"), task("b")])
    asked, facts = seen[1]
    assert facts["headline"] == "The run is still going, with 1 call in flight."
    assert column(facts["tasks"], "status") == {"a": "done", "b": "working"}
    assert facts["spans"][1]["outcome"] == "open"
    assert facts["spans"][1]["end"] > asked - facts["began"]


def test_the_time_between_a_crash_and_its_resume_is_not_running_time(tmp_path):
    first = journal_of(tmp_path, paid, [task("a")])
    moments = {"run_started": 100, "planned": 100, "task_started": 101, "usage": 104}
    store = retimed(first, lambda event: moments.get(event.type))
    facts = facts_of(store)
    assert (facts["label"], facts["tasks"][0]["status"]) == ("Interrupted", "interrupted")
    assert (facts["seconds"], facts["spans"][0]["outcome"]) == (4, "cut")

    before = time.time()
    anyio.run(stored_runner(store, paid).resume, "job")
    facts = facts_of(store)
    ((cut, again), (pause,)) = facts["spans"], facts["pauses"]
    assert (cut["start"], cut["end"], cut["outcome"], again["start"]) == (1, 4, "cut", 4)
    assert (cut["attempt"], again["attempt"], dollars(facts["tasks"])) == (1, 1, {"a": 2})
    assert (pause["at"], pause["reason"]) == (4, "interrupted")
    assert before <= 104 + pause["seconds"] <= time.time()


def test_any_prefix_of_a_stored_run_has_a_report_whose_parts_add_up(tmp_path):
    store = SQLiteStore(shutil.copy(FORMAT_1, tmp_path))
    for run_id in ("merged", "killed"):
        events = anyio.run(store.events, run_id)
        for count in range(1, len(events) + 1):
            facts = facts_from(RunRef(store, run_id), events[:count])
            for rows in (facts["activities"], facts["members"]):
                calls = sum(row["spend"].get("calls", 0) for row in rows)
                assert calls == facts["spend"].get("calls", 0)
            seconds = sum(column(facts["activities"], "seconds").values())
            assert seconds == pytest.approx(facts["seconds"])


def test_work_from_before_a_redo_is_kept_and_counts_as_rejected(tmp_path):
    facts = facts_of(SQLiteStore(shutil.copy(FORMAT_1, tmp_path)), "merged")
    ours = [span for span in facts["spans"] if span["task"] == 0]
    (bounce,) = (n for n, s in enumerate(ours) if (s["kind"], s["outcome"]) == ("land", "rejected"))
    before = [span for span in ours[:bounce] if span["kind"] == "work"][-1]
    assert (before["wasted"], before["details"]["text"]) == (True, "wrote a")
    assert [pause["reason"] for pause in facts["pauses"]] == ["error"]


def test_a_task_that_was_done_before_the_run_shows_its_result(tmp_path):
    store = SQLiteStore(tmp_path / "runs.db")
    runner = stored_runner(store)
    board = runner.task_board
    id_ = board.post("old")
    board.claim("worker"), board.complete(id_, "its result"), board.approve(id_)
    anyio.run(lambda: runner.run_until_done("Go", tasks=[task("new", id_)], run_id="job"))
    assert [each.get("earlier") for each in facts_of(store)["tasks"]] == ["its result", None]


def test_long_texts_are_cut_until_the_file_is_small_and_short_ones_stay(tmp_path, monkeypatch):
    worker = Script("a" * 150_000 + "end", "b" * 30_000, "short")
    store = journal_of(tmp_path, worker, [task("a"), task("b"), task("c")])
    first, second, _ = (span["details"]["text"] for span in facts_of(store)["spans"])
    assert ("50,003 characters cut" in first, first[-3:], len(second)) == (True, "end", 30_000)

    monkeypatch.setattr(page, "MAX_TOTAL_CHARS", 50_000)
    facts = facts_of(store)
    assert (facts["cutTo"], facts["spans"][2]["details"]["text"]) == (12_500, "short")
    assert all("characters cut" in span["details"]["text"] for span in facts["spans"][:2])
