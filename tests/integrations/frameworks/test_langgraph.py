"""What only LangGraph and LangChain have."""

from typing import Annotated, TypedDict

import anyio
import pytest

from teamrunner import Budget, Price, TeamConfigError, Usage, current_call
from tests.support.frameworks import LOOK, MODEL, look, run
from tests.support.model_server import Failure, Reply
from tests.support.teams import runner_of

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


class Quiz(TypedDict):
    question: str
    answer: str


def graph_of(state, *nodes):
    from langgraph.graph import START, StateGraph

    names = [f"step{number}" for number in range(len(nodes))]
    return (
        StateGraph(state)
        .add_sequence(list(zip(names, nodes, strict=True)))
        .add_edge(START, "step0")
    )


def chat_state():
    from langgraph.graph import add_messages

    return TypedDict("Chat", {"messages": Annotated[list, add_messages]})


async def test_a_chat_model_and_a_chain_take_the_prompt_as_text(make, server):
    from langchain_core.output_parsers import StrOutputParser
    from langchain_core.prompts import ChatPromptTemplate

    lang = make("langgraph")
    chain = ChatPromptTemplate([("system", "Be brief."), ("user", "{text}")]) | lang.model()
    for runnable in (lang.model(), chain | StrOutputParser()):
        result = await run(lang.executor(runnable), ["say {hello}"])
        assert (result.output, result.usage.input_tokens) == ("ok", 10)
        assert "say {hello}" in server.requests[-1].prompt
    assert server.requests[-1].system == "Be brief."


async def test_a_runnable_gets_the_context_and_the_config(make):
    from langchain_core.runnables import RunnableLambda

    async def tell(prompt, config):
        return [config["configurable"]["context"], config["configurable"]["tone"]]

    config = {"configurable": {"tone": "dry"}}
    executor = make("langgraph").executor(RunnableLambda(tell), config=config)
    assert (await run(executor, context="north")).output == '["north","dry"]'


async def test_a_graph_with_a_state_of_its_own_says_where_prompt_and_answer_go(make):
    lang = make("langgraph")
    builder = graph_of(Quiz, lambda state: {"answer": state["question"].upper()})
    with pytest.raises(TeamConfigError, match="compile"):
        lang.executor(builder)
    with pytest.raises(TeamConfigError, match="input=lambda"):
        lang.executor(builder.compile().with_retry())
    with pytest.raises(TeamConfigError, match="output must be a function"):
        lang.executor(builder.compile(), output="answer")
    executor = lang.executor(
        builder.compile(), input=lambda text: {"question": text}, output=lambda s: s["answer"]
    )
    assert await executor.execute("why") == "WHY"


async def test_a_graph_with_a_checkpointer_starts_each_call_afresh(make):
    from langgraph.checkpoint.memory import InMemorySaver

    builder = graph_of(chat_state(), lambda s: {"messages": [("ai", str(len(s["messages"])))]})
    executor = make("langgraph").executor(builder.compile(checkpointer=InMemorySaver()))
    assert (await run(executor, ["a", "b"])).output.split() == ["1", "1"]


@pytest.mark.parametrize("saved", [True, False])
async def test_a_draft_before_a_breakpoint_is_no_result(make, saved):
    from langgraph.checkpoint.memory import InMemorySaver

    def draft(state):
        return {"messages": [("ai", "a draft")]}

    graph = graph_of(chat_state(), draft, draft).compile(
        checkpointer=InMemorySaver() if saved else None, interrupt_before=["step1"]
    )
    result = await run(make("langgraph").executor(graph))
    assert "interrupt" in result.rejected_tasks[0].error


async def test_neither_the_prompt_nor_a_tool_call_is_taken_for_an_answer(make, server):
    lang = make("langgraph")
    server.answer = Reply("Let me look.", tool_calls=LOOK.tool_calls)
    silent = graph_of(chat_state(), lambda state: {}).compile()
    for runnable, advice in ((silent, "output="), (lang.model(), "use an agent")):
        assert advice in (await run(lang.executor(runnable))).rejected_tasks[0].error


@pytest.mark.parametrize(
    ("answer", "stop_reason"),
    [
        (LOOK, "budget"),
        (Failure(500), "error"),
        (Failure(429, type="insufficient_quota", code="insufficient_quota"), "error"),
        ([Failure(500), "done"], "done"),
    ],
)
async def test_a_failure_that_middleware_puts_into_words_is_no_result(
    make, server, answer, stop_reason
):
    from langchain.agents import create_agent
    from langchain.agents.middleware import ModelRetryMiddleware

    lang, server.answer = make("langgraph"), answer
    agent = create_agent(lang.model(), [look], middleware=[ModelRetryMiddleware(initial_delay=0)])
    result = await run(lang.executor(agent), budget=Budget(max_calls=2))
    assert result.stop_reason == stop_reason


@pytest.mark.filterwarnings("ignore:create_react_agent")
async def test_an_agent_that_stops_at_its_own_limit_gives_no_result(make, server):
    from langchain.agents import create_agent
    from langchain.agents.middleware import ModelCallLimitMiddleware, ToolCallLimitMiddleware
    from langgraph.prebuilt import create_react_agent

    lang, server.answer = make("langgraph"), LOOK
    limits = [
        ModelCallLimitMiddleware(run_limit=1),
        ToolCallLimitMiddleware(run_limit=1, exit_behavior="end"),
        ToolCallLimitMiddleware(tool_name="look", run_limit=1, exit_behavior="end"),
    ]
    agents = [create_agent(lang.model(), [look], middleware=[limit]) for limit in limits]
    agents.append(create_react_agent(lang.model(), [look]).with_config(recursion_limit=4))
    for agent in agents:
        assert "a limit of its own" in (await run(lang.executor(agent))).rejected_tasks[0].error


async def test_a_tools_error_is_no_result(make):
    from langchain_core.messages import ToolMessage
    from langchain_core.runnables import RunnableLambda

    failed = RunnableLambda(lambda _: ToolMessage("no disk", tool_call_id="1", status="error"))
    assert "no disk" in (await run(make("langgraph").executor(failed))).rejected_tasks[0].error


async def test_a_chain_loses_no_cut_and_may_recover_from_one(make, server):
    from langchain_core.output_parsers import StrOutputParser

    lang, cut = make("langgraph"), Reply("Half a", stop="length")
    chain = lang.model() | StrOutputParser()
    server.answer = [cut, cut, "Half a loaf"]
    assert "cut off" in (await run(lang.executor(chain))).rejected_tasks[0].error
    assert (await run(lang.executor(chain | chain))).output == "Half a loaf"


def model_that_says(*replies):
    """Another provider's chat model, which gives these messages in turn."""
    from langchain_core.language_models import GenericFakeChatModel

    return GenericFakeChatModel(messages=iter(replies))


@pytest.mark.parametrize(
    ("facts", "said"),
    [
        ({"done_reason": "length"}, "cut off"),
        ({"stop_reason": "max_tokens"}, "cut off"),
        ({"finish_reason": "MAX_TOKENS"}, "cut off"),
        ({"finish_reason": "model_length"}, "context limit"),
        ({"normalized_finish_reason": "context_exceeded"}, "context limit"),
        ({"stopReason": "guardrail_intervened"}, "refused"),
        ({"finish_reason": "SAFETY"}, "refused"),
        ({"done_reason": "stop"}, None),
        ({"finish_reason": "eos"}, None),
    ],
)
async def test_a_cut_is_heard_in_any_providers_words(make, facts, said):
    from langchain_core.messages import AIMessage

    model = model_that_says(AIMessage("Half a", response_metadata=facts))
    result = await run(make("langgraph").executor(model))
    assert said in result.rejected_tasks[0].error if said else result.output == "Half a"


async def test_what_a_chain_makes_of_half_a_reply_is_no_result(make, server):
    from langchain_core.output_parsers import JsonOutputParser

    lang, server.answer = make("langgraph"), Reply('{"steps": ["mix", "ba', stop="length")
    for ending in (JsonOutputParser(), lambda reply: f"{reply.text}\n\nYours, the baker"):
        assert (
            "cut off" in (await run(lang.executor(lang.model() | ending))).rejected_tasks[0].error
        )


async def test_a_whole_reply_stands_though_a_later_call_is_cut(make, server):
    lang, server.answer = make("langgraph"), ["A loaf", Reply("Its tit", stop="length")]

    async def write(state):
        text = await lang.model().ainvoke("Write")
        await lang.model().ainvoke("Give it a title")
        return {"messages": [text]}

    assert (await run(lang.executor(graph_of(chat_state(), write).compile()))).output == "A loaf"


@pytest.mark.parametrize(
    "details",
    [
        {"cache_read": 30, "cache_creation": 50},
        {"cache_read": 30, "cache_creation": 0, "ephemeral_5m_input_tokens": 50},
        {"flex_cache_read": 30, "flex_cache_creation": 50, "flex": 70},
    ],
)
async def test_cached_tokens_are_priced_under_any_providers_keys(make, details):
    from langchain_core.messages import AIMessage

    counts = {"input_tokens": 100, "output_tokens": 0, "total_tokens": 100}
    reply = AIMessage("done", usage_metadata={**counts, "input_token_details": details})
    price = Price(1e6, 0, cache_read=0, cache_write=2e6)
    result = await run(make("langgraph").executor(model_that_says(reply), price=price))
    assert result.usage == Usage(100, 0, 30, 1, 20 + 2 * 50)


async def test_what_a_gateway_says_that_it_charged_is_the_cost(make, server):
    lang, server.answer = make("langgraph"), Reply("done", more_usage={"cost": 0.25})
    assert (await run(lang.executor(lang.model()))).usage.cost_usd == 0.25


async def test_a_pause_inside_a_subgraph_or_a_chain_is_no_result(make):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import interrupt

    def draft(state):
        return {"messages": [("ai", "a draft")]}

    inner = graph_of(chat_state(), draft, draft).compile(interrupt_before=["step1"])
    nested = graph_of(chat_state(), draft, inner).compile(checkpointer=InMemorySaver())
    asking = graph_of(chat_state(), draft, lambda state: interrupt("May I?")).compile()
    chain = (lambda text: {"messages": text}) | asking | (lambda state: state["messages"][-1])
    for runnable in (nested, chain):
        result = await run(make("langgraph").executor(runnable))
        assert "interrupt" in result.rejected_tasks[0].error


async def test_an_output_that_is_not_json_fails_the_attempt(make):
    from langchain_core.runnables import RunnableLambda

    result = await run(make("langgraph").executor(RunnableLambda(lambda prompt: object())))
    assert "neither text nor JSON" in result.rejected_tasks[0].error


async def test_a_graph_in_a_team_is_no_subgraph_of_the_graph_that_calls_the_team(make):
    from langgraph.checkpoint.memory import InMemorySaver

    async def ask(state):
        return {"messages": [("ai", await tool("Write"))]}

    inner = graph_of(chat_state(), lambda state: {"messages": [("ai", "done")]}).compile()
    tool, saver = runner_of(make("langgraph").executor(inner)).as_tool(), InMemorySaver()
    outer = graph_of(chat_state(), ask).compile(checkpointer=saver)
    state = await outer.ainvoke({"messages": "Hello"}, {"configurable": {"thread_id": "chat"}})
    assert state["messages"][-1].text == "done"
    assert {name: list(spaces) for name, spaces in saver.storage.items()} == {"chat": [""]}


async def test_a_model_call_that_an_inner_member_reports_is_not_counted_again(make):
    lang = make("langgraph")

    async def worker(prompt):
        said = await lang.model().ainvoke(prompt)
        current_call().report_usage(input_tokens=said.usage_metadata["input_tokens"])
        return said.text

    async def ask(state):
        return {"messages": [("ai", await runner_of(worker).as_tool()("Write"))]}

    result = await run(lang.executor(graph_of(chat_state(), ask).compile()))
    assert (result.usage.calls, result.usage.input_tokens) == (1, 10)


async def test_an_executor_that_a_node_calls_is_counted_once(make):
    lang = make("langgraph")
    helpers = [lang.executor(lang.agent()), lang.executor(lang.model())]

    async def ask(state):
        return {"messages": [("ai", await helper.execute("Write")) for helper in helpers]}

    result = await run(lang.executor(graph_of(chat_state(), ask).compile()))
    assert (result.usage.calls, result.usage.input_tokens) == (2, 20)


async def test_a_sync_node_is_counted_and_stopped_by_the_budget(make, server):
    import openai
    from langchain_openai import ChatOpenAI

    def chatter(state):
        for _ in range(10):
            model.invoke("More")

    with openai.OpenAI() as client:
        model = ChatOpenAI(model=MODEL, root_client=client, client=client.chat.completions)
        executor = make("langgraph").executor(graph_of(chat_state(), chatter).compile())
        result = await run(executor, budget=Budget(max_calls=2))
    assert (result.stop_reason, result.usage.input_tokens) == ("budget", 20)
    assert len(server.requests) == 2


async def test_a_sync_node_that_outlives_its_call_gets_no_more_from_the_model(make):
    import threading

    from langchain_core.language_models import FakeListChatModel

    working, done, cancelled, seen = anyio.Event(), anyio.Event(), threading.Event(), []
    loop = anyio.lowlevel.current_token()

    def late(state):
        anyio.from_thread.run_sync(working.set, token=loop)
        cancelled.wait()
        try:
            seen.append(FakeListChatModel(responses=["paid for"]).invoke("Hello"))
        finally:
            anyio.from_thread.run_sync(done.set, token=loop)

    executor = make("langgraph").executor(graph_of(chat_state(), late).compile())
    async with runner_of(executor).stream("goal", tasks=["a"]):
        await working.wait()
    cancelled.set()
    await done.wait()
    assert seen == []
