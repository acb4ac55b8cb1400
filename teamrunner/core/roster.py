"""Who is on a team, and the rules that its runs keep."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, get_args

from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.limits import check_count, check_seconds
from teamrunner.core.tasks import GRADES, Assurance

Schedule = Literal["rounds", "pipelined"]


class TeamRole(StrEnum):
    """What a member does. `MEMBER` is another name for `WORKER`."""

    LEAD = "lead"
    WORKER = "worker"
    REVIEWER = "reviewer"
    MEMBER = "worker"


@dataclass(frozen=True, slots=True, kw_only=True)
class TeamConfig:
    """The rules of a team's runs. Raises `TeamConfigError` for a value that cannot work.

    Attributes:
        max_rounds: The most attempts that one task gets.
        max_tasks: The most tasks on a run's board.
        schedule: `rounds` reviews only while no worker is busy; `pipelined` reviews at once.
        call_timeout: Seconds for one executor call, or `None` for no limit. Waits for an answer, a
            rate limit or the budget do not count.
        max_replans: How often in a run the lead may replace failed tasks or add new ones.
        synthesize: Whether the lead writes the output from the results, in a task "(output)".
        require: The least `assurance` with which a result is done.
        free_checks: Whether changed files must still parse, and the goal's examples are run.
    """

    max_rounds: int = 3
    max_tasks: int = 50
    schedule: Schedule = "rounds"
    call_timeout: float | None = 1800
    max_replans: int = 0
    synthesize: bool = False
    require: Assurance | None = None
    free_checks: bool = True

    def __post_init__(self) -> None:
        check_count("max_rounds", self.max_rounds)
        check_count("max_tasks", self.max_tasks)
        check_count("max_replans", self.max_replans, least=0)
        check_seconds("call_timeout", self.call_timeout)
        if self.schedule not in get_args(Schedule):
            raise TeamConfigError(unknown("schedule", str(self.schedule), get_args(Schedule)))
        if self.require not in (None, *GRADES):
            raise TeamConfigError(f"require: {unknown('grade', str(self.require), GRADES)}")
        for name in ("synthesize", "free_checks"):
            if not isinstance(value := getattr(self, name), bool):
                raise TeamConfigError(f"{name} must be True or False, not {value!r}")


@dataclass(frozen=True, slots=True)
class TeamMember:
    """A place on a team. `concurrency` counts per run, and `timeout` is seconds for one call."""

    id: str
    role: TeamRole
    concurrency: int = 1
    description: str = ""
    timeout: float | None = None


@dataclass(frozen=True, slots=True)
class MemberInfo(TeamMember):
    """A member as one run sees it, with what its executor brings.

    Attributes:
        tools: The names of its tools.
        own_workspace: Whether no other member shares its folder, so that a retry stays with it.
        usd_per_token: The price of an input and of an output token, 0 if unknown. Only a built-in
            session has it, since only it counts and reserves its own model calls.
        runs_commands: Whether the lead may give its tasks a `check`.
        role_concurrency: The most calls that all members of its role have in flight together.
        context_tokens: The smallest context window of its models, if that is known.
        reads_cuts: Whether it has the tool `read_cut`, for texts that were cut in a prompt.
        writes: Whether it may be able to change files.
        quotes: Whether its reviews must quote their evidence. The run sees all that it has seen.
        instructions: A checksum of its system prompt and its tools' descriptions, or 0.
        small: Whether its model runs on the user's machine, and so gets the prompts for small ones.
    """

    tools: tuple[str, ...] = ()
    own_workspace: bool = False
    usd_per_token: tuple[float, float] | None = None
    runs_commands: bool = False
    role_concurrency: int | None = None
    context_tokens: int | None = None
    reads_cuts: bool = False
    writes: bool = True
    instructions: int = 0
    quotes: bool = False
    small: bool = False


@dataclass(frozen=True, slots=True)
class Copies:
    """The folder that tasks work on private copies of, and the name of what the run keeps of it."""

    folder: str
    key: str


@dataclass(frozen=True, slots=True)
class Quorum:
    """A `Consensus` as a run stores it: `size` of `candidates`, and the name of any `key`."""

    candidates: int
    size: int
    key: str | None = None


@dataclass(frozen=True, slots=True)
class Verification:
    """How a run's work is verified: the names of its checks, and where approved work lands."""

    checks: tuple[str, ...] = ()
    final_checks: tuple[str, ...] = ()
    branch: str | None = None
    approves_plans: bool = False
    copies: Copies | None = None
    # The PATH that it last ran with, to warn if a resumed run's checks are other programs.
    search_path: str | None = None
    # Names the machine and folder that it last ran in, which alone have its latest copies.
    site: str | None = None
    # Whether the goal gives examples to run against the work.
    examples: bool = False
    quorum: Quorum | None = None
    # The patterns of the paths that no task may change.
    protected: tuple[str, ...] = ()
    # The blob that holds the workspace's instructions and layout, as they were before any work.
    project: str | None = None

    @property
    def isolated(self) -> bool:
        """Whether each task works apart, and its work has to land."""
        return self.branch is not None or self.copies is not None


@dataclass(frozen=True, slots=True)
class Revision:
    """What a resumed run has from now on, in place of the same fields of its `run_started`."""

    verification: Verification
    output_schema: dict[str, Any] | None
    account: str | None
    workspace: str | None
