"""A tool as a model sees it."""

from dataclasses import dataclass
from typing import Any

# The tools that a workspace brings.
BUILT_IN = ("read", "write", "edit", "glob", "grep", "bash")


@dataclass(frozen=True, slots=True)
class ToolSchema:
    """A tool's name, what it is for, and the JSON schema of its arguments."""

    name: str
    description: str
    parameters: dict[str, Any]
