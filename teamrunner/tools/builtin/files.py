"""The tools `read`, `write` and `edit`. A file keeps its line endings and its byte order mark."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import islice

from teamrunner.core.content import Attachment, media_type_of
from teamrunner.core.limits import MAX_ID_CHARS
from teamrunner.tools.builtin.access import (
    Workspace,
    WorkspacePath,
    first_lines,
    open_parent,
    write_lock,
)
from teamrunner.tools.redaction import MASK
from teamrunner.tools.tool import ToolError

MAX_LINES = 2_000
MAX_LINE_CHARS = 2_000
_BOM = "\ufeff"
_ENDING = re.compile(r"\r\n?|\n")
_NUMBERED = re.compile(r" *\d+\t")
_MAX_LINES_COMPARED = 5_000
_MAX_CHARS_COMPARED = 120


def read(workspace: Workspace, path: str, offset: int = 1, limit: int = 0) -> str | Attachment:
    file = workspace.locate(path)
    with _reported(file):
        try:
            with open_parent(file) as entry:
                content = entry.read()
        except FileNotFoundError:
            workspace.reads.note(file, None)
            raise
    if media_type := media_type_of(content):
        workspace.reads.note(file, content)
        name = "".join(filter(str.isprintable, file.name))[-MAX_ID_CHARS:].strip()
        return Attachment(content, media_type, name)
    # Masked first, since a cut through a secret would leave half of it.
    text = workspace.mask.hide(_plain(_decoded(file, content)[1]))
    workspace.reads.note(file, content)
    if not text:
        return "[the file is empty]"
    lines = text.removesuffix("\n").split("\n")
    first = max(offset, 1)
    if first > len(lines):
        raise ToolError(f"offset {first} is past the end of {file}, at line {len(lines)}")
    shown, more = first_lines(_numbered(lines, first), min(limit or MAX_LINES, MAX_LINES))
    if more:
        last = first + len(shown) - 1
        shown.append(f"[lines {first}-{last} of {len(lines)}; read on with offset={last + 1}]")
    return "\n".join(shown)


def write(workspace: Workspace, path: str, content: str) -> str:
    file = workspace.locate(path, writable=True)
    if path.endswith("/"):
        raise ToolError(f"{file} names a folder; write a file in it, and it will be created")
    with _reported(file), open_parent(file, create=True) as entry, write_lock(entry):
        try:
            before = entry.read()
        except FileNotFoundError:
            before = None
        bom, old = _decoded(file, before or b"")
        workspace.reads.check(file, before)
        content = workspace.mask.restore(content, old)
        if "\r" not in content:
            content = content.replace("\n", _ending(old, 0))
        entry.replace(after := (bom + content.removeprefix(bom)).encode())
        workspace.reads.note_written(file, after, seen=True)
    if before is None:
        workspace.created.add(file.name)
    return f"{'Created' if before is None else 'Replaced'} {file}."


def edit(workspace: Workspace, path: str, old_string: str, new_string: str) -> str:
    file = workspace.locate(path, writable=True)
    old, new = _plain(old_string), _plain(new_string)
    if not old:
        raise ToolError("old_string is empty; give the text to replace, or use write")
    if old == new:
        raise ToolError("old_string and new_string are the same, so nothing would change")
    with _reported(file), open_parent(file) as entry, write_lock(entry):
        bom, text = _decoded(file, before := entry.read())
        workspace.reads.check(file, before)
        plain = _plain(text)
        shown = workspace.mask.hide(plain) if MASK in old or old not in plain else plain
        # `read` does not show that the last line has no newline.
        if not shown.endswith("\n") and old not in shown and f"{shown}\n".endswith(old) and old[1:]:
            old, new = old[:-1], new.removesuffix("\n")
        _only_match(file, shown, old)
        old = workspace.mask.original(old, plain) if MASK in old else old
        at, new = _only_match(file, plain, old), workspace.mask.restore(new, old)
        start, end = _offset(text, plain, at), _offset(text, plain, at + len(old))
        new = new.replace("\n", _ending(text, start))
        entry.replace(after := (bom + text[:start] + new + text[end:]).encode())
        workspace.reads.note_written(file, after, seen=workspace.reads.has(file))
    return f"Edited {file} at line {_line_at(plain, at)}."


@contextmanager
def _reported(file: WorkspacePath) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ToolError(f"there is no file {file}; find files with glob") from None
    except OSError as error:
        raise ToolError(f"cannot use {file}: {error.strerror}") from None
    except UnicodeEncodeError:
        raise ToolError("the new text holds a lone surrogate, which is not valid Unicode") from None


def _decoded(file: WorkspacePath, content: bytes) -> tuple[str, str]:
    """Return the file's BOM, if it has one, and its text."""
    try:
        text = content.decode()
    except UnicodeDecodeError as error:
        bad = error.start
    else:
        if (bad := content.find(b"\0")) < 0:
            return _BOM if text.startswith(_BOM) else "", text.removeprefix(_BOM)
    line = content.count(b"\n", 0, bad) + 1
    raise ToolError(
        f"{file} is not UTF-8 text (byte 0x{content[bad]:02x} in line {line}) and was left "
        "as it is; use bash for a binary file, or to convert another encoding with iconv"
    )


def _plain(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _ending(text: str, at: int) -> str:
    """Return the ending of the line at `at` or, if it has none, of the first line."""
    found = _ENDING.search(text, at) or _ENDING.search(text)
    return found[0] if found else "\n"


def _offset(text: str, plain: str, at: int) -> int:
    """Turn a position in `plain` into the same position in `text`."""
    if len(text) == len(plain) or not (lines := plain.count("\n", 0, at)):
        return at
    column = at - plain.rindex("\n", 0, at) - 1
    return next(islice(_ENDING.finditer(text), lines - 1, None)).end() + column


def _line_at(plain: str, at: int) -> int:
    return plain.count("\n", 0, at) + 1


def _numbered(lines: list[str], first: int) -> Iterator[str]:
    for number, line in enumerate(islice(lines, first - 1, None), first):
        if (more := len(line) - MAX_LINE_CHARS) > 0:
            line = f"{line[:MAX_LINE_CHARS]}[... {more:,} more characters; see them with bash]"
        yield f"{number}\t{line}"


def _only_match(file: WorkspacePath, plain: str, old: str) -> int:
    found: list[int] = []
    at = -1
    while len(found) <= 5 and (at := plain.find(old, at + 1)) >= 0:
        found.append(at)
    if not found:
        raise ToolError(f"old_string is not in {file}. {_hint(plain, old)}")
    if len(found) > 1:
        lines = ", ".join(str(_line_at(plain, at)) for at in found[:5])
        raise ToolError(
            f"old_string occurs more than once in {file}, at lines {lines}"
            f"{' and later' if found[5:] else ''}. Add nearby text to it, so that it matches once."
        )
    return found[0]


def _hint(plain: str, old: str) -> str:
    """Show the part of the file that the model most likely meant."""
    if _NUMBERED.match(old):
        return "Leave out the line numbers and the tab after each."
    lines, wanted = plain.removesuffix("\n").split("\n"), old.strip().split("\n")
    have, want = ([" ".join(line.split()) for line in part] for part in (lines, wanted))
    squeezed = "\n".join(have)
    if (at := squeezed.find("\n".join(want))) >= 0:
        first, lead = _line_at(squeezed, at), "This differs only in spaces or tabs"
    else:
        starts = [line[:_MAX_CHARS_COMPARED] for line in have[:_MAX_LINES_COMPARED]]
        if not (near := get_close_matches(want[0][:_MAX_CHARS_COMPARED], set(starts), n=1)):
            return "Read the file again, and copy the text exactly."
        first, lead = starts.index(near[0]) + 1, "The nearest text is"
    shown, _ = first_lines(_numbered(lines, first), min(len(wanted), 20))
    return "\n".join([f"{lead}:", *shown])
