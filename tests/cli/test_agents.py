from itertools import accumulate

from tests.support.model_server import Reply


def test_files_fill_the_seats_and_workers_caps_their_sum(cli, model, agent_file):
    names = [f"expert-{n}" for n in range(100)]
    for name in (*names, "Lead", "reviewer"):
        agent_file(name, "model: sonnet")
    model.tasks = [{"description": f"job {n}", "assignee": names[n * 9]} for n in range(8)]
    model.work = Reply("done", delay=0.2)
    ran = cli("run", "Go", "--agents", "team", "--workers", "3")
    assert ran.returncode == 0
    moves = [("started by" in line) - ("in review" in line) for line in ran.stderr.splitlines()]
    assert max(accumulate(moves)) == 3
    plan, *_ = requests = model.server.requests
    assert all(f"Good at {name}" in plan.prompt for name in names)
    seated = {"Lead", "reviewer", *names[:64:9]}
    assert {request.system.strip() for request in requests} == {f"You are {n}." for n in seated}
    assert ran.stderr.count("warning: no alias for this model") == 1


def test_a_files_model_neither_stops_the_run_nor_starts_a_download(cli, model, agent_file):
    agent_file("keyless", "model: anthropic/mock")
    agent_file("hungry", "model: local/absent.gguf")
    ran = cli("run", "Go", "--agents", "team")
    assert ran.returncode == 0
    assert "get --model instead: anthropic/mock needs an API key" in ran.stderr
    assert "only --model can name a local model" in ran.stderr
    assert {request.body["model"] for request in model.server.requests} == {"mock"}


def test_more_workers_than_the_lead_is_shown_are_refused(cli, agent_file):
    for n in range(201):
        agent_file(f"expert-{n}")
    ran = cli("run", "Go", "--agents", "team")
    assert ran.returncode == 2
    assert "201 workers" in ran.stderr


def test_agents_lists_files_skipped_ones_and_warnings(cli, agent_file, tmp_path):
    agent_file("auditor", "tools: Read, Grep\nmodel: opus")
    (tmp_path / "team/copy.md").write_text((tmp_path / "team/auditor.md").read_text())
    (tmp_path / "team/[red]\x1b[2J.yaml").write_text("a: [")
    ran = cli("agents", "team")
    lines = ran.stdout.splitlines()
    assert (ran.returncode, lines[-1]) == (0, "2 agents, 1 skipped, 1 warning")
    assert lines[:3] == [
        "auditor (team/auditor.md)",
        "  Good at auditor",
        "  tools: read, grep; model: opus",
    ]
    assert lines[-3].startswith("skipped: team/[red]\\x1b[2J.yaml: ")
    assert lines[-2].startswith("warning: team/copy.md: ")


def test_agents_with_no_folder_lists_the_built_in_ones(cli):
    assert "reviewer (built in)" in cli("agents").stdout
