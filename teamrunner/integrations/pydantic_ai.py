"""A Pydantic AI agent as a member of a team."""

from copy import copy
from typing import Any

from teamrunner.core.content import as_part
from teamrunner.core.errors import FatalError, TeamConfigError, TeamRunnerError, describe
from teamrunner.extras import missing
from teamrunner.integrations.adapter import Adapter, ModelCalls, checked_options, outage, refused
from teamrunner.llm.prices import Price, Tokens
from teamrunner.llm.wire.errors import Kind

try:
    from pydantic_ai import BinaryContent, DeferredToolRequests, RunContext
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import (
        ModelAuthenticationError,
        ModelConnectionError,
        ModelNotFoundError,
        ModelQuotaExceededError,
        ModelRateLimitError,
        ModelRequestTimeout,
        ModelServerError,
        ModelUnavailableError,
        UserError,
    )
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.usage import RunUsage
except ImportError as error:
    raise missing("pydantic-ai", error) from error

__all__ = ["PydanticAIExecutor"]

_OUTAGES = (
    *(ModelRateLimitError, ModelUnavailableError, ModelServerError),
    *(ModelConnectionError, ModelRequestTimeout),
)
_RESERVED_OPTIONS = {
    "usage": "each call counts its own, and the run's result has the sum",
    "conversation": "each call is a fresh conversation",
    "run_id": "each call is a run of its own",
}


class PydanticAIExecutor(Adapter):
    """Runs the agent for each prompt, with the run's `context` as its `deps`.

    `options` go to `agent.run`, and `price` replaces the cost that Pydantic AI works out. Raises
    `TeamConfigError` for what is not an agent. An agent that a tool runs is counted if it is given
    `usage=ctx.usage`, but the budget cannot stop it. A `UserError` ends the run.
    """

    def __init__(
        self, agent: AbstractAgent[Any, Any], *, price: Price | None = None, **options: Any
    ) -> None:
        super().__init__(price)
        if not isinstance(agent, AbstractAgent):
            raise TeamConfigError(f"agent must be a pydantic_ai.Agent, not {type(agent)!r:.80}")
        self._agent = agent
        self._options = checked_options(options, AbstractAgent.run, _RESERVED_OPTIONS)

    async def _run_agent(self, prompt: str, calls: ModelCalls) -> object:
        hooks = _UsageHooks(calls)
        options = {"deps": calls.context, "infer_name": False, **self._options}
        options["capabilities"] = [hooks, *(options.get("capabilities") or ())]
        files = [
            part if isinstance(part, str) else BinaryContent(part.data, media_type=part.media_type)
            for part in map(as_part, calls.attachments)
        ]
        try:
            result = await self._agent.run(
                [prompt, *files] if files else prompt, usage=hooks.usage, **options
            )
        finally:
            hooks.report_new_usage()
        if isinstance(result.output, DeferredToolRequests):
            raise TeamRunnerError(
                "the agent stopped at a deferred tool, which a team cannot answer"
            )
        reply = result.response
        calls.replied(reply.text or "", reply.finish_reason, reply.state)
        return result.output

    def _fatal_error_for(self, error: BaseException) -> FatalError | None:
        match error:
            case ModelAuthenticationError():
                return refused(Kind.KEY)
            case ModelQuotaExceededError():
                return refused(Kind.QUOTA)
            case ModelNotFoundError():
                return refused(Kind.MODEL)
            case UserError():
                return FatalError(describe(error))
        return outage(error) if isinstance(error, _OUTAGES) else None


class _UsageHooks(AbstractCapability[Any]):
    """Reports what `usage` has gained, which includes the agents that tools share it with."""

    def __init__(self, calls: ModelCalls) -> None:
        self.usage = RunUsage()
        self._reported = RunUsage()
        self._calls = calls

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        self.report_new_usage()
        return node

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._calls.check_budget()
        return request_context

    def report_new_usage(self) -> None:
        new, self._reported = self.usage - self._reported, copy(self.usage)
        if not (new.requests or new.total_tokens):
            return
        tokens = Tokens(
            new.input_tokens, new.output_tokens, new.cache_read_tokens, new.cache_write_tokens
        )
        cost = None if new.cost is None or new.unmeasured_requests else float(new.cost)
        self._calls.add(tokens if new.total_tokens else None, cost, new.requests)
