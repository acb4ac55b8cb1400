"""The message of the commit that lands a task."""

import re
from functools import partial
from textwrap import fill

from teamrunner.core.tasks import TeamTask

_WIDTH = 72
_MAX_BODY_CHARS = 4_000
_FIRST_SENTENCE = re.compile(r"(.+?)(?:(?<!\b\w)\.\s+(?=[A-Z])|\.?$|\.?\n)")
_CHANGED_FILE = re.compile(r"^diff --git .* \"?b/(.+?)\"?\n(new|deleted|rename|similarity)?", re.M)
_VERBS = {"new": "Add", "deleted": "Remove", "rename": "Move", "similarity": "Move"}
_wrap = partial(fill, width=_WIDTH, break_long_words=False, break_on_hyphens=False)
_ITEM = re.compile(r"([-*]|\d+\.) ")


def commit_message(task: TeamTask, run_id: str) -> str:
    """Give a subject that is whole, the task as the body, and the ids as trailers."""
    text = _printable(task.description[: 2 * _MAX_BODY_CHARS]).strip()
    first = _FIRST_SENTENCE.match(text)
    told = [" ".join(_printable(task.title or "").split()).rstrip("."), first[1] if first else ""]
    # One that ends in a colon only leads up to what it is about.
    whole = (each for each in told if 0 < len(each) <= _WIDTH and not each.endswith(":"))
    subject = next(whole, None) or _what_changed(task.history[-1].diff or "")
    body = _wrapped(text) if text.rstrip(".") != subject else ""
    return "\n\n".join(filter(None, [subject, body, f"Task: {task.id}\nRun: {run_id}"]))


def _what_changed(diff: str) -> str:
    files = {
        _printable(path): _VERBS.get(how, "Update") for path, how in _CHANGED_FILE.findall(diff)
    }
    verbs = set(files.values())
    verb = verbs.pop() if len(verbs) == 1 else "Update"
    names = [path.rpartition("/")[2] for path in files]
    choices = [_joined(list(files)), _joined(names)]
    if len(names) > 2:
        choices.append(f"{names[0]} and {len(names) - 1:,} other files")
    fitting = (each for each in choices if each and len(f"{verb} {each}") <= _WIDTH)
    return f"{verb} {next(fitting, 'one file' if len(names) == 1 else 'files')}"


def _joined(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _wrapped(text: str) -> str:
    """Wrap prose, leave code as it is, and end a long text after a whole line or sentence."""
    if len(text) > _MAX_BODY_CHARS:
        head = text[:_MAX_BODY_CHARS]
        text = head[: max(head.rfind("\n"), head.rfind(". ")) + 1].rstrip()
    lines, in_code = [], False
    for line in text.splitlines():
        in_code ^= line.startswith("```")
        if in_code or line.startswith(" "):
            lines.append(line.rstrip())
        else:
            indent = " " * len(item[0]) if (item := _ITEM.match(line)) else ""
            lines.append(_wrap(line, subsequent_indent=indent))
    return "\n".join(lines)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)
