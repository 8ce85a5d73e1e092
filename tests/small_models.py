"""The benchmark architectures, small enough to compile in a few seconds."""

import models
import torch
import transformers as tf

NAMES = ["bert", "gpt2", "llama", "vit", "resnet"]


def build(name):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    sizes["num_hidden_layers"] = 1
    text = {"vocab_size": 50, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    stages = {"layer_type": "basic", "depths": [1, 1], "hidden_sizes": [8, 16]}
    model = {
        "bert": lambda: tf.BertModel(tf.BertConfig(**sizes, **text), add_pooling_layer=False),
        "gpt2": lambda: tf.GPT2Model(tf.GPT2Config(n_embd=32, n_layer=1, n_head=4, **text)),
        "llama": lambda: tf.LlamaForCausalLM(
            tf.LlamaConfig(num_key_value_heads=2, **sizes, **text)
        ),
        "vit": lambda: tf.ViTModel(tf.ViTConfig(image_size=32, **sizes), add_pooling_layer=False),
        "resnet": lambda: tf.ResNetModel(tf.ResNetConfig(embedding_size=8, **stages)),
    }[name]()
    x = torch.randn(2, 3, 32, 32) if name in ("vit", "resnet") else torch.randint(50, (2, 7))
    return models.FirstOutput(model).eval(), x
