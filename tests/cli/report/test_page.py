"""The report in real Chromium."""

import json
import shutil
from itertools import combinations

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
from tests.cli.report.runs import aside, failed_run, journal_of, paid, picky, report_of, retimed
from tests.support.repositories import isolate, make_repository
from tests.support.teams import Script, echo, plan, task

pytestmark = pytest.mark.slow

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]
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


@pytest.fixture(scope="module")
def tab():
    """One tab, since a new one is slow. Playwright's event loop ends with this module."""
    if not (program := shutil.which("chromium")):
        yield None
        return
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS, timeout=100_000)
        page = browser.new_page()
        page.set_default_timeout(60_000)
        page.mishaps = mishaps = []
        page.on("pageerror", lambda error: mishaps.append(error.stack))
        page.on("console", lambda message: mishaps.append(message.text))
        page.on("dialog", lambda dialog: (mishaps.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda each: each.is_navigation_request() or mishaps.append(each.url))
        yield page


@pytest.fixture
def page(tab, require):
    """The tab, which fails a test for any error, alert, broken policy or request of its own."""
    require(tab, "chromium")
    tab.mishaps.clear()
    tab.set_viewport_size({"width": 1200, "height": 800})
    yield tab
    assert not tab.mishaps


@pytest.fixture
def failed(page, tmp_path):
    page.goto(report_of(failed_run(tmp_path)).as_uri())
    return page


def words(locator):
    return " ".join(locator.inner_text().split())


def focused(page):
    return page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent")


def panel_on(page, title):
    page.locator("dialog[open] h2").get_by_text(title, exact=True).wait_for()
    return page.locator("dialog")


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
    assert words(page.locator(".diff .added")) == f"+{marked('content')}"
    page.locator("dialog a").first.click()
    assert "No file was changed." in words(panel_on(page, "__proto__"))
    page.goto(f"{file.as_uri()}#run")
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


def test_the_first_screen_says_why_the_run_failed_and_where_the_money_went(failed):
    assert words(failed.locator("#outcome")).endswith(
        'Not done "bad" did not pass in 2 attempts, which blocked 2 other tasks. '
        "bad was rejected by reviewer on attempt 2 fault 2"
    )
    assert "Tasks done 1 of 4 3 attempts" in words(failed.locator(".figures"))
    money = failed.locator("#money")
    assert words(money).endswith("Rejected work $6.00 77% Work $1.00 13% Review $0.750 10%")
    assert money.bounding_box()["y"] + money.bounding_box()["height"] < 800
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

    assert press(*["Tab"] * 4).startswith("a: attempt 1. Work by worker")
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
    listed = page.locator("#board tbody a")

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
