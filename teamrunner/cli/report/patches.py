"""What one attempt changed. The journal has each attempt's patch from where its task began."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

# Past this many lines in one changed stretch, comparing could take minutes.
MAX_COMPARED_LINES = 2_000
_FILE = re.compile(r"^(?=diff --git )", re.M)
_HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? \+\d+(?:,\d+)? @@.*\n", re.M)
_BASE = re.compile(r"^index (\w+)\.\.", re.M)
_WHOLE = "[this file is shown as changed by all attempts so far]"


@dataclass(frozen=True, slots=True)
class _Hunk:
    """Lines from `start`, which counts from 0, and those that take their place."""

    start: int
    old: list[str]
    new: list[str]


def between(earlier: str, later: str) -> str:
    """Return the patch from what the earlier patch gives to what the later one gives."""
    (before, _), (after, remarks) = _files(earlier), _files(later)
    parts = []
    for name in {**after, **before}:
        old, new = before.get(name, ""), after.get(name, "")
        if old and old != new:
            try:
                parts.append(_compared(name, old, new))
            except ValueError:
                head, _, rest = new.partition("\n")
                parts.append(f"{head}\n{_WHOLE}\n{rest}" if new else f"{name}\n[no longer changed]")
        elif not old:
            parts.append(new)
    return "\n".join(filter(None, [*parts, *remarks]))


def _files(patch: str) -> tuple[dict[str, str], list[str]]:
    """Return each file's part by its first line, and the remarks that end the patch."""
    lines, remarks = patch.split("\n"), list[str]()
    while lines and (lines[-1].startswith("[") or not lines[-1]):
        remarks.insert(0, lines.pop())
    parts = (part.removesuffix("\n") for part in _FILE.split("\n".join(lines))[1:])
    return {part.partition("\n")[0]: part for part in parts}, remarks


def _hunks(part: str) -> Iterator[_Hunk]:
    pieces = _HUNK.split(part)[1:]
    for start, count, body in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        lines = re.split(r"\n(?!\\)", body.removesuffix("\n"))
        old, new = ([line[1:] for line in lines if line[:1] != other] for other in "+-")
        if len(old) != int(count or 1):
            raise ValueError("the patch was cut")
        yield _Hunk(int(start) - bool(old), old, new)


def _compared(name: str, earlier: str, later: str) -> str:
    """Raise `ValueError` unless both parts are text, and from the same version of the file."""
    sides = [list(_hunks(part)) for part in (earlier, later)]
    if not sides[0] or (later and (not sides[1] or _BASE.findall(earlier) != _BASE.findall(later))):
        raise ValueError("they cannot be compared")
    lines: list[str] = []
    shifts = [0, 0]
    for start, base, hunks in _stretches(sides):
        old, new = (_applied(base, start, each) for each in hunks)
        if max(len(old), len(new)) > MAX_COMPARED_LINES:
            raise ValueError("it is too long")
        for group in SequenceMatcher(None, old, new).get_grouped_opcodes():
            (_, a, _, b, _), (_, _, a_end, _, b_end) = group[0], group[-1]
            places = (
                _place(start + shifts[0] + a, a_end - a),
                _place(start + shifts[1] + b, b_end - b),
            )
            lines.append("@@ -{} +{} @@".format(*places))
            for how, a, a_end, b, b_end in group:
                lines += [(" " if how == "equal" else "-") + line for line in old[a:a_end]]
                lines += [f"+{line}" for line in new[b:b_end] if how != "equal"]
        shifts = [shifts[0] + len(old) - len(base), shifts[1] + len(new) - len(base)]
    return "\n".join([name, *lines]) if lines else ""


def _stretches(
    sides: Sequence[Sequence[_Hunk]],
) -> Iterator[tuple[int, list[str], list[list[_Hunk]]]]:
    """Yield each stretch of the original that hunks cover with no gap, and each side's in it."""
    start, base, hunks = 0, list[str](), list[list[_Hunk]]()
    ordered = sorted(
        ((h, n) for n, side in enumerate(sides) for h in side), key=lambda p: p[0].start
    )
    for hunk, side in ordered:
        if not hunks or hunk.start > start + len(base):
            if hunks:
                yield start, base, hunks
            start, base, hunks = hunk.start, [], [[], []]
        base += hunk.old[start + len(base) - hunk.start :]
        hunks[side].append(hunk)
    yield start, base, hunks


def _applied(base: list[str], start: int, hunks: Sequence[_Hunk]) -> list[str]:
    lines = base.copy()
    for hunk in reversed(hunks):
        lines[hunk.start - start : hunk.start - start + len(hunk.old)] = hunk.new
    return lines


def _place(start: int, count: int) -> str:
    return f"{start + bool(count)},{count}"
