import json
import signal
import threading

import pytest

from teamrunner.cli import cases, evaluate
from teamrunner.cli.evaluate import interval
from tests.support.model_server import Failure

SUM = {"goal": "Add 2 and 2", "expect": 4}
OTHER = {"goal": "Add 3 and 3", "expect": "6"}


@pytest.fixture(autouse=True)
def one_task(model):
    model.tasks, model.work, model.output = ["add"], "The answer is **4**.", "4 apples"


@pytest.fixture
def write(tmp_path):
    def write(*lines, name="cases.jsonl"):
        text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        (tmp_path / name).write_text(text, encoding="utf-8")

    return write


@pytest.fixture
def measure(cli):
    def measure(*flags, status=0, name="cases.jsonl"):
        ran = cli("eval", name, "--json", *flags)
        assert ran.returncode == status, ran.stderr
        return json.loads(ran.stdout)

    return measure


@pytest.fixture
def sandboxed(require):
    require(evaluate.anyio.run(evaluate.find_sandbox), "bwrap")


def outcomes(team):
    return [result["outcome"] for result in team["results"]]


def sent(model):
    return "".join(text for request in model.server.requests for _, text in request.turns)


def test_a_team_and_a_plain_call_are_scored_side_by_side(cli, model, write):
    write(SUM, OTHER | {"id": "six", "expect": 60606})
    ran = cli("eval", "cases.jsonl", "--baseline")
    assert ran.returncode == 0
    heading, right, *_ = ran.stdout.splitlines()
    assert heading.split() == ["team", "baseline"]
    assert right.count("1 of 2 (9% to 91%)") == 2
    assert "[4/4] six, baseline: wrong" in ran.stderr
    assert 'wrong: six, team: expected "60606", got "4"' in ran.stderr
    assert "60606" not in sent(model)
    assert model.server.requests[-1].turns == [("user", "Add 3 and 3")]
    command = next(line for line in ran.stderr.splitlines() if " show " in line).split()
    assert "**4**" in cli(*command[command.index("show") :]).stdout


def test_only_what_a_team_is_given_anew_is_paid_for(measure, model, write, agent_file):
    def calls(*flags):
        before = len(model.server.requests)
        return measure(*flags), len(model.server.requests) - before

    write(SUM)
    first, each = calls()
    assert calls() == (first, 0)
    write(OTHER, SUM | {"expect": 5}, SUM)
    (team,), made = calls()
    assert (outcomes(team), made) == (["wrong", "wrong", "right"], 2 * each)
    write(SUM)
    agent_file("adder")
    for flags in ["--max-rounds", 2], ["--model", "openai/other"], ["--agents", "team"]:
        assert (calls(*flags)[1], calls(*flags)[1]) == (each, 0)
    agent_file("adder", "tools: []")
    assert calls("--agents", "team")[1] == each


def test_team_files_are_compared_and_a_changed_one_is_run_again(measure, write):
    write(SUM)
    members = "members: [{role: lead}, {role: worker}]"
    write(members, name="a.yaml")
    write(members, "budget: {max_total_tokens: 5}", name="b.yaml")
    flags = ["--team", "a.yaml", "--team", "b.yaml", "--max-total-tokens", 100_000]
    a, b = measure(*flags)
    assert [(t["team"], *outcomes(t)) for t in (a, b)] == [
        ("a.yaml", "right"),
        ("b.yaml", "not_done"),
    ]
    write(members, "budget: {max_total_tokens: 50000}", name="b.yaml")
    again, b = measure(*flags)
    assert (again, outcomes(b)) == (a, ["right"])


@pytest.mark.parametrize("failure", [{"review": "REJECTED: no"}, {"review": "hm"}, {"plan": "{"}])
def test_a_team_that_gives_up_is_not_done_and_not_tried_again(measure, model, write, failure):
    write(SUM)
    vars(model).update(failure)
    (team,) = measure("--max-replans", 0)
    assert (team["right"], team["wrong"], team["not_done"]) == (0, 0, 1)
    calls = len(model.server.requests)
    assert measure("--max-replans", 0) == [team]
    assert len(model.server.requests) == calls


@pytest.mark.parametrize(
    ("stage", "status"),
    [("plan", 401), ("work", 401), ("plan", 503), ("work", 503), ("review", 529)],
)
def test_a_provider_that_fails_is_not_held_against_the_team(measure, model, write, stage, status):
    write(SUM, OTHER)
    usual = getattr(model, stage)
    setattr(model, stage, Failure(status))
    (team,) = measure("--max-rounds", 1, "--max-replans", 0, status=1)
    assert outcomes(team) == ["pending", "pending"]
    setattr(model, stage, usual)
    (team,) = measure("--max-rounds", 1, "--max-replans", 0)
    assert outcomes(team) == ["right", "wrong"]
    assert measure("--max-rounds", 1, "--max-replans", 0) == [team]


def test_one_budget_holds_for_all_cases_and_every_resume(measure, write):
    write(*[SUM] * 6)
    (whole,) = measure("--baseline", "--store", "other.db")[:1]
    limit = whole["tokens"] * 2 // 3
    for _ in range(2):
        teams = measure("--baseline", "--max-total-tokens", limit, status=1)
        assert sum(team["tokens"] for team in teams) <= limit
        assert teams[0]["pending"]
        assert not any(team["not_done"] for team in teams)
    team, _ = measure("--baseline")
    assert (team["right"], team["tokens"]) == (6, whole["tokens"])


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_evaluation_repeats_no_finished_call(teamrunner, measure, model, write, stop):
    write(SUM, OTHER)
    reached, ended, review, worked = threading.Event(), threading.Event(), model.review, []

    def stall(request):
        if len(worked) == 2 and not ended.is_set():
            reached.set()
            ended.wait(60)
        return review(request)

    model.review, model.work = stall, lambda _: worked.append(1) or "4"
    process = teamrunner.start("eval", "cases.jsonl")
    assert reached.wait(60)
    process.send_signal(stop)
    out, _ = process.communicate(timeout=60)
    ended.set()
    if stop == signal.SIGINT:
        assert (process.returncode, "1 of 1" in out, "pending" in out) == (130, True, True)
    assert (outcomes(*measure()), len(worked)) == (["right", "wrong"], 2)


@pytest.mark.slow
def test_a_check_reads_the_output_and_can_change_nothing(
    measure, model, write, tmp_path, sandboxed
):
    write("**4**", name="wanted")
    checks = ["grep -Ff wanted", "grep 5", "rm wanted", "sleep 600"]
    write(*({"goal": "Add", "check": c, "timeout": 0.1 if "sleep" in c else 60} for c in checks))
    (team,) = measure()
    assert outcomes(team) == ["right", "wrong", "wrong", "wrong"]
    assert "within 0.1 seconds" in team["results"][3]["reason"]
    assert (tmp_path / "wanted").exists()
    assert "wanted" not in sent(model)


@pytest.mark.slow
def test_a_workspace_stays_as_it_was_and_hides_the_cases(measure, model, write, repo, sandboxed):
    check = 'grep one a.txt && rm a.txt && test ! -e cases.jsonl && test -e "$CASES_DIR/README"'
    write({"goal": "Write", "workspace": ".", "check": check}, name=repo / "cases.jsonl")

    def files():
        return {path: path.read_bytes() for path in repo.rglob("*") if path.is_file()}

    before = files()
    team, plain = first = measure("--baseline", name=repo / "cases.jsonl")
    assert (outcomes(team), outcomes(plain), files()) == (["right"], ["wrong"], before)
    assert measure("--baseline", name=repo / "cases.jsonl") == first
    (repo / "README").write_text("changed")
    (again,) = measure(name=repo / "cases.jsonl")
    assert again["results"][0]["run_id"] != team["results"][0]["run_id"]


def test_no_link_in_a_copy_leads_back_to_the_original(tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "file").write_text("mine")
    (root / "link").symlink_to(root / "file")
    cases.Snapshot.of(root).copy_to(tmp_path / "copy")
    (tmp_path / "copy/link").write_text("changed")
    assert (root / "file").read_text() == "mine"


def test_with_no_sandbox_a_check_needs_a_yes(cli, measure, model, write, monkeypatch):
    async def none():
        return None

    monkeypatch.setattr(evaluate, "find_sandbox", none)
    write({"goal": "Add", "check": "grep 4"})
    assert "--allow bash" in cli("eval", "cases.jsonl").stderr
    assert not model.server.requests
    assert outcomes(*measure("--allow", "bash")) == ["right"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"goal": "x",', "not JSON"),
        ("[1]", "is an object"),
        ({"goal": "x"}, 'either "expect" or "check"'),
        (SUM | {"check": "true"}, 'either "expect" or "check"'),
        (SUM | {"workspce": "."}, 'did you mean "workspace"'),
        (SUM | {"workspace": "absent"}, "must be a folder"),
        (SUM | {"goal": " "}, "is empty"),
        (SUM | {"id": "line 1"}, "line 1 has the id"),
        (SUM | {"timeout": "1"}, "seconds"),
        (SUM | {"expect": "word " * 20}, 'with "check"'),
        ('{"goal": "x", "expect": 1, "expect": 2}', "twice"),
        ({"goal": "x", "check": "no-such-program"}, "no program"),
        pytest.param("[" * 100_000, "nested more than 64", id="deep"),
        pytest.param("1" * 5_000, "too many digits", id="long"),
    ],
)
def test_a_bad_line_is_named_before_any_call(cli, model, write, line, problem):
    write(SUM, "", line)
    ran = cli("eval", "cases.jsonl", "--allow", "bash")
    assert (ran.returncode, ran.stdout, model.server.requests) == (2, "", [])
    assert "cases.jsonl, line 3: " in ran.stderr
    assert problem in ran.stderr


def test_a_bom_and_crlf_and_blank_lines_change_nothing(measure, write, tmp_path):
    line = json.dumps({"id": 1, "goal": "Add\u2028é", "expect": 4}, ensure_ascii=False)
    write(line)
    clean = measure()
    (tmp_path / "cases.jsonl").write_bytes(f"\ufeff\r\n \r\n{line}\r\n\r\n".encode())
    assert measure() == clean


def test_intervals_are_wilsons():
    assert [interval(*each) for each in [(0, 10), (81, 263), (0, 0)]] == [
        (0, 0.2775),
        (0.2553, 0.3662),
        (0, 1),
    ]


def test_the_baseline_too_reserves_before_its_call(measure, model, write):
    write(SUM)
    (team,) = measure()
    calls = len(model.server.requests)
    _, plain = measure("--baseline", "--max-total-tokens", team["tokens"] + 1, status=1)
    assert (outcomes(plain), len(model.server.requests)) == (["pending"], calls)


def test_a_solo_worker_retries_with_the_tokens_that_the_team_took(measure, model, write):
    write(SUM)
    team, solo = measure("--solo")
    assert (solo["team"], outcomes(solo)) == ("solo", ["right"])
    before = len(model.server.requests)
    team, solo = measure("--solo", "--check", "grep -q five")
    assert (outcomes(team), outcomes(solo)) == (["not_done"], ["not_done"])
    assert team["tokens"] <= solo["tokens"] <= team["tokens"] + 4_000
    made = len(model.server.requests)
    assert measure("--solo", "--check", "grep -q five") == [team, solo]
    assert len(model.server.requests) == made > before
