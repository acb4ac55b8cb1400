"""Getting a repository's model into the cache, once.

The finished file appears by a rename, so one that exists is whole. All before it happens under a
lock, in a folder of parts that the next try goes on from.
"""

import os
import re
import shutil
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

import anyio
import platformdirs
from anyio import to_thread
from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from teamrunner.core.errors import TeamConfigError, listed
from teamrunner.core.text import quote
from teamrunner.llm.local.hub import RemoteFile, Repository, open_repository
from teamrunner.llm.protocol import FatalLLMError

# Raise this when the converter's output changes, so that older files are not used.
_FORMAT = "v1"
_PREFERRED = ("Q4_K_M", "Q8_0")
_NOT_A_WHOLE_MODEL = re.compile(r"mmproj|imatrix|-\d{5}-of-\d{5}\.", re.IGNORECASE)
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_MAX_SETTINGS_BYTES = 64_000_000
_LOCK_POLL_SECONDS = 0.2


async def cached(name: str, quantisation: str | None) -> Path:
    """Return the repository's GGUF file, with no use of the network if the cache has it."""
    root = os.environ.get("TEAMRUNNER_CACHE") or platformdirs.user_cache_dir("teamrunner")
    try:
        folder = await (await anyio.Path(root).expanduser()).absolute() / "models" / _FORMAT / name
        target = folder / f"{(quantisation or 'model').lower()}.gguf"
        if await target.exists():
            return Path(target)
        await folder.mkdir(parents=True, exist_ok=True)
        async with _locked(Path(target.with_suffix(".lock")), name):
            if not await target.exists():
                await _fetch(name, quantisation, Path(target))
        return Path(target)
    except OSError as error:
        raise FatalLLMError(
            f"cannot keep {quote(name)} in {root} ({error.strerror or error}); "
            "mend that, or set TEAMRUNNER_CACHE to another folder"
        ) from error


@asynccontextmanager
async def _locked(path: Path, name: str) -> AsyncIterator[None]:
    lock = FileLock(path, thread_local=False, blocking=False)

    def acquire() -> bool:
        try:
            lock.acquire()
        except Timeout:
            return False
        return True

    try:
        if not await to_thread.run_sync(acquire):
            _say(f"Waiting for another download of {name}")
            # A blocking wait for a file lock could not be cancelled.
            while not await to_thread.run_sync(acquire):  # noqa: ASYNC110
                await anyio.sleep(_LOCK_POLL_SECONDS)
        yield
    finally:
        lock.release()


async def _fetch(name: str, quantisation: str | None, target: Path) -> None:
    parts = target.with_suffix(".parts")
    await anyio.Path(parts).mkdir(exist_ok=True)
    async with open_repository(name) as repository:
        files = await repository.files()
        if quantisation or any(file.path.endswith(".gguf") for file in files):
            chosen = _choose(name, files, quantisation)
            (whole,) = await _download(repository, [chosen], parts, room=chosen.size)
        else:
            whole = await _convert(repository, files, parts)
    await to_thread.run_sync(_publish, whole, target)


def _publish(whole: Path, target: Path) -> None:
    with whole.open("rb+") as file:
        os.fsync(file.fileno())
    whole.replace(target)
    shutil.rmtree(whole.parent)


def _choose(name: str, files: list[RemoteFile], quantisation: str | None) -> RemoteFile:
    models = [
        f for f in files if f.path.endswith(".gguf") and not _NOT_A_WHOLE_MODEL.search(f.path)
    ]
    for wanted in [quantisation] if quantisation else _PREFERRED:
        pattern = re.compile(rf"(^|[-._]){re.escape(wanted)}\.gguf$", re.IGNORECASE)
        if found := [file for file in models if pattern.search(file.path)]:
            return min(found, key=lambda file: len(file.path))
    if len(models) == 1 and not quantisation:
        return models[0]
    if not models:
        raise TeamConfigError(
            f"{quote(name)} has no GGUF model in a single file; download the model yourself "
            "and give its (first) file, as local/path/to/model.gguf"
        )
    raise TeamConfigError(
        f"{quote(name)} has {listed(file.path for file in models)}; choose one by the end of its "
        f"name, as local/{name}:Q5_K_M chooses a file that ends in Q5_K_M.gguf"
    )


async def _convert(repository: Repository, files: list[RemoteFile], parts: Path) -> Path:
    # numpy takes long enough to load to stall the event loop.
    await to_thread.run_sync(import_module, "teamrunner.llm.local.convert")
    from teamrunner.llm.local.convert import convert, read_blueprint, unsupported

    name = repository.name
    weights = [file for file in files if _WEIGHTS.fullmatch(file.path)]
    small = {file.path: file for file in files if file.size <= _MAX_SETTINGS_BYTES}
    if not weights or not {"config.json", "tokenizer.json"} <= small.keys():
        raise unsupported(name, "it lacks model.safetensors, config.json or tokenizer.json")
    config = await repository.download(small["config.json"], parts)
    tokenizer = await repository.download(small["tokenizer.json"], parts)
    blueprint = await to_thread.run_sync(read_blueprint, name, config, tokenizer)

    size = sum(file.size for file in weights)
    # From 16 bits a weight, Q8_0 keeps eight and a half.
    shards = await _download(repository, weights, parts, room=size + size * 17 // 32)
    whole = parts / "converted"
    with _progress(f"Converting {name}", size) as report:
        await to_thread.run_sync(convert, blueprint, shards, whole, report)
    return whole


async def _download(
    repository: Repository, files: list[RemoteFile], parts: Path, *, room: int
) -> list[Path]:
    await to_thread.run_sync(_check_room, repository.name, parts, room)
    paths, before = [], 0
    with _progress(f"Downloading {repository.name}", sum(file.size for file in files)) as report:
        for file in files:
            paths.append(await repository.download(file, parts, partial(_after, report, before)))
            before += file.size
    return paths


def _after(report: Callable[[int], None], before: int, done: int) -> None:
    report(before + done)


def _check_room(name: str, parts: Path, needed: int) -> None:
    free = shutil.disk_usage(parts).free + sum(part.stat().st_size for part in parts.iterdir())
    if free < needed:
        raise FatalLLMError(
            f"{quote(name)} needs {needed / 1e9:.1f} GB of disk, and {parts.parent} has "
            f"{free / 1e9:.1f} GB; make room, or set TEAMRUNNER_CACHE to another folder"
        )


def _say(text: str) -> None:
    Console(stderr=True).out(text, highlight=False)


@contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar on stderr or, where that is no terminal, one line."""
    console = Console(stderr=True)
    if not console.is_terminal:
        _say(f"{title} ({total / 1e9:.1f} GB)")
        yield lambda _: None
        return
    columns = (TextColumn(title), BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done)
