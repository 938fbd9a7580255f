"""A Llama model as Hugging Face publishes it, rewritten as the GGUF file that llama.cpp runs.

A model converted wrongly still runs, and only answers worse. So whatever is not known here to
carry over exactly is refused.
"""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from pinfold import cache, files
from pinfold.errors import UsageError
from pinfold.log import logger
from pinfold.models.weights import Fetched

WEIGHTS = "model.safetensors"
COMPANIONS = ("config.json", "tokenizer.json", "tokenizer_config.json")

# Part of the cache key. Raise it when the same input would convert to other bytes.
_VERSION = 1

_Json = dict[str, Any]

# Each of these settings must be absent, or have the value that llama.cpp assumes.
_PLAIN_LLAMA: _Json = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
    "rope_interleaved": False,
    "quantization_config": None,
}
_PLAIN_BPE: _Json = {"byte_fallback": False, "ignore_merges": False, "dropout": None}

# llama.cpp does not read a pre-tokenizer's definition: it has its own, which go by name.
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_PRE_TOKENIZERS: dict[str, list[_Json]] = {
    "gpt-2": [_BYTE_LEVEL],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL],
}

# numpy has no bfloat16, so its bits are read as integers.
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class _UnsupportedError(Exception):
    """The model has something that the conversion would lose."""


def to_gguf(source: Fetched, name: str) -> Path:
    """The model as GGUF, converted on this machine's first use of it. `name` is for messages."""
    companions = [(source.folder / companion).read_bytes() for companion in COMPANIONS]
    inputs = [_VERSION, source.sha256, *(hashlib.sha256(data).hexdigest() for data in companions)]
    target = cache.folder("gguf") / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}.gguf"
    with FileLock(target.with_suffix(".lock")):
        if target.exists():
            return target
        try:
            config, tokenizer, chat = map(json.loads, companions)
            writer = gguf.GGUFWriter(None, "llama")
            _describe_network(writer, config)
            _describe_tokenizer(writer, tokenizer, chat, size=config["vocab_size"])
            tensors = list(_tensors(source.file, config))
        except _UnsupportedError as error:
            raise _refusal(name, str(error)) from None
        except (KeyError, TypeError, ValueError) as error:
            raise _refusal(name, f"its files are incomplete or malformed ({error!r})") from error
        logger.info(f"Converting {name} for llama.cpp, once.")
        with files.atomic_write(target) as draft:
            _write(writer, tensors, draft)
    return target


def _refusal(name: str, reason: str) -> UsageError:
    return UsageError(
        f"{name} cannot be converted for llama.cpp: {reason}. Point to a GGUF build of the model "
        'instead, and name its .gguf in "file".'
    )


def _require_plain(settings: _Json, plain: _Json) -> None:
    for key, value in plain.items():
        if settings.get(key, value) != value:
            raise _UnsupportedError(f'it sets "{key}" to {json.dumps(settings[key])}')


def _describe_network(writer: gguf.GGUFWriter, config: _Json) -> None:
    if config["model_type"] != "llama":
        raise _UnsupportedError(f'its architecture is "{config["model_type"]}", not "llama"')
    _require_plain(config, _PLAIN_LLAMA)
    # Transformers 5 moved the rope settings into a table of their own.
    rope = config.get("rope_parameters") or config
    _require_plain(rope, {"rope_type": "default", "partial_rotary_factor": 1})

    heads = config["num_attention_heads"]
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope.get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _head_size(config: _Json) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _describe_tokenizer(writer: gguf.GGUFWriter, tokenizer: _Json, chat: _Json, size: int) -> None:
    model = tokenizer["model"]
    if model["type"] != "BPE" or tokenizer.get("normalizer"):
        raise _UnsupportedError("its tokenizer is not plain byte-level BPE")
    _require_plain(model, _PLAIN_BPE)
    if not isinstance(chat.get("chat_template"), str):
        raise _UnsupportedError('its tokenizer_config.json has no "chat_template"')

    # The embedding table may have more rows than there are tokens, and each row needs a name.
    tokens = {row: (f"[unused {row}]", gguf.TokenType.UNUSED) for row in range(size)}
    tokens |= {row: (text, gguf.TokenType.NORMAL) for text, row in model["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        _require_plain(added, {"lstrip": False, "rstrip": False, "single_word": False})
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    if len(tokens) > size:
        raise _UnsupportedError("its tokenizer has more tokens than its network")
    texts, kinds = zip(*tokens.values(), strict=True)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer["pre_tokenizer"] or {}))
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])
    writer.add_chat_template(chat["chat_template"])
    # The chat template writes whatever opens a conversation.
    writer.add_add_bos_token(False)
    for role, add in (
        ("bos_token", writer.add_bos_token_id),
        ("eos_token", writer.add_eos_token_id),
    ):
        if token := chat.get(role):
            add(texts.index(token if isinstance(token, str) else token["content"]))


def _pre_tokenizer_name(definition: _Json) -> str:
    steps = [
        # Offsets say where a token came from, and change no token.
        {key: value for key, value in step.items() if key != "trim_offsets"}
        for step in definition.get("pretokenizers", [definition])
    ]
    for name, known in _PRE_TOKENIZERS.items():
        if steps == known:
            return name
    raise _UnsupportedError("its pre-tokenizer is neither GPT-2's nor SmolLM's")


@dataclass(frozen=True)
class _Tensor:
    name: str
    stored: NDArray[Any]
    """A view of the source file, so that only one tensor at a time is in memory."""
    rotary_head_size: int | None

    @property
    def encoding(self) -> gguf.GGMLQuantizationType:
        # On a CPU, Q8_0 reads a prompt about twice as fast as F16, for much the same replies.
        quantised = gguf.GGMLQuantizationType.Q8_0
        block, _ = gguf.GGML_QUANT_SIZES[quantised]
        if self.stored.ndim == 2 and self.stored.shape[1] % block == 0:
            return quantised
        return gguf.GGMLQuantizationType.F32

    def encode(self) -> NDArray[Any]:
        values = self.stored
        if values.dtype == _DTYPES["BF16"]:
            values = (values.astype(np.uint32) << 16).view(np.float32)
        if size := self.rotary_head_size:
            # Transformers rotates row i of a head with row i + size/2; llama.cpp, with row i + 1.
            halves = values.reshape(-1, 2, size // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        return gguf.quantize(values.astype(np.float32, copy=False), self.encoding)


def _tensors(path: Path, config: _Json) -> Iterator[_Tensor]:
    """Read safetensors: the length of a JSON header, that header, then the data it points into."""
    raw = np.asarray(np.memmap(path, mode="r"))
    start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    if start > len(raw):
        raise _UnsupportedError(f"{path.name} is not a safetensors file")
    header = json.loads(raw[8:start].tobytes())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, entry in header.items():
        # Older checkpoints store the rotary frequencies, which llama.cpp derives.
        if key == "__metadata__" or key.endswith(".inv_freq"):
            continue
        name = names.get_name(key, try_suffixes=[".weight"])
        if name is None or entry["dtype"] not in _DTYPES:
            raise _UnsupportedError(f'it has the {entry["dtype"]} tensor "{key}"')
        begin, end = entry["data_offsets"]
        stored = raw[start + begin : start + end].view(_DTYPES[entry["dtype"]])
        rotary = name.endswith(("attn_q.weight", "attn_k.weight"))
        yield _Tensor(name, stored.reshape(entry["shape"]), _head_size(config) if rotary else None)


def _write(writer: gguf.GGUFWriter, tensors: list[_Tensor], path: Path) -> None:
    for tensor in tensors:
        shape, encoding = tensor.stored.shape, tensor.encoding
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, encoding))
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.float32), size, encoding)
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(tensor.encode())
    finally:
        writer.close()
