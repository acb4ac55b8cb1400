from collections import defaultdict
from contextlib import asynccontextmanager
from copy import deepcopy

import anyio

from teamrunner import (
    EventPage,
    InboxMessage,
    RunBusyError,
    RunInfo,
    Store,
    StoreError,
    UnknownRunError,
)


class Run:
    """All that is kept of one run. It is also the run's `BlobStore`."""

    def __init__(self):
        self.events, self.inbox, self.keys, self.blobs = [], [], set(), {}
        self.owner = self.parent = None
        self.acknowledged = 0

    def info(self, run_id):
        unread = [each.message for each in self.inbox[self.acknowledged :]]
        return RunInfo.of(run_id, self.events, unread, owned=bool(self.owner), parent=self.parent)

    async def put(self, key, data):
        self.blobs[key] = data

    async def get(self, key):
        return self.blobs[key]


class MemoryJournal:
    def __init__(self, run):
        self.run, self.received = run, run.acknowledged

    def append(self, events, acknowledge=0):
        if self.run.owner is self:
            self.run.events += [deepcopy(event) for event in events if event.type != "text_delta"]
            self.run.acknowledged = max(self.run.acknowledged, acknowledge)

    async def flush(self):
        if self.run.owner is not self:
            raise StoreError("the run is no longer owned")

    async def receive(self):
        while self.received == len(self.run.inbox):
            await self.flush()
            await anyio.sleep(0.05)
        self.received += 1
        return deepcopy(self.run.inbox[self.received - 1])


class MemoryStore(Store):
    def __init__(self):
        self.by_id, self.accounts = defaultdict(Run), {}

    @asynccontextmanager
    async def take(self, run_id, parent=None):
        run = self.by_id[run_id]
        if run.owner:
            raise RunBusyError(f"{run_id} is running")
        if not run.events:
            run.parent = parent
        run.owner = MemoryJournal(run)
        try:
            yield run.owner
        finally:
            run.owner = None

    async def read(self, run_id, cursor=0):
        run = self.by_id[run_id]
        started_at = run.events[0].time if run.events else None
        return EventPage(
            deepcopy(run.events[cursor:]), len(run.events), started_at, bool(run.owner)
        )

    async def find(self, query):
        return query.select(run.info(id_) for id_, run in self.by_id.items() if run.events)

    async def remove(self, run_ids):
        for run_id in run_ids:
            del self.by_id[run_id]

    async def add_message(self, run_id, message, key):
        run = self.stored(run_id)
        if key is not None and key in run.keys:
            return False
        run.keys.add(key)
        run.inbox.append(InboxMessage(len(run.inbox) + 1, deepcopy(message)))
        return True

    async def unread(self, run_id, after=0):
        run = self.stored(run_id)
        return deepcopy(run.inbox[max(run.acknowledged, after) :])

    def stored(self, run_id):
        if not self.by_id[run_id].events:
            raise UnknownRunError(f"no run {run_id}")
        return self.by_id[run_id]

    def blobs(self, run_id):
        return self.by_id[run_id]

    async def read_account(self, name):
        return self.accounts.get(name)

    async def write_account(self, name, data, version):
        if self.accounts.get(name, (0,))[0] != version:
            return False
        self.accounts[name] = version + 1, data
        return True
