"""Which files judge the work, and how they were before the run. Everything here blocks.

Runners cannot be asked which files they would load, so this goes by their conventions for names.
A file that is taken for a test by mistake costs only a second run of the checks.
"""

import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from teamrunner.workspace.commands import Command
from teamrunner.workspace.git.changes import Edits, reverted
from teamrunner.workspace.git.command import Git
from teamrunner.workspace.git.swap import parents_of

_TEST = re.compile(
    r"""(^|/) (
        ( (unit|integration)?[-_]?tests? | specs? | e2e | cypress | test[-_]?data | androidtest
          | __(tests|mocks|snapshots|fixtures)__ | [^/]+[._-]tests ) / .*
      | (run[-_]?)?tests?([-_.][^/]*)? | expected[^/]*
      | [^/]*[-_.]tests?\.[^/]+ | [^/]*[-.](spec|cy)\.[^/]+ | [^/]*_spec\.(rb|lua|cr|sh)
      | [^/]*(?-i:Tests?|IT|Spec)\.(java|kt|scala|groovy|cs|php|swift)
      | [^/]*\.(t|bats|feature|robot|snap|ambr|golden|expected)
    )$""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_SET_UP = re.compile(
    r"""(^|/) (
        conftest\.py | \.?pytest\.(ini|toml) | tox\.(ini|toml) | noxfile\.py | setup\.cfg
      | pyproject\.toml | \.coveragerc | (site|user)customize(\.py|/.*) | entry_points\.txt
      | \.?ruff\.toml | \.?mypy\.ini | \.flake8 | \.?pylintrc | pyrightconfig\.json
      | package\.json | \.npmrc | \.yarnrc[^/]* | deno\.jsonc? | bunfig\.toml | biome\.jsonc?
      | (jest|vitest|vite|karma|playwright|cypress|babel|eslint|ava)\.(conf|setup|workspace)[^/]*
      | \.(mocha|nyc|c8|babel|eslint)rc[^/]* | \.eslintignore | setuptests\.\w+
      | tsconfig[^/]*\.json
      | (gnu)?makefile | [^/]*\.mk | \.?justfile | taskfile\.ya?ml | cmakelists\.txt | meson\.build
      | rakefile | \.rspec | \.rubocop\.yml | phpunit\.xml[^/]* | composer\.json | mix\.exs
      | cargo\.toml | \.cargo/config[^/]* | \.?clippy\.toml | nextest\.toml | \.golangci\.\w+
      | pom\.xml | (build|settings)\.gradle(\.kts)? | gradlew | mvnw | \.mvn/.* | [^/]*\.runsettings
      | \.gitignore | \.pre-commit-config\.yaml | \.?ci/.*
      | [^/]*(check|lint|verify|test)[^/]*\.(ba)?sh
      | (scripts?|tools|bin)/(check|lint|verify|ci)[^/]*
    )$""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
# `python -m pytest` imports these from the current folder first.
_SHADOW = re.compile(r"(_?pytest|pluggy|unittest|doctest|coverage|mypy|ruff)(\.py|/.*\.py)")
_JUDGING_NAME = re.compile(r"check|verif|valid|grade|test|lint|expect|golden|\bci\b", re.IGNORECASE)
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*|(ba|z|da)?sh|source|\.|node|tsx|ruby|perl|php|lua")
_WRAPPER = re.compile(
    r"\w+=.*|-.*|[\d.]+[smh]?|!|\{|if|then|else|do|env|exec|time|timeout|nice|xvfb-run|npx|run"
    r"|uv|poetry|pipenv|pdm|bundle|deno|bun",
    re.DOTALL,
)
_SETTINGS_OPTIONS = ("-c", "-f", "--config", "--config-file", "--rcfile")
_CONFIGURED = ("make", "pytest", "jest", "vitest", "mocha", "eslint", "ruff", "mypy", "tox", "awk")


@dataclass(frozen=True, slots=True)
class Named:
    """The paths in a check's command: all of them, and those that it runs or is set up by."""

    paths: frozenset[str] = frozenset()
    scripts: frozenset[str] = frozenset()

    def under(self, top: Path, prefix: str) -> "Named":
        """Return them as paths from the top of a checkout, whose folder `prefix` they start in."""
        paths, scripts = (
            frozenset(posixpath.relpath(top / prefix / path, top) for path in each)
            for each in (self.paths, self.scripts)
        )
        return Named(paths, scripts)


def named_by(commands: Iterable[tuple[Command, str]], orders: str) -> Named:
    """Read commands, each with its folder.

    In `python app.py` the script may be the work itself. It is taken for that if `orders`, the
    words of the plan, name it, and its name is not that of a check.
    """
    paths, scripts = set(), set()
    for command, cwd in commands:
        for word, runs in _words(command):
            if word.startswith("cd "):
                cwd = posixpath.join(cwd, word[3:])
                continue
            path = posixpath.normpath(posixpath.join(cwd, word.partition("::")[0]))
            paths.add(path)
            name = posixpath.basename(path)
            if (runs and name not in orders) or (_JUDGING_NAME.search(name) and runs is not None):
                scripts.add(path)
    return Named(frozenset(paths), frozenset(scripts))


def _words(command: Command) -> Iterator[tuple[str, bool | None]]:
    """Yield each word, and whether it is run: `None` if it is only a linter's or grep's subject."""
    for words in _simple_commands(command):
        while words and _WRAPPER.fullmatch(words[0]):
            words = words[1:]
        if not words:
            continue
        program, *rest = words
        name = posixpath.basename(program) or program
        operands = [word for word in rest if not word.startswith("-")]
        interprets = bool(_INTERPRETER.fullmatch(name))
        if name == "cd":
            yield f"cd {''.join(operands[:1])}", None
        elif interprets and name.endswith("sh") and any(re.fullmatch(r"-\w*c", w) for w in rest):
            for line in operands:
                yield from _words(line)
        else:
            yield program, True if "/" in program else None
            script = operands[0] if operands and interprets and "-m" not in rest else None
            compares = name in ("diff", "cmp") or any("pytest" in word for word in words)
            for before, word in zip(words, rest, strict=False):
                option, _, value = word.partition("=")
                if option in _SETTINGS_OPTIONS and value:
                    yield value, True
                elif word == script or (before in _SETTINGS_OPTIONS and name in _CONFIGURED):
                    yield word, True
                else:
                    yield word, False if compares else None


def _simple_commands(command: Command) -> Iterator[list[str]]:
    if not isinstance(command, str):
        yield list(command)
        return
    line = command.replace("\\\n", "").replace("\n", " ; ").replace("`", " ; ")
    lexer = shlex.shlex(line, posix=True, punctuation_chars="();|&")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        tokens = list(lexer)
    except ValueError:
        tokens = line.split()
    words: list[str] = []
    for token in (*tokens, ";"):
        if token.strip("();|&"):
            words.append(token)
        else:
            yield words
            words = []


def originals(git: Git, commit: str, steps: Sequence[Edits], named: Named) -> Edits:
    """Return the edits that take `steps` out of the commit's tests, and out of what runs them.

    There are none if the steps only added tests. Changes by anybody else stay.
    """

    def judges(path: str) -> bool:
        return bool(path in named.scripts or _TEST.search(path) or _SET_UP.search(path))

    touched = {path for step in steps for path in step if judges(path) or _SHADOW.fullmatch(path)}
    if not touched:
        return {}
    lines = (line.partition("\t") for line in git.paths("ls-tree", "-r", commit))
    now = {path: " ".join(entry.split()[::2]) for entry, _, path in lines}
    old = now | {
        path: reverted(path, now.get(path, ""), steps, lambda current, *_: current) or ""
        for path in touched
    }
    were = [path for path, entry in old.items() if entry]
    # A new file stays if a check names it or its new folder, or if there were no old tests to run.
    wanted = named.paths - {parent for path in were for parent in parents_of(path)}
    had_tests = any(map(_TEST.search, were))
    edits = {
        path: (now.get(path, ""), old[path])
        for path in sorted(touched)
        if old[path] != now.get(path, "")
        and (judges(path) if old[path] else had_tests)
        and (old[path] or wanted.isdisjoint([path, *parents_of(path)]))
    }
    return edits if without_new_tests(edits) else {}


def without_new_tests(originals: Edits) -> list[str]:
    """Return the paths that change the judge, as opposed to adding to it."""
    return [
        p for p, (_, old) in originals.items() if old or _SET_UP.search(p) or not _TEST.search(p)
    ]
