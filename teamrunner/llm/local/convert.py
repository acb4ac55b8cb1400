"""Turning safetensors of the SmolLM family into one GGUF file.

The family is Llama's architecture with SmolLM's tokenizer, or SmolLM3's with Llama 3's, and the
ChatML format. A model that differs in any of these would load and then talk nonsense, so it is
refused.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from teamrunner.core.errors import TeamConfigError, describe
from teamrunner.core.text import quote

_Q4_0, _Q8_0 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q8_0
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_MAX_HEADER_BYTES = 100_000_000
_ROWS_AT_ONCE = 1_024
_START, _END = "<|im_start|>", "<|im_end|>"


class _Config(BaseModel):
    model_type: Literal["llama", "smollm3"]
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rope_scaling: None = None
    quantization_config: None = None
    rope_theta: float
    rms_norm_eps: float
    vocab_size: int = Field(gt=0, le=1_000_000)
    max_position_embeddings: PositiveInt
    hidden_size: int = Field(gt=0, multiple_of=32)
    intermediate_size: int = Field(gt=0, multiple_of=32)
    num_hidden_layers: int = Field(gt=0, le=1_000)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt | None = None
    eos_token_id: int
    use_sliding_window: Literal[False] = False
    no_rope_layer_interval: Literal[4] = 4
    no_rope_layers: list[int] | None = None


class _Step(BaseModel):
    type: str
    individual_digits: bool = False
    add_prefix_space: bool = False
    use_regex: bool = True
    pattern: dict[str, str] = {}


class _PreTokenizer(BaseModel):
    pretokenizers: list[_Step] = []


class _Pieces(BaseModel):
    type: Literal["BPE"]
    vocab: dict[str, int]
    merges: list[str | tuple[str, str]]


class _AddedToken(BaseModel):
    id: int
    content: str
    special: bool


class _Tokenizer(BaseModel):
    normalizer: None = None
    pre_tokenizer: _PreTokenizer
    model: _Pieces
    added_tokens: list[_AddedToken]


@dataclass(frozen=True, slots=True)
class _Family:
    """`pre_tokenizer` is llama.cpp's name for the `steps`."""

    architecture: gguf.MODEL_ARCH
    steps: list[_Step]
    pre_tokenizer: str
    quantisation: gguf.GGMLQuantizationType
    can_think: bool = False


_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_FAMILIES = {
    "llama": _Family(
        gguf.MODEL_ARCH.LLAMA,
        [_Step(type="Digits", individual_digits=True), _Step(type="ByteLevel")],
        "smollm",
        _Q8_0,
    ),
    "smollm3": _Family(
        gguf.MODEL_ARCH.SMOLLM3,
        [
            _Step(type="Split", pattern={"Regex": _LLAMA_3_WORDS}),
            _Step(type="ByteLevel", use_regex=False),
        ],
        "llama-bpe",
        _Q4_0,
        can_think=True,
    ),
}


@dataclass(frozen=True, slots=True)
class Settings:
    """A model's `config.json` and `tokenizer.json`, checked."""

    name: str
    config: _Config
    tokenizer: _Tokenizer
    family: _Family


@dataclass(frozen=True, slots=True)
class _Tensor:
    name: str
    shard: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    quantisation: gguf.GGMLQuantizationType

    def read(self) -> NDArray[Any]:
        stored = np.fromfile(self.shard, self.dtype, math.prod(self.shape), offset=self.offset)
        return stored.reshape(self.shape)


def unsupported(name: str, reason: str) -> TeamConfigError:
    return TeamConfigError(
        f"{quote(name)} has no GGUF file and cannot be converted: {reason}. Only chat models of "
        "the SmolLM family can; name a repository that has this model as GGUF (its name often "
        "ends in -GGUF)"
    )


def read_settings(name: str, config_file: Path, tokenizer_file: Path) -> Settings:
    """Raise `TeamConfigError` unless these are the settings of a model that we can convert."""
    try:
        config = _Config.model_validate_json(config_file.read_bytes())
        tokenizer = _Tokenizer.model_validate_json(tokenizer_file.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        setting = ".".join(map(str, first["loc"])) or "settings"
        found = "missing" if first["type"] == "missing" else quote(str(first["input"]))
        raise unsupported(name, f"its {quote(setting)} is {found}") from error
    family = _FAMILIES[config.model_type]
    if tokenizer.pre_tokenizer.pretokenizers != family.steps:
        raise unsupported(name, "its tokenizer is not SmolLM's")
    added = {token.content: token.id for token in tokenizer.added_tokens}
    if _START not in added or added.get(_END) != config.eos_token_id:
        raise unsupported(name, "it is not a chat model in the ChatML format")
    if config.head_dim not in (None, config.hidden_size // config.num_attention_heads):
        raise unsupported(name, f'its "head_dim" is {config.head_dim}')
    # llama.cpp leaves the rotation out of every fourth layer, whatever the file says.
    if any(bool(on) != bool(n % 4) for n, on in enumerate(config.no_rope_layers or (), 1)):
        raise unsupported(name, 'its "no_rope_layers" are not every fourth')
    return Settings(name, config, tokenizer, family)


def convert(settings: Settings, shards: list[Path], target: Path) -> None:
    """Write the GGUF file, one tensor in memory at a time."""
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[settings.family.architecture])
    try:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{settings.family.quantisation.name}"])
        _add_config(writer, settings.config)
        _add_tokenizer(writer, settings)
        tensors = [tensor for shard in shards for tensor in _tensors(shard, settings)]
        for tensor in tensors:
            _declare(writer, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(_converted(tensor, settings.config))
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise unsupported(settings.name, f"its weights do not fit ({describe(error)})") from error
    finally:
        writer.close()


def _add_config(writer: gguf.GGUFWriter, config: _Config) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_rope_dimension_count(config.hidden_size // config.num_attention_heads)


def _add_tokenizer(writer: gguf.GGUFWriter, settings: Settings) -> None:
    tokenizer, kinds = settings.tokenizer, gguf.TokenType
    by_id = {index: (text, kinds.NORMAL) for text, index in tokenizer.model.vocab.items()}
    for token in tokenizer.added_tokens:
        by_id[token.id] = (token.content, kinds.CONTROL if token.special else kinds.USER_DEFINED)
    tokens = [by_id.get(n, (f"[PAD{n}]", kinds.UNUSED)) for n in range(settings.config.vocab_size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(settings.family.pre_tokenizer)
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer.model.merges]
    )
    writer.add_bos_token_id(next(t.id for t in tokenizer.added_tokens if t.content == _START))
    writer.add_eos_token_id(settings.config.eos_token_id)
    writer.add_add_bos_token(False)
    # The models' own template drops the tools without a word.
    template = files(__package__).joinpath("chat.jinja").read_text("utf-8")
    writer.add_chat_template("{%- set can_think = true -%}" * settings.family.can_think + template)


def _tensors(shard: Path, settings: Settings) -> Iterator[_Tensor]:
    family = settings.family
    names = gguf.get_tensor_name_map(family.architecture, settings.config.num_hidden_layers)
    with shard.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, _MAX_HEADER_BYTES)))
    for key, entry in header.items():
        if key == "__metadata__" or key.endswith(".inv_freq"):
            continue
        if (name := names.get_name(key, try_suffixes=(".weight",))) is None:
            raise ValueError(f"unknown tensor {quote(key)}")
        offset = 8 + size + entry["data_offsets"][0]
        # These choose each token, and suffer most from few bits.
        kind = _Q8_0 if name in ("token_embd.weight", "output.weight") else family.quantisation
        yield _Tensor(name, shard, offset, _STORED_AS[entry["dtype"]], tuple(entry["shape"]), kind)


def _declare(writer: gguf.GGUFWriter, tensor: _Tensor) -> None:
    if len(tensor.shape) == 1:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("<f4"), 4 * tensor.shape[0])
    else:
        kind = tensor.quantisation
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor_info(tensor.name, shape, np.dtype("u1"), math.prod(shape), kind)


def _converted(tensor: _Tensor, config: _Config) -> NDArray[Any]:
    name, stored = tensor.name, tensor.read()
    if stored.ndim == 1:
        return _widened(stored)
    if name.endswith("attn_q.weight"):
        stored = _interleaved(stored, config.num_attention_heads)
    elif name.endswith("attn_k.weight"):
        stored = _interleaved(stored, config.num_key_value_heads)
    parts = (stored[row : row + _ROWS_AT_ONCE] for row in range(0, len(stored), _ROWS_AT_ONCE))
    return np.concatenate([gguf.quantize(_widened(part), tensor.quantisation) for part in parts])


def _widened(stored: NDArray[Any]) -> NDArray[np.float32]:
    if stored.dtype == np.uint16:
        # numpy has no bfloat16, which is the upper half of a float32.
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


def _interleaved(rows: NDArray[Any], heads: int) -> NDArray[Any]:
    """Put side by side the rows that rotate together, which are stored half a head apart."""
    return rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
