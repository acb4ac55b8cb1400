"""The report in real Chromium."""

import json
import re
from itertools import combinations
from urllib.parse import unquote

import anyio
import pytest

from teamrunner import (
    Agent,
    AgentTeam,
    FatalError,
    GitWorktrees,
    PlanError,
    SQLiteStore,
    TeamConfig,
    TeamRunner,
    Usage,
    Verdict,
    current_call,
)
from teamrunner.llm.protocol import LLMResponse, Message, ToolCall
from tests.cli.report.runs import (
    aside,
    failed_run,
    journal_of,
    paid,
    panel_on,
    picky,
    report_of,
    retimed,
    words,
)
from tests.support.repositories import isolate, make_repository
from tests.support.teams import Script, echo, plan, task

pytestmark = pytest.mark.slow

MARKUP = "</script></title></noscript><!--<script><img src=x onerror=alert(1)>'&amp;$script${1}"
OPEN_ALL = """async () => {
    for (let shut; (shut = document.querySelectorAll("details:not([open])")).length; )
        await Promise.all([...shut].map((each) => new Promise((done) => {
            each.addEventListener("toggle", done);
            each.open = true;
        })));
}"""
WORST_CONTRAST = """() => {
    const paint = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const light = (...layers) => {
        for (paint.fillStyle of layers) paint.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map((n) => n / 255)
            .map((n) => n <= 0.04045 ? n / 12.92 : ((n + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (e) =>
        e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : [];
    return [...document.querySelectorAll("main *, dialog *")]
        .filter((e) => [...e.childNodes].some((node) => node.nodeType === Node.TEXT_NODE))
        .map((e) => [light(getComputedStyle(e).color) / light(...behind(e)), e.outerHTML])
        .map(([ratio, html]) => [Math.max(ratio, 1 / ratio), html])
        .sort((a, b) => a[0] - b[0])[0];
}"""


@pytest.fixture
def failed(page, tmp_path):
    page.goto(report_of(failed_run(tmp_path)).as_uri())
    return page


def focused(page):
    return page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent")


def scrolls_sideways(page):
    wider = "(each) => each.scrollWidth > each.clientWidth"
    return page.evaluate(f"[...document.querySelectorAll('html, .card, .body')].some({wider})")


def marked(name):
    return f"{name}{MARKUP}"


class MarkedModel:
    """Writes a file and calls a tool that there is not. Its first attempt fails."""

    async def complete(self, request):
        usage = Usage(10, 5, calls=1, cost_usd=0.5)
        if current_call().attempt == 1:
            raise OSError(marked("error"))
        if request.messages[-1].role == "tool":
            return LLMResponse(Message("assistant", marked("result")), usage)
        write = json.dumps({"path": "<i>.txt", "content": marked("content")})
        calls = ToolCall("1", "write", write), ToolCall("2", "<img src=x>", marked("arguments"))
        return LLMResponse(Message("assistant", "", calls), usage)


def marked_run(folder):
    """A run with markup in each of its texts, which is stopped once and fails its final check."""
    verdicts = [Verdict(False, marked("returned")), Verdict(True)]

    async def approve(tasks):
        return verdicts.pop(0)

    async def check(subject, workspace):
        return Verdict(True, marked("passed"))

    async def final(subject, workspace):
        return Verdict(False, marked("final"))

    check.__name__, final.__name__ = marked("check"), "<img src=y>"
    tasks = plan(
        {"id": marked("id"), "description": marked("described"), "acceptance": marked("accepted")},
        task("__proto__", marked("id")),
    )
    repo = make_repository(folder / "repo", {"README": ""})
    runner = TeamRunner(
        AgentTeam(marked("team"), TeamConfig(synthesize=True)),
        store=(store := SQLiteStore(folder / "runs.db")),
        isolation=GitWorktrees(repo, protect=["<img src=z>"]),
        checks=[check],
        final_checks=[final],
    )
    for role in ("lead", "worker", "reviewer"):
        runner.team.add_member(marked(role), role)
    runner.bind_session(marked("lead"), Script(marked("reply"), tasks, tasks, marked("output")))
    runner.bind_agent(marked("worker"), Agent(MarkedModel()), repo, "worker")
    verdict = json.dumps({"approved": True, "feedback": marked("feedback")})
    runner.bind_session(marked("reviewer"), Script(FatalError("no credit"), verdict))
    options = {"run_id": marked("run"), "approve_plan": approve}
    for _ in range(2):
        goal = marked("goal") + "\x1b[2J\u202e" + "w" * 300
        result = anyio.run(lambda goal=goal: runner.run_until_done(goal, **options))
    assert result.stop_reason == "checks_failed"
    return store


def test_markup_in_any_text_stays_text(page, tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    file = report_of(aside(marked_run, tmp_path), marked("run"))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(file.as_uri())

    def text_of(selector):
        page.evaluate(OPEN_ALL)
        assert not page.locator("img, body script:not([type])").count()
        assert not scrolls_sideways(page)
        return page.locator(selector).text_content()

    def lacking(text, names):
        return [name for name in names.split() if marked(name) not in text]

    main = text_of("main")
    assert not lacking(main, "goal team run id described lead worker reviewer check final output")
    assert all(each in main for each in ("<img src=y>", "<img src=z>", "\\x1b[2J\\u202e"))
    assert page.title().startswith(f"Not done: {marked('goal')}")
    page.locator(".node").first.hover()
    assert not lacking(text_of(".tip"), "id described")

    page.locator(".node").first.click()
    panel_on(page, marked("id"))
    names = "described accepted worker error arguments result check passed reviewer feedback"
    assert not lacking(text_of("dialog"), names)
    assert words(page.locator(".diff .added").first) == f"+{marked('content')}"
    page.locator("dialog a").first.click()
    assert "No file was changed." in words(panel_on(page, "__proto__"))
    page.goto(f"{file.as_uri()}#plans")
    panel_on(page, "Plans and final checks")
    assert not lacking(text_of("dialog"), "lead reply id described returned final")


def test_the_policy_stops_what_the_page_does_not_bring_itself(failed):
    refused = failed.evaluate("""async () => {
        const found = [];
        try { document.body.innerHTML = "<b>x</b>" } catch { found.push("markup") }
        await fetch("data:,x").catch(() => found.push("fetch"));
        const style = document.createElement("style");
        style.textContent = "body { display: none }";
        if (!document.head.appendChild(style).sheet) found.push("style");
        return found;
    }""")
    assert refused == ["markup", "fetch", "style"]
    failed.goto("about:blank")
    failed.mishaps.clear()


def test_it_says_why_the_run_failed_and_where_the_money_went(failed):
    assert words(failed.locator("#outcome")).startswith(
        '\u2715 Not done "bad" did not pass in 2 attempts, which blocked 2 other tasks. '
        "bad was rejected by reviewer on attempt 2 fault 2"
    )
    assert "Tasks done 1 of 4 3 attempts" in words(failed.locator(".figures"))
    money = failed.locator("#money")
    assert words(money).endswith("Rejected work $6.00 77% Work $1.00 13% Review $0.750 10%")
    for card, name, cost in (("#by-member", "worker", "$7.00"), ("#by-task", "bad", "$6.50")):
        first, *_, last = words(failed.locator(f"{card} tbody tr").first).split()
        assert (first, last) == (name, cost)
    lanes = failed.locator(".plot .lane").all()
    bars = {lane.get_attribute("aria-label"): lane.locator(".bar").count() for lane in lanes}
    assert bars == {"worker": 3, "reviewer": 3}


def test_the_graph_puts_tasks_after_what_they_need_and_no_edge_behind_a_box(failed):
    boxes = [node.bounding_box() for node in failed.locator(".node").all()]
    assert all(a["x"] + a["width"] < b["x"] for a, b in combinations(boxes, 2))
    assert (failed.locator(".edge").count(), failed.locator(".edge.stuck").count()) == (4, 2)
    assert not failed.evaluate("""() => [...document.querySelectorAll(".edge")].some((edge) => {
        const points = [...Array(19).keys()]
            .map((n) => edge.getPointAtLength(edge.getTotalLength() * (n + 1) / 20));
        return [...document.querySelectorAll(".node")].some((box) => points.some(({x, y}) =>
            x > box.offsetLeft && x < box.offsetLeft + box.offsetWidth &&
            y > box.offsetTop && y < box.offsetTop + box.offsetHeight));
    })""")


def test_a_keyboard_reaches_everything_and_comes_back_to_where_it_was(failed):
    def press(*keys):
        for key in keys:
            failed.keyboard.press(key)
        return focused(failed)

    assert press("Tab") == "bad"
    press("Enter")
    assert "fault 1" in words(panel_on(failed, "bad"))
    assert press("Escape") == "bad"
    failed.wait_for_url("**/report.html")

    assert "a: attempt 1. Work by worker" in " ".join(press("Tab") for _ in range(30))
    failed.locator(".bar").first.focus()
    assert press("End").startswith("bad: attempt 2. Work by worker: submitted, then turned down")
    assert "$3.00" in words(failed.locator(".tip"))
    assert press("ArrowDown", "Home", "ArrowRight").endswith("1. Review by reviewer: rejected")
    assert press("Tab") == "a: done"
    assert press("ArrowRight", "ArrowRight") == "next: blocked"
    press("Enter")
    assert "No attempt was made." in words(panel_on(failed, "next"))
    assert press("Escape") == "next: blocked"


def test_zooming_widens_the_timeline_and_not_the_page(failed):
    bar = failed.locator(".bar").first
    before = bar.bounding_box()["width"]
    failed.get_by_label("Zoom in").click()
    assert bar.bounding_box()["width"] > before
    assert not scrolls_sideways(failed)


def test_all_text_is_legible_in_light_and_in_dark(failed):
    failed.locator("#outcome a").click()
    panel_on(failed, "bad")
    grounds = set()
    for scheme in ("light", "dark"):
        failed.emulate_media(color_scheme=scheme)
        ratio, element = failed.evaluate(WORST_CONTRAST)
        assert ratio >= 4.5, element
        grounds.add(failed.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(grounds) == 2


def test_of_hundreds_of_tasks_all_are_drawn_and_any_can_be_found(page, tmp_path):
    names = [f"{'bad' if n == 234 else 'job'}-{n}" for n in range(400)]
    tasks = [task(name, *[names[n - 90]] * (n >= 90)) for n, name in enumerate(names)]
    store = journal_of(tmp_path, paid, tasks, reviewer=picky, concurrency=50, max_tasks=400)
    page.goto(report_of(store).as_uri())
    # Of so many edges, only the one that the failure runs along is drawn.
    assert [page.locator(each).count() for each in (".node", ".bar", ".edge")] == [400, 802, 1]
    listed = page.locator("#board tbody td:first-child a")

    def listed_after(button):
        page.locator("#board button", has_text=button).press("Enter")
        return listed.all_inner_texts()

    assert (listed.count(), listed.all_inner_texts()[:2]) == (25, ["bad-234", "job-324"])
    assert len(listed_after("Show more")) == 100
    assert listed_after("Cost")[:2] == ["bad-234", "job-100"]
    page.locator("#board input").fill("JOB-32")
    assert listed.count() == 11
    assert listed_after("blocked") == ["job-324"]


def test_a_run_with_no_task_has_a_page_too(page, tmp_path):
    with pytest.raises(PlanError):
        journal_of(tmp_path, echo, lead=Script("Gladly!"))
    page.goto(report_of(SQLiteStore(tmp_path / "runs.db")).as_uri())
    shown = words(page.locator("main"))
    assert "no usable plan" in shown
    assert "There are no tasks." in shown
    assert not {"NaN", "NaN%", "undefined", "null", "Infinity"} & set(shown.split())


@pytest.mark.parametrize("killed_at", ["a", "b"])
def test_a_call_that_was_killed_as_it_began_has_a_bar_in_view(page, tmp_path, killed_at):
    store = journal_of(tmp_path, paid, [task("a"), task("b", "a")])
    killed = False

    def time_of(event):
        nonlocal killed
        time = None if killed else 100 + 10 * (event.task_id == "b")
        killed |= (event.type, event.task_id) == ("task_started", killed_at)
        return time

    page.goto(report_of(retimed(store, time_of)).as_uri())
    page.locator(".bar.is-cut").click()
    assert "interrupted" in words(panel_on(page, killed_at))
    assert page.locator("#timeline .scroller").evaluate("(e) => e.scrollWidth === e.clientWidth")


@pytest.mark.parametrize(
    ("step", "label"), [(0.02, "250.2 ms"), (1, "12.01 s"), (200, "1 h 20 min 2 s")]
)
def test_no_two_ticks_read_the_same_at_any_zoom(page, tmp_path, step, label):
    store = retimed(failed_run(tmp_path), lambda event: 100 + step * event.seq)
    page.goto(report_of(store).as_uri())
    for _ in range(4):
        page.get_by_label("Zoom in").click()
        labels = page.locator(".tick").all_text_contents()
        assert len(set(labels)) == len(labels) > 2
    assert label in labels


def test_a_failed_run_shows_the_failing_assertion_and_the_commands_to_go_on(
    page, teamrunner, model, repo
):
    model.tasks, noise = ["a.txt=one"], "seq 1000 1200"
    check = f"{noise}; echo 'E   assert 1 == 2'; {noise}; false"
    flags = ("--workspace", repo, "--check", check, "--max-rounds=1", "--max-replans=0")
    teamrunner("run", "Go", *flags, "--run-id", "job", "--store", "runs.db")
    page.goto(report_of(SQLiteStore(repo.parent / "runs.db")).as_uri())
    cause = page.locator(".cause pre").first
    assert "E   assert 1 == 2" in cause.inner_text().split("\n")
    assert cause.evaluate("(e) => e.scrollHeight === e.clientHeight && e.offsetTop < 400")
    page.get_by_label("Copy the command to ask for more").click()
    assert "resume job --store" in page.evaluate("navigator.clipboard.readText()")
    assert "diff job task-1" in words(page.locator(".commands"))


def test_a_blocked_task_names_the_task_that_blocks_it(failed):
    assert "Blocked by bad" in words(failed.locator("#board tbody tr").last)
    failed.locator("#board").get_by_role("link", name="last").click()
    assert "Blocked by bad Needs next, a" in words(panel_on(failed, "last"))


def test_an_attempt_has_its_own_diff_and_no_check_is_claimed(page, tmp_path, monkeypatch):
    async def writes(prompt):
        call = current_call()
        with (call.workspace / "README").open("a") as file:
            file.write(f"line of attempt {call.attempt}\n")
        return "Written"

    isolate(monkeypatch, tmp_path)
    options = {"isolation": GitWorktrees(make_repository(tmp_path / "repo", {"README": "top\n"}))}
    reviewer = Script("REJECTED: more", "APPROVED")
    store = journal_of(tmp_path, writes, [task("a")], reviewer=reviewer, options=options)
    page.goto(report_of(store).as_uri() + "#task=a")
    assert words(panel_on(page, "a").locator(".diff .added")) == "+line of attempt 2"
    page.get_by_text("All attempts together").click()
    assert "+line of attempt 1 +line of attempt 2" in words(page.locator(".diff").nth(1))
    assert not re.search("Checks|passed", page.locator("body").inner_text())


def test_a_long_markdown_output_is_a_document_that_can_be_copied(page, tmp_path):
    hostile = "<script>alert(1)</script> ![x](http://127.0.0.1:9/x.png) [y](javascript:alert(1))"
    text = f"# Title\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n{hostile} [z](//x)\n\n" + "- item\n" * 60
    page.goto(report_of(journal_of(tmp_path, Script(text + "- end"), [task("a")])).as_uri())
    output = page.locator("#output")
    assert output.get_by_role("heading", name="Title").is_visible()
    assert (output.locator("td").count(), output.locator("li").count()) == (2, 61)
    assert output.bounding_box()["height"] > 1_000
    assert "<script>alert(1)</script>" in words(output)
    assert not output.locator("img, script, a:not([href^=http])").count()
    page.get_by_label("Copy the output").click()
    assert page.evaluate("navigator.clipboard.readText()") == text + "- end"


def test_one_call_with_no_price_leaves_the_known_dollars(page, tmp_path):
    async def unpriced(prompt):
        current_call().report_usage(input_tokens=5)
        return "APPROVED"

    page.goto(report_of(journal_of(tmp_path, paid, [task("ab")], reviewer=unpriced)).as_uri())
    assert "Cost $2.00+ no price for calls of reviewer" in words(page.locator(".figures"))
    assert words(page.locator("#board tbody tr")).endswith("$2.00+")


@pytest.mark.parametrize("typed", ["api/users", "api%2Fusers", "100%", "né ici"])
def test_an_address_opens_its_task_as_it_is_typed(page, tmp_path, typed):
    store = journal_of(tmp_path, paid, [task(name := unquote(typed))])
    page.goto(f"{report_of(store).as_uri()}#task={typed}")
    assert "result 1" in words(panel_on(page, name))


def test_on_a_phone_every_column_can_be_reached(failed):
    failed.set_viewport_size({"width": 360, "height": 700})
    for head in failed.locator("main th").all():
        head.scroll_into_view_if_needed()
        box = head.bounding_box()
        assert 0 <= box["x"] + box["width"] / 2 <= 360
    assert not scrolls_sideways(failed)


def test_the_panel_stays_open_while_its_text_is_read_or_selected(failed):
    failed.locator("#outcome a").click()
    box = panel_on(failed, "bad").locator(".lede").bounding_box()
    failed.mouse.move(box["x"] + 60, box["y"] + 10)
    failed.mouse.down()
    failed.mouse.move(50, box["y"] + 10)
    failed.mouse.up()
    failed.mouse.click(box["x"] - 10, 700)
    assert failed.locator("dialog").is_visible()
    failed.mouse.click(50, 300)
    assert not failed.locator("dialog").is_visible()


def test_500_tasks_are_searched_by_any_text_and_sorted_by_any_column(page, tmp_path):
    names = [f"{'bad' if n == 77 else 'job'}-{n}" for n in range(500)]
    settings = {"reviewer": picky, "concurrency": 50, "max_tasks": 500}
    store = journal_of(tmp_path, paid, [task(name) for name in names], **settings)
    page.goto(report_of(store).as_uri())
    listed = page.locator("#board tbody a")

    def first_after(column):
        page.locator("#board th").get_by_text(column).click()
        return listed.first.inner_text()

    assert [first_after("Task") for _ in range(2)] == ["bad-77", "job-499"]
    assert [first_after("Cost") for _ in range(2)] == ["bad-77", "job-0"]
    assert [first_after("Status") for _ in range(2)] == ["bad-77", "job-0"]
    assert first_after("Time") != first_after("Time")
    for typed, found in (
        ("FAULT 3", "bad-77"),
        ("rejected", "bad-77"),
        ("job-321 result", "job-321"),
    ):
        page.get_by_label("Search the tasks").fill(typed)
        assert listed.all_inner_texts() == [found]


def test_a_long_right_to_left_title_is_cut_at_its_end(page, tmp_path):
    title = "\u05d0" + "\u05d1\u05d2 " * 60
    store = journal_of(tmp_path, paid, [{"id": "a", "description": title}, task("b", "a")])
    page.goto(report_of(store).as_uri())
    starts_in_view = """(cell) => {
        const first = new Range();
        first.setStart(cell.firstChild, 0), first.setEnd(cell.firstChild, 1);
        const [letter, box] = [first, cell].map((each) => each.getBoundingClientRect());
        return cell.scrollWidth > cell.clientWidth && Math.abs(letter.right - box.right) < 2;
    }"""
    for selector in ("#board td.text > div", ".node span"):
        assert page.locator(selector).first.evaluate(starts_in_view)
