"""`split` is held to what a real bash does with the same line."""

import os
import random
import re
import shutil
import subprocess

import pytest

from teamrunner.workspace.shell import MAX_COMMAND_CHARS, MAX_PARTS, UNKNOWN, Unreadable, split


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("git   'status'  \"-s\"", ["git status -s"]),
        ("a && b || c; d | e |& f & g\nh", list("abcdefgh")),
        ("a 'x && y' \"p; q\" m\\;n", ["a x && y p; q m;n"]),
        ('a "$(b)" `c` <(d)', ["b", "c", "d", "a ? ? ?"]),
        ('a "in $HOME and $PWD"', ["a in ? and ?"]),
        ('a "$X $Y"', ["a ? ?"]),
        ('a "$X $(b)"', ["b", "a ? ?"]),
        ("(a; { b; })", ["a", "b"]),
        ("a # && b", ["a"]),
        ("a \\\n  -v", ["a -v"]),
        ("CI=1 a", ["CI=1 a"]),
        ("X=$(a)", ["a", "X=?"]),
        ("a 2>&1 >/dev/null", ["a"]),
        ("a > out/../x <in", ["a", "> x", "< in"]),
        ("a *.py src/?", ["a ?.py src/?"]),
        ("a HEAD~1", ["a HEAD~1"]),
        ("a -k 'é' 日本", ["a -k é 日本"]),
        ('grep -E "^x\\.py$" f', ["grep -E ^x\\.py$ f"]),
        ("find . -exec a {} \\;", ["find . -exec a {} ;"]),
        ("if a; then b; else c; fi", ["a", "b", "c"]),
        ("for f in x $(a); do b $f; done", ["f=?", "a", "b ?"]),
        ("[ -f x ] && export A=1", ["[ -f x ]", "export A=1"]),
        ("a <<'EOF'\n$(b)\nEOF\nc", ["a", "c"]),
        ("a <<'EOF' > f\ntext\nEOF", ["a", "> f"]),
        ("a > f <<EOF\ntext\nEOF\n", ["a", "> f"]),
        ("a <<< $(b)", ["b", "a"]),
        ("", []),
    ],
)
def test_a_line_is_split_into_all_that_it_does(line, parts):
    assert [part.plain.replace(UNKNOWN, "?") for part in split(line)] == parts


@pytest.mark.parametrize(
    "line",
    [
        "a 'open",
        "a $((x))",
        "((x))",
        "a ${x:-$(b)}",
        "a ${x@P}",
        "a $'\\x62'",
        "a `b \\`c\\``",
        "a() { b; }",
        "[[ -v x[y] ]]",
        "a <<EOF\n`b`\nEOF",
        "r\\\nm x",
        "git >log push",
        "a\rb",
        "a\0",
        "a\n\\ \n",
        pytest.param("a|" * 49_000, id="pipes"),
        "a <<<{ }",
        'a "${x:-$(b)}"',
        'a "$((x))"',
        "a;!'b'",
        "a\\\n 2>&1",
        "a {PATH}>/dev/null",
        "'git status' x",
        pytest.param("$(" * 200 + "a" + ")" * 200, id="deep"),
        pytest.param("a;" * (MAX_PARTS + 1), id="many"),
        pytest.param("a" * (MAX_COMMAND_CHARS + 1), id="long"),
    ],
)
def test_what_is_not_certain_is_unreadable(line):
    with pytest.raises(Unreadable):
        split(line)


# No program can be found, so bash runs nothing and records each command in a file of its own.
RECORDER = """
PATH=$LOG
command_not_found_handle() { printf '%s' "$*" > "$LOG/$BASHPID"; }
eval -- "$1"
wait
"""
PIECES = [
    *["aa", "bb", " cc", " dd ", "aa ", " ", " ", "\t", "\n", ";", " && ", "|", "&", "é", "1"],
    *["'", '"', "\\", "\\\n", "`", "$", "#", " #", "(", ")", "{", "}", "[", "]", "!", ",", "-"],
    *["$(bb)", "`cc`", "$(", "$X", "${X}", "X=", "=", '"aa"', "'bb'", "*", "\\ ", "\u00a0", "~"],
    *[">", "<", " >ff", " 2>&1", ">&", "<<<", " <<E\n", " <<'E'\n", "\nE\n", "\nE", "{ ", "; }"],
]


def unexplained(bash, line, parts, folder):
    """Return what bash ran or wrote that is not among the parts."""
    log, work = folder / "log", folder / "work"
    log.mkdir(parents=True)
    work.mkdir()
    subprocess.run(
        [bash, "--norc", "-c", RECORDER, "bash", line],
        env={"LOG": str(log), "HOME": str(work), "LC_ALL": "C.UTF-8"},
        cwd=work,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=20,
    )
    spellings = [each for part in parts for each in part.may_run]
    known = [" ?.* ?".join(re.escape(x.strip(" ")) for x in s.split(UNKNOWN)) for s in spellings]
    ran = [each.read_text().strip(" ") for each in log.iterdir()]
    missed = [x for x in ran if not any(re.fullmatch(k, x, re.DOTALL) for k in known)]
    writes = any(re.match(r"[\d&]?[<>]", part.plain) for part in parts)
    return missed + ([] if writes else os.listdir(work))


def readable_lines(seed):
    rng = random.Random(seed)
    while True:
        line = rng.choice(["aa ", "aa", ""]) + "".join(rng.choices(PIECES, k=rng.randint(1, 8)))
        try:
            yield line, split(line)
        except Unreadable:
            continue


@pytest.mark.slow
def test_bash_does_nothing_that_the_parts_leave_out(require, tmp_path):
    bash = shutil.which("bash")
    require(bash, "bash")
    assert unexplained(bash, "aa; bb >ff", split("aa"), tmp_path / "control") == ["bb", "ff"]
    for n, (line, parts) in zip(range(300), readable_lines(1), strict=False):
        assert unexplained(bash, line, parts, tmp_path / str(n)) == [], line
