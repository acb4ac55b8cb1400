"""A definition's keys, however they are spelled, and their values as text, flags and counts."""

import re
from difflib import get_close_matches

from teamrunner.agents.files.bounded_yaml import Value
from teamrunner.core.errors import TeamConfigError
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
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def folded(key: str) -> str:
    """Make `maxSteps`, `max_steps` and `Max-Steps` one key."""
    return re.sub(r"[\W_]+", "", key).lower()


def limiting_key(key: str) -> str | None:
    """Return the key that limits tools which this one is, or nearly is."""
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


class Fields:
    """The top-level keys of one definition. Raises `TeamConfigError` for a doubtful one."""

    def __init__(self, mapping: dict[str, Value]) -> None:
        self._values: dict[str, Value] = {}
        for key, value in mapping.items():
            if folded(key) in self._values:
                raise TeamConfigError(f"{quote(key)} is given twice; keep one")
            if folded(key) not in _LIMITING and (meant := limiting_key(key)):
                raise TeamConfigError(f"no key {quote(key)}; did you mean {quote(meant)}?")
            self._values[folded(key) or key] = value

    def __contains__(self, key: str) -> bool:
        return folded(key) in self._values

    def get(self, key: str) -> Value:
        return self._values.get(folded(key))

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
