"""The command's journal: where it is, a run in it, and its errors in the command's terms."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, cast

import anyio
import platformdirs

from teamrunner.cli.flags import STORE_VARIABLE
from teamrunner.cli.output import without_passwords
from teamrunner.cli.screen import Screen
from teamrunner.core.errors import InboxError, RunBusyError, TeamConfigError
from teamrunner.core.state import RunState
from teamrunner.core.text import quote
from teamrunner.store.protocol import (
    Store,
    StoreError,
    UnknownRunError,
    busy,
    state_with_unread,
)
from teamrunner.store.sqlite import SQLiteStore
from teamrunner.workspace.saving import file_path

if TYPE_CHECKING:
    from teamrunner.store.postgres import PostgresStore

_POSTGRES = re.compile(r"postgres(ql)?://")
_OTHER_ADDRESS = re.compile(
    r"://|^\s*postgres(ql)?:|(^|\s)(host|dbname|password)\s*=", re.IGNORECASE
)
_RUNS_TO_SUGGEST_FROM = 1_000


def default_path() -> Path:
    return Path(platformdirs.user_data_dir("teamrunner", appauthor=False), "runs.db")


def store_at(given: str | None) -> Store:
    """Return the store that --store names, or else the variable, or else the default journal."""
    usual = os.environ.get(STORE_VARIABLE, "").strip()
    name = (usual or str(default_path())) if given is None else given
    if not _POSTGRES.match(name):
        # As a file's name, a mistyped address would put its password on the disk.
        if _OTHER_ADDRESS.search(name):
            raise TeamConfigError(
                f"{STORE_VARIABLE if given is None else '--store'} must be a file, or a URL such "
                "as postgresql://USER@HOST/DATABASE"
            )
        return SQLiteStore(name)
    # Printed commands name the store without its password, which the variable may have.
    if _POSTGRES.match(usual) and (store := _postgres(usual)).address == name:
        return store
    if name != usual and without_passwords(name) != name:
        Screen().warn(
            "other programs can see a password in --store, and printed commands leave it out; "
            f"put it in PGPASSWORD, or the whole URL in {STORE_VARIABLE}"
        )
    return _postgres(name)


def _postgres(url: str) -> "PostgresStore":
    from teamrunner.store.postgres import PostgresStore

    try:
        return PostgresStore(url)
    except ImportError as error:
        raise TeamConfigError(str(error)) from None


def name_of(store: Store) -> str:
    """Return what --store calls a store, with no password."""
    return (
        str(store.path) if isinstance(store, SQLiteStore) else cast("PostgresStore", store).address
    )


def usual_files() -> list[Path]:
    """Return the files of the journals that are used with no --store, the default one's first."""
    usual = os.environ.get(STORE_VARIABLE, "").strip()
    paths = [str(default_path()), *([usual] if usual and not _OTHER_ADDRESS.search(usual) else [])]
    return [file for path in paths for file in SQLiteStore(path).local_files()]


def command_line(*words: str) -> str:
    """Return a line that starts this very installation, quoted for a shell."""
    found = shutil.which("teamrunner")
    ours = (sys.argv[0], os.path.join(os.path.dirname(sys.executable), "teamrunner"))
    on_path = found and os.path.realpath(found) in map(os.path.realpath, ours)
    return shlex.join(
        ["teamrunner", *words] if on_path else [sys.executable, "-m", "teamrunner", *words]
    )


@dataclass(frozen=True, slots=True)
class RunRef:
    """A run's id and its journal. The run may not have been stored yet."""

    store: Store
    run_id: str

    def state(self) -> RunState:
        """Return the run as it is stored. Raises `UnknownRunError` if it is not."""
        if events := anyio.run(self.store.events, self.run_id):
            return RunState.fold(events)
        raise busy(self.run_id)

    def latest_state(self) -> RunState:
        """Return the run as it will be once it has read its inbox."""
        return anyio.run(state_with_unread, self.store, self.run_id)

    def is_running(self) -> bool:
        return anyio.run(self.store.read, self.run_id).owned

    def command(self, verb: str, *arguments: str, options: Sequence[str] = ()) -> str:
        """Return the line that runs a subcommand on this run."""
        arguments, options = (self.run_id, *arguments), (*store_flag(self.store), *options)
        if any(each.startswith("-") for each in arguments):
            return command_line(verb, *options, "--", *arguments)
        return command_line(verb, *arguments, *options)

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turn the store's errors into ones that name a command to type."""
        try:
            with store_errors():
                yield
        except InboxError as error:
            raise TeamConfigError(str(error)) from None
        except RunBusyError:
            leased = not isinstance(self.store, SQLiteStore)
            lease = " (if that has died, the run is free within 30 seconds)" * leased
            raise TeamConfigError(
                f"the run {quote(self.run_id)} is running in another process{lease}; "
                f"guide it with `tell`, `cancel` it, or follow it with: {self.command('show')}"
            ) from None
        except UnknownRunError as error:
            listing = command_line("runs", *store_flag(self.store))
            with store_errors():
                latest = anyio.run(lambda: self.store.runs(limit=_RUNS_TO_SUGGEST_FROM))
            known = [run.run_id for run in latest]
            nearest = get_close_matches(self.run_id[:200], known, n=1)
            hint = f"; did you mean {quote(nearest[0])}?" if nearest else ""
            raise TeamConfigError(f"{error}{hint} (to list the runs: {listing})") from None


@contextmanager
def store_errors() -> Iterator[None]:
    """Turn a `StoreError` into a mistake in the command."""
    try:
        yield
    except StoreError as error:
        message = str(error).replace("use another path", "name another with --store")
        way_out = "" if ";" in message else "; fix that, or name another with --store"
        raise TeamConfigError(message + way_out) from None


def output_file(name: str, store: Store | None, *, force: bool) -> Path:
    """Return the file that -o names. Only `force` replaces one, and nothing replaces a journal."""
    file = file_path("-o", name)
    if os.path.isdir(file) or not os.path.isdir(file.parent):
        raise TeamConfigError(f"-o {quote(name)} must be a file in a folder that exists")
    journals = [*usual_files(), *(store.local_files() if store else ())]
    if Path(os.path.realpath(file)) in journals:
        raise TeamConfigError(f"-o {quote(name)} is the journal itself; choose another name")
    if os.path.lexists(file) and not force:
        raise TeamConfigError(f"{quote(name)} exists; choose another name, or add --force")
    return file


def store_flag(store: Store) -> tuple[str, ...]:
    name = name_of(store)
    implied = name == str(default_path()) and not os.environ.get(STORE_VARIABLE)
    return () if implied else ("--store", name)
