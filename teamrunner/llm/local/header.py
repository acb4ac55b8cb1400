"""The few facts that we need from a GGUF file's header.

The `gguf` package takes seconds to read a vocabulary, which every start would have to wait for.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from teamrunner.core.errors import TeamConfigError

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_UNKNOWN_TOKEN, _CONTROL_TOKEN = 2, 3
_MAX_KEYS = 10_000
_MAX_ITEMS = 4_000_000
_MAX_STRING_BYTES = 64_000_000


@dataclass(frozen=True, slots=True)
class Header:
    context: int
    control_tokens: list[str]


def read_header(path: Path) -> Header:
    """Raise `TeamConfigError` unless the file starts as a GGUF language model does."""
    try:
        with path.open("rb") as file:
            fields = _fields(file)
        tokens = fields["tokenizer.ggml.tokens"]
        kinds = fields.get("tokenizer.ggml.token_type", ())
        return Header(
            context=int(fields[f"{fields['general.architecture']}.context_length"]),
            control_tokens=[
                str(token)
                for token, kind in zip(tokens, kinds, strict=False)
                if kind in (_UNKNOWN_TOKEN, _CONTROL_TOKEN)
            ],
        )
    except OSError as error:
        raise TeamConfigError(f"cannot read the model file {path}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError, struct.error) as error:
        raise TeamConfigError(
            f"{path} is not a language model in GGUF format, or is damaged; "
            "delete it and download it again"
        ) from error


def _fields(file: BinaryIO) -> dict[str, Any]:
    magic, version, _tensors, keys = struct.unpack("<4sIQQ", file.read(24))
    if magic != b"GGUF" or version < 2 or keys > _MAX_KEYS:
        raise ValueError("not a GGUF header")
    return {_item(file, _STRING): _value(file) for _ in range(keys)}


def _value(file: BinaryIO) -> Any:
    (kind,) = _unpack(file, "<I")
    if kind != _ARRAY:
        return _item(file, kind)
    kind, count = _unpack(file, "<IQ")
    if count > _MAX_ITEMS:
        raise ValueError("an array is too long")
    return [_item(file, kind) for _ in range(count)]


def _item(file: BinaryIO, kind: int) -> Any:
    if kind != _STRING:
        return _unpack(file, f"<{_NUMBERS[kind]}")[0]
    (size,) = _unpack(file, "<Q")
    if size > _MAX_STRING_BYTES:
        raise ValueError("a string is too long")
    return file.read(size).decode(errors="replace")


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))
