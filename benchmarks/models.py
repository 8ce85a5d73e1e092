"""The models that are timed: `transformers` configurations with random float32 weights."""

from collections.abc import Callable
from typing import Any

import no_cache  # noqa: F401
import torch
import transformers as tf


class FirstOutput(torch.nn.Module):
    """A model as a function of one tensor to one tensor, which every contender can take."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def llama_config(**changes: Any) -> Any:
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 4,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 8192,
        "use_cache": False,
    }
    return tf.LlamaConfig(**(sizes | changes))


def bert(layers: int = 6) -> torch.nn.Module:
    config = tf.BertConfig(
        hidden_size=384, num_hidden_layers=layers, num_attention_heads=12, intermediate_size=1536
    )
    return tf.BertModel(config, add_pooling_layer=False)


def gpt2() -> torch.nn.Module:
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return tf.GPT2Model(tf.GPT2Config(n_layer=4, vocab_size=8192, use_cache=False, **tokens))


def llama() -> torch.nn.Module:
    return tf.LlamaForCausalLM(llama_config())


def vit() -> torch.nn.Module:
    config = tf.ViTConfig(
        hidden_size=192, num_hidden_layers=12, num_attention_heads=3, intermediate_size=768
    )
    return tf.ViTModel(config, add_pooling_layer=False)


def resnet18() -> torch.nn.Module:
    config = tf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    return tf.ResNetModel(config)


def t5_encoder() -> torch.nn.Module:
    return tf.T5EncoderModel(tf.T5Config(num_layers=4, vocab_size=8192))


def calibrated(model: torch.nn.Module) -> torch.nn.Module:
    """As they are made, these nets let their activations die away, so any answer would pass."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model


def mobilenet() -> torch.nn.Module:
    return calibrated(tf.MobileNetV2Model(tf.MobileNetV2Config(), add_pooling_layer=False))


def efficientnet() -> torch.nn.Module:
    b0 = tf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280)
    return calibrated(tf.EfficientNetModel(b0))


def convnext() -> torch.nn.Module:
    return tf.ConvNextModel(tf.ConvNextConfig(depths=[1, 1, 3, 1]))


# A shape of two sizes is of tokens, and one of four of images.
Entry = tuple[Callable[[], torch.nn.Module], tuple[int, ...]]
SUITE: dict[str, Entry] = {
    "bert": (bert, (4, 128)),
    "gpt2": (gpt2, (2, 128)),
    "llama": (llama, (2, 128)),
    "vit": (vit, (4, 3, 224, 224)),
    "resnet18": (resnet18, (4, 3, 224, 224)),
}
# These show whether a gain is general.
OTHERS: dict[str, Entry] = {
    "bert-odd": (bert, (3, 77)),
    "t5-encoder": (t5_encoder, (2, 101)),
    "mobilenet": (mobilenet, (4, 3, 224, 224)),
    "efficientnet": (efficientnet, (4, 3, 224, 224)),
    "convnext": (convnext, (2, 3, 224, 224)),
}


def build(name: str, batch: int | None = None) -> tuple[torch.nn.Module, torch.Tensor]:
    make, shape = (SUITE | OTHERS)[name]
    shape = (batch or shape[0], *shape[1:])
    torch.manual_seed(0)
    return FirstOutput(make()), torch.randint(8192, shape) if len(shape) == 2 else torch.randn(
        shape
    )
