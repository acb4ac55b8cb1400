"""The definitions that every registry starts with."""

from teamrunner.agents.definition import AgentDefinition

_READ_ONLY = ("read", "glob", "grep")

BUILTIN = (
    AgentDefinition(
        "lead",
        "Turns a goal into tasks.",
        "You lead a team: you plan its work and put its results together.",
        tools=_READ_ONLY,
    ),
    AgentDefinition(
        "worker",
        "Does any task.",
        "You do the task that you are given, completely, and report only what you really did.",
    ),
    AgentDefinition(
        "reviewer",
        "Judges whether a task was done.",
        "You review finished work, by the evidence.",
        tools=_READ_ONLY,
    ),
)
