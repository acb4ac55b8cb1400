import pytest

from teamrunner.agents.files.bounded_yaml import parse_yaml
from teamrunner.core.errors import TeamConfigError

BOMB = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
CHAIN = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70))


def test_scalars_stay_as_typed():
    assert parse_yaml("[no, 1.10, 007, 2024-13-45, 'null', null]") == [
        *("no", "1.10", "007", "2024-13-45", "null"),
        None,
    ]


def test_a_merge_fills_in_only_what_is_missing():
    document = parse_yaml("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}")
    assert document["c"] == {"x": "3", "y": "1", "z": "2"}


def test_empty_documents_around_the_one_are_ignored():
    assert parse_yaml("---\na: b\n---\n") == {"a": "b"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n  b: 1\n  b: 2", 'line 3: "b" is given twice'),
        ("a: 1\n---\nb: 2", "line 3: a second document"),
        ("a: 1\nb: c: d", "line 2: not valid YAML"),
        ("a:\xa01\nb: 2", "not a no-break one"),
        ("a: !!python/name:os.getcwd", "starts with !"),
        ("a: &a [*a]", "starts with \\*"),
        ("[a]: b", "a key must be text"),
        ("<<: text", "takes a map"),
        ('protect: [a,\xa0"*.lock"]', "a no-break space is before"),
        ("```yaml\na: 1\n```", "take out the ``` lines"),
        ("\x1b[32ma\x1b[0m: 1", "colour codes"),
        ("a: \0", "not valid YAML"),
        ("[" * 65 + "]" * 65, "nested over 64"),
        ("[" * 100_000, "nest"),
        (CHAIN, "nested over 64"),
        (BOMB, "over 50,000 values"),
        (f"- &a {'x' * 100_000}\n" + "- *a\n" * 50, "4,000,000 characters"),
    ],
    ids=lambda value: value[:20].encode().hex(),
)
def test_doubtful_or_oversized_yaml_is_refused(text, message):
    with pytest.raises(TeamConfigError, match=message):
        parse_yaml(text)
