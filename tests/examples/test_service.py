"""examples/service under uvicorn, against a mock model."""

import asyncio
import json
import os
import re
import runpy
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path

import httpx
import pytest

from teamrunner import SQLiteStore
from tests.support.model_server import Failure, ModelServer, Reply
from tests.support.obliging_model import oblige, purpose

pytestmark = [pytest.mark.asyncio, pytest.mark.slow]

EXAMPLE = Path(__file__).parents[2] / "examples" / "service"
# And how many of the 200 runs each has.
TENANTS = {"north": 100, "south": 50, "east": 50}


class Model:
    """Plans one task, whose worker reads the notes and answers with them and the goal."""

    def __init__(self):
        # From a goal to the step at which its calls hang, or to the failure that they get.
        self.stuck = {}
        self.answered = Counter()
        self.server = ModelServer(self._answer)

    def _answer(self, request):
        goal = re.search(r"<goal>\n(.*?)\n</goal>", request.prompt, re.DOTALL)[1]
        step = purpose(request)
        if step == "text":
            step = "write" if request.tool_results else "read"
        if (stuck := self.stuck.get(goal)) == step:
            return Reply(stall=True)
        if isinstance(stuck, Failure):
            return stuck
        self.answered[goal, step] += 1
        match step:
            case "plan":
                return json.dumps(
                    {"tasks": ["Be brief" if "shorter" in request.prompt else "Do it"]}
                )
            case "read":
                return Reply(tool_calls=[("read_notes", {})])
            case "write":
                return f"{goal}, from {request.tool_results[0]}"
        return oblige(request)


class Service:
    def __init__(self, folder, model, stack):
        self.folder, self.model, self._stack = folder, model, stack
        tenants = [{"name": n, "token": f"{n}-token", "notes": f"notes of {n}"} for n in TENANTS]
        (folder / "tenants.json").write_text(json.dumps(tenants))
        self._log = stack.enter_context((folder / "log").open("w"))
        self.client = httpx.AsyncClient(
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            timeout=100,
            trust_env=False,
        )

    def start(self):
        # The socket holds requests until the process is up, and refuses them if that dies.
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.client.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self._start_on(listener.fileno())

    def _start_on(self, fd):
        options = f"--fd {fd} --log-level warning".split()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "app:app", "--app-dir", EXAMPLE, *options],
            cwd=self.folder,
            env=os.environ
            | {"TEAMRUNNER_MODEL": "openai/mock", "OPENAI_BASE_URL": self.model.server.url},
            pass_fds=[fd],
            stderr=self._log,
        )
        self._stack.enter_context(self.process)
        self._stack.callback(self.process.kill)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def run(self, key, tenant="north", goal=None):
        return Run(self.client, tenant, key, goal or f"{key} for {tenant}")


class Run:
    """One tenant's requests about one key."""

    def __init__(self, client, tenant, key, goal):
        self._client, self._path = client, f"/runs/{key}"
        self._headers = {"Authorization": f"Bearer {tenant}-token"}
        self.tenant, self.goal = tenant, goal
        self.output = f"{goal}, from notes of {tenant}"

    async def send(self, method, path="", **body):
        content = json.dumps(body) if body else None
        headers = self._headers | {"Content-Type": "application/json"}
        return await self._client.request(
            method, self._path + path, content=content, headers=headers
        )

    async def start(self):
        response = await self.send("PUT", goal=self.goal)
        assert response.status_code == 202, response.text
        return response.json()

    async def status(self):
        return (await self.send("GET")).raise_for_status().json()

    def stream(self, after=0):
        headers = self._headers | ({"Last-Event-ID": str(after)} if after else {})
        return self._client.stream("GET", f"{self._path}/events", headers=headers)

    async def events(self, until="result", after=0):
        """Read events, as dicts of their fields, and hang up after the one that is named."""
        found, fields = [], {}
        while True:
            async with self.stream(found[-1]["id"] if found else after) as response:
                async for line in response.raise_for_status().aiter_lines():
                    name, _, value = line.partition(": ")
                    if name:
                        fields[name] = json.loads(value) if name in ("data", "id") else value
                    elif fields and not line:
                        found.append(fields)
                        if fields["event"] == until:
                            return found
                        assert fields["event"] != "result", found
                        fields = {}

    async def plan(self, after=0):
        return (await self.events("approval_asked", after))[-1]

    async def answer(self, asked, approved=True, **more):
        tasks = asked["data"]["tasks"]
        return await self.send("POST", "/approval", tasks=tasks, approved=approved, **more)

    async def approve(self):
        assert (await self.answer(await self.plan())).status_code == 204

    async def result(self):
        return (await self.events())[-1]["data"]


def serving(folder):
    model = Model()
    with model.server, ExitStack() as stack:
        service = Service(folder, model, stack)
        service.start()
        yield service


@pytest.fixture(scope="module")
def one_for_all(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("service"))


@pytest.fixture
def shared(one_for_all):
    assert one_for_all.process.poll() is None, one_for_all.log
    return one_for_all


@pytest.fixture
def service(tmp_path):
    yield from serving(tmp_path)


def tenants_in(data):
    return set(re.findall(rf"(?:of|for) ({'|'.join(TENANTS)})", str(data)))


@pytest.mark.timeout(600)
async def test_200_runs_at_once_survive_a_kill_and_keep_to_their_tenants(service):
    # Where a run can be at the kill, and how many model calls it has begun by then.
    model, steps = service.model, {"plan": 1, "approval": 1, "read": 2, "write": 3, "review": 4}
    runs = [service.run(f"job-{n}", name) for name, count in TENANTS.items() for n in range(count)]
    model.stuck = stuck = dict(zip((run.goal for run in runs), cycle(steps)))
    cancelled = service.run("cancelled")
    await cancelled.start()
    await cancelled.plan()
    await cancelled.send("POST", "/cancel")

    await asyncio.gather(*(run.start() for run in runs))
    for run in runs:
        if stuck[run.goal] == "approval":
            await run.plan()
        elif stuck[run.goal] != "plan":
            await run.approve()
    asked = 1 + sum(steps[step] for step in stuck.values())
    await model.server.until(lambda: len(model.server.requests) == asked, seconds=300)
    stored = await SQLiteStore(service.folder / "data" / "runs.db").runs()
    assert Counter(run.status for run in stored) == {"running": 200, "ended": 1}
    assert (await service.run("one-more").send("PUT", goal="Too many")).status_code == 429

    model.stuck = {}
    service.process.kill()
    service.process.wait()
    service.start()

    # Nobody asks for these runs, so it is the start that goes on with them.
    await model.server.until(lambda: model.answered["job-4 for north", "review"], seconds=300)
    for run in runs:
        if steps[stuck[run.goal]] == 1:
            await run.approve()
    for run in runs:
        events = await run.events()
        result = events[-1]["data"]
        assert (result["stop_reason"], result["output"]) == ("done", run.output)
        assert "run_resumed" in [event["event"] for event in events]
        assert tenants_in(events) == {run.tenant}
    # Four calls for each run, and the cancelled one's plan: none was answered twice.
    assert list(model.answered.values()) == [1] * 801
    assert all(len(tenants_in(request.body)) == 1 for request in model.server.requests)
    assert (await cancelled.start())["result"]["stop_reason"] == "cancelled"
    assert service.log == ""


async def test_a_shutdown_pauses_a_run_and_a_cancelled_one_stays_so(shared):
    kept, cancelled, model = shared.run("kept"), shared.run("cancelled"), shared.model
    model.stuck |= {kept.goal: "review", cancelled.goal: "review"}
    for run in (cancelled, kept):
        await run.start()
        await run.approve()
        before = await run.events("review_started")
    answers = await asyncio.gather(*(cancelled.send("POST", "/cancel") for _ in range(3)))
    ended = answers[0].json()
    assert [answer.json() for answer in answers] == [ended] * 3
    assert ended["result"]["unfinished_tasks"][0]["result"] == cancelled.output

    # An open stream neither holds up the shutdown nor hears that its run is over.
    async with kept.stream() as response:
        shared.process.terminate()
        shared.process.wait()
        with suppress(httpx.TransportError):
            async for line in response.aiter_lines():
                assert line != "event: result"
    model.stuck.clear()
    shared.start()

    after = await kept.events(after=before[-1]["id"])
    assert before + after == await kept.events()
    assert "run_ended" not in [event["event"] for event in after]
    assert after[-1]["data"]["output"] == kept.output
    assert await cancelled.start() == ended
    assert not model.answered[cancelled.goal, "review"]


async def test_a_key_starts_one_run_however_often_it_is_sent(shared):
    run = shared.run("once")
    await asyncio.gather(*(run.start() for _ in range(10)))
    await run.approve()
    result = await run.result()
    await asyncio.gather(run.start(), run.start())
    assert result["output"] == run.output
    assert await run.start() == await run.status() == {"status": "ended", "result": result}
    assert shared.model.answered[run.goal, "plan"] == 1
    assert (await run.send("PUT", goal="another goal")).status_code == 409


async def test_a_plan_is_sent_back_and_a_late_answer_approves_no_other(shared):
    run = shared.run("planned")
    await run.start()
    first = await run.plan()
    assert await run.status() == {"status": "needs_approval", "tasks": first["data"]["tasks"]}
    assert (await run.answer(first, "no")).status_code == 422
    assert (await run.answer(first, False, feedback="shorter")).status_code == 204
    second = await run.plan(after=first["id"])
    assert (await run.answer(first)).status_code == 409
    assert not shared.model.answered[run.goal, "read"]
    assert (await run.answer(second)).status_code == 204
    assert (await run.answer(second)).status_code == 409
    assert [task["description"] for task in (await run.result())["done_tasks"]] == ["Be brief"]


async def test_a_run_is_out_of_reach_of_other_tenants_and_strangers(shared):
    run = shared.run("private")
    await run.start()
    plan = await run.plan()
    for tenant, refusal in (("south", 404), ("nobody", 401)):
        other = shared.run("private", tenant)
        requests = [("GET", ""), ("GET", "/events"), ("POST", "/cancel")]
        responses = [await other.answer(plan), *[await other.send(*each) for each in requests]]
        assert [response.status_code for response in responses] == [refusal] * 4
    assert (await shared.client.put("/runs/private", json={"goal": "x"})).status_code == 401
    assert (await run.status())["status"] == "needs_approval"
    await run.send("POST", "/cancel")


@pytest.mark.parametrize("same", ["name", "token"])
async def test_tenants_who_could_pass_for_each_other_are_refused(tmp_path, monkeypatch, same):
    tenants = [{"name": n, "token": n, "notes": ""} | {same: "one"} for n in ("north", "south")]
    (tmp_path / "tenants.json").write_text(json.dumps(tenants))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="a token of its own"):
        runpy.run_path(str(EXAMPLE / "team.py"))


async def test_the_same_request_goes_on_with_a_run_that_an_error_stopped(shared):
    run = shared.run("unlucky")
    shared.model.stuck[run.goal] = Failure(401, "the key is wrong")
    await run.start()
    assert (await run.result())["stop_reason"] == "error"
    del shared.model.stuck[run.goal]
    await run.start()
    await run.approve()
    assert (await run.result())["output"] == run.output


@pytest.mark.parametrize(
    ("goal", "status"),
    [
        ("", 422),
        (" \n", 422),
        (7, 422),
        ("\ud800", 422),
        ("\x1c", 422),
        ("x" * 100_001, 422),
        ("x" * 2_000_001, 413),
    ],
    ids=["empty", "blank", "number", "surrogate", "separator", "long", "huge"],
)
async def test_a_bad_goal_is_refused_and_leaves_no_run(shared, goal, status):
    run = shared.run("bad")
    assert (await run.send("PUT", goal=goal)).status_code == status
    assert (await run.send("GET")).status_code == 404


async def test_a_run_that_cannot_be_stored_is_not_accepted(shared):
    run, data, aside = shared.run("early"), shared.folder / "data", shared.folder / "aside"
    data.mkdir(exist_ok=True)
    data.rename(aside)
    data.write_text("a file is in the way")
    refused = await run.send("PUT", goal="A goal that is not kept")
    data.unlink()
    aside.rename(data)
    assert refused.status_code == 503
    assert str(shared.folder) not in refused.text
    assert not shared.model.answered["A goal that is not kept", "plan"]
    for request in (("GET", ""), ("GET", "/events"), ("POST", "/cancel")):
        assert (await run.send(*request)).status_code == 404
    await run.start()
    await run.approve()
    assert (await run.result())["success"]
