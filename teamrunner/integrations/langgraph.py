"""A LangGraph graph or a LangChain runnable as a member of a team."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from uuid import UUID, uuid4

from teamrunner.agents.command import served_call
from teamrunner.calls.call import CURRENT
from teamrunner.core.content import as_part
from teamrunner.core.errors import FatalError, TeamConfigError, TeamRunnerError
from teamrunner.extras import missing
from teamrunner.integrations.adapter import Adapter, ModelCalls, outage, provider_failure, refused
from teamrunner.llm.prices import Price, Tariff, Terms, Tokens, listed_tariff
from teamrunner.llm.wire.base import base64_of, dollars_charged, is_regional
from teamrunner.llm.wire.errors import Kind

try:
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.exceptions import (
        ModelAuthenticationError,
        ModelError,
        ModelNotFoundError,
        ModelPermissionDeniedError,
    )
    from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
    from langchain_core.outputs import LLMResult
    from langchain_core.runnables import Runnable, RunnableConfig
    from langchain_core.runnables.base import RunnableBindingBase
    from langchain_core.runnables.config import merge_configs, var_child_runnable_config
except ImportError as error:
    raise missing("langgraph", error) from error

__all__ = ["LangGraphExecutor"]

_MODEL_KEYS = ("ls_provider", "ls_model_name")
# Only some providers' packages fill in the first.
_FINISH_KEYS = (
    *("normalized_finish_reason", "finish_reason"),
    *("stop_reason", "stopReason", "done_reason"),
)
# Marks an error that a model call raised, since a tool's 401 or 404 says nothing of the model.
_RAISED_BY_MODEL = "_teamrunner_from_a_model"
_BREAKPOINTS = ("interrupt_before_nodes", "interrupt_after_nodes")
# LangChain's own agents return these as answers at a limit, with no other sign of failure.
_LIMIT_REACHED = re.compile(
    r"Sorry, need more steps to process this request\."
    r"|(Model call limits exceeded|(Tool|'\S+' tool) call limit reached): (run|thread) limit .*"
)


class LangGraphExecutor(Adapter):
    """Runs a compiled graph, or any other runnable, for each prompt.

    The run's `context` is a graph's `runtime.context`, or else `configurable["context"]`. Each call
    has a new `thread_id` unless `config` gives one. Only calls of LangChain models are counted. A
    tool's error as the last message, or LangChain's stock message at a limit, fails the attempt.
    A sync node cannot be cancelled, but its further model calls are refused.

    Args:
        input: Makes the input from the prompt. Without it a graph gets the prompt as its one
            message, and any other runnable gets the text.
        output: Picks the answer from what comes back. Without it the answer is a graph's
            structured response or last message, or else all that came back.
        config: A `RunnableConfig` for each call.
        price: What the model costs, in place of its listed price.

    Raises `TeamConfigError` for what is not a runnable, or a graph with no place for the prompt.
    """

    def __init__(
        self,
        runnable: Runnable[Any, Any],
        *,
        input: Callable[[str], Any] | None = None,
        output: Callable[[Any], object] | None = None,
        config: RunnableConfig | None = None,
        price: Price | None = None,
    ) -> None:
        super().__init__(price)
        if not isinstance(runnable, Runnable):
            fix = "call its compile()" if hasattr(runnable, "compile") else "pass a compiled graph"
            raise TeamConfigError(f"a {type(runnable).__name__} is not a runnable; {fix}")
        for name, function in {"input": input, "output": output}.items():
            if function is not None and not callable(function):
                raise TeamConfigError(f"{name} must be a function, not {type(function).__name__}")
        if not isinstance(config, dict | None):
            raise TeamConfigError(f"config must be a dict, not {type(config).__name__}")
        self._runnable = runnable
        self._graph = _graph_in(runnable)
        self._input = input or _input_for(self._graph)
        self._output = output or _default_output
        self._config = config

    async def _run_agent(self, prompt: str, calls: ModelCalls) -> object:
        # A graph further out must neither count this one's calls nor take it for its subgraph.
        var_child_runnable_config.set(None)
        configurable: dict[str, Any] = {"thread_id": uuid4().hex}
        keywords: dict[str, Any] = {}
        if calls.context is not None:
            (configurable if self._graph is None else keywords)["context"] = calls.context
        # A graph inside a chain shows its interrupt only to the chain's next step.
        interrupts = _Interrupts()
        callbacks = [_UsageHooks(calls), *([interrupts] if self._graph is None else [])]
        ours = RunnableConfig(callbacks=[*callbacks], configurable=configurable)
        config = merge_configs(ours, self._config)
        state = await self._runnable.ainvoke(self._input(prompt), config, **keywords)
        if interrupts.seen or await self._paused(state, config):
            raise TeamRunnerError("the graph stopped at an interrupt, which a team cannot answer")
        answer = self._output(state)
        answer = _text_of(answer) if isinstance(answer, BaseMessage) else answer
        if isinstance(answer, str) and _LIMIT_REACHED.fullmatch(answer):
            raise TeamRunnerError(f"the agent stopped at a limit of its own: {answer}")
        return answer

    async def _paused(self, state: object, config: RunnableConfig) -> bool:
        if isinstance(state, Mapping) and state.get("__interrupt__"):
            return True
        # A breakpoint leaves no mark on the output.
        graph = self._graph
        graphs = [graph, *dict(graph.get_subgraphs(recurse=True)).values()] if graph else []
        if not any(getattr(each, key, None) for each in graphs for key in _BREAKPOINTS):
            return False
        return not graph.checkpointer or bool((await graph.aget_state(config)).next)

    def _fatal_error_for(self, error: BaseException) -> FatalError | None:
        match error:
            case ModelAuthenticationError() | ModelPermissionDeniedError():
                return refused(Kind.KEY)
            case ModelNotFoundError():
                return refused(Kind.MODEL)
            case ModelError(is_retryable=True):
                return provider_failure(error) or outage(error)
        return provider_failure(error) if getattr(error, _RAISED_BY_MODEL, False) else None


class _Interrupts(BaseCallbackHandler):
    """Notes whether a graph inside a chain stopped at an interrupt."""

    run_inline = True
    seen = False

    def on_chain_error(self, error: BaseException, **_: Any) -> None:
        self.seen |= type(error).__name__ == "GraphInterrupt"


class _UsageHooks(BaseCallbackHandler):
    """Reports each model call. It is sync, as LangChain may drop an async handler's errors."""

    raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = True

    def __init__(self, calls: ModelCalls) -> None:
        self._calls = calls
        self._in_flight: dict[UUID, Tariff | None] = {}

    def on_llm_start(
        self, *_: Any, run_id: UUID, metadata: Mapping[str, Any] | None = None, **__: Any
    ) -> None:
        # The members of a team that a tool runs report their own calls.
        if CURRENT.get() in (None, self._calls.call):
            self._calls.check_budget()
            provider, name = (str((metadata or {}).get(key)) for key in _MODEL_KEYS)
            self._in_flight[run_id] = listed_tariff(provider, "", name.removeprefix("models/"))

    on_chat_model_start = on_llm_start

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if run_id in self._in_flight:
            reply = next((each for choices in response.generations for each in choices), None)
            message = getattr(reply, "message", None)
            metadata = {
                **(response.llm_output or {}),
                **(getattr(reply, "generation_info", None) or {}),
                **getattr(message, "response_metadata", {}),
            }
            self._count(run_id, _tokens_in(message), metadata)
            self._calls.replied(str(reply.text) if reply else "", *map(metadata.get, _FINISH_KEYS))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        vars(error)[_RAISED_BY_MODEL] = True
        if run_id in self._in_flight and isinstance(error, Exception):
            # As ModelRetryMiddleware answers by default.
            self._calls.failed(f"{type(error).__name__}: {error}", error)
            # OpenAI's client raises for structured output that was cut off, and paid for.
            if usage := getattr(getattr(error, "completion", None), "usage", None):
                cached = getattr(usage.prompt_tokens_details, "cached_tokens", None) or 0
                self._count(
                    run_id, Tokens(usage.prompt_tokens, usage.completion_tokens, cached), {}
                )

    def _count(self, run_id: UUID, tokens: Tokens | None, metadata: Mapping[str, Any]) -> None:
        # The provider's own account of the call, under OpenAI's key or Anthropic's.
        usage = metadata.get("token_usage") or metadata.get("usage")
        usage = usage if isinstance(usage, dict) else {}
        tier, speed = str(metadata.get("service_tier") or ""), str(usage.get("speed") or "")
        listed, cost = self._in_flight.pop(run_id), dollars_charged(usage)
        tariff = listed and listed.under(Terms(tier, speed, is_regional(usage)))
        self._calls.add(tokens, tariff.cost(tokens) if cost is None and tariff and tokens else cost)


def _tokens_in(message: BaseMessage | None) -> Tokens | None:
    if not (usage := getattr(message, "usage_metadata", None)):
        return None
    details = usage.get("input_token_details") or {}
    # OpenAI's keys may start with the service tier, and Anthropic's writes go by their lifetime.
    read, written = (
        sum(count or 0 for key, count in details.items() if re.search(kind, key))
        for kind in ("cache_read$", "cache_creation$|^ephemeral_")
    )
    return Tokens(usage["input_tokens"], usage["output_tokens"], read, written)


def _graph_in(runnable: Any) -> Any:
    """Return the graph, or `None`. It is known by its shape, so LangGraph is optional."""
    while isinstance(runnable, RunnableBindingBase):
        runnable = runnable.bound
    return runnable if hasattr(runnable, "input_channels") else None


def _input_for(graph: Any) -> Callable[[str], Any]:
    if not hasattr(graph, "builder"):
        return str
    if "messages" not in graph.channels:
        raise TeamConfigError(
            'the graph\'s state has no "messages"; say where the prompt goes, as in '
            'input=lambda prompt: {"question": prompt}, output=lambda state: state["answer"]'
        )
    return lambda prompt: {"messages": [_message(prompt)]}


def _message(prompt: str) -> HumanMessage:
    blocks: list[Any] = []
    for part in map(as_part, call.attachments if (call := served_call(prompt)) else ()):
        if isinstance(part, str):
            blocks.append({"type": "text", "text": part})
        else:
            file = {"type": "file", "filename": part.name or "file.pdf"}
            kind = {"type": "image"} if part.media_type.startswith("image/") else file
            blocks.append({**kind, "base64": base64_of(part), "mime_type": part.media_type})
    return HumanMessage([{"type": "text", "text": prompt}, *blocks] if blocks else prompt)


def _default_output(state: object) -> object:
    if isinstance(state, Mapping):
        if (structured := state.get("structured_response")) is not None:
            return structured
        if isinstance(messages := state.get("messages"), list):
            return convert_to_messages(messages[-1:])[0] if messages else None
    return state


def _text_of(message: BaseMessage) -> str:
    if isinstance(message, HumanMessage):
        raise TeamRunnerError(
            "the graph's last message is not an answer; if that is elsewhere, pick it with output="
        )
    if isinstance(message, AIMessage) and (message.tool_calls or message.invalid_tool_calls):
        raise TeamRunnerError("the last message calls a tool that nothing ran; use an agent")
    if getattr(message, "status", None) == "error":
        raise TeamRunnerError(f"the graph ended with a tool's error: {message.text}")
    return str(message.text)
