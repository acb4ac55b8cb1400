"""The web routes and the page under load: `python -m benchmarks.web`. It needs chromium.

The members are functions, so all the time is ours. The server and its clients are processes of
their own.
"""

import asyncio
import json
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn
from playwright.sync_api import sync_playwright

import teamrunner as tr
from teamrunner.integrations import web

RUNS, FOLLOWERS, TASKS, LARGE = 100, 1_000, 10, 5_000


def team(store, seconds, concurrency=1):
    async def worker(prompt):
        await asyncio.sleep(seconds)
        call = tr.current_call()
        call.report_usage(input_tokens=900, output_tokens=100, cost_usd=0.002)
        return f"## Result of {call.task.id}\n\n" + "- a line of the **result**\n" * 10

    async def reviewer(prompt):
        return "APPROVED"

    config = tr.TeamConfig(schedule="pipelined", max_tasks=LARGE)
    runner = tr.TeamRunner(tr.AgentTeam("load", config), store=tr.SQLiteStore(store))
    for role, executor in ("worker", worker), ("reviewer", reviewer):
        runner.team.add_member(role, role, concurrency=concurrency)
        runner.bind_session(role, executor)
    return runner


@contextmanager
def process(*words, **options):
    with subprocess.Popen([sys.executable, *map(str, words)], text=True, **options) as child:
        try:
            yield child
        finally:
            child.terminate()


def serve(store, descriptor):
    async def one_tenant(request):
        return "tenant"

    tasks = {"tasks": [f"Part {n}" for n in range(TASKS)]}
    app = web.app(team(store, 2), authenticate=one_tenant, options=lambda tenant: tasks)
    uvicorn.run(app, fd=int(descriptor), log_level="warning", backlog=2 * FOLLOWERS)


async def follow(port, run, seed, lags):
    """Read a run to its end, hanging up now and then. A bare socket keeps the client cheap."""
    rng, seen = random.Random(seed), []
    while True:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        last = seen[-1] if seen else 0
        writer.write(f"GET /runs/{run}/events HTTP/1.0\r\nLast-Event-ID: {last}\r\n\r\n".encode())
        status, joined = int((await reader.readline()).split()[1]), time.time()
        async for line in reader:
            if line.startswith(b"data: "):
                seen.append((event := json.loads(line[6:]))["seq"])
                lags += [time.time() - event["time"]] * (event["time"] > joined)
                if rng.random() < 0.02:
                    break
        writer.close()
        if status == 204:
            return seen
        await asyncio.sleep(0.2)


async def followers(store, port):
    async with httpx.AsyncClient(timeout=120, trust_env=False) as client:
        for run in range(RUNS):
            url = f"http://127.0.0.1:{port}/runs/{run}"
            (await client.put(url, json={"goal": "Go"})).raise_for_status()
    lags = []
    seen = await asyncio.gather(*(follow(port, n % RUNS, n, lags) for n in range(FOLLOWERS)))
    stored = [await tr.SQLiteStore(store).events(f"tenant/{run}") for run in range(RUNS)]
    wrong = sum(each != [e.seq for e in stored[n % RUNS]] for n, each in enumerate(seen))
    cuts = statistics.quantiles(lags, n=100)
    print(f"{FOLLOWERS:,} followers of {RUNS} runs got {sum(map(len, seen)):,} events")
    print(f"  with one missed, doubled or out of order: {wrong}")
    print(f"  an event's delay: median {cuts[49]:.2f} s, 99th percentile {cuts[98]:.2f} s")


def large_page(store):
    tasks = [
        {
            "id": f"task-{n}",
            "description": f"Part {n}",
            "depends_on": [f"task-{n - 500}"][: n // 500],
        }
        for n in range(LARGE)
    ]
    asyncio.run(team(store, 0.01, 50).run_until_done("Go", tasks=tasks, run_id="large"))
    command = ("-m", "teamrunner", "ui", "--store", store)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with process(*command, **pipes) as ui, sync_playwright() as playwright:
        address = ui.stdout.readline().strip().replace("#", "?run=large#")
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page()

        def timed(name, act, until):
            began = time.perf_counter()
            act()
            page.wait_for_selector(until)
            page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            print(f"  {name}: {time.perf_counter() - began:.2f} s")

        print(f"a run of {LARGE:,} tasks in the page")
        row, search = "#board tbody a[href='#task=task-4999']", page.locator("#board input")
        timed("open", lambda: page.goto(address), "#board tbody a")
        timed("search", lambda: search.fill("result of task-4999"), row)
        timed("open a task", lambda: page.click(row), "dialog .document")
        page.keyboard.press("Escape")
        search.fill("")
        timed("sort", lambda: page.click("#board th >> text=Time"), "th[aria-sort=descending]")


def main():
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "runs.db")
        with socket.create_server(("127.0.0.1", 0), backlog=2 * FOLLOWERS) as listener:
            fd = listener.fileno()
            with process("-m", "benchmarks.web", store, fd, pass_fds=[fd]) as server:
                asyncio.run(followers(store, listener.getsockname()[1]))
                status = Path(f"/proc/{server.pid}/status").read_text()
                peak = int(status.partition("VmHWM:")[2].split()[0]) / 1_000
                print(f"  the server's peak memory: {peak:.0f} MB")
        large_page(Path(folder, "large.db"))


if __name__ == "__main__":
    serve(*sys.argv[1:]) if sys.argv[1:] else main()
