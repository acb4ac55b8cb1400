"""An agent of the OpenAI Agents SDK as a member of a team."""

from contextvars import ContextVar
from functools import cache, wraps
from operator import add, sub
from typing import Any

import anyio.to_thread

from teamrunner.core.content import as_part
from teamrunner.core.errors import FatalError, TeamConfigError, TeamRunnerError, describe
from teamrunner.extras import missing
from teamrunner.integrations.adapter import Adapter, ModelCalls, checked_options, provider_failure
from teamrunner.llm.prices import Price, Tariff, Terms, Tokens, listed_tariff
from teamrunner.llm.wire.responses import input_part

try:
    import openai
    from agents import Agent, ItemHelpers, ModelResponse, RunContextWrapper, RunHooks, Runner, Usage
    from agents.models import get_default_model
    from agents.models.openai_chatcompletions import OpenAIChatCompletionsModel
    from agents.models.openai_responses import OpenAIResponsesModel
except ImportError as error:
    raise missing("openai-agents", error) from error

__all__ = ["OpenAIAgentsExecutor"]

_RESERVED_OPTIONS = {
    "hooks": "the executor counts usage with its own; put AgentHooks on the agent",
    "session": "each call is a fresh conversation",
    "conversation_id": "each call is a fresh conversation",
}
_HOOKS: "ContextVar[_UsageHooks | None]" = ContextVar("teamrunner.openai_hooks", default=None)


class OpenAIAgentsExecutor(Adapter):
    """Runs the agent for each prompt, with the run's `context` as its context.

    `options` go to `Runner.run`, and `price` replaces the model's listed price. Raises
    `TeamConfigError` for what is not an agent.

    An agent behind the SDK's `as_tool` is counted when it returns, and has a cost only with
    `price`. One that a guardrail or a tool runs itself is not counted. For a tool's `FatalError`
    to end the run, make the tool with `failure_error_function=None`.
    """

    def __init__(self, agent: Agent[Any], *, price: Price | None = None, **options: Any) -> None:
        super().__init__(price)
        if not isinstance(agent, Agent):
            raise TeamConfigError(f"agent must be an agents.Agent, not {type(agent)!r:.80}")
        self._agent = agent
        self._options = checked_options(options, Runner.run, _RESERVED_OPTIONS)

    async def _run_agent(self, prompt: str, calls: ModelCalls) -> object:
        options = dict(self._options)
        # A wrapper of our own, whose usage can still be read after a failure.
        context = RunContextWrapper(options.pop("context", calls.context))
        config = options.get("run_config")
        model = config.get("model") if isinstance(config, dict) else getattr(config, "model", None)
        hooks = _UsageHooks(calls, context.usage, model)
        _HOOKS.set(hooks)
        given: Any = prompt
        if calls.attachments:
            parts = (prompt, *map(as_part, calls.attachments))
            given = [{"role": "user", "content": list(map(input_part, parts))}]
        try:
            result = await Runner.run(self._agent, given, context=context, hooks=hooks, **options)
        finally:
            hooks.report_new_usage()
        if result.interruptions:
            raise TeamRunnerError("the agent stopped for an approval, which a team cannot give")
        return result.final_output

    def _fatal_error_for(self, error: BaseException) -> FatalError | None:
        if isinstance(error, openai.APIError):
            return provider_failure(error)
        # The client raises its bare base class when it has no key.
        return FatalError(describe(error)) if type(error) is openai.OpenAIError else None


class _UsageHooks(RunHooks[Any]):
    """Reports each reply, and then whatever else the run's usage has gained."""

    def __init__(self, calls: ModelCalls, usage: Usage, model: object) -> None:
        self._calls = calls
        self._usage = usage
        self._tariff: Tariff | None = None
        self._model = model
        self._requests, self._tokens = 0, Tokens(0, 0)
        # The provider's own form of the reply in flight, once it is there.
        self.raw: Any = None

    async def on_llm_start(self, context: Any, agent: Agent[Any], *_: Any, **__: Any) -> None:
        self.report_new_usage()
        self._calls.check_budget()
        self.raw = None
        classes: list[Any] = [OpenAIChatCompletionsModel, OpenAIResponsesModel]
        classes.append(type(self._model or agent.model))
        for model_class in classes:
            _keep_raw_replies(model_class)
        # The first look loads the list of prices, which is slow.
        place = _price_key(self._model or agent.model)
        self._tariff = await anyio.to_thread.run_sync(listed_tariff, *place)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        tokens = _tokens(response.usage)
        self._add(tokens, response.usage.requests)
        text = ItemHelpers.extract_last_text(response.output[-1]) if response.output else None
        at_cap = tokens.output == agent.model_settings.max_tokens
        choice = (getattr(self.raw, "choices", None) or [None])[0]
        self._calls.replied(
            text or "", getattr(choice, "finish_reason", None) or (at_cap and "length")
        )

    def report_new_usage(self) -> None:
        """Report what no hook sees: a reply that failed, and agents that ran as tools."""
        tokens = Tokens(*map(sub, _tokens(self._usage), self._tokens))
        count = self._usage.requests - self._requests
        if count > 0 and min(tokens) >= 0:
            self._add(tokens, count)

    def _add(self, tokens: Tokens, count: int) -> None:
        # The tariff is that of the call in flight. An agent in a tool may have any model.
        terms = Terms(str(getattr(self.raw, "service_tier", None) or ""))
        tariff, self._tariff = self._tariff and self._tariff.under(terms), None
        cost = tariff.cost(tokens) if tariff else None
        self._requests += count
        self._tokens = Tokens(*map(add, self._tokens, tokens))
        self._calls.add(tokens if any(tokens) else None, cost, max(count, 1))


@cache
def _keep_raw_replies(model_class: Any) -> None:
    """Wrap a model class's private `_fetch_response`, to see the provider's own reply.

    The SDK drops the service tier and the finish reason, and nothing public has them: not its
    hooks or `ModelResponse`, and its traces only for some models and when they are on. Without
    them, half a reply would pass for a whole one. Outside our executors the wrapper does nothing.
    """
    if (fetch := getattr(model_class, "_fetch_response", None)) is None:
        return

    @wraps(fetch)
    async def reporting(*args: Any, **keywords: Any) -> Any:
        response = await fetch(*args, **keywords)
        if hooks := _HOOKS.get():
            hooks.raw = response
        return response

    model_class._fetch_response = reporting  # noqa: SLF001


def _tokens(usage: Usage) -> Tokens:
    details = usage.input_tokens_details
    written = getattr(details, "cache_write_tokens", 0) or 0
    return Tokens(usage.input_tokens, usage.output_tokens, details.cached_tokens or 0, written)


def _price_key(model: object) -> tuple[str, str, str]:
    """Return the provider, URL and name of a model, which is a name or an object that has one."""
    url = str(getattr(getattr(model, "_client", None), "base_url", ""))
    name = str(getattr(model, "model", model or get_default_model()))
    # As in "litellm/anthropic/NAME". A host that we know may have "/" in its names.
    *route, last = name.split("/")
    return (route[-1], url, name if url else last) if route else ("openai", url, name)
