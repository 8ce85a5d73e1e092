"""Tiny `transformers` models with random weights, and inputs for them."""

import dataclasses
from collections.abc import Callable

import torch
import transformers

VOCABULARY = 96


def _tokens(length=10):
    return torch.randint(3, VOCABULARY - 1, (2, length))


def text():
    mask = torch.ones(2, 10, dtype=torch.int64)
    mask[1, 7:] = 0
    return {"input_ids": _tokens(), "attention_mask": mask}


def labelled_text():
    inputs = text()
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def translation():
    return text() | {"labels": _tokens(6)}


def images():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def captioned_images():
    return text() | images()


def waveforms():
    return {"input_values": torch.randn(2, 400)}


def spectrograms():
    return {"input_values": torch.randn(2, 24, 16)}


def speech():
    return {"input_features": torch.randn(2, 8, 24), "labels": _tokens(6)}


@dataclasses.dataclass
class Architecture:
    model: str
    inputs: Callable
    config: dict

    def build(self, **overrides):
        torch.manual_seed(0)
        model_class = getattr(transformers, self.model)
        return model_class(model_class.config_class(**self.config | overrides)).eval()


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
_BLOCKS = _LAYERS | {"intermediate_size": 48}
_ENCODER = _TOKENS | _BLOCKS
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2}
_VISION = _BLOCKS | {"image_size": 32, "patch_size": 8}
_T5 = _TOKENS | _LAYERS | {"d_kv": 8, "d_ff": 48, "num_layers": 1, "decoder_start_token_id": 0}
_BART = _TOKENS | {"d_model": 32, "decoder_start_token_id": 1}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 48}
_WAVES = _BLOCKS | {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
_WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}


def _entry(model, inputs, config, **more):
    return Architecture(model, inputs, config | more)


ARCHITECTURES = {
    # Encoders of text
    "bert": _entry("BertForMaskedLM", labelled_text, _ENCODER),
    "roberta": _entry("RobertaModel", text, _ENCODER),
    "albert": _entry("AlbertModel", text, _ENCODER, embedding_size=16),
    "distilbert": _entry("DistilBertModel", text, _TOKENS | _LAYERS, hidden_dim=48),
    "electra": _entry("ElectraForPreTraining", text, _ENCODER, embedding_size=16),
    "deberta_v2": _entry(
        "DebertaV2Model", text, _ENCODER, relative_attention=True, pos_att_type=["p2c", "c2p"]
    ),
    "mpnet": _entry("MPNetModel", text, _ENCODER),
    "modernbert": _entry("ModernBertModel", text, _ENCODER, num_hidden_layers=2, local_attention=4),
    # Decoders
    "gpt2": _entry("GPT2LMHeadModel", labelled_text, _TOKENS | _LAYERS),
    "gpt_neox": _entry("GPTNeoXForCausalLM", labelled_text, _ENCODER),
    "gptj": _entry("GPTJForCausalLM", labelled_text, _TOKENS | _LAYERS, rotary_dim=4),
    "opt": _entry("OPTForCausalLM", labelled_text, _TOKENS | _LAYERS, ffn_dim=48),
    "bloom": _entry("BloomForCausalLM", labelled_text, _TOKENS | _LAYERS),
    "falcon": _entry("FalconForCausalLM", labelled_text, _TOKENS | _LAYERS),
    "llama": _entry("LlamaForCausalLM", labelled_text, _DECODER),
    "mistral": _entry("MistralForCausalLM", labelled_text, _DECODER, sliding_window=4),
    "qwen3": _entry("Qwen3ForCausalLM", labelled_text, _DECODER),
    "gemma2": _entry("Gemma2ForCausalLM", labelled_text, _DECODER, sliding_window=4),
    "phi3": _entry("Phi3ForCausalLM", labelled_text, _DECODER),
    "mamba": _entry("MambaForCausalLM", labelled_text, _TOKENS | _LAYERS, state_size=4),
    # Mixtures of experts
    "mixtral": _entry("MixtralForCausalLM", labelled_text, _EXPERTS, num_local_experts=4),
    "qwen3_moe": _entry(
        "Qwen3MoeForCausalLM", labelled_text, _EXPERTS, num_experts=4, moe_intermediate_size=16
    ),
    "gpt_oss": _entry("GptOssForCausalLM", labelled_text, _EXPERTS, num_local_experts=4),
    # Encoder and decoder
    "t5": _entry("T5ForConditionalGeneration", translation, _T5),
    "bart": _entry("BartForConditionalGeneration", translation, _BART),
    "marian": _entry("MarianMTModel", translation, _BART),
    # Vision
    "vit": _entry("ViTModel", images, _VISION),
    "beit": _entry("BeitModel", images, _VISION, use_relative_position_bias=True),
    "dinov2": _entry("Dinov2Model", images, _VISION, image_size=48),
    "swin": _entry(
        "SwinModel", images, {"embed_dim": 8, "depths": [2, 1]}, num_heads=[2, 2], window_size=4
    ),
    "resnet": _entry("ResNetModel", images, _STAGES, embedding_size=8),
    "convnext": _entry("ConvNextModel", images, _STAGES, num_stages=2),
    "regnet": _entry("RegNetModel", images, _STAGES, embedding_size=8, groups_width=4),
    "mobilenet_v1": _entry("MobileNetV1Model", images, {"depth_multiplier": 0.125}),
    "segformer": _entry(
        "SegformerForSemanticSegmentation",
        images,
        _STAGES | {"num_encoder_blocks": 2, "decoder_hidden_size": 8},
    ),
    "clip": _entry("CLIPModel", captioned_images, {"text_config": _ENCODER}, vision_config=_VISION),
    # Audio
    "wav2vec2": _entry("Wav2Vec2Model", waveforms, _WAVES),
    "wavlm": _entry("WavLMModel", waveforms, _WAVES),
    "ast": _entry("ASTModel", spectrograms, _BLOCKS, patch_size=8, max_length=24, num_mel_bins=16),
    "whisper": _entry(
        "WhisperForConditionalGeneration", speech, _BART, num_mel_bins=8, max_source_positions=12
    ),
}
