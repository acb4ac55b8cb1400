"""`teamrunner eval`: each case through each team, as an ordinary run in the journal.

A run's id is a digest of all that its team is given. So the journal alone says what is paid for,
a change leads to a new run, and scoring needs no state of its own.
"""

import hashlib
import json
import math
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import anyio

from teamrunner.agents.agent import parts_of
from teamrunner.agents.definition import AgentDefinition
from teamrunner.cli.cases import Case, Snapshot, read_cases
from teamrunner.cli.flags import Typed, budget_of
from teamrunner.cli.journal import RunRef, default_path, store_at, usual_files
from teamrunner.cli.output import (
    Status,
    counted,
    dollars,
    duration,
    in_flags,
    one_line,
    write_error,
    write_output,
)
from teamrunner.cli.screen import Screen
from teamrunner.cli.settings import Settings, file_of
from teamrunner.cli.signals import run_until_signal
from teamrunner.cli.team import runner_of, team_of
from teamrunner.core.budget import A_SMALL_CALL, NOTHING, Amount, Budget
from teamrunner.core.errors import FatalError, PlanError, TeamConfigError, TeamRunnerError
from teamrunner.core.result import result_of
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.state import RunState
from teamrunner.core.tasks import Assurance
from teamrunner.core.text import quote
from teamrunner.core.usage import NO_USAGE, Usage
from teamrunner.llm.client import target_of
from teamrunner.runner.runner import TeamRunner, build_runner
from teamrunner.runner.setup import RunOptions
from teamrunner.runner.spec import MemberSpec, TeamSpec
from teamrunner.store.protocol import Store, UnknownRunError
from teamrunner.workspace.git import GitWorktrees
from teamrunner.workspace.sandbox import Sandbox, find_sandbox

_BASELINE = "baseline"
_SOLO = "solo"
# Its tokens are what should stop it.
_SOLO_ATTEMPTS = 50
# A call reserves more than it spends, so a budget with nothing added could never be used up.
_TO_RESERVE = 4_000
_COPY = "workspace"
_WRONG_SHOWN = 10
_NO_ROOM = "the budget has no room for the next call; raise --max-cost or --max-total-tokens"
# The scheduler's errors for a member that had all its tries. Any other is no fault of the team's.
_GAVE_UP = ("the lead gave no usable", "no verdict on")
# A provider that is overloaded may still answer the client's probe, and so use up a team's tries.
_OVERLOADED = re.compile(r" failed after \d+ tries: HTTP (?:429|50[234]|529)\b")
# These say where a team's files are, and its digest has what they hold.
_PLACES = ("folder", "workspace", "team", "agents")
# A pending case has no result yet, through no fault of the team's.
Outcome = Literal["right", "wrong", "not_done", "pending"]
_SCORED: tuple[Outcome, ...] = ("right", "wrong", "not_done")
_Z_95 = 1.96


@dataclass(frozen=True, slots=True)
class Score:
    """How one team did on one case. `run_id` is `None` if its run has not begun."""

    case: str
    outcome: Outcome = "pending"
    reason: str = ""
    output: str = ""
    run_id: str | None = None
    usage: Usage = NO_USAGE
    seconds: float = 0
    assurance: Assurance = "unverified"


@dataclass(slots=True)
class Tally:
    """One team's scores, by the case's name."""

    team: str
    scores: dict[str, Score] = field(default_factory=dict)

    def count(self, *outcomes: Outcome) -> int:
        return sum(score.outcome in outcomes for score in self.scores.values())

    @property
    def usage(self) -> Usage:
        return sum((score.usage for score in self.scores.values()), NO_USAGE)

    @property
    def seconds(self) -> float:
        return sum(score.seconds for score in self.scores.values())

    def shares(self) -> dict[str, tuple[int, int]]:
        """Return each count that has an interval, with what it is a share of."""
        shares: dict[str, tuple[int, int]] = {
            each: (self.count(each), self.count(*_SCORED)) for each in _SCORED
        }
        return shares | {"right_when_done": (self.count("right"), self.count("right", "wrong"))}

    def as_json(self) -> dict[str, Any]:
        return {
            "team": self.team,
            **{each: self.count(each) for each in _SCORED},
            "pending": self.count("pending"),
            "intervals": {name: interval(*share) for name, share in self.shares().items()},
            **_spending(self.usage, self.seconds),
            "results": [
                {
                    "id": score.case,
                    "outcome": score.outcome,
                    "reason": score.reason,
                    "output": score.output,
                    "run_id": score.run_id,
                    "assurance": score.assurance,
                    **_spending(score.usage, score.seconds),
                }
                for score in self.scores.values()
            ],
        }


def _spending(usage: Usage, seconds: float) -> dict[str, Any]:
    return {"tokens": usage.total_tokens, "cost_usd": usage.cost_usd, "seconds": round(seconds, 3)}


def interval(count: int, total: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a share, which holds for few cases too."""
    if not total:
        return 0, 1
    squared = _Z_95**2
    middle = count + squared / 2
    reach = _Z_95 * math.sqrt(count * (total - count) / total + squared / 4)
    low, high = ((middle + side) / (total + squared) for side in (-reach, reach))
    return abs(round(low, 4)), round(high, 4)


def table(tallies: Sequence[Tally]) -> str:
    """Lay the teams out side by side, one in each column."""
    pending = any(tally.count("pending") for tally in tallies)
    columns = [["", *(name.replace("_when_", " when ") for name in tallies[0].shares())]]
    columns[0] += [*["pending"] * pending, "tokens", "cost", "time"]
    for tally in tallies:
        usage = tally.usage
        columns.append(
            [
                one_line(tally.team),
                *(_share(*share) for share in tally.shares().values()),
                *[f"{tally.count('pending'):,}"] * pending,
                f"{usage.total_tokens:,}",
                dollars(usage.cost_usd).removeprefix("cost "),
                duration(tally.seconds),
            ]
        )
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("   ".join(row).rstrip() for row in zip(*padded, strict=True))


def _share(count: int, total: int) -> str:
    if not total:
        return "-"
    low, high = interval(count, total)
    return f"{count:,} of {total:,} ({low:.0%} to {high:.0%})"


class _Unattended(Screen):
    """Asks nobody, as a person's help would be in the score, and warns of each thing once."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    @property
    def can_ask(self) -> bool:
        return False

    def say(self, message: str, style: str = "") -> None:
        if message not in self._warned:
            super().say(message, style)
        if message.startswith("warning: "):
            self._warned.add(message)


@dataclass(frozen=True, slots=True)
class _Team:
    """A column of the table: its `spec`, one `plain` call of its model, or its worker `solo`."""

    tally: Tally
    settings: Settings
    spec: TeamSpec
    digest: str
    plain: bool = False
    solo: bool = False


@dataclass(slots=True)
class _Trial:
    """One case for one team, and what the journal holds of its run."""

    case: Case
    team: _Team
    run: RunRef
    snapshot: Snapshot | None
    # For a solo worker, the first team's trial of the same case.
    rival: "_Trial | None"
    spent: Amount = NOTHING
    began: bool = False
    # Whether it was stopped by an error that was not the team's.
    failed: bool = False

    @property
    def score(self) -> Score:
        return self.team.tally.scores[self.case.name]

    @property
    def budget(self) -> Budget:
        """The limit for this run alone: its team file's, or the tokens that its rival took."""
        if self.rival:
            return Budget(max_total_tokens=self.rival.score.usage.total_tokens + _TO_RESERVE)
        return (None if self.team.plain else self.team.spec.options.get("budget")) or Budget()


def evaluate(name: str, typed: Typed) -> Status:
    """Run what the journal lacks, score all, and print the tallies even after an interrupt."""
    cases, screen, store = read_cases(name), _Unattended(), store_at(typed.get("store"))
    teams = _teams(typed, store, screen)
    sandbox = _sandbox_for(cases, typed)
    try:
        trials = list(_trials(cases, teams, store))
    except OSError as error:
        raise TeamConfigError(f"cannot read {error.filename}: {error.strerror}") from None
    evaluation = _Evaluation(trials, budget_of(typed) or Budget(), sandbox, screen)
    try:
        status = evaluation.run()
    except KeyboardInterrupt:
        status = Status.INTERRUPTED
    tallies = [team.tally for team in teams]
    as_json = [tally.as_json() for tally in tallies]
    write_output(json.dumps(as_json, indent=2) if "as_json" in typed else table(tallies))
    _show_wrong(trials, screen)
    if left := sum(tally.count("pending") for tally in tallies):
        screen.say(f"{counted(left, 'run')} to go; the same command resumes", "yellow")
    return status


def _teams(typed: Typed, store: Store, screen: Screen) -> list[_Team]:
    files, teams = list(typed.get("team", ())), []
    for file in dict.fromkeys(files) or [None]:
        settings = Settings.of({**typed, "team": file, "ask_user": False})
        spec, settings = team_of(settings, store, screen)
        runner_of(spec, settings)
        label = file or "team"
        if isinstance(spec.options.get("isolation"), GitWorktrees):
            raise TeamConfigError(
                f'{label} lands work on a branch, where no check would see it; drop its "worktrees"'
            )
        if apart := [each.id for each in spec.members if each.options and each.options.workspace]:
            raise TeamConfigError(
                f"{label} gives {quote(apart[0])} a workspace of its own, which each case would "
                "change for the next; drop it"
            )
        teams.append(_Team(Tally(label), settings, spec, _team_digest(settings, spec)))
    first = teams[0]
    if "solo" in typed:
        teams.append(replace(first, tally=Tally(_SOLO), digest=_digest(first.digest), solo=True))
    if "baseline" in typed:
        if first.spec.agent is None:
            raise TeamConfigError("--baseline needs a model, and the first team has none")
        digest = _digest(_BASELINE, _model_of(first.spec))
        teams.append(replace(first, tally=Tally(_BASELINE), digest=digest, plain=True))
    return teams


def _team_digest(settings: Settings, spec: TeamSpec) -> str:
    usual = asdict(Settings(folder=""))
    flags = {
        name: value
        for name, value in asdict(settings).items()
        if name not in (*_PLACES, "model", "usual_model", "base_url") and value != usual[name]
    }
    members = [(each.id, repr(each.definition)) for each in spec.members]
    return _digest(version("teamrunner"), flags, members, _model_of(spec))


def _model_of(spec: TeamSpec) -> list[object]:
    """Describe the team's model. One name may mean another model at another address."""
    if not (target := spec.agent and target_of(parts_of(spec.agent).clients.default)):
        return []
    request = parts_of(spec.agent).request
    file = file_of(target.model)
    place = os.path.getmtime(os.path.expanduser(file)) if file else target.address
    return [target.model, place, request.temperature, request.max_output_tokens]


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _run_id(*parts: object) -> str:
    return f"eval-{_digest(*parts)[:16]}"


def _sandbox_for(cases: Sequence[Case], typed: Typed) -> Sandbox | None:
    if all(case.check is None for case in cases):
        return None
    if (sandbox := anyio.run(find_sandbox)) or "bash" in typed.get("allow", ()):
        return sandbox
    raise TeamConfigError(
        "a case's check may run what a model wrote, and there is no sandbox; install bubblewrap, "
        "or add --allow bash to let checks and agents run anything on this machine"
    )


def _copies_folder() -> Path:
    return default_path().parent / "eval"


def _trials(cases: Sequence[Case], teams: Sequence[_Team], store: Store) -> Iterator[_Trial]:
    """Yield case by case, so that the teams are level wherever they stop."""
    ours = (cases[0].file, _copies_folder(), *usual_files(), *store.local_files())
    hidden = {Path(os.path.realpath(path)) for path in ours}

    @cache
    def snapshot_of(folder: Path) -> tuple[Snapshot, str]:
        snapshot = Snapshot.of(Path(os.path.realpath(folder)), hidden)
        return snapshot, snapshot.digest()

    repeats = Counter[str]()
    for case in cases:
        first = None
        for team in teams:
            folder = case.workspace or team.spec.workspace
            snapshot, files = snapshot_of(folder) if folder else (None, None)
            # A goal that is given again is a new sample.
            repeats[given := _digest(team.digest, case.goal, files)] += 1
            team.tally.scores[case.name] = Score(case.name)
            run = RunRef(store, _run_id(given, repeats[given]))
            yield (trial := _Trial(case, team, run, snapshot, first if team.solo else None))
            first = first or trial


class _Evaluation:
    """Takes the trials one at a time, within one budget for all that they have ever spent."""

    def __init__(
        self, trials: Sequence[_Trial], budget: Budget, sandbox: Sandbox | None, screen: Screen
    ) -> None:
        self._trials, self._sandbox, self._screen = trials, sandbox, screen
        self._room = Amount.allowed_by(budget)
        self._scored = 0

    def run(self) -> Status:
        run_until_signal(self._probe)
        for trial in self._trials:
            with trial.run.errors():
                self._read(trial)
        if self._scored:
            self._screen.say(f"scored {counted(self._scored, 'run')} from the journal", "dim")
        pending = [trial for trial in self._trials if trial.score.outcome == "pending"]
        # One that fails every time must not hold up the others.
        for trial in sorted(pending, key=lambda each: each.failed or (each.rival or each).failed):
            try:
                with trial.run.errors():
                    self._run(trial)
                    self._read(trial)
            except TeamRunnerError as error:
                write_error(f"{self._name(trial)}: {in_flags(str(error))}")
                return Status.WRONG_SETUP if isinstance(error, TeamConfigError) else Status.NOT_DONE
            if (score := trial.score).outcome == "pending":
                write_error(f"{self._name(trial)}: {score.reason}")
                return Status.NOT_DONE
            place = f"[{self._scored:,}/{len(self._trials):,}]"
            tokens = counted(score.usage.total_tokens, "token")
            self._screen.say(f"{place} {self._name(trial)}: {score.outcome}, {tokens}")
        return Status.DONE

    def _name(self, trial: _Trial) -> str:
        return f"{trial.case.name}, {trial.team.tally.team}"

    async def _probe(self) -> None:
        probed = set()
        for trial in self._trials:
            folder = trial.snapshot.root if trial.snapshot else None
            if (trial.case.check, folder) not in probed:
                probed.add((trial.case.check, folder))
                await trial.case.probe(folder, self._sandbox)

    def _run(self, trial: _Trial) -> None:
        team, options = trial.team, RunOptions(run_id=trial.run.run_id)
        if not self._room.covers(NOTHING):
            raise TeamRunnerError(_NO_ROOM)
        tokens, usd, _ = ((self._room + trial.spent) & Amount.allowed_by(trial.budget)).limits()
        whole = None if tokens is None else int(tokens)
        budget = replace(trial.budget, max_total_tokens=whole, max_cost_usd=usd)
        if trial.began or budget != Budget():
            options["budget"] = budget
        if trial.began:
            copy = _copy_of(trial.run, trial.run.state())
        else:
            copy = _new_copy(trial.snapshot) if trial.snapshot else None
            options["metadata"] = {"case": trial.case.name, _COPY: copy and str(copy)}
        try:
            if team.plain:
                runner = _one_call(team.spec, trial.case.goal, trial.run.store)
            else:
                settings = replace(team.settings, workspace=str(copy) if copy else None)
                spec = team_of(settings, trial.run.store, self._screen)[0]
                runner = runner_of(_solo(spec) if team.solo else spec, settings)
            if team.plain or team.solo:
                options["tasks"] = [trial.case.goal]
            run_until_signal(partial(runner.run_until_done, trial.case.goal, **options))
        except (PlanError, FatalError):
            if _stored(trial.run) is None:
                raise
        finally:
            if copy and _stored(trial.run) is None:
                shutil.rmtree(copy.parent, ignore_errors=True)

    def _read(self, trial: _Trial) -> None:
        """Take in what the journal has of a run, and score it if it is over."""
        if (state := _stored(trial.run)) is None:
            return
        spent = sum(map(Amount.of, state.spent), NOTHING)
        self._room, trial.spent, trial.began = self._room + trial.spent - spent, spent, True
        result, case = result_of(state), trial.case
        score = Score(
            case.name,
            reason=in_flags(result.error or result.stop_reason),
            output=result.output,
            run_id=result.run_id,
            usage=result.usage,
            seconds=state.running_seconds,
            assurance=result.assurance,
        )
        # A plain call has no verdict to go by: whatever it replies, it calls done.
        reply = next((t.result for t in state.tasks()), None) if trial.team.plain else None
        if result.success or reply:
            output = reply or result.output
            copy = _copy_of(trial.run, state) if case.check else None
            verdict = run_until_signal(partial(case.score, output, copy, self._sandbox))
            score = replace(score, outcome="right" if verdict.approved else "wrong")
            score = replace(score, reason=verdict.feedback, output=output)
        elif result.stop_reason == "budget" and not _met_its_own_limit(trial, state):
            score = replace(score, reason=_NO_ROOM)
        elif result.stop_reason == "error" and not (result.error or "").startswith(_GAVE_UP):
            trial.failed = True
        elif result.stop_reason != "cancelled" and (overload := _overload_in(state)):
            score, trial.failed = replace(score, reason=overload), True
        elif result.stop_reason != "cancelled":
            score = replace(score, outcome="not_done")
        trial.team.tally.scores[case.name] = score
        self._scored += score.outcome != "pending"
        if score.outcome == "pending" and not state.can_resume:
            # Attempts that an overload has used cannot be given back, so another run takes over.
            trial.run = RunRef(trial.run.store, _run_id(result.run_id))
            trial.spent, trial.began = NOTHING, False
            self._read(trial)


def _overload_in(state: RunState) -> str | None:
    """Return the provider's error that cost the team a try, if one did."""
    errors = [attempt.error for task in state.tasks() for attempt in task.history]
    errors += [failure.reason for failure in state.plan_failures]
    errors += [failure.reason for each in state.review_failures.values() for failure in each]
    return next((error for error in errors if error and _OVERLOADED.search(error)), None)


def _met_its_own_limit(trial: _Trial, state: RunState) -> bool:
    """Say whether the limit that a run came nearest to was its own, and not the evaluation's."""
    need = trial.spent + A_SMALL_CALL
    own, given = Amount.allowed_by(trial.budget), Amount.allowed_by(state.budget)
    return need.fits_in(own) <= need.fits_in(given)


def _stored(run: RunRef) -> RunState | None:
    with suppress(UnknownRunError):
        return run.state()
    return None


def _new_copy(snapshot: Snapshot) -> Path:
    parent = None
    try:
        _copies_folder().mkdir(parents=True, exist_ok=True)
        parent = tempfile.mkdtemp(dir=_copies_folder())
        snapshot.copy_to(copy := Path(os.path.realpath(parent), snapshot.root.name))
    except OSError as error:
        if parent:
            shutil.rmtree(parent, ignore_errors=True)
        raise TeamConfigError(f"cannot copy {snapshot.root}: {error}") from None
    return copy


def _copy_of(run: RunRef, state: RunState) -> Path | None:
    if not (copy := state.started.metadata.get(_COPY)):
        return None
    if not os.path.isdir(copy):
        raise TeamConfigError(
            f"the folder that a run worked in, {copy}, is gone; to run its case again: "
            + run.command("delete")
        )
    return Path(copy)


def _solo(spec: TeamSpec) -> TeamSpec:
    """Keep the first worker and the checks, which are all that can send it back."""
    config = replace(
        spec.config or TeamConfig(),
        max_rounds=_SOLO_ATTEMPTS,
        max_replans=0,
        synthesize=False,
        require=None,
    )
    options = {**spec.options, "consensus": None, "budget": None}
    return replace(spec, members=spec.workers[:1], config=config, options=options)


def _one_call(spec: TeamSpec, goal: str, store: Store) -> TeamRunner:
    """Make a runner that sends the model the goal alone, with no prompt of ours and no tools."""
    assert spec.agent
    session = spec.agent.session_for_agent(None, AgentDefinition(_BASELINE, tools=(), max_steps=1))

    async def ask(_prompt: str) -> str:
        return await session.execute(goal)

    member = MemberSpec(id=_BASELINE, role=TeamRole.WORKER, executor=ask)
    options: dict[str, Any] = {"store": store}
    config = TeamConfig(max_rounds=1)
    return build_runner(TeamSpec(name=_BASELINE, members=[member], config=config, options=options))


def _show_wrong(trials: Sequence[_Trial], screen: Screen) -> None:
    wrong = [trial for trial in trials if trial.score.outcome == "wrong"]
    for trial in wrong[:_WRONG_SHOWN]:
        why = one_line(trial.score.reason.rpartition("\n")[2], 200)
        screen.say(f"wrong: {trial.case.name}, {trial.team.tally.team}: {why}", "red")
        screen.show(f"  {trial.run.command('show')}", "dim")
    if len(wrong) > _WRONG_SHOWN:
        screen.say(f"and {len(wrong) - _WRONG_SHOWN:,} more that are wrong; --json has them all")
