"""The last words on a run: its result, its files or branches, and the command that goes on."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from teamrunner.cli.journal import Entry
from teamrunner.cli.recipe import Recipe
from teamrunner.cli.screen import Screen
from teamrunner.cli.status import Status
from teamrunner.cli.summary import sum_up, write_result
from teamrunner.cli.wording import counted
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.result import TeamRunResult
from teamrunner.core.roster import Copies
from teamrunner.core.state import RunState
from teamrunner.core.usage import NO_USAGE, Usage
from teamrunner.workspace.git.command import Git, GitError
from teamrunner.workspace.git.user_folder import branches_of

_FILES_SHOWN = 10
_MAX_STAT_WIDTH = 80


@dataclass(frozen=True, slots=True)
class Ending:
    """`changes` are flags that a resumed run was given, and `here` is where the user's shell is."""

    entry: Entry
    screen: Screen
    as_json: bool
    changes: tuple[str, ...] = ()
    here: Path = field(default_factory=Path.cwd)

    def tell(self, result: TeamRunResult, state: RunState) -> Status:
        """Print all of it. This blocks, as it runs git."""
        write_result(result, as_json=self.as_json)
        sum_up(result, state, self.screen)
        if result.branch:
            self._tell_branches(result.branch, result, state)
        elif copies := state.started.verification.copies:
            self._tell_files(result, copies)
        self.offer_to_go_on(state)
        return Status.DONE if result.success else Status.NOT_DONE

    def offer_to_go_on(self, state: RunState) -> None:
        if not state.can_go_on or (recipe := _recipe_of(state)) is None:
            return
        options = [*self.changes, *_doubled_limits(state)]
        if recipe.url_withheld and not {"--base-url", "--model"} & set(self.changes):
            options += ["--base-url", "URL"]
        options += ["--json"] if self.as_json else []
        self.screen.show(f"to go on: {self.entry.command('resume', *options)}", "bold")

    def _tell_files(self, result: TeamRunResult, copies: Copies) -> None:
        screen, command = self.screen, self.entry.command
        if files := result.changed_files:
            more = f" and {len(files) - _FILES_SHOWN:,} more" * (len(files) > _FILES_SHOWN)
            screen.say(
                f"changed {counted(len(files), 'file')}: {', '.join(files[:_FILES_SHOWN])}{more}"
            )
            screen.show(f"to see the changes: {command('diff')}", "bold")
            screen.show(f"to take them back: {command('undo')}", "dim")
        else:
            screen.say("no file was changed", "dim")
        for task_id in branches.tips if (branches := branches_of(copies)) else ():
            screen.show(f"work that did not land: {command('diff', task_id)}", "yellow")

    def _tell_branches(self, branch: str, result: TeamRunResult, state: RunState) -> None:
        recipe, screen = _recipe_of(state), self.screen
        repository = Path(recipe.repository) if recipe and recipe.repository else None
        if commits := [task.commit for task in result.done_tasks if task.commit]:
            screen.say(f"branch {branch} has {counted(len(commits), 'commit')}")
            if repository:
                width = min(screen.console.width, _MAX_STAT_WIDTH)
                screen.show(_stat(repository, commits, width), "dim")
            place = ["-C", str(repository)] if repository not in (None, self.here) else []
            merge = shlex.join(["git", *place, "merge", branch])
            screen.show(f"to merge it{'' if result.success else ' as it is'}: {merge}", "bold")
        else:
            screen.say(f"no change has landed on the branch {branch}")
        for task in state.board.tasks.values():
            if task.branch not in (None, branch):
                screen.say(f"unlanded work on {task.id} is on the branch {task.branch}", "yellow")


def design_usage(metadata: Mapping[str, Any]) -> Usage:
    with suppress(KeyError, ValidationError):
        return TypeAdapter(Usage).validate_python(metadata["design_usage"])
    return NO_USAGE


def _recipe_of(state: RunState) -> Recipe | None:
    with suppress(TeamConfigError):
        return Recipe.stored(state.started.run_id, state.started.metadata)
    return None


def _doubled_limits(state: RunState) -> Iterator[str]:
    """Under the same limits, a run that stopped for its budget would only stop again."""
    if state.budget and state.ended and state.ended.stop_reason == "budget":
        design = design_usage(state.started.metadata)
        if cost := state.budget.max_cost_usd:
            yield from ("--max-cost", f"{2 * (cost + (design.cost_usd or 0)):g}")
        if tokens := state.budget.max_total_tokens:
            yield from ("--max-total-tokens", str(2 * (tokens + design.total_tokens)))


def _stat(repository: Path, commits: list[str], width: int) -> str:
    """Return what the commits changed, or nothing if they or the repository are gone."""
    git = Git("git", repository)
    try:
        # The commits are in plan order, and not in the order of landing.
        first, last = (git("merge-base", how, *commits) for how in ("--octopus", "--independent"))
        options = ("--no-ext-diff", "--no-textconv", f"--stat={width}")
        return git("diff", *options, f"--stat-count={_FILES_SHOWN}", f"{first}^", last, "--")
    except GitError:
        return ""
