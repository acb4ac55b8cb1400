"""A landing is all or nothing, whatever befalls it."""

import inspect
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from teamrunner.workspace.git import swap
from tests.support.copies import copying, doing
from tests.support.repositories import contents_of, put
from tests.support.verified import run

pytestmark = pytest.mark.slow


@pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")
def test_a_folder_ends_with_the_users_edits_and_the_approved_work_and_undo_leaves_the_users(
    repo, tmp_path
):
    finished = subprocess.run(
        [sys.executable, "-m", "tests.support.folder_storm", tmp_path, *"1234"],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    seen = sum((Counter(json.loads(line)) for line in finished.stdout.splitlines()), Counter())
    assert seen.keys() >= {"anywhere", "landing", "halfway", "rejected", "undone"}


@pytest.mark.anyio
async def test_a_landing_that_fails_halfway_is_taken_back_and_can_be_resumed(
    folder, store, tmp_path, monkeypatch
):
    before, source = contents_of(folder), inspect.getsource(swap)
    full = 'if file.endswith("zz"): raise OSError(28, "No space left on device")\n    os.makedirs'
    (failing := tmp_path / "swap.py").write_text(source.replace("os.makedirs", full))
    runner = copying(folder, doing("echo new > line.txt; rm -r src; touch added zz"), store=store)
    with monkeypatch.context() as patch:
        patch.setattr(swap, "__file__", str(failing))
        result, _ = await run(runner, "a", run_id="r")
    assert "No space left" in result.error
    assert contents_of(folder) == before
    result = await runner.resume("r")
    assert (result.usage.calls, result.changed_files) == (
        1,
        ["added", "line.txt", "src/a.txt", "zz"],
    )


def test_a_file_is_synced_before_it_takes_the_old_ones_place_and_its_folder_after(
    tmp_path, monkeypatch
):
    put(tmp_path, {"staged/src/a": "new", "folder/src/a": "old"})
    staged, folder, synced = str(tmp_path / "staged"), str(tmp_path / "folder"), []
    monkeypatch.setattr(
        swap, "flush", lambda path: synced.append((path, os.listdir(f"{staged}/src")))
    )
    files = {"src/a": (swap.entry_at(folder, "src/a"), swap.entry_at(staged, "src/a"))}
    swap.swap({"folder": folder, "staged": staged, "files": files, "modes": {}, "keep": []})
    assert synced[0] == (f"{staged}/src/a", ["a"])
    assert (f"{folder}/src", []) in synced
