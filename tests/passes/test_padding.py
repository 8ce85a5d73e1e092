"""No layer works on padding that nothing reads."""

import random

import pytest
import torch
import transformers as tf
from agreement import check

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 50}
CONFIGS = {
    "bert": tf.BertConfig(**SIZES, num_attention_heads=2),
    "llama": tf.LlamaConfig(**SIZES, num_attention_heads=2, use_cache=False),
}
HEADS = {
    "first": lambda x, mask: x[:, 0].tanh(),
    "last": lambda x, mask: x[:, -1].tanh(),
    "mean": lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, True).clamp(min=1),
    "all": lambda x, mask: x,
    "first and sum": lambda x, mask: x[:, 0] + x.sum(1),
}


def batch(seed, rows, length):
    """Padding on either side, holes, and a text that is all padding."""
    chance, mask = random.Random(seed), torch.ones(rows, length, dtype=torch.int64)
    for row in mask:
        row[slice(*sorted(chance.choices([0, length, *range(length)], k=2)))] = 0
    mask[-1] = seed % 2
    return torch.randint(50, (rows, length)), mask


@pytest.mark.parametrize(("name", "head"), [*(("bert", head) for head in HEADS), ("llama", "last")])
@torch.no_grad()
def test_only_rows_that_are_read_are_computed(name, head):
    model = tf.AutoModel.from_config(CONFIGS[name]).eval()
    model.pooler = None

    def run(tokens, mask):
        return HEADS[head](model(tokens, attention_mask=mask)[0], mask)

    then = [batch(seed, 4, 7) for seed in range(1, 6)]
    if head == "first":
        then += [batch(0, 5, 11), batch(1, 3, 9)]
    then.append((then[0][0], torch.zeros(4, 7, dtype=torch.int64)))
    record = check(run, *batch(0, 4, 7), then=then)
    assert ("NonZero" in record.nodes) == (head in ("first", "last", "mean"))
