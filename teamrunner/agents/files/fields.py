"""A definition's keys, however they are spelled, and their values as text, flags and counts."""

import re
from difflib import get_close_matches

from teamrunner.agents.files.bounded_yaml import Value
from teamrunner.core.errors import TeamConfigError, listed
from teamrunner.core.text import quote

# The keys that take tools away. Overlooking one would grant what the file withheld.
_LIMITING = {
    "tools": "tools",
    "allowedtools": "allowedTools",
    "disallowedtools": "disallowedTools",
    "permission": "permission",
    "permissions": "permissions",
    "permissionmode": "permissionMode",
    "readonly": "readonly",
}
# Other programs' names for `disallowedTools`, and guesses at it.
_DENYING = re.compile(r"(exclude|deny|denied|disable|block|forbid)\w{0,3}tools|tools(deny|exclude)")
# Keys that only describe an agent, or say where it is shown.
_LABELS = {
    *("id", "title", "version", "author", "license", "tags", "category", "type", "metadata"),
    *("color", "icon", "emoji", "argumenthint", "mode", "hidden", "userinvocable", "target"),
    "verbose",
}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def folded(key: str) -> str:
    """Make `maxSteps`, `max_steps` and `Max-Steps` one key."""
    return re.sub(r"[\W_]+", "", key).lower()


def limiting_key(key: str) -> str | None:
    """Return the key that limits tools which this one is, or nearly is."""
    if _DENYING.fullmatch(folded(key)):
        return "disallowedTools"
    nearest = get_close_matches(folded(key[:50]), _LIMITING, n=1, cutoff=0.88)
    return _LIMITING[nearest[0]] if nearest else None


def flag(key: str, value: Value) -> bool:
    if isinstance(value, str) and (word := value.strip().lower()) in _FLAGS:
        return _FLAGS[word]
    raise TeamConfigError(f"{key} must be true or false, not {shown(value)}")


def shown(value: Value) -> str:
    if isinstance(value, str):
        return quote(value)
    return "nothing" if value is None else "a list" if isinstance(value, list) else "a map"


def _asks_for_something(key: str, value: Value) -> bool:
    # Copilot's `infer` is the one switch that is on unless a file turns it off.
    switch = _FLAGS.get(value.strip().lower()) if isinstance(value, str) else None
    return bool(value) and switch is not (key == "infer")


class Fields:
    """The top-level keys of one definition. Raises `TeamConfigError` for a doubtful one."""

    def __init__(self, mapping: dict[str, Value]) -> None:
        self._values: dict[str, Value] = {}
        self._unread = {folded(key): key for key in mapping}
        for key, value in mapping.items():
            if folded(key) in self._values:
                raise TeamConfigError(f"{quote(key)} is given twice; keep one")
            if folded(key) not in _LIMITING and (meant := limiting_key(key)):
                raise TeamConfigError(f"no key {quote(key)}; did you mean {quote(meant)}?")
            self._values[folded(key) or key] = value

    def __contains__(self, key: str) -> bool:
        return folded(key) in self._values

    def get(self, key: str) -> Value:
        self._unread.pop(folded(key), None)
        return self._values.get(folded(key))

    def warn_of_unread(self, warnings: list[str]) -> None:
        """Name the keys that ask for something and that nothing has read."""
        names = [
            written
            for key, written in self._unread.items()
            if key not in _LABELS and _asks_for_something(key, self._values.get(key))
        ]
        if names:
            warnings.append(f"not honoured here: {listed(names)}")

    def text(self, key: str) -> str:
        value = self.get(key)
        if isinstance(value, list | dict):
            raise TeamConfigError(f"{key} must be text, not {shown(value)}; put it in quotes")
        return (value or "").strip()

    def flag(self, key: str) -> bool:
        return self.get(key) is not None and flag(key, self.get(key))

    def count(self, *keys: str) -> int | None:
        """Return the smallest number given under any of the keys."""
        counts = []
        for key in keys:
            if text := self.text(key):
                if not re.fullmatch(r"\+?0*[1-9]\d{0,9}(\.0+)?", text):
                    raise TeamConfigError(
                        f"{key} must be a whole number from 1 up, not {quote(text)}"
                    )
                counts.append(int(float(text)))
        return min(counts, default=None)

    def model(self, key: str) -> str | None:
        """Return the model as written, the first of a list, or `None` for the agent's own."""
        value = self.get(key)
        if isinstance(value, list):
            value = value[0] if value else None
        if isinstance(value, list | dict):
            raise TeamConfigError(f"{key} must be a model's name, not {shown(value)}")
        name = (value or "").strip()
        return None if name.lower() in ("", "inherit") else name
