"""Downloading and converting, against a hub of our own on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest

from teamrunner import FatalLLMError, TeamConfigError
from teamrunner.llm.local.model import LocalModel

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

CONTENT = bytes(range(256)) * 1_000
TOKEN = "hf_0123456789abcdef"
CONFIG = {
    "model_type": "llama",
    "rope_theta": 10_000,
    "rms_norm_eps": 1e-5,
    "vocab_size": 5,
    "max_position_embeddings": 512,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "eos_token_id": 1,
}
TOKENIZER = {
    "pre_tokenizer": {
        "pretokenizers": [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}]
    },
    "model": {"type": "BPE", "vocab": {"a": 2, "b": 3, "ab": 4}, "merges": [["a", "b"]]},
    "added_tokens": [
        {"id": 0, "content": "<|im_start|>", "special": True},
        {"id": 1, "content": "<|im_end|>", "special": True},
    ],
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Hub(BaseHTTPRequestHandler):
    """Like the real one, it redirects each download to another host, here `localhost`."""

    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        self.server.tokens["hub"] = self.headers["Authorization"]
        self.send_response(302)
        self.send_header("Location", f"http://localhost:{self.server.server_port}/cdn/{name}")
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("X-Linked-Etag", hashlib.sha256(self.server.files[name]).hexdigest())
        self.send_header("X-Linked-Size", str(len(self.server.files[name])))
        self.end_headers()

    def do_GET(self):
        hub = self.server
        if self.path.startswith("/api/models/owner/model/tree/main"):
            return self.send(200, json.dumps([entry(*file) for file in hub.files.items()]).encode())
        if (name := self.path.removeprefix("/cdn/")) not in hub.files:
            return self.send(404, b"")
        hub.tokens["cdn"] = self.headers["Authorization"]
        hub.downloads.append(name)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        return self.send(206 if start else 200, hub.files[name][start:], hub.faults)

    def send(self, status, body, faults=()):
        fault = faults.pop(0) if faults else None
        self.send_response(503 if fault == "down" else status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if fault in ("drop", "stall"):
            body = body[: len(body) // 2]
        self.wfile.write(body[::-1] if fault == "damage" else body)
        if fault == "stall":
            self.server.stalled.set()
            try:
                self.rfile.read(1)
            finally:
                self.server.hung_up.set()

    def log_message(self, *_):
        pass


def entry(path, content):
    digest, size = hashlib.sha256(content).hexdigest(), len(content)
    lfs = {"oid": digest, "size": size, "pointerSize": 130}
    return {"type": "file", "path": path, "size": size, "oid": digest[:40], "lfs": lfs}


@pytest.fixture
def hub(monkeypatch, tmp_path_factory, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.faults, server.downloads = {"m.gguf": CONTENT}, [], []
    server.tokens, server.stalled, server.hung_up = {}, threading.Event(), threading.Event()
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf")))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setenv("TEAMRUNNER_CACHE", str(tmp_path))
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    yield server
    server.shutdown()
    server.server_close()
    thread.join()


async def fetched(name="owner/model"):
    return await anyio.Path(await LocalModel(name).file()).read_bytes()


def files_in(folder):
    return [file.name for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock"]


def safetensors_repository(config=CONFIG, tokenizer=TOKENIZER):
    """One bfloat16 matrix of queries, whose row n holds the number n."""
    import numpy as np

    rows = np.repeat(np.arange(32, dtype="<f4"), 32)
    data = (rows.view("<u4") >> 16).astype("<u2").tobytes()
    tensor = {"dtype": "BF16", "shape": [32, 32], "data_offsets": [0, len(data)]}
    header = json.dumps({"model.layers.0.self_attn.q_proj.weight": tensor}).encode()
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.safetensors": len(header).to_bytes(8, "little") + header + data,
    }


async def test_a_downloaded_model_needs_no_network_again(hub, capfd):
    assert await fetched() == CONTENT
    hub.files = {}
    assert await fetched() == CONTENT
    out, err = capfd.readouterr()
    assert (out, err) == ("", "Downloading owner/model (0.0 GB)\n")


async def test_two_downloads_at_once_fetch_the_file_once(hub):
    async with anyio.create_task_group() as group:
        group.start_soon(fetched)
        group.start_soon(fetched)
    assert hub.downloads == ["m.gguf"]


async def test_a_dropped_download_is_completed_and_the_token_goes_only_to_the_hub(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.faults = ["drop"]
    assert await fetched() == CONTENT
    assert hub.tokens == {"hub": f"Bearer {TOKEN}", "cdn": None}


async def test_a_malformed_token_is_refused_and_not_shown(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\x0bx")
    with pytest.raises(TeamConfigError, match=f"^HF_TOKEN(?!.*{TOKEN})"):
        await fetched()


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_cancelled_download_leaves_no_model_and_no_lock(hub, tmp_path, anyio_backend):
    hub.faults = ["stall"]
    async with anyio.create_task_group() as group:
        group.start_soon(fetched)
        await anyio.to_thread.run_sync(hub.stalled.wait)
        group.cancel_scope.cancel()
    assert not list(tmp_path.rglob("*.gguf"))
    assert await fetched() == CONTENT
    assert files_in(tmp_path) == ["model.gguf"]


def test_a_download_ends_with_the_program_that_is_killed(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "3600")
    hub.faults = ["stall"]
    code = "import anyio, teamrunner as t; anyio.run(t.llm_client('local/owner/model').__aenter__)"
    with subprocess.Popen([sys.executable, "-c", code]) as program:
        hub.stalled.wait()
        program.kill()
    hub.hung_up.wait()
    assert not list(tmp_path.rglob("*.gguf"))


@pytest.mark.parametrize(("fault", "message"), [("damage", "damaged"), ("down", "HTTP 503")])
async def test_a_failed_download_is_reported_and_the_next_one_works(hub, fault, message):
    hub.faults = [fault]
    with pytest.raises(FatalLLMError, match=message):
        await fetched()
    assert await fetched() == CONTENT


async def test_an_unknown_repository_is_a_wrong_set_up(hub):
    with pytest.raises(TeamConfigError, match='no repository "owner/other"'):
        await fetched("owner/other")


async def test_a_cache_that_cannot_be_written_is_reported(hub, tmp_path):
    (tmp_path / "models").touch()
    with pytest.raises(FatalLLMError, match="set TEAMRUNNER_CACHE"):
        await fetched()


async def test_a_quantisation_is_chosen_by_name_or_by_default(hub):
    names = ["mmproj-Q4_K_M.gguf", "long-name.Q4_K_M.gguf", "m-bf16.gguf", "long-name-f16.gguf"]
    hub.files = {name: name.encode() for name in names}
    assert await fetched() == b"long-name.Q4_K_M.gguf"
    assert await fetched("owner/model:F16") == b"long-name-f16.gguf"
    with pytest.raises(TeamConfigError, match=r"m-bf16\.gguf.*choose one"):
        await fetched("owner/model:Q2_K")


async def test_safetensors_are_converted_to_the_rotary_layout_and_not_kept(hub, tmp_path):
    import gguf

    hub.files = safetensors_repository()
    (tensor,) = gguf.GGUFReader(await LocalModel("owner/model").file()).tensors
    rows = gguf.dequantize(tensor.data, tensor.tensor_type)[:, 0].round()
    assert (tensor.name, list(rows[:8])) == ("blk.0.attn_q.weight", [0, 2, 1, 3, 4, 6, 5, 7])
    assert files_in(tmp_path) == ["model.gguf"]


async def test_smollm3_is_kept_at_four_bits_and_told_not_to_think(hub):
    import gguf

    from teamrunner.llm.local.convert import _FAMILIES

    steps = {"pretokenizers": [step.model_dump() for step in _FAMILIES["smollm3"].steps]}
    config = CONFIG | {"model_type": "smollm3", "no_rope_layers": [1]}
    hub.files = safetensors_repository(config, TOKENIZER | {"pre_tokenizer": steps})
    model = gguf.GGUFReader(await LocalModel("owner/model").file())
    (tensor,) = model.tensors
    rows = gguf.dequantize(tensor.data, tensor.tensor_type)[:, 0].round()
    assert (tensor.tensor_type.name, list(rows[:4])) == ("Q4_0", [0, 2, 1, 3])
    assert model.fields["general.architecture"].contents() == "smollm3"
    assert model.fields["tokenizer.ggml.pre"].contents() == "llama-bpe"
    assert "set can_think = true" in model.fields["tokenizer.chat_template"].contents()


@pytest.mark.parametrize(
    ("config", "tokenizer", "reason"),
    [
        ({"model_type": "qwen2"}, {}, '"model_type" is "qwen2"'),
        ({"rope_scaling": {"factor": 8}}, {}, "rope_scaling"),
        ({"model_type": "smollm3"}, {}, "tokenizer is not SmolLM's"),
        ({"no_rope_layers": [0]}, {}, "no_rope_layers"),
        ({"eos_token_id": 0}, {}, "not a chat model"),
        ({}, {"pre_tokenizer": {"type": "Metaspace"}}, "tokenizer is not SmolLM's"),
    ],
)
async def test_a_model_that_we_cannot_convert_is_refused_before_its_weights_are_fetched(
    hub, config, tokenizer, reason
):
    hub.files = safetensors_repository(CONFIG | config, TOKENIZER | tokenizer)
    with pytest.raises(TeamConfigError, match=reason):
        await fetched()
    assert hub.downloads == ["config.json", "tokenizer.json"]


async def test_a_model_that_llama_cpp_cannot_load_is_reported_and_nothing_is_logged(hub, capfd):
    hub.files = safetensors_repository()
    model = LocalModel("owner/model")
    await model.file()
    capfd.readouterr()
    with pytest.raises(TeamConfigError, match="could not load"):
        async with model.serve():
            pass
    assert capfd.readouterr() == ("", "")
