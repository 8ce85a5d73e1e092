"""flex_attention, which PyTorch offers on the CPU only without gradients."""

import pytest
import torch
from agreement import check
from exported import check_export
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def heads(count, length=24):
    return torch.randn(2, length, count, 8).transpose(1, 2)


def window(batch, head, query, key):
    """The first query sees nothing."""
    return (query > key) & (query - key < 6)


def test_a_bias_and_a_mask_run_on_the_attention_kernel():
    blocks = create_block_mask(window, None, None, 24, 24, device="cpu")

    def attend(query, key, value, slopes):
        def alibi(score, batch, head, query, key):
            return score - slopes[head] * (query - key)

        return flex_attention(query, key, value, alibi, blocks, enable_gqa=True)

    record = check(attend, heads(4), heads(2), heads(2), torch.rand(4), **CLOSE)
    assert record.nodes["Attention"] == 1


def test_any_length():
    def attend(x):
        return flex_attention(x, x, x, scale=0.2)

    record = check(attend, heads(2), then=[(heads(2, 31),), (heads(2, 9),)], **CLOSE)
    assert record.nodes["Attention"] == len(record.graphs) == 2


def test_other_changes_to_the_scores_and_the_statistics():
    blocks = create_block_mask(window, None, None, 24, 24, device="cpu")

    def attend(x):
        wanted = AuxRequest(lse=True)
        y, extra = flex_attention(
            x, x, x, lambda s, b, h, q, k: 3 * (s / 3).tanh(), blocks, return_aux=wanted
        )
        return y, extra.lse

    check(attend, heads(2), **CLOSE)


def test_export():
    def attend(x):
        return flex_attention(x, x, x, lambda score, b, h, query, key: score + (query - key) / 9)

    check_export(attend, heads(2).contiguous(), ops="standard", **CLOSE)
