"""`teamrunner ui` in real Chromium, on runs of other processes."""

import json
import signal
import threading

import anyio
import httpx
import pytest

from teamrunner import Question, current_call
from tests.cli.report.runs import aside, journal_of, paid, panel_on, words
from tests.support.model_server import Reply
from tests.support.teams import task

pytestmark = pytest.mark.slow


@pytest.fixture
def ui(teamrunner, page):
    process = teamrunner.start("ui", "--store", "runs.db")
    address = process.stdout.readline().strip()
    page.may_ask = address.partition("#")[0]
    yield address
    page.goto("about:blank")
    process.send_signal(signal.SIGINT)
    assert address.partition("=")[2] not in process.communicate(timeout=60)[1]
    assert process.returncode == 130


def test_a_person_follows_steers_approves_and_follows_up(page, ui, teamrunner, model, tmp_path):
    page.goto(ui)
    page.get_by_text("There are none yet").wait_for()
    assert "token" not in page.url
    flags = ("--store", "runs.db", "--run-id", "a/b.c", "--approve-plan", "--ask-later")
    assert teamrunner("run", "Do both jobs", *flags).returncode == 3
    page.get_by_role("link", name="Do both jobs").click()
    assert "alpha job" in words(page.get_by_label("Question", exact=True))
    page.get_by_label("Guidance for the team").fill("Be brief")
    page.get_by_role("button", name="Approve").click()
    page.get_by_text("The run has its answers").wait_for()
    # What is being typed has outlasted the redrawing.
    page.get_by_role("button", name="Send").click()
    page.locator("#inbox").get_by_text("Be brief").wait_for()

    page.get_by_role("button", name="Resume here").click()
    page.get_by_text("Both tasks are done").wait_for()
    assert "Be brief" in json.dumps(model.server.requests[-1].body)
    assert words(page.locator("#output pre")) == "did alpha job did beta job"
    model.tasks = ["gamma job"]
    page.get_by_label("Ask the team for more").fill("-- and a third")
    page.get_by_role("button", name="Follow up").click()
    page.get_by_label("Feedback, if you have any").fill("Too small")
    page.get_by_role("button", name="Refuse").click()
    page.locator("#inbox").get_by_text("Too small").wait_for()


def test_the_page_moves_with_a_run_and_keeps_the_readers_place(page, ui, teamrunner, model):
    model.tasks, free = ["alpha job", "beta job", "gamma job"], threading.Event()

    def work(request):
        if (name := model.task_of(request)) == "alpha job":
            return "did **alpha**"
        return Reply(stall=True) if name == "gamma job" or not free.is_set() else "did beta"

    model.work = work
    flags = ("--store", "runs.db", "--run-id", "a")
    process = teamrunner.start("run", "Go", *flags)
    page.goto(ui)
    page.get_by_role("link", name="running Go").click()
    page.locator("#board tr", has_text="done").get_by_role("link").click()
    panel = panel_on(page, "task-1")
    panel.locator("strong").dblclick()
    process.kill()
    page.locator("#outcome").get_by_text("Interrupted").wait_for()
    assert page.evaluate("getSelection().toString()") == "alpha"
    page.keyboard.press("Escape")
    page.wait_for_url("**/?run=a")
    page.get_by_label("Search the tasks").fill("beta")
    free.set()
    process = teamrunner.start("resume", "a", "--store", "runs.db")
    page.locator("#board tbody tr", has_text="done").wait_for()
    assert page.locator("#board tbody tr").count() == 1
    assert page.evaluate("document.activeElement.value") == "beta"
    page.get_by_role("button", name="Cancel the run").click()
    page.get_by_text("The run was cancelled").wait_for()
    assert process.wait(60) == 1


def test_a_question_of_a_python_program_is_answered_by_keyboard_on_a_phone(page, ui, tmp_path):
    async def asks(prompt):
        return await current_call().ask("Which <b>colour</b>\u202e?")

    store = journal_of(tmp_path, asks, [task("a")])
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(ui.replace("#", "?run=job#"))
    assert "Which <b>colour</b>\\u202e?" in words(page.get_by_label("Question", exact=True))
    page.locator(".question button:enabled").wait_for()
    while page.evaluate("document.activeElement.ariaLabel") != "Your answer":
        page.keyboard.press("Tab")
    page.keyboard.type("red")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.get_by_text("in the Python program that started it").first.wait_for()
    page.get_by_text("The run has its answers").wait_for()
    assert not page.get_by_role("button", name="Resume here").count()
    assert aside(anyio.run, store.unread, "job")[0].message.answer == "red"


def test_a_run_with_no_budget_left_offers_the_command_and_no_button(page, ui, teamrunner):
    teamrunner("run", "Do both jobs", "--store", "runs.db", "--max-total-tokens", "1")
    page.goto(ui)
    page.get_by_role("link", name="Do both jobs").click()
    page.get_by_text("--max-total-tokens 2").wait_for()
    for name in "Resume here", "Follow up":
        assert not page.get_by_role("button", name=name).count()


def test_a_second_click_does_not_approve_the_next_question(page, ui, tmp_path):
    async def pays(prompt):
        call = current_call()
        await call.put(Question(id="", kind="tool", text="Pay?", arguments={"to": call.task.id}))

    store = journal_of(tmp_path, pays, [task("a"), task("b")])
    page.goto(ui.replace("#", "?run=job#"))
    page.get_by_role("button", name="Approve").first.click()
    page.wait_for_function("() => document.querySelectorAll('.question').length === 1")
    assert page.get_by_role("button", name="Approve").is_disabled()
    assert page.evaluate("document.activeElement.tagName") == "TEXTAREA"
    assert len(aside(anyio.run, store.unread, "job")) == 1


def test_a_run_that_ends_under_the_reader_leaves_nothing_stale_or_sent(page, ui, teamrunner, model):
    flags = ("--store", "runs.db", "--run-id", "a")
    model.work = Reply(stall=True)
    process = teamrunner.start("run", "Go", *flags)
    page.goto(ui)
    page.get_by_role("link", name="running Go").click()
    page.get_by_label("Guidance for the team").fill("Be brief")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.verdict p'))")
    process.kill()
    model.work = "done"
    assert teamrunner("resume", "a", "--store", "runs.db").returncode == 0
    page.locator("#output h2").get_by_text("Output", exact=True).wait_for()
    page.locator("h1").click()
    page.get_by_text("Both tasks are done").wait_for()
    calls = len(model.server.requests)
    page.get_by_role("button", name="Send").click()
    page.get_by_text("The run ended before this was sent").wait_for()
    assert len(model.server.requests) == calls


def test_a_wrong_token_a_foreign_host_and_a_foreign_origin_get_nothing(page, ui, tmp_path):
    journal_of(tmp_path, paid, [task("a")])
    url, _, token = ui.partition("#token=")
    right = {"Authorization": f"Bearer {token}"}
    cases = [
        (right, 200),
        ({}, 401),
        ({"Authorization": f"Bearer {token}x"}, 401),
        (right | {"Host": "example.invalid"}, 403),
        (right | {"Origin": "http://127.0.0.1:1"}, 403),
    ]
    with httpx.Client(base_url=url, trust_env=False) as client:
        for path in ("runs", "runs/job", "runs/job/facts", "runs/job/events"):
            assert [client.get(path, headers=h).status_code for h, _ in cases] == [
                status for _, status in cases
            ]
        assert "The goal" not in client.get("").text
    page.goto(f"{url}#token=wrong")
    page.get_by_text("Open the whole address").wait_for()
    page.goto("about:blank")
    assert all("401" in each for each in page.mishaps)
    page.mishaps.clear()
