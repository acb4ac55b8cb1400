"""A roster as data: what a model proposed, and a person can read, change and keep."""

from enum import StrEnum
from os import PathLike
from typing import Annotated

from pydantic import Field, PrivateAttr
from typing_extensions import TypedDict

from teamrunner.autoteam.fields import MAX_AGENTS, AnyCase, Count, Edited, Name, Names, Text
from teamrunner.autoteam.files import document
from teamrunner.autoteam.graph import depths
from teamrunner.core.errors import TeamConfigError, listed
from teamrunner.core.text import quote
from teamrunner.workspace.saving import file_path


class TeamFormation(StrEnum):
    """How a `Team` shares out a task: to all at once, to each in turn, or as a lead plans."""

    PARALLEL = "parallel"
    SEQUENTIAL = "sequential"
    HIERARCHICAL = "hierarchical"


class Parameters(TypedDict, total=False):
    """An agent's model, whether it leads, its limit of steps, and its calls at once."""

    model: Name | None
    is_lead: bool
    max_steps: Count
    concurrency: Count


class GeneratedAgentConfig(Edited):
    """One agent of a plan. A wrong field raises pydantic's `ValidationError`.

    Attributes:
        id: Its name in the team, and in `dependencies`.
        role: The kind of work that it does. The lead reads this and `capabilities`.
        system_prompt: If it is empty, the agent is told its role and capabilities.
        tool_names: All the tools that it gets.
        parameters: Any of `model`, `is_lead`, `max_steps` and `concurrency`.
    """

    id: Name
    role: Annotated[Text, Field(min_length=1)]
    system_prompt: Text = ""
    tool_names: Names = Field(default_factory=list)
    capabilities: list[Text] = Field(default_factory=list, max_length=100)
    parameters: Parameters = Field(default_factory=Parameters)

    @property
    def _description(self) -> str:
        skills = ", ".join(self.capabilities)
        return f"{self.role} ({skills})" if skills else self.role


class TeamPlan(Edited):
    """A roster. Change it freely: `save` and `AutoTeamBuilder.build` check it again.

    To make one with a wrong field raises pydantic's `ValidationError`.

    Attributes:
        task_description: The task that it was made for.
        reasoning: Why the model chose this roster.
        suggested_formation: What `TopologySelector` chose.
        dependencies: From an agent's id to the ids of those whose results it needs.
    """

    task_description: Text = ""
    team_name: Name = "team"
    reasoning: Text = ""
    agents: list[GeneratedAgentConfig] = Field(max_length=MAX_AGENTS)
    suggested_formation: Annotated[TeamFormation | None, AnyCase] = None
    dependencies: dict[Name, Names] = Field(default_factory=dict)

    _warnings: tuple[str, ...] = PrivateAttr(())

    @property
    def agent_count(self) -> int:
        """How many agents it has."""
        return len(self.agents)

    @property
    def has_dependencies(self) -> bool:
        """Whether any agent needs the results of another."""
        return any(self.dependencies.values())

    @property
    def warnings(self) -> tuple[str, ...]:
        """What was dropped or changed while this plan was made. They are not saved."""
        return self._warnings

    def save(self, path: str | PathLike[str]) -> None:
        """Write the plan as YAML, or as JSON to a `.json` file. It blocks while it writes.

        Raises `TeamConfigError` if the plan cannot work or the file cannot be written.
        """
        file = file_path("a saved plan", path)
        with document.at(file):
            document.write_document(file, checked_plan(self).model_dump(mode="json"))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "TeamPlan":
        """Read a saved plan, or raise `TeamConfigError` with the file and the key at fault."""
        file = file_path("a saved plan", path)
        with document.at(file):
            keys = document.read_document(file)
            if "members" in keys:
                raise TeamConfigError("is a team file, not a saved plan; read it with load_team")
            return checked_plan(keys)

    def __eq__(self, other: object) -> bool:
        """Compare what is saved, and not how it came about."""
        return isinstance(other, TeamPlan) and vars(self) == vars(other)

    @property
    def _leads(self) -> list[str]:
        return [agent.id for agent in self.agents if agent.parameters.get("is_lead")]

    @property
    def _workers(self) -> list[str]:
        """Those who work in a runner: all but the lead, unless it is alone."""
        leads = self._leads if len(self.agents) > 1 else []
        return [agent.id for agent in self.agents if agent.id not in leads]

    @property
    def _graph(self) -> dict[str, list[str]]:
        """Every agent, with the other agents that it needs."""
        ids = dict.fromkeys(agent.id for agent in self.agents)
        return {
            id_: [n for n in dict.fromkeys(self.dependencies.get(id_, ())) if n in ids and n != id_]
            for id_ in ids
        }


def checked_plan(given: object) -> TeamPlan:
    """Return a copy of a plan or its keys, or raise `TeamConfigError` for what cannot be mended."""
    plan = document.validated(TeamPlan, given)
    ids = [agent.id for agent in plan.agents]
    if not ids:
        raise TeamConfigError("the plan has no agents; it needs at least one")
    if repeated := next((id_ for id_ in ids if ids.count(id_) > 1), None):
        raise TeamConfigError(f"two agents have the id {quote(repeated)}; rename one")
    if len(plan._leads) > 1:
        raise TeamConfigError(f"{listed(plan._leads)} are all leads; keep one at most")
    depths(plan._graph)
    return plan
