"""The REST routes. tests/examples has them on two replicas, with kills."""

import asyncio
import json
import re
from base64 import b64encode

import httpx
import pytest

from teamrunner import AgentTeam, Budget, InPlace, StoreError, TeamConfigError, TeamRunner
from teamrunner.integrations import web
from teamrunner.integrations.web import routes
from tests.store.recording import stored_runner
from tests.support.teams import Script, hang, plan, task
from tests.support.web import by_token, client_of, served, until

pytestmark = pytest.mark.asyncio


def with_files(media_type, data, count=1):
    return {
        "json": {"goal": "Go", "attachments": [{"media_type": media_type, "data": data}] * count}
    }


def events_in(response):
    return [json.loads(data) for data in re.findall("^data: (.*)$", response.text, re.M)]


async def test_a_run_is_started_answered_followed_and_followed_up(service):
    client = await service.serve()
    file = {"name": "a.txt", "media_type": "text/plain", "data": b64encode(b"attached").decode()}
    for _ in range(2):
        started = await client.put("/runs/a b", json={"goal": "ASK", "attachments": [file]})
        assert (started.status_code, started.json()["id"]) == (202, "a b")
    (question,) = (await until(client, "a b", "waiting"))["questions"]
    first = events_in(await client.get("/runs/a b/events"))
    assert (await client.post("/runs/a b/guidance", json={"text": "Be brief"})).status_code == 204
    await client.post(f"/runs/a b/answers/{question['id']}", json={"text": "red"})
    assert (await until(client, "a b", "ended"))["result"]["output"] == "done red attached"
    assert ("Be brief" in service.prompt, service.calls[0].context) == (True, "north")

    async def after(event):
        return await client.get("/runs/a b/events", headers={"Last-Event-ID": str(event["seq"])})

    rest = events_in(await after(first[-1]))
    assert [e["seq"] for e in first + rest] == [
        e.seq for e in await service.store.events("north/a b")
    ]
    assert (await after(rest[-1])).status_code == 204
    assert "verification" not in first[0]
    assert (await service.store.account("north")).spent.total_tokens == 7

    assert (await client.post("/runs/a b/resume", json={"message": "More"})).status_code == 202
    await until(client, "a b", "waiting")
    assert "More" in service.prompt
    await client.post("/runs/a b/cancel")
    assert (await client.post("/runs/a b/resume", json={"message": "More"})).status_code == 202
    assert (await client.get("/runs/a b")).json()["stop_reason"] == "cancelled"


async def test_every_route_gives_no_one_and_another_tenant_nothing(service):
    owner = await service.serve()
    await owner.put("/runs/mine", json={"goal": "ASK in private"})
    (question,) = (before := await until(owner, "mine", "waiting"))["questions"]
    described = (await owner.get("/openapi.json")).json()["paths"]
    known = [(method, path) for path in described for method in described[path]]
    assert len(known) == len(service.app()._api.routes) - 2 > 8
    requests = [
        (method, path.format(run_id=key, question_id=question["id"]), {"text": "x"})
        for method, path in [*known, ("get", "/openapi.json")]
        for key in ("mine", "north%2Fmine", "..%2Fnorth%2Fmine")
    ]
    message = {"messageId": "1", "taskId": "mine", "role": "ROLE_USER", "parts": [{"text": "x"}]}
    methods = "SendMessage SendStreamingMessage GetTask ListTasks CancelTask SubscribeToTask"
    params = {"id": "mine", "message": message, "tenant": "north"}
    requests += [
        ("post", "/a2a", {"jsonrpc": "2.0", "id": 1, "method": name, "params": params})
        for name in methods.split()
    ]
    nobody, other = await service.client(None), await service.client("south")
    for method, path, body in requests:
        options = {"json": body, "headers": {"A2A-Version": "1.0"}}
        assert (await nobody.request(method, path, **options)).status_code == 401
        response = await other.request(method, path, **options)
        assert not re.search("private|colour", response.text), path
        if "mine" in path:
            assert response.status_code in (404, 405, 422), path
        elif path == "/a2a" and body["method"] != "ListTasks":
            assert response.json()["error"]["code"] == -32001
    assert await until(owner, "mine", "waiting") == before
    assert not await service.store.unread("north/mine")
    assert (await other.put("/runs/mine", json={"goal": "Theirs"})).status_code == 202


async def test_two_teams_on_one_store_keep_to_their_own_runs(service):
    first, second = await service.serve(), await service.serve(name="other")
    await first.put("/runs/a", json={"goal": "ASK"})
    assert (await second.get("/runs/a")).status_code == 404
    assert (await second.put("/runs/a", json={"goal": "ASK"})).status_code == 409
    assert (await second.get("/runs")).json() == []


@pytest.mark.parametrize("tenant", [False, "", 7, "x" * 100])
async def test_a_tenant_that_is_no_name_gets_no_run(service, tenant):
    async def careless(request):
        return tenant

    client = await service.serve(authenticate=careless)
    assert (await client.put("/runs/a", json={"goal": "Go"})).status_code == 500
    assert not await service.store.runs()


async def test_a_shutdown_leaves_runs_interrupted_and_the_next_start_finishes_them(service):
    async with served(service.app()) as url, client_of(url) as client:
        await client.put("/runs/a", json={"goal": "HANG"})
    assert (await service.store.info("north/a")).status == "interrupted"
    service.free.set()
    assert (await until(await service.serve(), "a", "ended"))["result"]["success"]


async def test_runs_outlive_their_request_in_a_service_that_gives_no_lifespan(service):
    transport = httpx.ASGITransport(team := service.app())
    headers = {"Authorization": "Bearer north"}
    async with httpx.AsyncClient(
        transport=transport, base_url="http://x", headers=headers
    ) as client:
        await client.put("/runs/a", json={"goal": "HANG"})
        service.free.set()
        assert (await until(client, "a", "ended"))["stop_reason"] == "done"
    async with team.lifespan():
        pass


async def test_a_waiting_run_that_was_cancelled_resumes_when_it_is_told_to(service):
    client = await service.serve()
    await client.put("/runs/a", json={"goal": "ASK"})
    await until(client, "a", "waiting")
    await client.post("/runs/a/cancel")
    assert (await client.put("/runs/a", json={"goal": "ASK"})).json()["stop_reason"] == "cancelled"
    assert (await client.post("/runs/a/resume")).status_code == 202
    assert (await until(client, "a", "waiting"))["questions"]


async def test_each_tenant_has_its_own_options_and_budget(service, tmp_path):
    for name in ("north", "south"):
        (tmp_path / name).mkdir()
    await service.store.set_budget("south", Budget(max_calls=1))
    north = await service.serve(options=lambda tenant: {"workspace": tmp_path / tenant})
    for client, reason in (north, "done"), (await service.client("south"), "budget"):
        await client.put("/runs/a", json={"goal": "Go"})
        assert (await until(client, "a", "ended"))["stop_reason"] == reason
    assert (await service.store.events("north/a"))[0].workspace == str(tmp_path / "north")


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({"json": {"goal": "x" * 100_001}}, 422, "shorten it to 100,000"),
        ({"json": {"gaol": "Go"}}, 422, "body.goal: Field required"),
        (with_files("image/png", "AAAA"), 422, "another type"),
        (with_files("a/b", "data:a/b;base64,AAAA"), 422, "ase64"),
        ({"data": {"goal": "Go"}}, 415, "Content-Type"),
        (with_files("a/b", "", 21), 422, "at most 20"),
        ({"content": "[" * 100_000, "headers": {"Content-Type": "application/json"}}, 400, "body"),
        ({"url": "/runs/" + "k" * 100, "json": {"goal": "Go"}}, 422, "at most 99"),
        (
            {"method": "POST", "url": "/runs/a/guidance", "json": {"text": "x" * 2_000_000}},
            413,
            "2,000,000",
        ),
        ({"method": "POST", "url": "/runs/a/cancel", "headers": {"Origin": "null"}}, 415, "json"),
        ({"method": "GET", "url": "/runs?after=x"}, 422, "cursor"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_bad_input_is_refused_with_its_cause(service, request_, status, cause):
    client = await service.serve()
    response = await client.request(**{"method": "PUT", "url": "/runs/a"} | request_)
    assert (response.status_code, cause in response.text[:300]) == (status, True), response.text
    assert not await service.store.runs()


async def test_runs_and_streams_are_limited_for_each_tenant_and_a_vanished_follower_is_freed(
    service,
):
    north = await service.serve(max_runs=1, max_streams=1)
    south = await service.client("south")
    starts = [(north, "a"), (north, "a"), (north, "b"), (south, "a")]
    statuses = [(await c.put(f"/runs/{k}", json={"goal": "HANG"})).status_code for c, k in starts]
    assert statuses == [202, 202, 429, 202]

    async def status_of(client):
        async with client.stream("GET", "/runs/a/events") as response:
            return response.status_code

    async with north.stream("GET", "/runs/a/events"):
        assert (await status_of(north), await status_of(south)) == (429, 200)
    async with asyncio.timeout(30):
        while await status_of(north) != 200:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def test_a_team_that_works_in_place_takes_one_run_at_a_time(service, tmp_path):
    runner = stored_runner(
        service.store, hang, lead=Script(plan(task("a"))), options={"isolation": InPlace()}
    )
    runner._setup.workspace = tmp_path
    async with served(web.app(runner, authenticate=by_token)) as url, client_of(url) as client:
        puts = [await client.put(f"/runs/{key}", json={"goal": "Go"}) for key in "ab"]
    assert [each.status_code for each in puts] == [202, 429]


async def test_a_caller_is_not_told_what_is_wrong_with_the_store(service, monkeypatch):
    async def broken(query):
        raise StoreError("cannot reach db.internal")

    client = await service.serve()
    monkeypatch.setattr(service.store, "find", broken)
    call = {"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": "a"}}
    rpc = await client.post("/a2a", json=call, headers={"A2A-Version": "1.0"})
    for response in (await client.get("/runs"), rpc):
        assert ("try again" in response.text, "db.internal" in response.text) == (True, False)


async def test_a_caller_sees_nothing_of_the_servers_own(service, tmp_path):
    own = {"workspace": tmp_path / "private", "metadata": {"note": "private"}}
    client = await service.serve(options=lambda tenant: own)
    failed = await client.put("/runs/a", json={"goal": "Go"})
    (tmp_path / "private").mkdir()
    await client.put("/runs/a", json={"goal": "Go"})
    seen = [failed, await client.get("/runs/a/events"), await client.get("/runs/a")]
    assert [(r.status_code, "private" in r.text) for r in seen] == [
        (503, False),
        *[(200, False)] * 2,
    ]


async def test_a_body_with_no_length_is_limited_too(service):
    async def chunks():
        yield b" " * 2_000_001

    client, headers = await service.serve(), {"Content-Type": "application/json"}
    response = await client.post("/runs/a/guidance", content=chunks(), headers=headers)
    assert (response.status_code, "2,000,000" in response.text) == (413, True)


async def test_a_follower_that_reads_nothing_is_dropped_and_holds_up_no_run(service, monkeypatch):
    monkeypatch.setattr(routes, "SEND_SECONDS", 0.01)
    await (client := await service.serve()).put("/runs/a", json={"goal": "HANG"})
    scope = {"type": "http", "method": "GET", "path": "/runs/a/events", "query_string": b""}
    async with (team := service.app()).lifespan():
        await team(scope | {"headers": [(b"authorization", b"north")]}, lambda: hang(""), hang)
    service.free.set()
    await until(client, "a", "ended")


async def test_a_set_up_that_cannot_work_is_refused_at_once(service):
    with pytest.raises(TeamConfigError, match="store="):
        web.app(TeamRunner(AgentTeam("a")), authenticate=by_token)
    with pytest.raises(TeamConfigError, match="async function"):
        service.app(authenticate=events_in)
