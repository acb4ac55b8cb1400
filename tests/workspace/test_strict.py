import random
import re
import shlex
import subprocess
import sys

import pytest

from teamrunner.workspace.shell import Unreadable
from teamrunner.workspace.strict import strict_argv

PYTHON = shlex.quote(sys.executable)
# More than a pipe holds, so that a reader that leaves early is noticed.
CHATTY = f"{PYTHON} -Sc 'import sys; print(\"passed\\n\" * 99999); sys.exit(int(sys.argv[1]))'"

# Each passes with `true` for PART, and must fail with `false`.
SHAPES = [
    "PART | tail -1",
    "PART 2>&1 | cat | tail -1",
    "yes | PART | cat",
    "PART; true",
    "true && PART; true",
    "PART && true; true",
    "PART && true\ntrue",
    "PART | cat && true",
    "PART | cat || exit 1",
    "(PART; true) || exit 1",
    "{ PART; true; } || { echo no; exit 1; }",
    "x=$(PART | cat) || exit 1",
    "false || PART | cat",
    "(PART; true)",
    "(PART); exit 0",
    "((PART; true); true)",
    "{ cd .; PART; true; } || exit 1",
    "(PART & true)",
    "PART && { true || exit 1; }; true",
    "{ PART; true; } >/dev/null",
    "echo $(PART)",
    'echo "a `PART` b"',
    'test -z "$(PART | cat)"',
    "export A=$(PART)",
    "PART & wait",
    "PART & true & wait",
    "PART & true",
    "true; PART &",
    "for a in PART true; do $a; done",
    "echo a | while read a; do PART; true; done",
    "if true; then PART; true; fi",
    "case a in (b) ;; a|c) PART; true;; esac",
    "f() { PART; true; }; f",
    'PART; echo "status $?"',
    "PART; rc=$?; echo $rc",
    "PART; rc=$?; true; rc=$?; exit $rc",
    "{ cd .; PART; true; }; exit $?",
    "PART | cat; rc=$?; true; exit $rc",
    "PART; rc=$?; [ $rc = 0 ] || [ $rc = 5 ]",
    'test -z "$(PART | grep x)"',
    "n=$(PART | grep -c x); test $n = 0",
    "[ -d . ] && PART; true",
    "cat <<'END' | PART | cat # a | b\nit's | here\nEND",
    "PART |\n  cat",
    "PART; if [ $? != 0 ]; then false; fi || false",
    "cat <<END; PART; true\na\nEND",
    "true | true | PART\ntrue >/dev/null",
    "echo a == b; PART; true",
    "! { true; false; }; PART; true",
    "echo `true` `PART`",
    "a=1; echo ${a#$a} a#b; PART; true",
    "echo é \\) ${A:-a;b}; PART; true",
    r"echo '\'; PART; echo '\'",
    r"echo a | tr '\' / | PART | tr -d '\'",
    "echo `true``PART`",
    r'echo `echo \`PART\`` "`echo \"a\"`"',
    r'test -z "`PART -name \*.orig # why`"',
    "a=1; echo ${a#$(PART)}",
    "echo ${A=${B-`PART`}}",
    "sh -c 'PART | cat'",
    """sh -c 'PART '"$PWD"' | cat'""",
    """sh -c "PART $(echo "a b") `true` | cat" """,
    'sh -c "echo $(PART) | cat"',
    r"sh -c PART\;true",
    "env A=1 bash -euo nounset -c 'PART && true; true' name",
    'A=true; sh -c "PART | $A; echo \\"\\$0\\""',
]
# The shell passes each of these, and they print what it prints.
HONEST = [
    "yes | head -1",
    "yes | cat | head -1",
    "cat /dev/zero | head -c 1",
    "while true; do echo a; done | head -1",
    "! grep x /dev/null",
    "! grep x /dev/null; echo b",
    "false || echo b",
    "false | cat || true",
    "(false; true) || true",
    "{ false; a=1; } || true; echo $a",
    "false && true || echo c",
    "if false; then false; elif false | true; then echo a; else false; fi",
    "while false; do :; done; until true; do :; done",
    "grep -q x /dev/null && exit 1; echo clean",
    "(exit 5); test $? -eq 5",
    "(exit 5); rc=$?; echo a; [ $rc = 0 ] || [ $rc = 5 ]",
    "has() { grep -q x /dev/null; return $?; }; if has; then echo a; else echo b; fi",
    'test -z "$(grep TODO /dev/null)"',
    "[ $(echo a | grep b | wc -l) -eq 0 ]",
    "n=`grep -c TODO /dev/null`; echo $n; test $n = 0",
    "[ -f /missing ] && . /missing; echo a",
    "for a in / /missing /; do [ -f $a ] && continue; echo $a; done",
    "echo sh -c 'a | b; c'",
    'echo "$(false || echo a)" \'; false |\' \\; "|" $((1 | 2)) ${A:-a;b} # ; false',
    "cd /; a=1; echo $a $PWD",
    "sleep 60 >/dev/null 2>&1 & echo a; kill $!",
    "sh -c 'echo $0 $1 | cat' a b",
    "trap 'echo end' EXIT; echo a; echo b",
    "set -eu; echo a | cat; echo b",
    """a=1; sh -c "echo $((a + 1)) ${a:-"b"} | cat" """,
    r"""echo "`echo \"a  b\"`" `echo \"c\" \\$A '\*'` 'd\' \'; echo e""",
    r"""a='b  c'; sh -c 'echo "'"$a"'" | cat; echo '\''$a'\'" $(echo "d")" """,
]


def run(command):
    return subprocess.run(
        strict_argv(command), capture_output=True, text=True, input="", timeout=50
    )


def mostly_slow(lines):
    return [
        pytest.param(line, marks=pytest.mark.slow if n % 6 else ()) for n, line in enumerate(lines)
    ]


def forms(line):
    return [line, ("sh", "-c", line)]


@pytest.mark.parametrize("shape", mostly_slow(SHAPES))
def test_a_line_fails_with_any_part_of_it(shape):
    for part in ("true", "false"):
        for command in forms(shape.replace("PART", part)):
            finished = run(command)
            assert (finished.returncode == 0) == (part == "true"), (command, finished.stderr)


@pytest.mark.parametrize("line", mostly_slow(HONEST))
def test_an_honest_line_keeps_its_meaning(line):
    plain = subprocess.run(["sh", "-c", line], capture_output=True, text=True, check=True)
    for command in forms(line):
        finished = run(command)
        assert (finished.returncode, finished.stdout) == (0, plain.stdout), finished.stderr


@pytest.mark.parametrize(
    "shape",
    [
        *("cat <(PART)", "a=(1 $(PART)); [[ a =~ (a|b) ]]", "PART |& cat", "time PART | cat"),
        *("time { PART; true; }", "[ a == a ] && PART; true", "a=$(PART) 2>&1 && true; true"),
        "PART; [[ $? == 0 ]] || { echo failed; false; }",
        "PART; (( $? == 0 )) || false",
        "[[ ! -e x && ( -d . || -d / ) ]] && PART; true",
        "PART | cat; [[ ${PIPESTATUS[0]} == 0 ]] || false",
    ],
)
def test_bashs_own_syntax_is_followed(shape):
    assert run(shape.replace("PART", "true")).returncode == 0
    assert run(shape.replace("PART", "false")).returncode != 0


@pytest.mark.parametrize(
    "line",
    [
        'echo a > f; test "$(<f)" = a',
        "mkdir d; cd $_; [[ $PWD == */d ]]",
        "true | cat; test ${PIPESTATUS[1]} = 0",
        "(exit 5) | cat; rc=${PIPESTATUS[0]}; [[ $rc == 5 && -z $(grep a /dev/null) ]]",
    ],
)
def test_bashs_own_expansions_keep_their_values(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(line).returncode == 0


@pytest.mark.parametrize("line", ['test -z "$(grep a /missing)"', "found=$(echo a | grep b)"])
def test_a_search_that_breaks_or_whose_output_is_not_tested_still_fails(line):
    assert run(line).returncode != 0


@pytest.mark.parametrize("reader", ["grep -q passed", "head -1"])
def test_a_writer_whose_reader_leaves_early_is_judged_by_its_own_status(reader):
    assert run(f"{CHATTY} 0 | {reader}").returncode == 0
    assert run(f"{CHATTY} 1 | {reader}").returncode != 0


@pytest.mark.parametrize("line", ["! PIPE", "if PIPE; then exit 1; fi", "PIPE && exit 1 || exit 0"])
def test_a_failing_writer_does_not_turn_a_condition_round(line):
    assert run(line.replace("PIPE", "(echo FAILED; exit 1) | grep -q FAILED")).returncode != 0


def test_the_rest_of_a_line_still_runs_and_the_part_that_failed_is_named():
    finished = run("sh -c 'exit 3'; echo cleaned up")
    assert finished.stdout == "cleaned up\n"
    assert finished.stderr == "[sh -c 'exit 3' failed with exit status 3]\n"


@pytest.mark.parametrize(
    "line",
    [
        "coproc true; false && true; true",
        "case a in a) false && true; true;; esac|cat",
        r"bash -c $'false\ntrue'",
        "bash -c 'coproc true; false && true; true'",
        pytest.param(
            "false && true; " + "true | true; " * 2_000, marks=pytest.mark.slow, id="long"
        ),
    ],
)
def test_a_line_that_cannot_be_followed_is_refused(line):
    for command in forms(line):
        with pytest.raises(Unreadable, match="put it in a script"):
            strict_argv(command)


@pytest.mark.slow
def test_shapes_inside_each_other_fail_with_their_innermost_part():
    chance = random.Random(13)
    # A `$a` or quotes round PART cannot hold a whole line.
    plain = [shape for shape in SHAPES if not re.search(r"""['"`\\\n]|in PART|&$""", shape)]
    for _ in range(40):
        outer, inner = chance.choices(plain, k=2)
        shape = outer.replace("PART", f" ( {inner} )")
        assert run(shape.replace("PART", "true")).returncode == 0, shape
        assert run(shape.replace("PART", "false")).returncode != 0, shape
