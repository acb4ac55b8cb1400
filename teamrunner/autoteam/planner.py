"""The model calls that turn a task into a plan, and the reading of their untidy replies."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from teamrunner.agents.agent import Agent, parts_of
from teamrunner.agents.model_call import call_model
from teamrunner.autoteam import prompts
from teamrunner.autoteam.documents import MAX_AGENTS
from teamrunner.autoteam.plan import (
    DependencyCycle,
    GeneratedAgentConfig,
    Offer,
    Parameters,
    TeamFormation,
    TeamPlan,
    add_warnings,
    within_offer,
)
from teamrunner.calls.executor import BuiltinExecutor, Opened, Resources
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core.budget import Budget
from teamrunner.core.errors import BudgetExhausted, FatalError, PlanError, TeamConfigError, describe
from teamrunner.core.limits import MAX_DESCRIPTION_CHARS, MAX_ID_CHARS, TRIES
from teamrunner.core.replies import UnusableReply, check_size, find_json, without_reasoning
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.text import clean, cut, quote
from teamrunner.core.usage import NO_USAGE
from teamrunner.llm.protocol import LLMResponse, Message
from teamrunner.runner.runner import build_runner
from teamrunner.runner.spec import MemberSpec, TeamSpec, free_id, slug

_MAX_REFUSAL_CHARS = 500
_MAX_ROLE_CHARS = 2_000
_MAX_CAPABILITIES = 20
_MAX_NAMES = 1_000
# Keys are compared in lower case, with nothing between their words.
_AGENTS = ("agents", "members", "roster", "team")
_NEEDS = ("dependencies", "dependson", "depends", "needs")
_NOTHING = frozenset({"", "none", "null", "n/a", "default"})
_FENCED = re.compile(r"```\w*\n(.*)\n```", re.DOTALL)


class Planner(BuiltinExecutor):
    """Plans one team. It works as a run of one task, so the engine meters and caps its calls."""

    def __init__(self, task: str, agent: Agent, offer: Offer, temperature: float | None) -> None:
        self.usage = NO_USAGE
        self._task = task
        self._clients = parts_of(agent).clients
        self._request = replace(parts_of(agent).request, temperature=temperature)
        self._offer = offer
        self._plan: TeamPlan | None = None
        self._failure: Exception | None = None
        self._unwritten: dict[str, str] = {}

    async def plan(self, budget: Budget | None) -> TeamPlan:
        """Return the plan, or raise `PlanError` or whatever the model's client raised."""
        spec = TeamSpec(
            name="planning",
            members=[MemberSpec(id="planner", role=TeamRole.WORKER, executor=self)],
            config=TeamConfig(max_rounds=1, call_timeout=None),
        )
        runner, run = build_runner(spec), None
        try:
            async with runner.stream("Plan a team", tasks=["Plan a team"], budget=budget) as run:
                async for _ in run:
                    pass
        finally:
            if run:
                self.usage = run.result.usage
        if self._failure:
            raise self._failure
        if (plan := self._plan) is None:
            raise PlanError("the budget was spent before there was a roster; raise it")
        for agent in plan.agents:
            if not agent.system_prompt:
                agent.system_prompt = prompts.plain_system_prompt(agent)
                why = self._unwritten.get(agent.id, "the budget was spent")
                add_warnings(plan, f"{quote(agent.id)} has a plain prompt: {why}")
        return plan

    async def open(self, resources: Resources) -> Opened:
        await self._clients.open(self._clients.default, resources)
        return Opened(self._work, models=(self._clients.default,))

    async def _work(self, _: str) -> str:
        try:
            self._plan = await self._ask_for_roster()
            async with plain_task_group() as group:
                for agent in self._plan.agents:
                    if not agent.system_prompt:
                        group.start_soon(self._ask_for_prompt, agent)
        except BudgetExhausted:
            raise
        except Exception as error:
            # The engine would keep only its text, and callers catch it by its class.
            self._failure = error
        return "planned"

    async def _ask_for_roster(self) -> TeamPlan:
        prompt, in_stages = prompts.roster(self._task, self._offer, in_stages=False), False
        for _ in range(TRIES):
            schema = prompts.roster_schema(self._offer, in_stages=in_stages)
            response = await self._ask(prompt, schema)
            try:
                draft, warnings = read_roster(_whole(response), self._task)
                plan = within_offer(draft, self._offer)
            except (UnusableReply, TeamConfigError) as error:
                reason = str(error)
                # A small model that is told of its cycle only writes it again.
                in_stages = in_stages or isinstance(error, DependencyCycle)
                again = prompts.roster(self._task, self._offer, in_stages=in_stages)
                prompt = prompts.correction(again, response.message.text, reason)
            else:
                add_warnings(plan, *warnings)
                return plan
        raise PlanError(f"the model gave no usable roster in {TRIES} tries: {reason}")

    async def _ask_for_prompt(self, agent: GeneratedAgentConfig) -> None:
        """Write the agent's system prompt. Only a `FatalError` is raised, to keep the roster."""
        try:
            response = await self._ask(prompts.system_prompt(agent), None)
            agent.system_prompt = read_system_prompt(_whole(response))
        except BudgetExhausted:
            pass
        except FatalError:
            raise
        except UnusableReply as error:
            self._unwritten[agent.id] = str(error)
        except Exception as error:
            self._unwritten[agent.id] = describe(error)

    async def _ask(self, prompt: str, schema: dict[str, Any] | None) -> LLMResponse:
        request = replace(self._request, messages=[Message("user", prompt)], output_schema=schema)
        return await call_model(self._clients.default, request)


def _whole(response: LLMResponse) -> str:
    text = response.message.text
    if response.stop == "refusal":
        raise UnusableReply(f"the model refused: {cut(text, _MAX_REFUSAL_CHARS)}".rstrip(": "))
    if response.stop != "end":
        raise UnusableReply("the reply was cut off; keep it shorter")
    return text


class _Fields:
    """An object from a model, whose keys may be spelt in several ways."""

    def __init__(self, value: dict[str, Any]) -> None:
        self.values = {re.sub(r"[\W_]", "", key.lower()): item for key, item in value.items()}

    def get(self, *keys: str) -> Any:
        found = (self.values.get(key) for key in keys)
        return next((item for item in found if item not in (None, "", [], {})), None)


@dataclass(slots=True)
class _Entry:
    """An agent, with the names in which the model spoke of it and of those that it needs."""

    agent: GeneratedAgentConfig
    name: str
    needs: list[str]
    stage: int | None


def read_roster(reply: str, task: str) -> tuple[TeamPlan, list[str]]:
    """Return the plan in a reply and any warnings, or raise `UnusableReply` with the reason.

    Tools, models and dependencies that do not exist are still in it.
    """
    roster = _find_roster(reply)
    entries = _read_agents(roster.get(*_AGENTS))
    directory = _Directory(entries)
    warnings = []
    for name in _names(roster.get("lead", "leadid"), '"lead"'):
        if not (leads := directory.find(name)):
            warnings.append(f"dropped the lead {quote(name)}, which is no agent")
        for entry in leads:
            entry.agent.parameters["is_lead"] = True

    dependencies: defaultdict[str, list[str]] = defaultdict(list)
    stated = [([entry.agent.id], entry.needs) for entry in entries]
    stated += [(directory.ids(name), needs) for name, needs in _edges(roster.get(*_NEEDS))]
    for ids, needs in stated:
        needed = dict.fromkeys(id_ for name in needs for id_ in directory.ids(name))
        for id_ in ids:
            dependencies[id_] = list(dict.fromkeys([*dependencies[id_], *needed]))

    for entry in entries:
        dependencies[entry.agent.id] = dependencies[entry.agent.id] or _stage_before(entry, entries)

    formation = str(roster.get("suggestedformation", "formation")).strip().lower()
    plan = TeamPlan(
        task_description=task,
        team_name=_name(_prose(roster.get("teamname", "name"))) or "team",
        reasoning=_prose(roster.get("reasoning"))[:MAX_DESCRIPTION_CHARS],
        agents=[entry.agent for entry in entries],
        suggested_formation=next((each for each in TeamFormation if each == formation), None),
        dependencies=dependencies,
    )
    return plan, warnings


def read_system_prompt(reply: str) -> str:
    """Return the prompt without its wrapping, or raise `UnusableReply` if there is none."""
    check_size(reply, MAX_DESCRIPTION_CHARS)
    text = without_reasoning(clean(reply), unopened=True)
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1].strip()
    if text.startswith("{") and (found := find_json(text)) and isinstance(found[0].value, dict):
        text = _prose(_Fields(found[0].value).get("systemprompt", "prompt"))
    if not text:
        raise UnusableReply("the reply held no prompt")
    return text


def _find_roster(reply: str) -> _Fields:
    check_size(reply)
    rosters = []
    found = find_json(without_reasoning(reply, unopened=True))
    for item in found:
        if item.broken and "agents" in item.source:
            raise UnusableReply(item.broken)
        value = item.value
        if isinstance(value, list) and len(found) == 1 and item.starts_line and item.ends_line:
            value = {"agents": value}
        if isinstance(value, dict):
            # Some models put the agents, or all of it, under one more key such as "plan".
            inner = list(filter(_has_agents, value.values()))
            fields = _Fields(
                value | inner[0] if len(inner) == 1 and not _has_agents(value) else value
            )
            if not fields.values.keys().isdisjoint(_AGENTS):
                rosters.append(fields)
    if not rosters:
        raise UnusableReply('the reply holds no JSON object with an "agents" list')
    if any(roster.values != rosters[0].values for roster in rosters):
        raise UnusableReply("the reply holds more than one roster")
    return rosters[0]


def _has_agents(value: object) -> bool:
    return isinstance(value, dict) and not _Fields(value).values.keys().isdisjoint(_AGENTS[:2])


def _read_agents(value: object) -> list[_Entry]:
    if isinstance(value, dict):
        by_id = all(isinstance(each, dict) for each in value.values())
        if by_id or "role" in value:
            value = [{"id": id_} | each for id_, each in value.items()] if by_id else [value]
    if not isinstance(value, list):
        raise UnusableReply('"agents" must be a list of at least one agent')
    if len(value) > MAX_AGENTS:
        raise UnusableReply(f"{len(value):,} agents are far too many")
    entries = []
    for number, each in enumerate(value, 1):
        try:
            entries.append(_read_agent({"role": each} if isinstance(each, str) else each))
        except UnusableReply as error:
            raise UnusableReply(f"agent {number}: {error}") from None
    # A made-up id must not take one that a later agent really has.
    given, taken = {entry.agent.id for entry in entries}, set[str]()
    for entry in entries:
        if entry.agent.id in taken:
            entry.agent.id = free_id(entry.agent.id, given | taken)
        taken.add(entry.agent.id)
    return entries


def _read_agent(value: object) -> _Entry:
    if not isinstance(value, dict):
        raise UnusableReply('it must be an object with an "id" and a "role"')
    fields = _Fields(value)
    if isinstance(nested := fields.get("parameters"), dict):
        fields = _Fields(nested | value)
    name = _name(_prose(fields.get("id", "agentid", "name")))
    role = _prose(fields.get("role", "description", "name"))[:_MAX_ROLE_CHARS].strip() or name
    if not role:
        raise UnusableReply('it needs an "id" and a "role", as text')

    parameters = Parameters()
    if str(fields.get("islead", "lead")).strip().lower() in ("true", "yes", "1"):
        parameters["is_lead"] = True
    if (model := _name(_prose(fields.get("model")))).lower() not in _NOTHING:
        parameters["model"] = model
    skills = _names(fields.get("capabilities", "skills"), '"capabilities"')
    agent = GeneratedAgentConfig(
        id=slug(name) or slug(role) or "agent",
        role=role,
        system_prompt=_prose(fields.get("systemprompt", "prompt"))[:MAX_DESCRIPTION_CHARS],
        tool_names=_names(fields.get("toolnames", "tools"), '"tool_names"'),
        capabilities=skills[:_MAX_CAPABILITIES],
        parameters=parameters,
    )
    needs, stage = _names(fields.get(*_NEEDS), '"dependencies"'), _prose(fields.get("stage"))[:9]
    return _Entry(agent, name, needs, int(stage) if stage.isdecimal() else None)


def _stage_before(entry: _Entry, entries: list[_Entry]) -> list[str]:
    stages = {each.agent.id: each.stage for each in entries if each.stage is not None}
    before = max((stage for stage in stages.values() if stage < (entry.stage or 0)), default=None)
    return [id_ for id_, stage in stages.items() if stage == before]


def _edges(value: object) -> list[tuple[str, list[str]]]:
    """Read dependencies that are stated for the whole team. Bare pairs could point either way."""
    unclear = UnusableReply('give each agent its own "dependencies": the ids that it needs')
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        rows = [_Fields(each) for each in value]
        pairs = [(row.get("agent", "agentid", "id"), row.get(*_NEEDS)) for row in rows]
    elif isinstance(value, dict):
        pairs = list(value.items())
    elif str(value).strip().lower() in _NOTHING:
        pairs = []
    else:
        raise unclear
    edges = [(_name(_prose(name)), _names(needs, '"dependencies"')) for name, needs in pairs]
    if len(edges) > _MAX_NAMES or not all(name for name, _ in edges):
        raise unclear
    return edges


class _Directory:
    """Finds agents by the id that the model gave, else by one like it, else by their role."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries: defaultdict[tuple[str, str], list[_Entry]] = defaultdict(list)
        for entry in entries:
            self._entries["name", entry.name].append(entry)
            self._entries["id", _loose(entry.agent.id)].append(entry)
            self._entries["role", _loose(entry.agent.role)].append(entry)

    def find(self, name: str) -> list[_Entry]:
        keys = ("name", name), ("id", _loose(name)), ("role", _loose(name))
        return next((self._entries[key] for key in keys if key[1] and key in self._entries), [])

    def ids(self, name: str) -> list[str]:
        """Return the ids of all the agents with this name, or the name if there is none."""
        return [entry.agent.id for entry in self.find(name)] or [name]


def _loose(name: str) -> str:
    return slug(name).replace("_", "-")


def _prose(value: object) -> str:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    return clean(str(value)).strip() if type(value) in (str, int, float) else ""


def _name(text: str) -> str:
    line = " ".join(text[: MAX_ID_CHARS * 2].split())
    return "".join(filter(str.isprintable, line))[:MAX_ID_CHARS].strip()


def _names(value: object, key: str) -> list[str]:
    if value is None or value is False:
        return []
    items = value.split(",") if isinstance(value, str) else value
    items = items if isinstance(items, list) else [items]
    if len(items) > _MAX_NAMES:
        raise UnusableReply(f"{key} has {len(items):,} items, which is far too many")
    items = [
        _Fields(item).get("name", "id", "agentid", "agent") or item if type(item) is dict else item
        for item in items
    ]
    if not all(item is None or type(item) in (str, int, float) for item in items):
        raise UnusableReply(f"{key} must hold only names, as text")
    names = (_name(_prose(item)) for item in items)
    return list(dict.fromkeys(name for name in names if name.lower() not in _NOTHING - {"default"}))
