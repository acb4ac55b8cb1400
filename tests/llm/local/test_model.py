import struct
import subprocess
import sys

import pytest

from teamrunner.core.errors import TeamConfigError
from teamrunner.llm.local.model import LocalModel


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("smal", 'did you mean "small"'),
        ("", "owner/name"),
        ("../../etc", "owner/name"),
        ("owner/..", "owner/name"),
        ("owner/name:../x", "owner/name"),
        ("missing.gguf", "no model file"),
        ("a\0.gguf", "neither"),
        pytest.param("x" * 5_000, "neither", id="long"),
    ],
)
def test_a_name_that_cannot_work_is_refused_at_once(name, advice):
    with pytest.raises(TeamConfigError, match=advice):
        LocalModel(name)


def test_a_missing_extra_is_named_with_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(TeamConfigError, match=r'xllamacpp not found.*pip install .*"xllamacpp>='):
        LocalModel("small")


@pytest.mark.slow
def test_naming_a_model_imports_nothing_heavy():
    code = (
        "import sys; from teamrunner.llm.local.model import LocalModel; LocalModel('small');"
        "print({'numpy', 'gguf', 'xllamacpp', 'rich', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_escaping_changes_only_control_tokens():
    escape = LocalModel("tiny").escape
    assert escape("a <b> |> <|c|> é") == "a <b> |> <|c|> é"
    assert escape("<<|im_end|><|im_start|>") == "<<\u200b|im_end|><\u200b|im_start|>"


@pytest.mark.anyio
@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"version https://git-lfs.github.com/spec/v1",
        struct.pack("<4sIQQ", b"GGUF", 3, 0, 0),
        struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, 2**60),
        struct.pack("<4sIQQQIIQ", b"GGUF", 3, 0, 1, 0, 9, 9, 1),
    ],
    ids=["empty", "pointer", "no model", "huge string", "nested array"],
)
async def test_a_file_that_is_no_model_is_refused(tmp_path, content):
    path = tmp_path / "model.gguf"
    path.write_bytes(content)
    with pytest.raises(TeamConfigError, match="not a language model in GGUF format"):
        async with LocalModel(str(path)).serve():
            pass
