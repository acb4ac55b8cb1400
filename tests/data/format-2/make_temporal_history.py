"""How temporal-history.json was made, once, on a new `temporal server start-dev`.

python -m tests.data.format-2.make_temporal_history ADDRESS
"""

import asyncio
import base64
import json
import os
import sys
import tempfile
from pathlib import Path

from temporalio.client import Client

from teamrunner import Budget, Verdict, ask_later, current_call
from tests.integrations.temporal.site import Site, recorded_team
from tests.support.teams import Script, plan, task


async def review(prompt):
    call = current_call()
    return "REJECTED: look again" if (call.task.id, call.attempt) == ("b", 1) else "APPROVED"


async def record(address, folder):
    site = Site(address, "team", folder, await Client.connect(address, identity="recorder"))
    tasks = [task(id_, assignee="worker-1") for id_ in "ab"] + [task("c", "a", assignee="writer")]
    lead = Script("No plan yet.", plan(*tasks), "All three are found.")
    async with site.worker(recorded_team(lead, review)):
        budget = Budget(max_cost_usd=100, max_seconds=3_600)
        options = {"metadata": {"user": "ü"}, "context": [1], "approve_plan": ask_later}
        waiting = await site.client.run_until_done(
            "Find three things", run_id="recorded", budget=budget, **options
        )
        await site.client.tell("recorded", "Be brief.")
        await site.client.answer("recorded", waiting.questions[0].id, Verdict(True))
        await site.client.result("recorded")
    return await site.histories("recorded"), site.payloads


def json_of(history):
    events = history.to_json_dict()["events"]
    lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    return f'{{"events": [\n{lines}\n]}}'


# A run stores it.
os.environ["PATH"] = "/usr/bin:/bin"
with tempfile.TemporaryDirectory() as folder:
    (earlier, last), store = asyncio.run(record(sys.argv[1], Path(folder)))
    payloads = {file.name: base64.b64encode(file.read_bytes()).decode() for file in store.iterdir()}
with Path(__file__).with_name("temporal-history.json").open("x") as file:
    file.write(f'{{"earlier": [{json_of(earlier)}],\n"history": {json_of(last)},\n')
    file.write(f'"payloads": {json.dumps(payloads, indent=0, sort_keys=True)}}}\n')
