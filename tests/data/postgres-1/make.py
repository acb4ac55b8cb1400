"""Record tables.sql: `PYTHONPATH=. python tests/data/postgres-1/make.py`.

It stands for users' databases, so it is recorded once. A later version gets a folder of its own.
"""

import os
import subprocess
from pathlib import Path

import anyio

from teamrunner import Budget, PostgresStore, current_call
from teamrunner.store.blobs import put_blob
from tests.store.recording import stored_runner
from tests.support.postgres import Server, program


async def work(prompt):
    call = current_call()
    return await call.ask("Which colour?") if call.task.id == "task-2" else "sanded\0"


async def record(store):
    """A finished run, with its inner run; and one that has an answer and guidance to read."""
    outer = stored_runner(store, stored_runner(store))
    await outer.run_until_done("Look", tasks=["a"], run_id="ended")
    await store.set_budget("acme", Budget(max_calls=100))
    result = await stored_runner(store, work).run_until_done(
        "Paint", tasks=["Sand", "Paint"], run_id="asked", account="acme", metadata={"ü": [1]}
    )
    await store.tell("asked", "Use a brush")
    await store.answer("asked", result.questions[0].id, "blue")
    await put_blob(store.blobs("asked"), b"\x89PNG")


if __name__ == "__main__":
    with Server() as server:
        command = [program("pg_dump"), "--inserts", "--no-owner", dsn := server.new_database()]
        # Each run stores its PATH.
        os.environ["PATH"] = "/usr/bin:/bin"
        anyio.run(record, PostgresStore(dsn))
        dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    # Its settings and psql's commands would tie it to one version of Postgres.
    left_out = ("--", "\\", "SET ", "SELECT pg_catalog")
    lines = (
        line for line in dump.splitlines(True) if line.strip() and not line.startswith(left_out)
    )
    with Path(__file__).with_name("tables.sql").open("x", encoding="utf-8") as file:
        file.writelines(lines)
