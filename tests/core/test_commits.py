import pytest

from teamrunner.core.commits import commit_message
from teamrunner.core.tasks import Attempt, TeamTask

LONG = "In the module that parses dates, make it so that a two-digit year is read as this century"


def changed(*paths, how="index 1..2"):
    return "".join(f"diff --git a/{path} b/{path}\n{how}\n" for path in paths)


def message_of(description, diff="", title=None):
    task = TeamTask("7", description, title=title, history=[Attempt(1, "w", diff=diff)])
    return commit_message(task, "run")


@pytest.mark.parametrize(
    ("description", "title", "diff", "subject"),
    [
        (LONG, "Read two-digit years\n as 20xx.", "", "Read two-digit years as 20xx"),
        ("Add paging to search.py. Keep the old URL.", None, "", "Add paging to search.py"),
        ("Use a cache, e.g. Redis", None, "", "Use a cache, e.g. Redis"),
        ("Do these:\n- one", None, changed("a.py"), "Update a.py"),
        (LONG, LONG, changed("src/a.py", "b c.py"), "Update src/a.py and b c.py"),
        (LONG, None, changed("a.py", how="new file mode 100644"), "Add a.py"),
        (
            LONG,
            None,
            changed(*(f"src/file{n}.py" for n in range(30))),
            "Update file0.py and 29 other files",
        ),
        ("Fix\x1b[2J it", None, "", "Fix [2J it"),
    ],
)
def test_the_subject_is_whole(description, title, diff, subject):
    assert message_of(description, diff, title).partition("\n\n")[0] == subject


def test_the_body_is_the_task_wrapped_with_its_code_as_it_is():
    code = "```\nx = " + "1 + " * 30 + "1\n```"
    assert message_of(f"- {LONG}\n{code}", title="Read years").split("\n\n") == [
        "Read years",
        "- In the module that parses dates, make it so that a two-digit year is\n"
        f"  read as this century\n{code}",
        "Task: 7\nRun: run",
    ]
    assert message_of("Add a test.") == "Add a test\n\nTask: 7\nRun: run"
    assert message_of("One sentence here. " * 900).split("\n\n")[1].endswith("here.")
