"""What it takes to make a run's team again. It is kept in the run's metadata, and holds no key."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from teamrunner.agents.options import checked_workspace
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.roster import Schedule, TeamRole
from teamrunner.core.text import quote

VERSION = 2
# By the format of a run's flags, how the command's defaults differed from TeamConfig's.
CONFIG_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {"synthesize": True},
    2: {"schedule": "pipelined", "max_replans": 1},
}
_KEY = "command_line"
# The flags that may differ each time that a run goes on.
CHANGEABLE = ("model", "base_url", "allow", "trust")
# What is kept beside the flags.
_NOTES = ("version", "usual_model", "folder", "url_withheld", "roster", "team_digest", "repository")


@dataclass(frozen=True, slots=True)
class Designed:
    """A member that --auto paid for."""

    role: TeamRole
    name: str
    description: str
    prompt: str
    tools: list[str] | None
    max_steps: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """The flags that were typed, under their own names and with absolute paths.

    Attributes:
        version: The format that it was stored in, which decides the defaults.
        folder: The current folder when the run began.
        usual_model: What TEAMRUNNER_MODEL held.
        url_withheld: Whether there was a --base-url that may have held a key.
        team_digest: The digest of the team file as the user ran it.
        repository: The folder that the worktrees are made of.
    """

    model: str | None = None
    base_url: str | None = None
    allow: list[str] = field(default_factory=list)
    trust: bool = False
    workers: int = 4
    schedule: Schedule | None = None
    max_rounds: int | None = None
    max_replans: int | None = None
    synthesize: bool = False
    deny: list[str] = field(default_factory=list)
    workspace: str | None = None
    agents: list[str] = field(default_factory=list)
    auto: bool = False
    team: str | None = None
    check: list[str] = field(default_factory=list)
    final_check: list[str] = field(default_factory=list)
    worktrees: bool = False
    in_place: bool = False
    protect: list[str] = field(default_factory=list)

    version: int = VERSION
    folder: str
    usual_model: str | None = None
    url_withheld: bool = False
    roster: list[Designed] = field(default_factory=list)
    team_digest: str | None = None
    repository: str | None = None

    @classmethod
    def of(cls, typed: Mapping[str, Any], usual_model: str | None) -> "Recipe":
        """`typed` holds flags by their parameters' names. Those about no team are passed over."""
        flags = {each.name: typed[each.name] for each in fields(cls) if each.name in typed}
        flags |= {name: list(value) for name, value in flags.items() if isinstance(value, tuple)}
        recipe = cls(**flags, folder=os.getcwd())
        workspace = checked_workspace(recipe.workspace)
        return replace(
            recipe,
            model=_anchored(recipe.model),
            usual_model=_anchored(usual_model),
            workspace=str(workspace) if workspace else None,
            agents=[_absolute(path) for path in recipe.agents],
            team=recipe.team and _absolute(recipe.team),
        )

    @classmethod
    def stored(cls, run_id: str, metadata: Mapping[str, Any]) -> "Recipe":
        """Raise `TeamConfigError` unless this command can make the run's team again."""
        kept, run = metadata.get(_KEY), f"the run {quote(run_id)}"
        if not isinstance(kept, dict):
            raise TeamConfigError(
                f"{run} was started from Python, so only that program can make its team; "
                f"go on there with runner.resume({quote(run_id)})"
            )
        if (version := kept.get("version", 1)) not in list(CONFIG_DEFAULTS):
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

    def changed(self, typed: Mapping[str, Any]) -> "Recipe":
        """Lay the flags that may change over a stored recipe."""
        new = Recipe.of({name: typed[name] for name in CHANGEABLE if name in typed}, None)
        recipe, old_model = self, self.model or (None if self.team else self.usual_model)
        if "base_url" not in typed:
            # One provider's key must never go to another's endpoint.
            if new.model and old_model and _provider(new.model) != _provider(old_model):
                recipe = replace(recipe, base_url=None, url_withheld=False)
            elif new.model and not old_model and self.base_url:
                raise TeamConfigError("the run's endpoint is for another model; give --base-url")
            elif self.url_withheld:
                raise TeamConfigError(
                    "the run's endpoint was not stored, as it may hold a key; give --base-url again"
                )
        recipe = replace(recipe, **{n: getattr(new, n) for n in CHANGEABLE if n in typed})
        return replace(recipe, team_digest=None) if new.trust else recipe

    def differences(self, other: "Recipe") -> list[str]:
        """Return the flags that differ, of those that cannot change."""
        fixed = (each.name for each in fields(self) if each.name not in (*CHANGEABLE, *_NOTES))
        return [flag(name) for name in fixed if getattr(self, name) != getattr(other, name)]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def may_hold_a_key(url: str | None) -> bool:
    return any(mark in (url or "") for mark in "?@")


def _absolute(path: str) -> str:
    # An empty path is a mistake, for whatever opens it to name.
    return path and str(Path(os.path.expanduser(path)).absolute())


def _provider(model: str) -> str:
    return model.partition("/")[0].strip().lower()


def _anchored(model: str | None) -> str | None:
    if model and _provider(model) == "local" and model.strip().lower().endswith(".gguf"):
        return f"local/{_absolute(model.partition('/')[2].strip())}"
    return model
