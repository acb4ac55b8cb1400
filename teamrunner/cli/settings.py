"""A run's settings: its flags as the journal keeps them, from which `resume` makes its team again.

They are in the run's metadata, and hold no key.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from teamrunner.cli.flags import TEAM_FLAGS, TeamFlags, Typed, flag
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.roster import TeamRole
from teamrunner.core.text import quote
from teamrunner.core.usage import NO_USAGE, Usage

VERSION = 2
_KEY = "command_line"
# The flags that may differ each time that a run is resumed.
_CHANGEABLE = (
    *("model", "base_url", "fallback", "mcp", "allow", "trust"),
    *("ask_user", "ask_later", "workspace"),
)


@dataclass(frozen=True, slots=True)
class DesignedMember:
    """A member of the team that --auto designed, kept so that it is paid for once."""

    role: TeamRole
    name: str
    description: str
    prompt: str
    tools: list[str] | None
    max_steps: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings(TeamFlags):
    """The flags that were typed, with absolute paths, and what else it takes to make their team.

    Attributes:
        version: The format that they were stored in, which decides the defaults.
        folder: The current folder when the run began.
        usual_model: What TEAMRUNNER_MODEL held.
        url_withheld: Whether there was a --base-url that may have held a key.
        team_digest: The digest of the team file as the user ran it.
        mcp_digest: The same for the files of --mcp.
        repository: The folder that the worktrees are made of.
    """

    version: int = VERSION
    folder: str
    usual_model: str | None = None
    url_withheld: bool = False
    roster: list[DesignedMember] = field(default_factory=list)
    team_digest: str | None = None
    mcp_digest: str | None = None
    repository: str | None = None

    @classmethod
    def of(cls, typed: Typed) -> Self:
        """Keep those of the typed flags that describe a team."""
        from teamrunner.agents.options import checked_workspace

        flags = {name: typed[name] for name in TEAM_FLAGS if name in typed}
        flags |= {name: list(value) for name, value in flags.items() if isinstance(value, tuple)}
        given = cls(**flags, folder=os.getcwd())
        usual_model = None if given.model else os.environ.get("TEAMRUNNER_MODEL") or None
        workspace = checked_workspace(given.workspace)
        return replace(
            given,
            model=_with_absolute_file(given.model),
            usual_model=_with_absolute_file(usual_model),
            workspace=str(workspace) if workspace else None,
            fallback=[_with_absolute_file(model) or "" for model in given.fallback],
            mcp=[_absolute(path) for path in given.mcp],
            agents=[_absolute(path) for path in given.agents],
            team=given.team and _absolute(given.team),
        )

    @classmethod
    def stored(cls, run_id: str, metadata: Mapping[str, Any]) -> Self:
        """Read a run's settings, or raise `TeamConfigError` if it has none that can be used."""
        kept, run = metadata.get(_KEY), f"the run {quote(run_id)}"
        if not isinstance(kept, dict):
            raise TeamConfigError(
                f"{run} was started from Python, so only that program can make its team; "
                f"resume it there with runner.resume({quote(run_id)})"
            )
        if (version := kept.get("version", 1)) not in (1, VERSION):
            raise TeamConfigError(
                f"{run} keeps its flags in format {version!r:.20}, and this teamrunner reads "
                f"up to format {VERSION}; upgrade teamrunner"
            )
        try:
            return TypeAdapter(cls).validate_python({**kept, "version": version})
        except ValidationError:
            raise TeamConfigError(
                f"{run} has damaged flags in its metadata.{_KEY}; start a new run"
            ) from None

    def as_metadata(self) -> dict[str, Any]:
        kept = self
        if may_hold_a_key(self.base_url):
            kept = replace(self, base_url=None, url_withheld=True)
        return {_KEY: asdict(kept)}

    def changed(self, typed: Typed) -> Self:
        """Return these stored settings with the typed flags that may change."""
        new = self.of({name: typed[name] for name in _CHANGEABLE if name in typed})
        kept, old_model = self, self.model or (None if self.team else self.usual_model)
        if new.workspace and not (self.workspace or self.worktrees or self.team):
            raise TeamConfigError("the run began with no --workspace; start a new run with one")
        if moves := new.model and old_model and provider_of(new.model) != provider_of(old_model):
            kept = replace(kept, wire_format=None, extra_body=None)
        if new.mcp:
            kept = replace(kept, mcp_digest=None)
        if "base_url" not in typed:
            # One provider's key must never go to another's endpoint.
            if moves:
                kept = replace(kept, base_url=None, url_withheld=False)
            elif new.model and not old_model and self.base_url:
                raise TeamConfigError("the run's endpoint is for another model; give --base-url")
            elif self.url_withheld:
                raise TeamConfigError(
                    "the run's endpoint was not stored, as it may hold a key; give --base-url again"
                )
        kept = replace(kept, **{n: getattr(new, n) for n in _CHANGEABLE if n in typed})
        return replace(kept, team_digest=None) if new.trust else kept

    def changes(self, stored: "Settings", typed: Typed) -> Iterator[str]:
        """Yield what `changed` did, which the journal does not keep, as flags to type again."""
        for name in _CHANGEABLE:
            value = getattr(self, name)
            if name == "trust":
                yield from ["--trust"] if name in typed else []
            elif name in typed and (name == "mcp" or value != getattr(stored, name)):
                if isinstance(value, bool):
                    yield flag(name if value else f"no_{name}")
                    continue
                if name == "base_url" and may_hold_a_key(value):
                    value = "URL"
                for each in value if isinstance(value, list) else [value]:
                    yield from (flag(name), each)

    def conflicts(self, stored: "Settings") -> list[str]:
        """Name what differs, of all that cannot change."""
        # The same id in another folder is more likely a clash of names than a move.
        fixed = (name for name in TEAM_FLAGS if name not in _CHANGEABLE or name == "workspace")
        flags = [flag(name) for name in fixed if getattr(self, name) != getattr(stored, name)]
        moved = stored.needs_folder and self.folder != stored.folder
        return flags + [f"current folder ({stored.folder})"] * moved

    @property
    def needs_folder(self) -> bool:
        """Whether the folder that the run began in stands in for a workspace."""
        users = self.team, self.worktrees, self.check, self.final_check, self.lead, self.reviewer
        return not self.workspace and any(users)


def design_usage(metadata: Mapping[str, Any]) -> Usage:
    """Return what --auto paid for a run's team."""
    with suppress(KeyError, ValidationError):
        return TypeAdapter(Usage).validate_python(metadata["design_usage"])
    return NO_USAGE


def may_hold_a_key(url: str | None) -> bool:
    return any(mark in (url or "") for mark in "?@")


def provider_of(model: str) -> str:
    return model.partition("/")[0].strip().lower()


def file_of(model: str) -> str | None:
    """Return the path in a `local/PATH.gguf` model."""
    path = model.partition("/")[2].strip()
    return path if provider_of(model) == "local" and path.lower().endswith(".gguf") else None


def _with_absolute_file(model: str | None) -> str | None:
    return f"local/{_absolute(path)}" if model and (path := file_of(model)) else model


def _absolute(path: str) -> str:
    # An empty path is a mistake, for whatever opens it to name.
    return path and str(Path(os.path.expanduser(path)).absolute())
