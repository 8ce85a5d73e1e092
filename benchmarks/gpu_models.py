"""The models that are trained on a GPU: published architectures with random float32 weights."""

from collections.abc import Callable

import no_cache  # noqa: F401
import torch
import transformers as tf


class Loss(torch.nn.Module):
    """A model as a function of a batch to its loss."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.model(x, labels=labels).loss


def _llama_1b() -> torch.nn.Module:
    config = tf.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=22,
        num_attention_heads=32,
        num_key_value_heads=4,
        use_cache=False,
    )
    return tf.LlamaForCausalLM(config)


# A shape of two sizes is of tokens, and one of four of images.
MODELS: dict[str, tuple[Callable[[], torch.nn.Module], tuple[int, ...]]] = {
    "bert-base": (lambda: tf.BertForMaskedLM(tf.BertConfig()), (32, 512)),
    "gpt2": (lambda: tf.GPT2LMHeadModel(tf.GPT2Config(use_cache=False)), (8, 1024)),
    "llama-1b": (_llama_1b, (4, 1024)),
    "resnet50": (
        lambda: tf.ResNetForImageClassification(tf.ResNetConfig(num_labels=1000)),
        (128, 3, 224, 224),
    ),
}


def build(name: str, batch: int | None = None) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    make, shape = MODELS[name]
    shape = (batch or shape[0], *shape[1:])
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Loss(make()).train()
        if len(shape) == 2:
            return model, [torch.randint(30000, shape), torch.randint(30000, shape)]
        return model, [torch.randn(shape), torch.randint(1000, shape[:1])]
