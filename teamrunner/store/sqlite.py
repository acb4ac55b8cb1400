"""The store that keeps runs in one SQLite file."""

import os
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import anyio

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.events import Event, RunStarted
from teamrunner.core.limits import check_count
from teamrunner.core.result import TeamRunResult
from teamrunner.core.text import clean
from teamrunner.store import reading, rows
from teamrunner.store.database import Database
from teamrunner.store.protocol import Journal, RunInfo
from teamrunner.store.threads import CallSoon, call_soon_here, to_the_end
from teamrunner.store.writer import SQLiteJournal, Writer
from teamrunner.workspace.saving import file_path

T = TypeVar("T")


class SQLiteStore:
    """Keeps runs in a file on a local disk, which any number of processes may share.

    The first run creates the file and its folders; reading creates nothing. There is nothing to
    close. Every method raises `StoreError` for a file that is not a journal, is damaged or is of a
    newer format, and each that reads one run raises `UnknownRunError` if it is not there.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if path == ":memory:":
            raise TeamConfigError('a store needs the path of a file, not ":memory:"')
        self._path = file_path("a store", path).absolute()
        self._mutex = threading.Lock()
        self._checked = False
        self._writer: Writer | None = None
        self._owners: Counter[Writer] = Counter()

    @property
    def path(self) -> Path:
        """The journal's file, as an absolute path."""
        return self._path

    async def runs(self) -> list[RunInfo]:
        """Return every run, the latest to start first. It reads none of their events."""
        return await self._off_loop("read", reading.runs)

    async def result(self, run_id: str) -> TeamRunResult:
        """Return a run's result, or its work so far. Raises `RunBusyError` while it runs."""
        return await self._off_loop("read", reading.result, _checked(run_id))

    async def events(self, run_id: str) -> list[Event]:
        """Return the events that a run has stored so far."""
        return await self._off_loop("read", reading.events, _checked(run_id))

    def follow(self, run_id: str, after: int = 0) -> AsyncIterator[Event]:
        """Yield the events whose `seq` is above `after`: the stored ones, then live ones.

        It ends once the run has no owner and all are read. It may be abandoned at any point.
        """
        check_count("after", after, least=0)
        return reading.Follower(lambda: self._database, _checked(run_id), after)

    async def delete(self, run_id: str, *more: str) -> None:
        """Remove runs, all or none, and erase their text from the journal's files.

        Their inner runs in this store go too, and what they kept of a workspace. Each call rewrites
        the journal, so give many runs to one call. Raises `RunBusyError` if one has an owner, and
        `StoreError` if they were removed but could not be erased.
        """
        await self._off_loop("write", self._delete, *dict.fromkeys(map(_checked, (run_id, *more))))

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self._path)!r})"

    @cached_property
    def _database(self) -> Database:
        return Database(self._path)

    @asynccontextmanager
    async def _own(self, run_id: str, *, create: bool = True) -> AsyncIterator[Journal]:
        """Become the run's only writer, or raise `RunBusyError`.

        Without `create`, it raises `UnknownRunError` if there is no journal yet.
        Leaving the block flushes, even if cancelled, and then frees the run. It raises
        `StoreError` for a failed write, unless `flush` has done so or the block is raising.
        """
        with_run = ExitStack()
        try:
            opening = partial(self._open, with_run, run_id, create, call_soon_here())
            journal = await to_the_end(opening)
            try:
                yield journal
            finally:
                journal.hurry()
        finally:
            await to_the_end(with_run.close)
        await journal.report()

    async def _off_loop(self, verb: str, function: Callable[..., T], *args: str) -> T:
        def run() -> T:
            with self._database.explaining(verb):
                return function(self._database, *args)

        return await anyio.to_thread.run_sync(run)

    def _open(
        self, with_run: ExitStack, run_id: str, create: bool, call_soon: CallSoon
    ) -> SQLiteJournal:
        database, run_id = self._database, clean(run_id)
        with database.explaining("open"):
            if not (create or database.exists()):
                raise reading.no_such_run(database, run_id)
            database.create()
            self._check()
            with_run.push(database.locks.own(run_id))
            stored, batches = reading.load(database, run_id)
            with self._mutex:
                # Runs that still write to a journal that was removed must not doom new ones.
                if self._writer is None or self._writer.file != database.identity():
                    self._writer = Writer(database)
                writer = self._writer
                self._owners[writer] += 1
            with_run.callback(self._leave, writer)
        journal = SQLiteJournal(writer, run_id, stored, batches, call_soon)
        with_run.callback(journal.close)
        # Each retry on a disk that is still full would pay for the same answers, and lose them.
        if stored:
            journal.refusal = database.lack_of_room()
        return journal

    def _leave(self, writer: Writer) -> None:
        with self._mutex:
            self._owners[writer] -= 1
            if not self._owners[writer]:
                del self._owners[writer]
                if self._writer is writer:
                    self._writer = None
                writer.close()

    def _check(self) -> None:
        """Look for damage once, before this store first writes."""
        with self._mutex:
            if not self._checked:
                self._database.check_pages()
                self._checked = True

    def _delete(self, database: Database, *run_ids: str) -> None:
        run_ids = reading.with_inner_runs(database, run_ids)
        # This refuses a damaged or unknown run before anything is touched.
        firsts = [event for run_id in run_ids for event in reading.events(database, run_id)[:1]]
        self._check()
        with ExitStack() as held:
            for run_id in run_ids:
                held.push(database.locks.own(run_id))
            for first in firsts:
                if isinstance(first, RunStarted) and first.verification.copies:
                    from teamrunner.workspace.git.user_folder import forget

                    forget(first.verification.copies)
            connection = held.enter_context(closing(database.writing()))
            rows.delete(connection, run_ids)
            database.erase(connection)


def _checked(run_id: object) -> str:
    if not isinstance(run_id, str):
        raise TeamConfigError(f"run_id must be text, not {type(run_id).__name__}")
    return clean(run_id)
