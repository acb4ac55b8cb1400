import os

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamrunner.core.tool_schema import BUILT_IN
from teamrunner.tools.builtin import access, files, workspace_tools
from teamrunner.tools.builtin.access import Workspace
from teamrunner.tools.tool import ToolError

pytestmark = pytest.mark.anyio

CALLS = [
    ("read", {}),
    ("write", {"content": "new"}),
    ("edit", {"old_string": "old", "new_string": "new"}),
]


def test_the_tools_are_those_named(root):
    assert tuple(tool.name for tool in workspace_tools(Workspace(root), None)) == BUILT_IN


async def test_read_numbers_a_range_and_says_how_to_resume(call, put):
    put("a.py", "a\nb\x0c\nc\nd\n")
    assert await call("read", path="a.py", offset=None) == "1\ta\n2\tb\x0c\n3\tc\n4\td"
    assert await call("read", path="a.py", offset="3", limit=1.0) == (
        "3\tc\n[lines 3-3 of 4; read on with offset=4]"
    )
    with pytest.raises(ToolError, match=r"offset 5 is past the end .* at line 4"):
        await call("read", path="a.py", offset=5)


async def test_read_bounds_long_files_and_lines(call, put):
    put("a.js", ("x" * 5_000 + "\n") * 100)
    shown = await call("read", path="a.js")
    assert "[... 3,000 more characters; see them with bash]" in shown
    assert shown.endswith("[lines 1-11 of 100; read on with offset=12]")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, 'missing "path"'),
        ({"path": ["a"]}, '"path" must be a string'),
        ({"path": "a", "limit": -1}, '"limit" must be a whole number'),
        ({"path": "a", "ofset": 1}, 'did you mean "offset"'),
        ({"path": "a\0"}, "not a valid path"),
        ({"path": "\udc80"}, "not a valid path"),
        ({"path": "a/" * 600}, "the limit is 1,024"),
        ({"path": "a" * 300}, "too long"),
        ({"path": "no/a.py"}, 'no file "no/a.py"'),
        ({"path": ""}, "is a folder"),
    ],
)
async def test_bad_arguments_get_their_cause(call, arguments, message):
    with pytest.raises(ToolError, match=message):
        await call("read", **arguments)


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("final", ["", "\n"])
async def test_a_file_keeps_its_endings_bom_and_mode(call, put, bom, ending, final):
    def saved(text):
        return (bom + text.replace("\n", ending)).encode()

    file = put("run.sh", saved(f"é\nb\nc{final}"))
    file.chmod(0o750)
    assert await call("read", path="run.sh") == "1\té\n2\tb\n3\tc"
    done = await call("edit", path="run.sh", old_string="b\nc\n", new_string="x\ny\nz\n")
    assert done == 'Edited "run.sh" at line 2.'
    assert file.read_bytes() == saved(f"é\nx\ny\nz{final}")
    await call("write", path="run.sh", content="p\nq\n")
    assert file.read_bytes() == saved("p\nq\n")
    assert file.stat().st_mode & 0o777 == 0o750


async def test_an_edit_leaves_other_lines_of_a_mixed_file_alone(call, put):
    file = put("a", "a\nb\r\nc\nd\r\n")
    await call("edit", path="a", old_string="b", new_string="x\ny")
    assert file.read_bytes() == b"a\nx\r\ny\r\nc\nd\r\n"


@given(st.text("a\r\n"), st.data())
def test_a_position_in_plain_text_splits_the_saved_text_alike(text, data):
    plain = files._plain(text)
    at = data.draw(st.integers(0, len(plain)))
    split = files._offset(text, plain, at)
    assert (files._plain(text[:split]), files._plain(text[split:])) == (plain[:at], plain[at:])


@pytest.mark.parametrize(
    ("old", "message"),
    [
        ("return", "more than once .* at lines 2, 4"),
        ("aa", "more than once .* at lines 5, 5"),
        ("def one():\n    return 1", "only in spaces or tabs:\n1\tdef one.*\n2\t\treturn 1"),
        ("def tow():", "nearest text is:\n3\tdef two"),
        ("1\tdef one():", "Leave out the line numbers"),
        ("something else entirely", "Read the file again"),
        ("", "empty"),
        ("new", "the same"),
    ],
)
async def test_an_edit_that_does_not_match_once_says_why(call, put, old, message):
    text = "def one():\n\treturn 1\ndef two():\n\treturn 2\naaa\n"
    file = put("a.py", text)
    with pytest.raises(ToolError, match=message):
        await call("edit", path="a.py", old_string=old, new_string="new")
    assert file.read_text() == text


@pytest.mark.parametrize(("name", "arguments"), CALLS)
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
async def test_other_encodings_are_refused_and_left_whole(call, put, name, arguments, encoding):
    content = ("old" if "le" in encoding else "old café").encode(encoding)
    file = put("a", content)
    with pytest.raises(ToolError, match=r"not UTF-8 text \(byte 0x.. in line 1\)"):
        await call(name, path="a", **arguments)
    assert file.read_bytes() == content


@pytest.mark.parametrize(("name", "arguments"), CALLS)
async def test_a_fifo_a_link_loop_and_a_huge_file_are_refused(call, root, put, name, arguments):
    os.mkfifo(root / "fifo")
    (root / "loop").symlink_to("loop")
    os.truncate(put("huge"), 10_000_001)
    for path, message in [("fifo", "regular"), ("loop", "regular"), ("huge", "10,000,000")]:
        with pytest.raises(ToolError, match=message):
            await call(name, path=path, **arguments)


async def test_write_makes_folders_and_writes_through_a_link_inside(call, root):
    assert await call("write", path=f"{root}/a/b/c", content="old") == 'Created "a/b/c".'
    (root / "link").symlink_to("a/b/c")
    assert await call("write", path="link", content="new") == 'Replaced "a/b/c".'
    assert (root / "link").is_symlink()
    assert (root / "a/b/c").read_text() == "new"


async def test_a_failed_write_leaves_the_old_file_and_no_draft(call, root, put, monkeypatch):
    def full(fd):
        raise OSError(28, "No space left on device")

    file = put("a", "old")
    monkeypatch.setattr(os, "fsync", full)
    for content, message in [("new", "No space"), ("\ud800", "surrogate"), ("é" * 6**9, "large")]:
        with pytest.raises(ToolError, match=message):
            await call("write", path="a", content=content)
    assert (file.read_text(), os.listdir(root)) == ("old", ["a"])


async def test_concurrent_edits_of_one_file_lose_nothing(call, put):
    file = put("a", "".join(f"<{n}>\n" for n in range(30)))
    async with anyio.create_task_group() as tasks:
        for n in range(30):
            tasks.start_soon(
                lambda n=n: call("edit", path="a", old_string=f"<{n}>", new_string=f"[{n}]")
            )
    assert file.read_text() == "".join(f"[{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("name", "arguments"), [*CALLS, ("glob", {"pattern": "*"}), ("grep", {"pattern": "old"})]
)
async def test_no_path_leads_out_of_the_workspace(call, root, put, name, arguments):
    outside = put("../workspace-2/file", "old")
    (root / "file").symlink_to(outside)
    (root / "folder").symlink_to(outside.parent)
    (root / "dangling").symlink_to(outside.parent / "new")
    paths = ["../workspace-2/file", str(outside), "file", "folder/file", "folder/new/new"]
    for path in [*paths, "dangling", "folder/../new", "missing/../file", "missing/../../new"]:
        with pytest.raises(ToolError, match="outside the workspace"):
            await call(name, path=path, **arguments)
    assert (outside.read_text(), os.listdir(outside.parent)) == ("old", ["file"])


@pytest.mark.parametrize(("name", "arguments"), CALLS)
async def test_a_folder_swapped_for_a_link_after_the_check_is_not_followed(
    call, root, put, monkeypatch, name, arguments
):
    outside = put("../outside/a", "old")
    put("src/a", "old")

    def swapping(place, **options):
        (root / "src").rename(root / "moved")
        (root / "src").symlink_to(outside.parent)
        return access.open_parent(place, **options)

    monkeypatch.setattr(files, "open_parent", swapping)
    with pytest.raises(ToolError, match="cannot use"):
        await call(name, path="src/a", **arguments)
    assert outside.read_text() == "old"


@pytest.mark.parametrize(("name", "arguments"), CALLS[1:])
async def test_git_is_never_written(call, root, put, name, arguments):
    config = put(".git/config", "old")
    (root / "link").symlink_to(".git")
    paths = [".git/config", "link/config", "a/../.git/config", ".GIT/config", "a/b/.Git"]
    for path in [*paths, "a/.git/hooks/new", ".git./config", "GIT~1/config", ".g\u200cit/config"]:
        with pytest.raises(ToolError, match=r"part of \.git"):
            await call(name, path=path, **arguments)
    assert (config.read_text(), sorted(os.listdir(root))) == ("old", [".git", "link"])


@pytest.mark.parametrize("path", [".gitignore", ".github/ci.yml", "a.git"])
async def test_names_that_only_resemble_git_can_be_written(call, root, path):
    await call("write", path=path, content="new")
    assert (root / path).read_text() == "new"


def test_permissions_see_a_path_as_written_and_as_resolved(root, put):
    put("secrets/key")
    (root / "docs").symlink_to("secrets")
    (root.parent / "alias").symlink_to(root)
    tools = {tool.name: tool for tool in workspace_tools(Workspace(root.parent / "alias"), None)}
    for path in ["./a/../docs//key", f"{root}/docs/key", f"{root.parent}/alias/docs/key"]:
        assert tools["read"].subject({"path": path}) == ["docs/key", "secrets/key"]
    assert tools["grep"].subject({"pattern": "a"}) == ["."]


async def test_a_write_waits_for_a_locked_folder_until_it_is_cancelled_or_gives_up(
    call, put, root, monkeypatch
):
    fcntl = pytest.importorskip("fcntl")
    file, folder = put("a.txt", "old"), os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        with anyio.move_on_after(0.05) as waiting:
            await call("write", path="a.txt", content="cancelled")
        assert waiting.cancelled_caught
        monkeypatch.setattr(access, "_LOCK_SECONDS", 0.02)
        with pytest.raises(ToolError, match="another program has locked"):
            await call("write", path="a.txt", content="late")
        assert file.read_text() == "old"
    finally:
        os.close(folder)
    await call("write", path="a.txt", content="new")
    assert (file.read_text(), os.listdir(root)) == ("new", ["a.txt"])
