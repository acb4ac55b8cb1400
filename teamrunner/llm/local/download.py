"""The program that puts a Hugging Face repository's model into the cache, as one GGUF file.

It runs in a process of its own, because a download by `huggingface_hub` can be stopped only by
ending the process. So it may be killed at any point: the finished file appears by a rename, and all
before that happens under a lock, in a scratch folder. A failure is printed to stdout, as JSON.
"""

import hashlib
import json
import os
import re
import shutil
import sys
import threading
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import get_session, get_token, hf_hub_download, list_repo_tree
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.hf_api import RepoFile

from teamrunner.core.errors import LLMError, TeamConfigError, TeamRunnerError, describe, listed
from teamrunner.core.text import quote

_PREFERRED = ("Q4_K_M", "Q8_0")
_NOT_A_WHOLE_MODEL = re.compile(r"mmproj|imatrix|-\d{5}-of-\d{5}\.", re.IGNORECASE)
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_MAX_SETTINGS_BYTES = 64_000_000
_LISTING_SECONDS = 120


def fetch(name: str, quantisation: str, target: Path) -> None:
    """Write the model to `target`, unless another process that held the lock has done so."""
    lock = FileLock(target.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _say(f"Waiting for another download of {name}")
        lock.acquire()
    try:
        if target.exists():
            return
        repository = _Repository(name, target.with_suffix(".parts"))
        if quantisation or any(path.endswith(".gguf") for path in repository.files):
            (model,) = repository.download_weights([_choose(repository, quantisation)])
        else:
            model = _convert(repository)
        with model.open("rb+") as file:
            os.fsync(file.fileno())
        model.replace(target)
        shutil.rmtree(repository.folder)
    finally:
        lock.release()


class _Repository:
    """The top folder of a repository, and the `folder` to download it to."""

    def __init__(self, name: str, folder: Path) -> None:
        token = get_token() or ""
        if not (token.isascii() and token.isprintable()):
            # The error of the HTTP library would show it.
            raise TeamConfigError("HF_TOKEN holds characters that no token has; set it again")
        self.name = name
        self.folder = folder
        # A listing has no time-out of its own.
        get_session().timeout = _LISTING_SECONDS
        self.files = {f.path: f for f in list_repo_tree(name) if isinstance(f, RepoFile)}
        folder.mkdir(exist_ok=True)
        # What a killed download left of a file is never used again.
        for leftover in list(folder.rglob("*.incomplete")):
            leftover.unlink()

    def size(self, *paths: str) -> int:
        return sum(self.files[path].size for path in paths)

    def download(self, path: str) -> Path:
        """Download one file, unless the folder has it, and check it against its SHA-256."""
        local = hf_hub_download(self.name, path, local_dir=self.folder)
        if lfs := self.files[path].lfs:
            with open(local, "rb") as file:
                damaged = hashlib.file_digest(file, "sha256").hexdigest() != lfs.sha256
            if damaged:
                os.unlink(local)
                raise LLMError(
                    f"{quote(path)} of {quote(self.name)} arrived damaged; run again to fetch it"
                )
        return Path(local)

    def download_weights(self, paths: list[str], more_room: int = 0) -> list[Path]:
        """Download large files, if the disk has room for them and for `more_room` bytes."""
        size = self.size(*paths)
        had = sum(file.stat().st_size for file in self.folder.iterdir())
        if (free := shutil.disk_usage(self.folder).free + had) < (needed := size + more_room):
            raise LLMError(
                f"{quote(self.name)} needs {needed / 1e9:.1f} GB of disk, and {self.folder.parent} "
                f"has {free / 1e9:.1f} GB; make room, or set TEAMRUNNER_CACHE to another folder"
            )
        _say(f"Downloading {self.name} ({size / 1e9:.1f} GB)")
        return [self.download(path) for path in paths]


def _choose(repository: _Repository, quantisation: str) -> str:
    """Return the GGUF file of that quantisation, or else of a usual one."""
    name = repository.name
    models = [
        p for p in repository.files if p.endswith(".gguf") and not _NOT_A_WHOLE_MODEL.search(p)
    ]
    for wanted in [quantisation] if quantisation else _PREFERRED:
        pattern = re.compile(rf"(^|[-._]){re.escape(wanted)}\.gguf$", re.IGNORECASE)
        if found := [path for path in models if pattern.search(path)]:
            return min(found, key=len)
    if len(models) == 1 and not quantisation:
        return models[0]
    if not models:
        raise TeamConfigError(
            f"{quote(name)} has no GGUF model in a single file; download the model yourself "
            "and give its (first) file, as local/path/to/model.gguf"
        )
    raise TeamConfigError(
        f"{quote(name)} has {listed(models)}; choose one by the end of its "
        f"name, as local/{name}:Q5_K_M chooses a file that ends in Q5_K_M.gguf"
    )


def _convert(repository: _Repository) -> Path:
    # Imported late, since numpy is slow to load and a GGUF repository does without it.
    from teamrunner.llm.local.convert import convert, read_settings, unsupported

    name, files = repository.name, repository.files
    weights = [path for path in files if _WEIGHTS.fullmatch(path)]
    small = {path for path in files if repository.size(path) <= _MAX_SETTINGS_BYTES}
    if not weights or not {"config.json", "tokenizer.json"} <= small:
        raise unsupported(name, "it lacks model.safetensors, config.json or tokenizer.json")
    config, tokenizer = repository.download("config.json"), repository.download("tokenizer.json")
    settings = read_settings(name, config, tokenizer)
    # From 16 bits a weight, at most eight and a half are kept.
    shards = repository.download_weights(weights, more_room=repository.size(*weights) * 17 // 32)
    _say(f"Converting {name}")
    convert(settings, shards, model := repository.folder / "converted")
    return model


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _explained(error: Exception, name: str, target: Path) -> TeamRunnerError:
    if isinstance(error, TeamRunnerError):
        return error
    if isinstance(error, HfHubHTTPError):
        if (status := error.response.status_code) in (401, 403, 404):
            return TeamConfigError(
                f"Hugging Face has no repository {quote(name)} that you may read (HTTP {status}); "
                "check the name, or set HF_TOKEN for a gated one"
            )
        return LLMError(f"Hugging Face answered HTTP {status} for {quote(name)}; run again later")
    if isinstance(error, OSError) and error.strerror:
        return LLMError(
            f"cannot keep {quote(name)} in {target.parent} ({error.strerror}); "
            "fix that, or set TEAMRUNNER_CACHE to another folder"
        )
    return LLMError(
        f"could not download {quote(name)} from Hugging Face ({describe(error)}); "
        "check the connection, HF_ENDPOINT and any proxy, and run again"
    )


def _exit_with_parent() -> None:
    os.read(0, 1)  # The parent writes nothing, so this returns when its end of the pipe closes.
    os._exit(1)


def main(name: str, quantisation: str, path: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    target = Path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        fetch(name, quantisation, target)
    except Exception as error:
        failure = _explained(error, name, target)
        print(json.dumps({"error": str(failure), "config": isinstance(failure, TeamConfigError)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
