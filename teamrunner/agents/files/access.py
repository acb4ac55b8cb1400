"""What a file lets its agent use. Each step only takes away, so no key undoes another."""

import re
from collections.abc import Container, Iterable
from fnmatch import fnmatchcase

from teamrunner.agents.files.tool_names import WRITING, own_names, server_tool
from teamrunner.core.text import quote
from teamrunner.tools.permissions import Outcome, Permissions
from teamrunner.tools.rules import BUILT_IN

WHOLE = (None, "*", "**")


class Access:
    """Starts with every tool and no rule."""

    def __init__(self, warnings: list[str]) -> None:
        self.warnings = warnings
        self._tools: list[str] | None = None
        # By what becomes of a call that matches none of the tool's patterns.
        self._scopes: dict[Outcome, dict[str, list[str]]] = {"ask": {}, "deny": {}}
        self._limits: dict[Outcome, list[str]] = {"ask": [], "deny": []}

    def only(self, names: Iterable[str]) -> None:
        """Take away every tool but these."""
        kept = dict.fromkeys(names)
        self._tools = [n for n in (kept if self._tools is None else self._tools) if n in kept]

    def scope(self, tool: str, patterns: list[str], otherwise: Outcome) -> None:
        """Deny, or ask about, the calls of a built-in tool that match no pattern."""
        scopes = self._scopes[otherwise]
        earlier = set(scopes.get(tool, patterns))
        scopes[tool] = [pattern for pattern in patterns if pattern in earlier]

    def limit(self, outcome: Outcome, tool: str, pattern: str | None = None) -> None:
        """Deny, or ask about, a tool or the calls of it that match."""
        self._limits[outcome].append(tool if pattern in WHOLE else f"{tool}({pattern})")

    def limit_other(self, outcome: Outcome, name: str) -> None:
        """Limit a tool that is not built in, or a server's tools, under any name they may have."""
        server = server_tool(name)
        covered = [name]
        if "*" in name or (server and server[1] == "*"):
            if self._tools is None:
                self.only(BUILT_IN)
                self.warn_of_unnamed(name)
            covered = [listed for listed in self._tools or () if _covers(name, listed)]
        if server and server[1].lower() in BUILT_IN:
            # Its bare name would be the built-in tool's, and the server may go by another here.
            self.limit(outcome, f"mcp__*__{server[1]}")
        for each in (own for listed in covered for own in own_names(listed)):
            # No tool that a model can call has any other character in its name.
            if re.fullmatch(r"[\w-]+", each, re.ASCII):
                self.limit(outcome, each)

    def limit_prefixed(self, outcome: Outcome, name: str, spared: Container[str] = ()) -> None:
        """Limit a tool that may be written `server_tool`, where either part may hold a `_`."""
        self.limit_other(outcome, name)
        words = name[:200].split("_")
        for tail in ("_".join(words[start:]) for start in range(1, len(words))):
            if tail.lower() not in BUILT_IN and tail not in spared:
                self.limit_other(outcome, tail)

    def warn_of_unnamed(self, name: str) -> None:
        self.warnings.append(
            f"which tools {quote(name)} covers cannot be told, so the agent gets only built-in "
            "tools and those that the file names"
        )

    def result(self) -> tuple[tuple[str, ...] | None, Permissions | None]:
        """Return a definition's `tools` and `permissions`."""
        for otherwise, scopes in self._scopes.items():
            self._align_writing(otherwise)
            for tool, patterns in scopes.items():
                if not patterns:
                    self.limit("deny", tool)
                    self.warnings.append(f"{tool} is withheld: its patterns allow nothing here")
        denied = set(self._limits["deny"])

        def scoped(otherwise: Outcome) -> list[str]:
            scopes = self._scopes[otherwise]
            return [
                f"{tool}({pattern})"
                for tool, patterns in scopes.items()
                if tool not in denied and (otherwise == "ask" or set(WHOLE).isdisjoint(patterns))
                for pattern in patterns
            ]

        tools = None
        if self._tools is not None:
            named = (name for listed in self._tools for name in own_names(listed))
            tools = tuple(name for name in named if name not in denied)
        lists = (scoped("ask"), self._limits["ask"], self._limits["deny"], scoped("deny"))
        allow, ask, deny, only = (list(dict.fromkeys(each)) for each in lists)
        rules = Permissions(allow=allow, ask=ask, deny=deny, only=only)
        return tools, rules if any(lists) else None

    def _align_writing(self, otherwise: Outcome) -> None:
        # Our patterns for write and edit hold for both, so two different sets would add up.
        write, edit = (self._scopes[otherwise].get(tool) for tool in WRITING)
        if write and edit and set(write) != set(edit):
            self.scope("write", edit, otherwise)
            self.scope("edit", write, otherwise)
            self.warnings.append("write and edit get only the paths that both are allowed")


def _covers(wildcard: str, name: str) -> bool:
    servers, tool = server_tool(wildcard), server_tool(name)
    if servers and tool:
        return all(map(fnmatchcase, tool, servers))
    return fnmatchcase(name.lower(), wildcard.lower())
