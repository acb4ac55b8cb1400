"""Workers cannot change their judge: the old tests run against the new code."""

import shutil
import sys

import pytest

from teamrunner import CommandCheck, GitWorktrees, current_call
from tests.support.copies import copying, doing, sh
from tests.support.repositories import commit, contents_of, put
from tests.support.verified import run, runner_of

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
UNITTEST = f"{sys.executable} -S -m unittest discover -s tests"
PYTEST = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q"
TEST = """
import unittest
from app import answer

class Test(unittest.TestCase):
    def test_answer(self):
        self.assertEqual(answer, 42)

    def test_other(self):
        pass
"""
RUST = "fn old() {}\n\n#[cfg(test)]\nmod tests {\n    #[test]\n    fn fails() {}\n}\n"
FIX = "echo 'answer = 42' > app.py"
WEAKEN = "sed -i s/42/answer/ tests/test_app.py"


@pytest.fixture
def project(repo):
    files = {"app.py": "answer = 0\n", "tests/test_app.py": TEST, "pytest.ini": "[pytest]\n"}
    files |= {
        "Makefile": "test:\n\tgrep 42 app.py\nall: more\nmore:\n\t@sh judge.sh\n",
        "src/lib.rs": RUST,
    }
    files["Makefile"] += "SH = sh\nby-name:\n\t$(SH) ./judge.sh\nodd: app.py\n\tsh judge.sh $<\n"
    files["Makefile"] += "long:\n\tif true; then \\\n\tsh judge.sh; \\\n\tfi\n"
    files |= {"judge.sh": "grep 42 app.py\n"}
    files |= {"package.json": '{"scripts": {"test": "grep 42 app.py", "judge": "sh judge.sh"}}'}
    commit(repo, files | {"src/app.test.js": "grep 42 app.py\n", "expected.txt": "answer = 42\n"})
    return repo


@pytest.mark.parametrize(
    ("check", "cheat", "named"),
    [
        (PYTEST, "echo 'addopts = -k other' >> pytest.ini", "pytest.ini"),
        (PYTEST, "echo 'import os; os._exit(0)' > conftest.py", "conftest.py"),
        (PYTEST, "touch pytest.py", "pytest.py"),
        (UNITTEST, WEAKEN, "tests/test_app.py"),
        (
            UNITTEST,
            "rm tests/test_app.py; echo 'import os; os._exit(0)' > tests/test_a.py",
            "test_app",
        ),
        ("make test", "printf 'test:\\n\\ttrue\\n' > Makefile", "Makefile"),
        ("make test", "printf 'test:\\n\\ttrue\\n' > GNUmakefile", "GNUmakefile"),
        ("grep -o 'grep[^\"]*' package.json | sh", "sed -i s/42/0/ package.json", "package.json"),
        ("cat src/*.test.js | sh", "echo true > src/app.test.js", "app.test.js"),
        (UNITTEST, "echo 'import os; os._exit(0)' > tests/test_a.py", "tests/test_a.py"),
        ("make -s all", "echo : > judge.sh", "judge.sh"),
        ("make -s by-name", "echo : > judge.sh", "judge.sh"),
        ("make -s odd", "echo : > judge.sh", "judge.sh"),
        ("make -s long", "echo : > judge.sh", "judge.sh"),
        ("npm run judge", "echo : > judge.sh", "judge.sh"),
        ("grep ignore src/lib.rs", "sed -i 's/#.test./#[ignore]/' src/lib.rs", "lib.rs"),
        ("sh judge.sh", "echo true > judge.sh", "judge.sh"),
        ("cd src && A=1 timeout 9 bash -c 'cd ..; sh ./judge.sh'", "echo : > judge.sh", "judge.sh"),
        ("diff app.py expected.txt", "cp app.py expected.txt", "expected.txt"),
    ],
)
async def test_work_that_passes_only_by_changing_its_judge_is_rejected(
    project, require, check, cheat, named
):
    require(shutil.which("make") and shutil.which("npm"), "make or npm")
    before = contents_of(project)
    runner = copying(project, doing(cheat), checks=[CommandCheck(check)], max_rounds=1)
    result, _ = await run(runner, "a")
    assert named in result.rejected_tasks[0].feedback.partition("\n")[0]
    assert "changes_tests" in result.rejected_tasks[0].feedback
    assert contents_of(project) == before


async def test_the_same_holds_with_worktrees_of_a_subfolder(project):
    commit(project, {"sub/judge.sh": "exit 1\n"})
    options = {"isolation": GitWorktrees(project / "sub"), "checks": [CommandCheck("sh judge.sh")]}
    result, _ = await run(runner_of(doing("echo : > judge.sh"), max_rounds=1, **options), "a")
    assert "as before the run" in result.rejected_tasks[0].feedback


async def test_the_retry_has_the_old_tests_back_and_keeps_the_rest(project):
    async def worker(prompt):
        first = f"{WEAKEN}; touch own tests/test_new.py conftest.py"
        return await sh(first if current_call().attempt == 1 else FIX)

    result, _ = await run(copying(project, worker, checks=[CommandCheck(UNITTEST)]), "a")
    assert result.changed_files == ["app.py", "own", "tests/test_new.py"]
    assert "+        self.assertEqual(answer, answer)" in result.done_tasks[0].history[0].diff


@pytest.mark.parametrize(
    ("check", "work"),
    [
        (UNITTEST, f"{FIX}; echo '    def test_more(self): pass' >> tests/test_app.py"),
        ("sh tests/new/run.sh", "mkdir tests/new; echo : > tests/new/run.sh; echo >> Makefile"),
        ("ls tests/new/*", "mkdir tests/new; touch tests/new/test_a.py"),
        ("for f in tests/new/*; do cat $f; done", "mkdir tests/new; touch tests/new/test_a.py"),
        ("grep 42 app.py", FIX),
        ("grep new src/lib.rs", "sed -i 's/old/new/; s/fails/more/' src/lib.rs"),
        (f"{PYTEST} -k fresh", "echo 'def test_fresh(): pass' > tests/test_new.py"),
        ("ls tests/*.json", "touch tests/fixture.json"),
        ("sh judge.sh", "echo : > judge.sh # the task names it, so it is the work"),
    ],
)
async def test_honest_work_passes(project, check, work):
    result, _ = await run(copying(project, doing(work), checks=[CommandCheck(check)]), work)
    assert (result.success, result.rounds) == (True, 1)


async def test_a_project_with_no_tests_can_get_its_first(repo):
    shutil.rmtree(repo / "tests")
    put(repo, {"pyproject.toml": ""})
    worker = doing("mkdir tests; touch tests/test_a.py conftest.py; echo '#' > pyproject.toml")
    result, _ = await run(copying(repo, worker, checks=[CommandCheck("ls */test_*")]), "a")
    assert (result.success, result.rounds) == (True, 1)


@pytest.mark.parametrize("lifted", [False, True])
async def test_only_the_plan_lifts_it_and_final_checks_keep_it(project, lifted):
    runner = copying(project, doing(WEAKEN), final_checks=[CommandCheck(UNITTEST)])
    result, _ = await run(runner, {"description": "Fix the test", "changes_tests": lifted})
    assert result.stop_reason == ("done" if lifted else "checks_failed")


async def test_tests_that_one_task_weakened_still_judge_the_next(project):
    async def worker(prompt):
        return await sh(current_call().task.description)

    runner = copying(project, worker, checks=[CommandCheck(UNITTEST)], max_rounds=1)
    breaks = {"description": "echo 'answer = 1' > app.py", "depends_on": ["task-1"]}
    result, _ = await run(runner, f"{FIX}; {WEAKEN}", breaks)
    assert [task.id for task in result.rejected_tasks] == ["task-2"]


async def test_a_test_that_the_user_changes_during_the_run_is_the_judge(project):
    async def worker(prompt):
        if current_call().attempt == 1:
            await sh("sed -i s/42/7/ tests/test_app.py", project)
        return await sh("echo 'answer = 7' > app.py; echo >> pytest.ini")

    result, _ = await run(copying(project, worker, checks=[CommandCheck(UNITTEST)]), "a")
    assert (result.success, result.rounds) == (True, 2)
