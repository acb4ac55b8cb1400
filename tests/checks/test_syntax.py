"""Which changed files count as broken."""

import pytest

from teamrunner.checks.syntax import syntax_errors


def errors(path, new, old=None, orders=""):
    old, new = (each.encode() if isinstance(each, str) else each for each in (old, new))
    return syntax_errors([(path, old, new)], orders)


@pytest.mark.parametrize("old", [None, "good"])
@pytest.mark.parametrize(
    ("path", "good", "broken", "said"),
    [
        ("errors.py", "x = 1", "x = 1\ndef f(:\n", "line 2: not valid Python: invalid syntax"),
        ("tests/test_invalid_input.py", "", "\nprint(f'{x}'\n", "line 2: not valid Python: '('"),
        ("a.py", "", "if x:\npass", "line 2: not valid Python: expected an indented block"),
        ("a.JSON", "{}", '{"a": "//",\n}', "not valid JSON: "),
        ("package.json", "{}", "{\n// no\n}", "line 2: not valid JSON: Expecting property name"),
        ("tsconfig.json", "{} // a", '/* a\n*/ {"a" 1}', "line 2: not valid JSON: Expecting ':'"),
        ("ci.yml", "a: ${{ b }}", "a: ${{ b }}\nc: d: e", "line 2: not valid YAML: mapping values"),
        ("a.toml", "a = 1", "a = 1\na = 2\n", "line 2: not valid TOML: Cannot overwrite"),
    ],
)
def test_a_broken_file_is_named_with_its_line_and_error(path, good, broken, said, old):
    orders = "Handle invalid JSON, and fix the syntax error."
    [error] = errors(path, broken, old and good, orders)
    assert error.startswith(f'"{path}", line ')
    assert said in error
    assert errors(path, broken, old=broken + " ") == errors(path, good, old=broken) == []


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("a.py", "\ufeffx = '\\d'\r\n"),
        ("a.py", "# coding: latin-1\nx = 'é'".encode("latin-1")),
        ("a.py", "def first[T](x: T): ...\n"),
        ("a.py", "type Pair = tuple[int, int]\n"),
        ("a.py", 'x = f"{a["b"]}"\n'),
        ("a.py", "x = f'{\"\\n\".join(a)}'\n"),
        ("a.py", 'x = f"{\n1}"\n'),
        ("a.py", "x = t'{a}'\n"),
        ("a.py", "try: pass\nexcept A, B: pass\n"),
        ("a.py", "x = " + "(" * 500 + ")" * 500),
        ("a.py", "x = " + "-" * 100_000 + "1"),
        ("{{name}}/a.py", "import {{ name }}."),
        ("a.py", "{% if x %}\nimport a\n{% endif %}"),
        ("a.json", "\ufeff{}"),
        ("a.json", "{}".encode("utf-16")),
        ("a.json", "[" * 100_000 + "]" * 100_000),
        ("a.json", "1" * 10_000),
        ("a.json", '{"port": {{ port }}}'),
        ("a.json", '{"port": ${PORT}}'),
        (".vscode/settings.json", '{"a": "x,]", // b\n}'),
        ("a.yaml", "a: !Ref b\n---\n- !!python/name:os.system\n- *elsewhere"),
        ("a.yaml", "a:\tb"),
        ("a.yaml", "a: é".encode("utf-16")),
        ("a.yaml", "[" * 100_000),
        ("chart/a.yaml", "{{- if .on }}\na: b\n{{- end }}"),
        ("a.toml", "\ufeffa = 1"),
        ("Cargo.toml", "a = {\n b = 1,\n}"),
        ("a.toml", "a." * 100_000 + "a = 1"),
        ("tests/fixtures/a.py", "def ("),
        ("invalid_config.yaml", "a: b: c"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_good_work_passes_whether_the_file_is_new_or_not(path, text):
    assert errors(path, text) == errors(path, text, old="{}" * path.endswith("json")) == []


@pytest.mark.parametrize(
    ("path", "text", "old"),
    [
        ("a.json", "{} // note", "{}"),
        ("a.json", "{}\n{}\n", "{}"),
        ("a.json", "", "{}"),
        ("tests/a.json", "{", "{}"),
        ("a.py", "print 'a'", ""),
    ],
)
def test_a_new_file_may_be_what_an_old_one_may_not_become(path, text, old):
    assert errors(path, text) == []
    assert errors(path, text, old)


def test_a_file_that_had_comments_is_held_to_json_with_comments():
    assert errors("a.json", '{"a": 1,} // b', old="{} // a") == []
    assert errors("a.json", '{"a" 1} // b', old="{} // a")


def test_a_broken_file_that_was_asked_for_passes():
    assert errors("a.json", "{", orders="Add a sample of malformed JSON.") == []
