"""llama.cpp as a peer: a file with a Llama's shapes, and its rates by `llama-bench`."""

import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch

# By our option `quantize`: the format of the layers, and that of the output, as in llama-quantize.
FORMATS = {None: ("F32", "F32"), "int8": ("Q8_0", "Q8_0"), "int4": ("Q4_0", "Q8_0")}


def write(config: Any, quantize: str | None, path: Path) -> None:
    """With random weights and no vocabulary, which serve for speed."""
    import gguf

    width, inner = config.hidden_size, config.intermediate_size
    keys = config.num_key_value_heads * config.head_dim
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    random = np.random.default_rng(0)

    def add(name: str, kind: str, *shape: int) -> None:
        numbers, stored = random.standard_normal(shape, np.float32), gguf.GGMLQuantizationType[kind]
        writer.add_tensor(f"{name}.weight", gguf.quantize(numbers / 50, stored), raw_dtype=stored)

    layers, output = FORMATS[quantize]
    add("token_embd", output, config.vocab_size, width)
    add("output_norm", "F32", width)
    matrices = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    matrices |= {"attn_output": (width, width), "ffn_down": (width, inner)}
    matrices |= {"ffn_gate": (inner, width), "ffn_up": (inner, width)}
    for layer in range(config.num_hidden_layers):
        for name in ("attn_norm", "ffn_norm"):
            add(f"blk.{layer}.{name}", "F32", width)
        for name, shape in matrices.items():
            add(f"blk.{layer}.{name}", layers, *shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_a_second(program: Path, path: Path, prompt: int, new: int, context: int) -> float:
    """Of a prompt, or else of new tokens, with `context` tokens before them."""
    settings = {"m": path, "t": torch.get_num_threads(), "p": prompt, "n": new, "d": context}
    flags = [text for name, value in settings.items() for text in (f"-{name}", str(value))]
    command = [str(program), *flags, "-r", "1", "-o", "json"]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return statistics.median(result["samples_ts"])
