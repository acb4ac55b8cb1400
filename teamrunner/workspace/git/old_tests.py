"""The old tests: which files judge the work, and how they were before the run. This blocks.

Runners cannot be asked which files they would load, so this goes by their conventions for names.
"""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from teamrunner.workspace.git.changes import reverted
from teamrunner.workspace.git.command import Edits, Git
from teamrunner.workspace.git.swap import parents_of
from teamrunner.workspace.process import Command
from teamrunner.workspace.shell import commands_in

_TEST = re.compile(
    r"""(^|/) (
        ( (unit|integration)?[-_]?tests? | specs? | e2e | cypress | test[-_]?data | androidtest
          | __(tests|mocks|snapshots|fixtures)__ | [^/]+[._-]tests ) / .*
      | (run[-_]?)?tests?([-_.][^/]*)? | expected([-_]\w+)?\.(txt|out|json|csv|ya?ml|xml|html)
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
# A new test that is a program runs in the same process as the old ones, and can switch them off.
_PROGRAM = re.compile(r"\.(py|[cm]?[jt]sx?|rb|go|rs|java|kt|scala|cs|php|exs|swift|c|cc|cpp)$")
_RUST_TESTS = re.compile(r"^#\[cfg\(test\)\]\s*mod \w+ \{\r?$.*?^\}", re.MULTILINE | re.DOTALL)
_RULE = re.compile(r"^([^\s:=#][^:=\n]*):(?!=)([^\n]*)((?:\n\t[^\n]*)*)", re.MULTILINE)
_LAUNCHERS = {"make": "Makefile", **dict.fromkeys(("npm", "pnpm", "yarn"), "package.json")}
_JUDGING_NAME = re.compile(r"check|verif|valid|grade|test|lint|expect|golden|\bci\b", re.IGNORECASE)
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*|(ba|z|da)?sh|source|\.|node|tsx|ruby|perl|php|lua")
_WRAPPER = re.compile(
    r"\w+=.*|-.*|\$[({].*|[\d.]+[smh]?|!|\{|if|then|else|do|env|exec|time|timeout|nice|xvfb-run|npx|run"
    r"|uv|poetry|pipenv|pdm|bundle|deno|bun",
    re.DOTALL,
)
_SETTINGS_OPTIONS = ("-c", "-f", "--config", "--config-file", "--rcfile")
_CONFIGURED = ("make", "pytest", "jest", "vitest", "mocha", "eslint", "ruff", "mypy", "tox", "awk")


@dataclass(frozen=True, slots=True)
class Judge:
    """The checks' commands with their folders, the plan's words, and who may change tests."""

    commands: Sequence[tuple[Command, str]]
    orders: str
    lifted: Collection[str]


@dataclass(frozen=True, slots=True)
class Named:
    """The paths in a check's command: all of them, and those that it runs or is set up by."""

    paths: frozenset[str] = frozenset()
    scripts: frozenset[str] = frozenset()


def named_by(
    commands: Iterable[tuple[Command, str]], orders: str, read: Callable[[str], str]
) -> Named:
    """Go through commands, each with its folder, and the recipes that they start, by `read`.

    In `python app.py` the script may be the work itself. It is taken for that if `orders`, the
    words of the plan, name it, and its name is not that of a check.
    """
    paths, scripts, waiting = set(), set(), list(commands)
    for command, cwd in waiting:
        for words in commands_in(command) if isinstance(command, str) else [list(command)]:
            while words and _WRAPPER.fullmatch(words[0]):
                words = words[1:]
            program = posixpath.basename(words[0]) if words else ""
            operands = [word for word in words[1:] if not word.startswith("-")]
            lines: Iterable[str] = ()
            if program == "cd":
                cwd = posixpath.normpath(posixpath.join(cwd, *operands[:1]))
            elif program in _LAUNCHERS:
                file = posixpath.normpath(posixpath.join(cwd, _LAUNCHERS[program]))
                lines = (_recipes if program == "make" else _scripts)(read(file), operands)
            elif program.endswith("sh") and any(re.fullmatch(r"-\w*c", word) for word in words):
                lines = operands
            waiting += [(line, cwd) for line in lines if (line, cwd) not in waiting]
            for word, runs in _roles(words) if words and program != "cd" else ():
                path = posixpath.normpath(posixpath.join(cwd, word.partition("::")[0]))
                name = posixpath.basename(path)
                paths.add(re.sub(r"/[^/]*[*?].*", "", path))
                if (runs and name not in orders) or (
                    runs is not None and _JUDGING_NAME.search(name)
                ):
                    scripts.add(path)
    return Named(frozenset(paths), frozenset(scripts))


def _roles(words: list[str]) -> Iterator[tuple[str, bool | None]]:
    """Yield each word, and whether it is run: `None` if it is only a linter's or grep's subject."""
    program, *rest = words
    name = posixpath.basename(program) or program
    yield program, True if "/" in program else None
    interprets = _INTERPRETER.fullmatch(name) and "-m" not in rest
    script = next((word for word in rest if interprets and not word.startswith("-")), None)
    compares = name in ("diff", "cmp") or any("pytest" in word for word in words)
    for before, word in zip(words, rest, strict=False):
        option, _, value = word.partition("=")
        if option in _SETTINGS_OPTIONS and value:
            yield value, True
        elif word == script or (before in _SETTINGS_OPTIONS and name in _CONFIGURED):
            yield word, True
        else:
            yield word, False if compares else None


def _recipes(makefile: str, targets: list[str]) -> Iterator[str]:
    rules = [rule for rule in _RULE.findall(makefile) if not rule[0].startswith(".")]
    for names, needs, recipe in rules if targets else rules[:1]:
        if not targets or not set(targets).isdisjoint(names.split()):
            yield from (
                line.strip().lstrip("@-+") for line in recipe.replace("\\\n", "").split("\n")
            )
            yield from (f"make {need}" for need in needs.split())


def _scripts(package: str, names: list[str]) -> Iterator[str]:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        for name, line in json.loads(package)["scripts"].items():
            if name.removeprefix("pre").removeprefix("post") in names:
                yield str(line)


def originals(git: Git, commit: str, steps: Sequence[Edits], named: Named) -> Edits:
    """Return the edits that take `steps` out of the commit's tests, and out of what runs them.

    Changes by anybody else stay.
    """

    def judges(path: str) -> bool:
        return bool(path in named.scripts or _TEST.search(path) or _SET_UP.search(path))

    changed = {path for step in steps for path in step}
    touched = {path for path in changed if judges(path) or _SHADOW.fullmatch(path)}
    rust = {path for path in changed - touched if path.endswith(".rs")}
    if not (touched or rust):
        return {}
    lines = (line.partition("\t") for line in git.paths("ls-tree", "-r", commit))
    now = {path: " ".join(entry.split()[::2]) for entry, _, path in lines}
    old = now | {
        path: reverted(path, now.get(path, ""), steps, lambda current, *_: current) or ""
        for path in touched | rust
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
    for path in sorted(rust & now.keys()):
        if old[path] and (entry := _with_old_module(git, now[path], old[path])) != now[path]:
            edits[path] = (now[path], entry)
    return edits if without_new_tests(edits) or any(map(_PROGRAM.search, edits)) else {}


def _with_old_module(git: Git, now: str, old: str) -> str:
    """Rust keeps unit tests in a module of the file that they test."""
    text, old_text = (git("cat-file", "blob", entry[7:]) for entry in (now, old))
    module, found = _RUST_TESTS.search(old_text), _RUST_TESTS.search(text)
    if not module or (found and found[0] == module[0]):
        return now
    text = text.replace(found[0], module[0]) if found else f"{text}\n{module[0]}"
    return now[:7] + git("hash-object", "-w", "--stdin", stdin=text + "\n")


def without_new_tests(originals: Edits) -> list[str]:
    """Return the paths that change the judge, as opposed to adding to it."""
    return [
        p for p, (_, old) in originals.items() if old or _SET_UP.search(p) or not _TEST.search(p)
    ]


def is_all_test(path: str) -> bool:
    """Say whether a file that `originals` names holds none of the work, and so can be put back."""
    return not path.endswith(".rs") or bool(_TEST.search(path))
