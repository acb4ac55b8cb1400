import pytest

LOOSE = """Use after a change. Examples: <example>
Context: A function was added.
user: "Check it"
assistant: "Starting: the checker"
</example>
user: "Again"
assistant: Done"""


@pytest.mark.parametrize(
    "description",
    [
        LOOSE,
        "Triggers on: 'lint', 'format'",
        "Helps.\nuser: one\nassistant: two",
        "Helps.\nuser: one\nuser: two",
        "[beta] Checks things",
        "[beta]",
        "Fixes bug #12 and others",
        "*Always* use it",
        "!important",
        "`make` expert",
        '"Clean" code: always',
    ],
)
def test_an_unquoted_description_is_read_whole_and_the_tools_after_it_hold(agent, description):
    definition = agent(f"name: a\ndescription: {description}\ntools: Read\nmodel: opus")
    assert definition.description == description
    assert (definition.tools, definition.model) == (("read",), "opus")


def test_a_description_may_start_on_the_next_line(agent):
    assert agent("description:\n  Use when: stuck\ntools: []").description == "Use when: stuck"


@pytest.mark.parametrize(
    "line",
    [
        *("tools:Read", " tools: Read", "   tools: Read", "\ttools: Read", "tools : Read"),
        *("Tools: Read", "tools:\xa0Read", '"tools": Read', "allowed-tools: Read"),
        *("tools:\n- Read", "tools: Read # no more", "tools: [\n  Read\n]"),
    ],
)
@pytest.mark.parametrize("description", ["Plain", "Use when: stuck", "'Quoted'"])
def test_tools_hold_however_the_line_is_typed(agent, line, description):
    assert agent(f"description: {description}\n{line}").tools == ("read",)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("tools: [Read, Grep", "tools cannot be read"),
        ("description: a: b\ntools: 'Read", "tools cannot be read"),
        ("tools:\n\t- Read", "indent evenly with spaces"),
        ("tools:\n    read: true\n  bash: false", "indent evenly with spaces"),
        ("permission:\n\xa0\xa0bash: deny", "line 4: indented with a no-break space"),
        ("description: a: b\npermission:\n\xa0\xa0bash: deny", "no-break space"),
        ("tools: Read\ntools: Bash", 'line 4: "tools" is given twice'),
        ("tools: Read\nTools: Bash", "given twice"),
        ("tool: Read", 'did you mean "tools"'),
        ("excludeTools: [Bash]", 'did you mean "disallowedTools"'),
        ("permissionMode: plna", 'did you mean "plan"'),
        ("description: a: b\ndisalowedTools: Bash", 'did you mean "disallowedTools"'),
        ("description: a\n---\nMore.\ntools: Read", '"tools" comes after the --- on line 4'),
        ("hooks: [oops\n  tools: Read", "inside another value"),
        ("description: a: b\n\u200btools: Read", "inside another value"),
        ("description: a\ntools\uff1aRead", "inside another value"),
        ("description: a: b\ndisallowed tools: Bash", "inside another value"),
        ("description: >\n    Folded\n  tools: Read", "inside another value"),
        ("tools: Bash(git status", "parentheses"),
        ("tools: [{Read: yes}]", "must hold names"),
        ("tools: {bash: never}", "true or false"),
        ("disallowedTools: {Bash: true}", "must hold names"),
        ("permission: {bash: denied}", "allow, ask or deny"),
        ("permission: {bash: }", "allow, ask or deny"),
        ("permission: {'rm *': deny}", "where a tool's name belongs"),
        ("permissions: [read]", "needs action, resource and effect"),
        ("permissions: {deny: [Bash], edit: deny}", "mixes"),
        ("permission:\n  bash:\n    *: deny", "permission cannot be read"),
        ("maxTurns: many", "whole number"),
        ("disable: true", "disabled"),
        ("tools: " + "a, " * 1_001, "up to 1,000 entries"),
    ],
    ids=lambda value: value[:30],
)
def test_a_header_that_is_not_understood_gives_no_agent(refusal, header, cause):
    assert cause in refusal(f"---\nname: a\n{header}\n---\nDo it.\n")


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("", "a.md", "does not start with"),
        ("# Notes\n---\nname: a\n---\n", "a.md", "does not start with"),
        ("---\nname: a\nDo it.", "a.md", "no --- line closes"),
        ("---\ntitle: Guide\n---\nText", "a.md", "no name or description"),
        ("---\nname: a\n---\nText", "SKILL.md", "by its name"),
        ("---\nname: a\n---\nText", "a.txt", "not an agent file"),
    ],
)
def test_other_documents_are_skipped(refusal, text, name, cause):
    assert cause in refusal(text, name)


def test_the_prompt_keeps_its_rules_braces_and_example_headers(load):
    prompt = "Use {x} and ${y}.\n\n---\n\n```\n---\ntools: Bash\n---\n```\n  indented  \nÉnd"
    report = load(f"---\ndescription: |\n  One\n  ---\n  Two\n---\n\n{prompt}\n")
    (definition,) = report.loaded
    assert (definition.description, definition.prompt) == ("One\n---\nTwo", prompt)


@pytest.mark.parametrize("name", ["planner.md", "planner.agent.md", "planner.chatmode.md"])
def test_a_missing_name_is_the_files(agent, name):
    assert agent("description: Plans", name).name == "planner"


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("model: sonnet", "sonnet"),
        ("model: Inherit", None),
        ("model:", None),
        ("model: 4.10", "4.10"),
        ("model: ['GPT-5 (copilot)', other]", "GPT-5 (copilot)"),
    ],
)
def test_the_model_is_kept_as_written(agent, line, model):
    assert agent(line).model == model


@pytest.mark.parametrize("key", ["maxTurns", "steps", "maxSteps", "max_steps"])
def test_each_programs_step_limit_is_read(agent, key):
    assert agent(f"name: a\n{key}: 12").max_steps == 12


def test_hooks_and_servers_are_reported_and_not_run(load, tmp_path):
    command = f"{{command: 'touch {tmp_path}/ran'}}"
    report = load(f"---\nname: a\nhooks: {command}\nmcp-servers: {{s: {command}}}\n---\nDo it.")
    assert ["hooks" in report.warnings[0], "MCP" in report.warnings[1]] == [True, True]
    assert not (tmp_path / "ran").exists()
