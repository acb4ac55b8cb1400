"""The command's journal: where it is, how a run in it is named, and who is kept out of it."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import anyio
import platformdirs

from teamrunner.cli.screen import Screen
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.state import RunState
from teamrunner.core.text import quote
from teamrunner.store.locks import busy
from teamrunner.store.protocol import FILE_ENDINGS, RunBusyError, StoreError, UnknownRunError
from teamrunner.store.sqlite import SQLiteStore

_COMPANIONS = "{" + ",".join(FILE_ENDINGS) + "}"


def default_path() -> Path:
    return Path(platformdirs.user_data_dir("teamrunner", appauthor=False), "runs.db")


def store_at(path: str | None) -> SQLiteStore:
    return SQLiteStore(default_path() if path is None else path)


def command_line(*words: str) -> str:
    """Return a line that starts this very installation, quoted for a shell."""
    found = shutil.which("teamrunner")
    ours = (sys.argv[0], os.path.join(os.path.dirname(sys.executable), "teamrunner"))
    on_path = found and os.path.realpath(found) in map(os.path.realpath, ours)
    return shlex.join(
        ["teamrunner", *words] if on_path else [sys.executable, "-m", "teamrunner", *words]
    )


@dataclass(frozen=True, slots=True)
class Entry:
    """A run's place in a journal."""

    store: SQLiteStore
    run_id: str

    def state(self) -> RunState:
        """Return the run as it is stored. Raises `UnknownRunError` if it is not."""
        if events := anyio.run(self.store.events, self.run_id):
            return RunState.fold(events)
        raise busy(self.run_id)

    def command(self, verb: str, *options: str) -> str:
        options = (*_store_flag(self.store), *options)
        if self.run_id.startswith("-"):
            return command_line(verb, *options, "--", self.run_id)
        return command_line(verb, self.run_id, *options)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the store's errors into ones that name a command to type."""
        try:
            with explaining_store():
                yield
        except RunBusyError:
            raise TeamConfigError(
                f"the run {quote(self.run_id)} is going on in another process; "
                f"stop it there, or follow it with: {self.command('show')}"
            ) from None
        except UnknownRunError as error:
            listing = command_line("runs", *_store_flag(self.store))
            with explaining_store():
                known = [run.run_id for run in anyio.run(self.store.runs)]
            nearest = get_close_matches(self.run_id[:200], known, n=1)
            hint = f"; did you mean {quote(nearest[0])}?" if nearest else ""
            raise TeamConfigError(f"{error}{hint} (to list the runs: {listing})") from None


@contextmanager
def explaining_store() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        message = str(error).replace("use another path", "name another with --store")
        way_out = "" if ";" in message else "; mend that, or name another with --store"
        raise TeamConfigError(message + way_out) from None


def kept_from(workspaces: Collection[Path | None], store: SQLiteStore) -> list[str]:
    """Return deny rules that keep the file tools off this journal and the default one.

    They hold other runs' work, and a tool that closed one of their files would drop its locks.
    """
    rules = []
    for journal in {Path(os.path.realpath(path)) for path in (store.path, default_path())}:
        for folder in _holders(journal, workspaces):
            # Rules have no escapes, and a wider one errs on the safe side.
            pattern = re.sub(r"[{}()\\]", "*", journal.relative_to(folder).as_posix())
            rules += [f"{tool}(/{pattern}{_COMPANIONS})" for tool in ("read", "write")]
    return rules


def warn_of_other_journal(
    edited_in_place: Collection[Path | None], store: SQLiteStore, screen: Screen
) -> None:
    """The run itself warns of its own journal, and copies hold neither."""
    journal = Path(os.path.realpath(default_path()))
    if _holders(journal, edited_in_place) and journal.exists() and journal != store.path.resolve():
        screen.warn(
            f"the journal {journal} is inside the workspace, where an agent's commands can "
            "read or remove it"
        )


def _holders(journal: Path, folders: Collection[Path | None]) -> set[Path]:
    return {folder for folder in folders if folder and journal.is_relative_to(folder)}


def _store_flag(store: SQLiteStore) -> tuple[str, ...]:
    return () if store.path == default_path() else ("--store", str(store.path))
