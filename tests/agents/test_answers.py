"""What is taken for a model's answer, and what only looks like one."""

import pytest

from teamrunner import Agent, AgentDefinition, LLMError, LLMResponse, Message
from teamrunner.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def lookup(word: str = "") -> str:
    return "found"


def edit(path: str) -> None: ...


async def answer_to(*replies, prompt="Go"):
    agent = Agent(ScriptedModel(*replies), tools=[lookup, edit])
    return await agent.session_for_agent(None, AgentDefinition("a")).execute(prompt)


ARGUMENTS = '{"word": "a"}'
CALL = f'{{"name": "lookup", "arguments": {ARGUMENTS}}}'
BAR, LOW = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
MUSING = "There is much to weigh here before I can answer. " * 10
MARKED = [
    f"<tool_call>\n{CALL}\n</tool_call>",
    f"[TOOL_CALLS]lookup[ARGS]{ARGUMENTS}",
    f"[TOOL_CALLS][{CALL}]",
    "[TOOL_CALLS]lookup{}",
    "<tool_call>lookup\n<arg_key>word</arg_key>\n<arg_value>a b</arg_value>\n</tool_call>",
    "<function=lookup><parameter=word>a</parameter></function>",
    '<|python_tag|>{"name": "lookup", "parameters": {}}',
    '<|python_tag|>lookup.call(word="a")',
    f"<{BAR}tool{LOW}call{LOW}begin{BAR}>function<{BAR}tool{LOW}sep{BAR}>lookup\n```json\n"
    f"{ARGUMENTS}\n```<{BAR}tool{LOW}call{LOW}end{BAR}>",
    f"<|tool_call_begin|>functions.lookup:0<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>",
    f"<|channel|>commentary to=functions.lookup <|constrain|>json<|message|>{ARGUMENTS}",
    '<acme:tool_call>\n<invoke name="lookup">\n<parameter name="word">a</parameter>\n</invoke>',
    '<|tool_call>call:lookup{word:<|"|>a<|"|>}<tool_call|>',
    f'<|START_ACTION|>[{{"tool_name": "lookup", "parameters": {ARGUMENTS}}}]<|END_ACTION|>',
    f'<tool_call>{{"arguments": {{"word": "{MUSING}"}}, "name": "lookup"}}</tool_call>',
    '<tool_call>{"name": "look_up_word", "arguments": {}}</tool_call>',
    f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
    '{"type": "tool_use", "id": "1", "name": "lookup", "input": {}}',
    '{"tool_calls": [{"function": {"arguments": "{}", "name": "lookup"}}]}',
    CALL,
    f"```json\n[{CALL}]\n```\n",
]
UNMARKED = [
    '[lookup(word="a")]',
    'lookup("a")',
    '```tool_code\nprint(default_api.lookup(word="a"))\n```',
    f"assistantcommentary to=functions.lookup json{ARGUMENTS}",
    f"Action: lookup\nAction Input: {ARGUMENTS}",
    f">>>lookup\n{ARGUMENTS}",
    "<lookup>\n<word>a</word>\n</lookup>",
    f'{{"tool": "lookup", "args": {ARGUMENTS}}}',
    f"[Calling tool lookup with arguments {ARGUMENTS}]",
    f"@@run::lookup => {ARGUMENTS}",
    f"<tool_call>{CALL}</tool_call>\nI will wait.",
]


@pytest.mark.parametrize(
    "written",
    [
        *(lead + call for call in MARKED + UNMARKED for lead in ("", "I will look.\n")),
        *(f"{MUSING}\n{call}" for call in MARKED),
        f"It is `<tool_call>lookup` here, so:\n{MARKED[1]}",
    ],
    ids=lambda text: ascii(text[-70:]),
)
async def test_a_call_written_in_any_syntax_is_no_answer(written):
    assert await answer_to(written, "the answer") == "the answer"


@pytest.mark.parametrize(
    "answer",
    [
        f"A call looks like {CALL}, as you see.",
        f"Mistral writes `[TOOL_CALLS]lookup[ARGS]{ARGUMENTS}`",
        f"Mistral writes [TOOL_CALLS]lookup[ARGS]{ARGUMENTS} and waits.",
        f"```\n<tool_call>{CALL}</tool_call>\n```\nThat is the form.",
        f"{MUSING}\n```\n[TOOL_CALLS]lookup[ARGS]{ARGUMENTS}\n```",
        f"<tool_call>{CALL}</tool_call>\n{MUSING}",
        '```python\nfrom words import lookup\n\nlookup(word="a")\n```',
        'Use it so:\n```python\nclient.lookup(word="a")\n```',
        "```ts\ninterface Files {\n  edit(path: string): void\n}\n```",
        "The tools:\n- lookup(word: str)\n- edit(path: str)",
        '```jsx\n<Tooltip title="edit">\n  <Icon />\n</Tooltip>\n```',
        "<toolbar>\n  <button>edit</button>\n</toolbar>",
        "[INFO]: edit made (3 files)",
        '{"mode": "edit", "file": {"path": "a"}}',
        '{"name": "lookup", "description": "Finds", "parameters": {"word": {}}}',
        "<tool_call> opens a call, and\n</tool_call> closes it (in Hermes)",
        '```python\ndef lookup(word):\n    return WORDS[word]\n\nprint(lookup(word="a"))\n```',
        '```python\nfound = lookup(word="a")\n```',
        'calls = [\n    ("lookup", {"word": "a"}),\n]',
        'I called lookup(word="a") and found it (twice)',
        '<a class="edit" href="/a">edit</a>',
        "See [edit](docs/edit.md)",
        "[DONE] Files to edit: [a, b]",
        "[NOTE] edit is ready (see above)",
        '{"steps": ["lookup", "edit"], "path": "a"}',
        '{"name": "Ada", "arguments": []}',
        '{"name": [], "arguments": []}',
        "  <function><doc>A lookup</doc></function>\n",
        "    return x\n",
        "Use <think>tags</think> here",
        "Models end with </think> and then answer.",
        "The last tag is </think>\nIt closes the block.",
        "</think> closes the block.",
        "Split on `</think>`\nfirst.",
        "It looks so:\n```\nhm\n</think>\nanswer\n```",
        "It looks so:\n<think>\nhm\n</think>\nanswer",
        "text.split('</think>')[-1]",
        '{"template": "hm</think>answer"}',
    ],
    ids=lambda text: ascii(text[-70:]),
)
async def test_an_answer_about_calls_or_tags_stays_whole(answer):
    assert await answer_to(answer, "something else") == answer


@pytest.mark.parametrize(
    "reasoning",
    [
        "<think>\nhm\n</think>\n\n",
        "Hm, so.\n</think>\n\n",
        "Hm.</think>",
        "</think>\n",
        "a</x:think>",
        "Hm, so. </think>\n\n",
        "<x:think>hm</x:think>",
        "<thought>hm</thought>",
        "[THINK]hm[/THINK]",
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>",
    ],
)
async def test_reasoning_is_dropped_though_the_template_opened_it(reasoning):
    assert await answer_to(f"{reasoning}Hello") == "Hello"


async def test_reasoning_alone_is_no_answer():
    assert await answer_to("Hm, so.</think>", "Hello") == "Hello"


async def test_a_model_with_no_tools_gives_no_call_for_an_answer():
    agent = Agent(ScriptedModel(MARKED[0]))
    with pytest.raises(LLMError, match="has no tools"):
        await agent.session_for_agent(None, AgentDefinition("a")).execute("Go")
    author = AgentDefinition("a", prompt="You write samples in <tool_call> tags.")
    assert await agent.session_for_agent(None, author).execute("Go") == MARKED[0]


async def test_a_lone_tag_stays_if_the_prompt_speaks_of_it():
    said = "a\n</think>\nb"
    assert await answer_to(said, prompt="Put </think> between a and b") == said


async def test_a_call_of_some_other_tool_stays_if_the_prompt_asks_for_such_text():
    said = '<tool_call>{"name": "weather", "arguments": {}}</tool_call>'
    assert await answer_to(said, "other", prompt="Write a sample in <tool_call> tags") == said


def beside(text, word="a"):
    return LLMResponse(Message("assistant", text, (tool_call("lookup", word=word),)))


@pytest.mark.parametrize(
    "report",
    [
        "# Findings\n\n- The cache is stale.\n- The key is wrong.",
        "Der Zwischenspeicher ist veraltet, weil der Schlüssel nie erneuert wird. " * 2 + "Ende.",
        "缓存已经过期了。" * 5,
        "The total is 42.",
    ],
)
@pytest.mark.parametrize("later", [[], [beside("", "b")], [beside("Saving it now.", "b")]])
async def test_a_report_beside_the_last_calls_is_in_the_answer(report, later):
    first = beside("Let me look.", "c")
    assert await answer_to(first, beside(report), *later, "Done.") == f"{report}\n\nDone."


@pytest.mark.parametrize(
    ("aside", "answer"),
    [
        ("Let me look that up.", "Paris"),
        ("Ich sehe in file1.txt nach.", "42"),
        ("I think that it is 17, but let me check.", "19"),
        ("Let me look at line 42 of the file.", '{"ok": true}'),
        (f"{MUSING}So I will search:", "Paris"),
        (f"<think>{MUSING}</think>", "Paris"),
        (f"<think>{MUSING}", "Paris"),
        (MUSING, "It is Paris. " * 30),
    ],
    ids=lambda text: text[-20:],
)
async def test_a_remark_beside_a_call_stays_out_of_the_answer(aside, answer):
    assert await answer_to(beside(aside), answer) == answer
