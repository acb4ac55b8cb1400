"""examples/service as two replicas under uvicorn, on a real Postgres, against a mock model."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path

import httpx
import pytest

from tests.support.model_server import Failure, ModelServer, Reply
from tests.support.obliging_model import oblige, purpose

pytestmark = [pytest.mark.asyncio, pytest.mark.slow]

EXAMPLE = Path(__file__).parents[2] / "examples" / "service"
BUDGETS = {"north": {"max_calls": 1_000}, "south": {"max_calls": 1_000}, "poor": {"max_calls": 30}}
STEPS = ("plan", "refund", "write", "review")


class Model:
    """Plans one task, whose worker refunds the goal and reports what came of that."""

    def __init__(self):
        # From a goal to the step at which its calls hang, or to the failure that they get.
        self.stuck = {}
        self.hung, self.answered = set(), Counter()
        self.server = ModelServer(self._answer)

    def _answer(self, request):
        goal = re.search(r"<goal>\n(.*?)\n</goal>", request.turns[1][1], re.DOTALL)[1]
        if (step := purpose(request)) == "text":
            step = "write" if request.tool_results else "refund"
        if (stuck := self.stuck.get(goal)) == step:
            self.hung.add(goal)
            return Reply(stall=True)
        if isinstance(stuck, Failure):
            return stuck
        self.answered[goal, step] += 1
        if step == "refund":
            return Reply(tool_calls=[("refund", {"order": goal, "cents": 5})])
        if step == "write":
            return request.tool_results[0] + ", kindly" * ("Be kind" in str(request.body))
        return oblige(request)


class Service:
    def __init__(self, folder, database, model, stack):
        self.folder, self.model, self._stack = folder, model, stack
        tenants = {
            sha256(f"{name}-token".encode()).hexdigest(): {"name": name, "budget": budget}
            for name, budget in BUDGETS.items()
        }
        (folder / "tenants.json").write_text(json.dumps(tenants))
        self._variables = {"DATABASE_URL": database, "LEASE_SECONDS": "5"}
        self._variables |= {"TEAMRUNNER_MODEL": "openai/mock", "OPENAI_BASE_URL": model.server.url}

    def replica(self):
        # The socket holds requests until the process is up, and refuses them if that dies.
        with (
            socket.create_server(("127.0.0.1", 0), backlog=1024) as listener,
            (self.folder / "refunds").open("a") as refunds,
            (self.folder / "log").open("a") as log,
        ):
            options = f"--fd {listener.fileno()} --log-level warning".split()
            process = subprocess.Popen(
                [sys.executable, "-m", "uvicorn", "app:app", "--app-dir", EXAMPLE, *options],
                cwd=self.folder,
                env=os.environ | self._variables,
                pass_fds=[listener.fileno()],
                stdout=refunds,
                stderr=log,
            )
            self._stack.enter_context(process)
            self._stack.callback(process.kill)
            return Replica(process, f"http://127.0.0.1:{listener.getsockname()[1]}/team")

    def lines(self, file):
        return (self.folder / file).read_text().splitlines()


class Replica:
    def __init__(self, process, url):
        self.process = process
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.client = httpx.AsyncClient(base_url=url, limits=limits, timeout=100, trust_env=False)

    def run(self, key, tenant="north"):
        return Run(self, key, tenant)


class Run:
    """One tenant's requests about one key, to one replica."""

    def __init__(self, replica, key, tenant):
        self.replica, self.key, self.tenant, self.goal = replica, key, tenant, f"{key} of {tenant}"
        self.refund = f"{tenant} refunds 5 cents for {self.goal!r}"
        self.headers = {"Authorization": f"Bearer {tenant}-token"}

    def at(self, replica):
        return replica.run(self.key, self.tenant)

    async def send(self, method, path="", **body):
        headers = self.headers | {"Content-Type": "application/json"}
        content = json.dumps(body) if body else None
        url = f"/runs/{self.key}{path}"
        return await self.replica.client.request(method, url, content=content, headers=headers)

    async def start(self):
        response = await self.send("PUT", goal=self.goal)
        assert response.status_code == 202, response.text

    async def status(self):
        return (await self.send("GET")).raise_for_status().json()

    async def until(self, status):
        async with asyncio.timeout(100):
            while (found := await self.status())["status"] != status:
                assert found["status"] != "ended", found
                await asyncio.sleep(0.1)
        return found

    async def question(self):
        (question,) = (await self.until("waiting"))["questions"]
        assert question["arguments"] == {"order": self.goal, "cents": 5}
        return f"/answers/{question['id']}"

    async def approve(self):
        (await self.send("POST", await self.question(), approved=True)).raise_for_status()

    async def result(self):
        return (await self.until("ended"))["result"]

    def stream(self, after=0):
        headers = self.headers | {"Last-Event-ID": str(after)}
        return self.replica.client.stream("GET", f"/runs/{self.key}/events", headers=headers)

    async def events(self, after=0):
        async with self.stream(after) as response:
            return await events_in(response)


async def events_in(response):
    """Read the stream until it ends or breaks."""
    found = []
    with suppress(httpx.TransportError):
        async for line in response.raise_for_status().aiter_lines():
            name, _, value = line.partition(": ")
            if name == "id":
                seq = int(value)
            elif name == "data":
                found.append(json.loads(value))
                assert found[-1]["seq"] == seq
    return found


def serving(folder, database):
    model = Model()
    with model.server, ExitStack() as stack:
        yield Service(folder, database, model, stack)


@pytest.fixture(scope="module")
def shared(tmp_path_factory, postgres_server):
    for service in serving(tmp_path_factory.mktemp("service"), postgres_server.new_database()):
        service.replicas = service.replica(), service.replica()
        yield service


@pytest.fixture
def service(tmp_path, postgres_dsn):
    yield from serving(tmp_path, postgres_dsn)


@pytest.mark.parametrize("stop", ["kill", "terminate"])
async def test_a_replica_finishes_the_runs_of_one_that_is_stopped(service, stop):
    model, first = service.model, service.replica()
    runs = [first.run(step, tenant) for step in (*STEPS, "ask") for tenant in ("north", "south")]
    cancelled = first.run("cancelled")
    model.stuck = {run.goal: run.key for run in runs} | {cancelled.goal: "plan"}
    await asyncio.gather(*(run.start() for run in (*runs, cancelled)))
    await asyncio.gather(*(run.approve() for run in runs if run.key in ("write", "review")))
    await asyncio.gather(*(run.question() for run in runs if run.key == "ask"))
    await model.server.until(lambda: len(model.hung) == 2 * len(STEPS) + 1)
    second = service.replica()
    await cancelled.at(second).send("POST", "/cancel")
    assert (await cancelled.result())["stop_reason"] == "cancelled"

    # An open stream does not hold up a shutdown.
    async with runs[0].stream() as response:
        model.stuck = {}
        getattr(first.process, stop)()
        before = await events_in(response)
    first.process.wait(60)

    runs = [run.at(second) for run in runs]
    await asyncio.gather(*(run.approve() for run in runs if run.key not in ("write", "review")))
    for run in runs:
        result = await run.result()
        assert (result["stop_reason"], result["output"]) == ("done", "Refunded")
    whole = await runs[0].events()
    assert before + await runs[0].events(after=before[-1]["seq"] if before else 0) == whole
    # A shutdown hands its runs over, with no wait for their leases.
    assert any(event.get("interrupted") for event in whole) == (stop == "terminate")
    assert model.answered == {(run.goal, step): 1 for run in runs for step in STEPS}
    assert sorted(service.lines("refunds")) == sorted(run.refund for run in runs)
    assert (await cancelled.at(second).result())["stop_reason"] == "cancelled"
    assert service.lines("log") == []


async def test_a_key_starts_one_run_however_often_and_wherever_it_is_sent(shared):
    run, twin = (replica.run("once") for replica in shared.replicas)
    shared.model.stuck[run.goal] = "review"
    await asyncio.gather(*(each.start() for each in (run, twin) * 5))
    answer = await run.question()
    answers = await asyncio.gather(*(e.send("POST", answer, approved=True) for e in (run, twin)))
    assert sorted(each.status_code for each in answers) == [204, 409]
    await shared.model.server.until(lambda: run.goal in shared.model.hung)
    assert (await run.send("PUT", goal="Another goal")).status_code == 422
    await twin.send("POST", "/cancel")
    result = await run.result()

    del shared.model.stuck[run.goal]
    await asyncio.gather(run.start(), twin.start())
    assert await twin.result() == result
    assert result["stop_reason"] == "cancelled"
    assert [shared.model.answered[run.goal, step] for step in STEPS] == [1, 1, 1, 0]
    assert shared.lines("refunds").count(run.refund) == 1


async def test_guidance_and_a_refusal_reach_the_model(shared):
    run, twin = (replica.run("refused") for replica in shared.replicas)
    await run.start()
    answer = await run.question()
    assert (await twin.send("POST", "/guidance", text="Be kind")).status_code == 204
    assert (await twin.send("POST", answer, approved="perhaps")).status_code == 422
    await twin.send("POST", answer, approved=False, feedback="It is too old")
    assert re.search("It is too old.*, kindly", (await run.result())["output"], re.DOTALL)
    assert run.refund not in shared.lines("refunds")
    assert (await run.send("POST", "/guidance", text="Too late")).status_code == 409


async def test_a_waiting_run_is_cancelled(shared):
    await (run := shared.replicas[0].run("dropped")).start()
    answer = await run.question()
    await run.send("POST", "/cancel")
    assert (await run.send("POST", answer, approved=True)).status_code == 409
    assert (await run.result())["stop_reason"] == "cancelled"


async def test_a_run_that_an_error_stopped_goes_on_when_it_is_told_to(shared):
    run = shared.replicas[0].run("unlucky")
    shared.model.stuck[run.goal] = Failure(401, "the key is wrong")
    await run.start()
    assert (await run.result())["stop_reason"] == "error"
    del shared.model.stuck[run.goal]
    await run.events()
    assert (await run.send("POST", "/resume")).status_code == 202
    await run.approve()
    assert (await run.result())["success"]


async def test_a_tenants_budget_holds_across_replicas_and_leaves_the_others_alone(shared):
    runs = [
        replica.run(f"{n}-{m}", "poor")
        for n, replica in enumerate(shared.replicas)
        for m in range(20)
    ]
    await asyncio.gather(*(run.start() for run in runs))
    ends = [(await run.events())[-1]["stop_reason"] for run in runs]
    assert "budget" in ends
    calls = sum(n for (goal, _), n in shared.model.answered.items() if goal.endswith("of poor"))
    assert 0 < calls <= BUDGETS["poor"]["max_calls"]
    await (rich := shared.replicas[0].run("rich", "south")).start()
    await rich.question()


async def test_a_run_is_out_of_reach_of_other_tenants_and_strangers(shared):
    await (run := (replica := shared.replicas[0]).run("private")).start()
    answer, body = await run.question(), {"approved": True, "text": "Pay me"}
    for tenant, refusal in (("south", 404), ("nobody", 401)):
        other = replica.run("private", tenant)
        responses = [await other.send("GET", path) for path in ("", "/events")]
        for path in (answer, "/guidance", "/cancel", "/resume"):
            responses.append(await other.send("POST", path, **body))
        assert [response.status_code for response in responses] == [refusal] * 6
    assert (await replica.client.put("/runs/private", json={"goal": "x"})).status_code == 401
    for tenant in ("north", "south"):
        listed = await replica.client.get("/runs", headers=replica.run("", tenant).headers)
        assert (run.goal in [each["goal"] for each in listed.json()]) == (tenant == "north")
    assert await run.question() == answer


@pytest.mark.parametrize(
    ("key", "goal", "status"),
    [
        ("bad", " \n", 422),
        ("bad", 7, 422),
        ("k" * 1_000, "Fine", 422),
        ("%00", "Fine", 422),
    ],
    ids=["blank", "number", "long key", "NUL in the key"],
)
async def test_a_bad_start_is_refused_and_leaves_no_run(shared, key, goal, status):
    run = shared.replicas[0].run(key)
    assert (await run.send("PUT", goal=goal)).status_code == status
    assert (await run.send("GET")).status_code in (404, 422)
