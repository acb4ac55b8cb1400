"""What a `local/NAME` names, and its life as a server."""

import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path

from anyio import to_thread

from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.text import quote
from teamrunner.extras import advice
from teamrunner.llm.local.header import read_header
from teamrunner.llm.local.server import Endpoint, SharedServer

__all__ = ["Endpoint", "LocalModel"]

_ALIASES = {
    "small": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "tiny": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
_EXTRA = ("filelock", "gguf", "numpy", "xllamacpp")
_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::(\w[\w.-]{0,39}))?", re.ASCII)
_MAX_NAME_CHARS = 4_096
_MAX_CONTEXT_TOKENS = 16_384
_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>", "<|endoftext|>")
_ZERO_WIDTH_SPACE = "\u200b"


class LocalModel:
    """`small`, `tiny`, a GGUF file, or a Hugging Face repository as `owner/name[:quantisation]`.

    Raises `TeamConfigError` if the extra `local` is missing or the name cannot work. Nothing is
    fetched or loaded until `file` or `serve`.
    """

    def __init__(self, name: str) -> None:
        self._source = _source(name)
        if missing := [package for package in _EXTRA if find_spec(package) is None]:
            raise TeamConfigError(advice("local", f"{', '.join(missing)} not found"))
        self._control_token = _any_of(_CHATML_TOKENS)
        self._server = SharedServer()
        # Known once it has been served.
        self.context_tokens: int | None = None

    async def file(self) -> Path:
        """Return the GGUF file, which is downloaded and converted if the cache lacks it.

        Raises `TeamConfigError` for a repository that cannot work, and `FatalLLMError` if the
        network or the disk fails.
        """
        if isinstance(self._source, Path):
            return self._source
        from teamrunner.llm.local.cache import cached

        return await cached(*self._source)

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[Endpoint]:
        """Serve Chat Completions on loopback until the block is left, which any task may do.

        Raises as `file` does, and `TeamConfigError` for a file that llama.cpp cannot load.
        """
        path = await self.file()
        header = await to_thread.run_sync(read_header, path)
        self._control_token = _any_of([*_CHATML_TOKENS, *header.control_tokens])
        self.context_tokens = context = min(header.context, _MAX_CONTEXT_TOKENS)
        async with self._server.running(path, context) as endpoint:
            yield endpoint

    def escape(self, text: str) -> str:
        """Break each control token with a zero-width space, so that the model reads it as text.

        The tokens are the model's own once `serve` has been entered, and ChatML's before.
        """
        return self._control_token.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text)


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Match the first character of any of the tokens, even where two of them overlap."""
    rests: dict[str, list[str]] = {}
    for token in tokens:
        if len(token) > 1:
            rests.setdefault(re.escape(token[0]), []).append(re.escape(token[1:]))
    return re.compile("|".join(f"{first}(?={'|'.join(rest)})" for first, rest in rests.items()))


def _source(name: str) -> Path | tuple[str, str | None]:
    """Return a file, or a repository and the quantisation asked of it."""
    if len(name) > _MAX_NAME_CHARS or not name.isprintable():
        raise TeamConfigError(f"{quote(name)} is neither a file's nor a repository's name")
    if name.lower().endswith(".gguf"):
        try:
            path = Path(name).expanduser().absolute()
            if path.is_file():
                return path
        except (OSError, RuntimeError) as error:
            raise TeamConfigError(f"cannot read the model file {quote(name)}: {error}") from error
        raise TeamConfigError(
            f"no model file {path}; write local/model.gguf for a file in this folder, "
            "or local//models/model.gguf for an absolute path"
        )
    if found := _REPOSITORY.fullmatch(_ALIASES.get(name, name)):
        return found[1], found[2]
    raise TeamConfigError(
        f"{unknown('local model', name, _ALIASES)} "
        "(a .gguf file or a Hugging Face repository, as owner/name, works too)"
    )
