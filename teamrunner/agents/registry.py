"""Agent definitions, found by name."""

from collections.abc import Iterator

from teamrunner.agents.builtin import BUILTIN
from teamrunner.agents.definition import AgentDefinition
from teamrunner.core.errors import TeamConfigError, unknown


class AgentRegistry:
    """The definitions that a team can be made from. It starts with lead, worker and reviewer."""

    def __init__(self) -> None:
        self._definitions = {definition.name: definition for definition in BUILTIN}

    def register(self, definition: AgentDefinition) -> None:
        """Add a definition, in place of any that has its name."""
        if not isinstance(definition, AgentDefinition):
            raise TeamConfigError(
                f"register takes an AgentDefinition, not {type(definition).__name__}"
            )
        self._definitions[definition.name] = definition

    def get(self, name: str) -> AgentDefinition:
        """Return a definition, or raise `TeamConfigError` with the nearest name."""
        if name not in self:
            raise TeamConfigError(unknown("agent", str(name), self._definitions))
        return self._definitions[name]

    def __iter__(self) -> Iterator[AgentDefinition]:
        return iter(tuple(self._definitions.values()))

    def __len__(self) -> int:
        return len(self._definitions)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._definitions
