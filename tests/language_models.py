"""Tiny models that generate, with weights large enough that each token depends on all before it."""

import torch
import transformers as tf

VOCABULARY = 48
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "head_dim": 8}
_SIZES |= {"num_key_value_heads": 2, "num_hidden_layers": 3, "initializer_range": 0.3, **_TOKENS}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
_WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 16))
}
_WHISPER |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 10, "init_std": 0.5}
_WHISPER |= {"begin_suppress_tokens": None, "decoder_start_token_id": 1}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}

_MAKERS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**_SIZES)),
    "qwen": lambda: tf.Qwen3ForCausalLM(tf.Qwen3Config(**_SIZES)),
    "gemma2": lambda: tf.Gemma2ForCausalLM(tf.Gemma2Config(**_SIZES, **_WINDOWS)),
    "gemma3": lambda: tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**_SIZES, **_WINDOWS)),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(num_local_experts=4, **_SIZES)),
    "gpt2": lambda: tf.GPT2LMHeadModel(
        tf.GPT2Config(
            n_layer=2, n_embd=16, n_head=2, n_positions=64, initializer_range=0.3, **_TOKENS
        )
    ),
    "t5": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(decoder_start_token_id=0, initializer_factor=3.0, **_T5, **_TOKENS)
    ),
    "whisper": lambda: tf.WhisperForConditionalGeneration(tf.WhisperConfig(**_WHISPER, **_TOKENS)),
}
NAMES = list(_MAKERS)


def build(name):
    torch.manual_seed(0)
    return _MAKERS[name]().eval()


def prompt(name, batch, length, padded=False):
    generator = torch.Generator().manual_seed(length)
    if name == "whisper":
        return {"input_features": torch.randn(batch, 8, 20, generator=generator)}
    ids = torch.randint(2, VOCABULARY, (batch, length), generator=generator)
    mask = torch.ones_like(ids)
    if padded:
        mask[0, : length // 2] = 0
    return {"input_ids": ids, "attention_mask": mask}
