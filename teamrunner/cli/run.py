"""Starting a run from flags, and resuming a stored one."""

import os
import secrets
from contextlib import chdir, suppress
from dataclasses import asdict, replace
from pathlib import Path

import anyio

from teamrunner.calls.questions import ask_later
from teamrunner.cli.flags import Typed, budget_of, text_of
from teamrunner.cli.journal import RunRef, store_at
from teamrunner.cli.output import Status
from teamrunner.cli.screen import Screen
from teamrunner.cli.settings import Settings, design_usage
from teamrunner.cli.signals import run_until_signal
from teamrunner.cli.team import runner_of, team_of, with_roster
from teamrunner.cli.watch import RunDisplay, follow_up_line
from teamrunner.core.budget import Budget
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import checked_id
from teamrunner.core.result import result_of
from teamrunner.core.state import RunState
from teamrunner.core.text import quote
from teamrunner.core.usage import NO_USAGE, Usage
from teamrunner.runner.inputs import check_same_files, checked_files, read_files
from teamrunner.runner.run import Run
from teamrunner.runner.runner import TeamRunner, setup_of
from teamrunner.runner.setup import RunOptions, RunRequest, checked_request
from teamrunner.store.protocol import UnknownRunError


def start(goal: str, typed: Typed) -> Status:
    """Start a run or, if the same command has started it before, resume it."""
    goal, settings = text_of("the goal", goal), Settings.of(typed)
    run_id = checked_id("--run-id", typed["run_id"]) if "run_id" in typed else secrets.token_hex(6)
    run, stored = RunRef(store_at(typed.get("store")), run_id), None
    with run.errors():
        with suppress(UnknownRunError):
            stored = run.state() if "run_id" in typed else None
        if stored is None:
            return _start(goal, settings, typed, run)
        other = ["goal"] if goal != stored.started.goal else []
        other += settings.conflicts(Settings.stored(run_id, stored.started.metadata))
        keys = [each.blob for each in stored.started.attachments]
        check_same_files(run_id, typed.get("attach", ()), keys)
        if other:
            raise TeamConfigError(
                f"the run {quote(run_id)} began with another {' and '.join(other)}; "
                f"choose a new --run-id, or resume it as it began with: {run.command('resume')}"
            )
        return resume(stored, typed, run)


def _start(goal: str, settings: Settings, typed: Typed, run: RunRef) -> Status:
    screen = Screen()
    if settings.ask_user is None:
        # Stored as it turns out, so that a resumed agent has the tools that it began with.
        settings = replace(settings, ask_user=screen.can_ask)
    # Read now, before a team's design is paid for.
    files = read_files(checked_files(typed.get("attach")))
    spec, settings = team_of(settings, run.store, screen)
    spent, metadata = NO_USAGE, {}
    if settings.auto:
        from teamrunner.cli.design import design_roster

        roster, spent = design_roster(goal, spec, typed, run, screen)
        spec, settings = with_roster(spec, roster), replace(settings, roster=roster)
        # Kept apart, as the result's `usage` counts only the run.
        metadata["design_usage"] = asdict(spent)
    metadata |= settings.as_metadata()
    runner, budget = runner_of(spec, settings), _budget(typed, spec.options.get("budget"), spent)
    options: RunOptions = {"run_id": run.run_id, "budget": budget, "metadata": metadata}
    options["attachments"] = files
    display = RunDisplay(run, screen, as_json="as_json" in typed)
    return anyio.run(display.run_to_end, _request(runner, goal, settings, options))


def resume(stored: RunState, typed: Typed, run: RunRef) -> Status:
    """Resume a stored run, with any message, or else print the result of one that has ended."""
    message = text_of("the message", typed["message"]) if "message" in typed else None
    started, copies, screen = stored.started, stored.started.verification.copies, Screen()
    first = Settings.stored(run.run_id, started.metadata)
    display = RunDisplay(run, screen, as_json="as_json" in typed)
    if not (stored.can_resume or message):
        if copies:
            from teamrunner.workspace.git.user_folder import refuse_if_undone

            refuse_if_undone(Path(copies.folder), copies.key)
        result = result_of(stored)
        more = f"; {follow_up_line(run, stored)}" * result.success
        screen.show(f"run {run.run_id} has ended already{more}", "dim")
        return display.print_result(result, stored)

    if first.workspace and copies:
        # An earlier resume may have moved it.
        first = replace(first, workspace=copies.folder)
    settings = first.changed(typed)
    if any(question.kind == "tool" for question in stored.open_questions()):
        # What has been put to a person is not refused for them, for want of a terminal.
        settings = replace(settings, ask_later=True)
    display.changed_flags = list(settings.changes(first, typed))
    if settings.needs_folder and not os.path.isdir(first.folder):
        raise TeamConfigError(f"the run began in {first.folder}, which is gone; put it back")
    with chdir(first.folder if os.path.isdir(first.folder) else os.curdir):
        spec, _ = team_of(settings, run.store, screen)
        runner = runner_of(spec, settings)
        # No flag sets these two, so a team file is the place to raise them.
        filed = spec.options.get("budget") or Budget()
        base = stored.budget and replace(
            stored.budget, max_calls=filed.max_calls, max_seconds=filed.max_seconds
        )
        budget = _budget(typed, base, design_usage(started.metadata))
        request = _request(runner, started.goal, settings, {"run_id": run.run_id, "budget": budget})
        if not stored.is_cancelled and run.latest_state().is_cancelled:
            # Use up a cancel that came while the run was stopped, as this resume overrides it.
            run_until_signal(Run(request).to_the_end)
        return anyio.run(display.run_to_end, replace(request, message=message))


def _request(runner: TeamRunner, goal: str, settings: Settings, options: RunOptions) -> RunRequest:
    approve_plan = ask_later if settings.approve_plan else None
    return checked_request(setup_of(runner), goal, {**options, "approve_plan": approve_plan})


def _budget(typed: Typed, base: Budget | None, design: Usage) -> Budget | None:
    """Lay the typed limits over `base`, less what the `design` spent, as they hold for both."""
    budget_of(typed)  # A wrong limit is refused as it was typed.
    left = {}
    for name, spent, least in (
        ("max_total_tokens", design.total_tokens, 1),
        ("max_cost", design.cost_usd or 0, 1e-9),
    ):
        if name in typed:
            if base and typed[name] <= spent:
                raise TeamConfigError("designing the team spent more than that budget; raise it")
            # With too little for any call, a new run stops at once, but with its roster stored.
            left[name] = max(typed[name] - spent, least)
    return budget_of(left, base)
