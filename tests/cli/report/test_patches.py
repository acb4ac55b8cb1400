"""An attempt's own patch, held to what git makes of it."""

import random
import subprocess

import pytest

from teamrunner.cli.report.markdown import document_of
from teamrunner.cli.report.patches import between


def patch_of(folder, old, new):
    for side, text in (("a", old), ("b", new)):
        (folder / side).mkdir(exist_ok=True)
        (folder / side / "f").write_bytes(text.encode())
    command = ["git", "diff", "--no-index", "--no-prefix", "a/f", "b/f"]
    return subprocess.run(command, cwd=folder, capture_output=True).stdout.decode()[:-1]


def edited(rng, text):
    lines = text.splitlines(keepends=True)
    for _ in range(rng.randrange(4)):
        at = rng.randint(0, len(lines))
        new = rng.choices(["x\n", "\n", "@@ -1 +1 @@\n", "-- y\r\n", "[z\n"], k=rng.randrange(3))
        lines[at : at + rng.randrange(3)] = new
    return "".join(lines).removesuffix("\n" * (rng.random() < 0.2))


@pytest.mark.parametrize("seed", range(60))
def test_it_turns_the_earlier_attempts_file_into_the_later_ones(tmp_path, seed):
    rng = random.Random(seed)
    base = "".join(f"line {n}\n" for n in range(rng.randrange(60)))
    first = edited(rng, base) + "end"
    second = edited(rng, rng.choice([base, first, first]))
    patch = between(patch_of(tmp_path, base, first), patch_of(tmp_path, base, second))
    (tmp_path / "f").write_bytes(first.encode())
    if patch:
        text = "--- a/f\n+++ b/f\n" + patch.partition("\n")[2] + "\n"
        command = ["git", "apply", "--unidiff-zero", "--whitespace=nowarn"]
        subprocess.run(command, cwd=tmp_path, input=text.encode(), check=True)
    assert (tmp_path / "f").read_bytes().decode() == second


def test_a_file_whose_base_has_moved_is_shown_whole_and_says_so(tmp_path):
    earlier, later = patch_of(tmp_path, "a\n", "a\nb\n"), patch_of(tmp_path, "z\na\n", "z\na\nc\n")
    assert "all attempts so far]" in between(earlier, later)
    assert between(earlier, later).endswith(" a\n+c")


def test_markdown_that_is_nested_too_deep_is_left_as_text():
    assert document_of("> " * 5 + "deep") is not None
    assert document_of("> " * 500 + "deep") is None
