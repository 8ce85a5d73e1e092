import math

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from exported import check_export, nodes_of
from torch import nn

sdpa = F.scaled_dot_product_attention
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def heads(batch, count, length, width, dtype=torch.float32):
    return torch.randn(batch, length, count, width, dtype=dtype).transpose(1, 2)


def with_masks(q, k, v, flags, bias):
    return (
        sdpa(q, k, v),
        sdpa(q, k, v, is_causal=True, scale=0.7),
        sdpa(q, k, v, flags),
        sdpa(q, k, v, bias),
        sdpa(q, k, v, bias.detach()[0].masked_fill(~flags[0, 0], -math.inf)),
        sdpa(q, k[:, :1], v[:, :1], flags, enable_gqa=True),
    )


def masked_inputs(batch=2, queries=5, keys=19, dtype=torch.float32):
    flags = torch.rand(batch, 1, queries, keys) > 0.4
    flags[0, 0, -1] = False
    q, k, v = (heads(batch, 4, length, 8, dtype) for length in (queries, keys, keys))
    return q, k, v, flags, torch.randn(4, queries, keys, dtype=dtype)


def test_masks_and_their_gradients():
    record = check(with_masks, *masked_inputs(), grad=True, **CLOSE)
    assert record.nodes["Attention"] == record.backward_nodes["AttentionGrad"] == 6
    assert record.nodes["Gemm"] == record.backward_nodes["Gemm"] == 0


def test_float64_runs_by_the_definition():
    record = check(with_masks, *masked_inputs(dtype=torch.float64), grad=True)
    assert record.nodes["Attention"] == 0


def test_any_sizes_from_one_graph():
    def attend(q, k, v, flags, bias):
        return sdpa(q, k, v, flags), sdpa(q, k, v, bias), sdpa(q, k, v, is_causal=True)

    more = [masked_inputs(3, 70, 300)]
    record = check(attend, *masked_inputs(), dynamic=True, then=more, **CLOSE)
    assert len(record.graphs) == 1


def test_a_scale_from_a_size_that_varies():
    def attend(x):
        return sdpa(x, x, x, scale=x.shape[-1] ** -0.25), sdpa(x, x, x)

    check(attend, heads(2, 3, 5, 8), dynamic=True, then=[(heads(2, 3, 6, 20),)], **CLOSE)


def test_ranks_broadcasting_and_strides():
    def attend(x, shared, wide, mask):
        by_length = x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
        return (
            sdpa(x[0, 0], x[0, 1], x[1, 0]),
            sdpa(x[0], x[1], x[1], mask),
            sdpa(x, shared, wide),
            sdpa(x.expand(2, -1, -1, -1, -1), x, x, mask.expand(2, 1, 1, -1, -1)),
            sdpa(by_length, x, x),
            sdpa(x.contiguous(), x, x).view(6, 40),
            sdpa(x[:, :, :1], x[:, :1], x[:, 1:2], enable_gqa=True),
            sdpa(x[:, :, :0], x, x),
        )

    inputs = heads(2, 3, 5, 8), heads(1, 1, 7, 8), heads(2, 1, 7, 3), torch.rand(5, 5) > 0.3
    check(attend, *inputs, grad=True, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dropout_is_drawn_again_for_the_gradient(dtype):
    def attend(q, k, v):
        return sdpa(q, k, v, dropout_p=0.25)

    q, k = (heads(2, 3, 40, 8, dtype).requires_grad_() for _ in range(2))
    v = torch.eye(40, dtype=dtype).repeat(2, 3, 1, 1).requires_grad_()
    compiled = torch.compile(attend, backend="ortbridge", options={"strict": True})
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        output = compiled(q, k, v)
    kept = output != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(kept, compiled(q, k, v) != 0)
    assert sum(x.numel() for x in saved) <= 2 * (q.numel() + v.numel()) + 2 * 240 + 1

    expected = (sdpa(q, k, v.detach()) * kept / 0.75) @ v
    incoming = torch.randn_like(output)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (q, k, v), incoming) for y in (output, expected))
    )


def test_pytorch_can_run_our_operators():
    left = ["ortbridge.attention", "ortbridge.attention_backward"]
    check(with_masks, *masked_inputs(), grad=True, strict=False, torch_ops=left, **CLOSE)


def test_pytorchs_own_fused_operator():
    def attend(q, k, v, mask):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return flash(q, k, v, attn_mask=mask.detach(), is_causal=True)

    q, k, v, _, bias = masked_inputs()
    check(attend, q, k, v, bias[None], grad=True, **CLOSE)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_under_vmap():
    x = torch.randn(3, 2, 2, 5, 8)
    check(lambda x: torch.vmap(sdpa)(x, x, x), x, grad=True, **CLOSE)


@pytest.mark.parametrize("grad", [False, True])
def test_inside_a_transformer_layer(grad):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).train(grad)
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    record = check(layer, torch.randn(2, 6, 16), None, padding, grad=grad, **CLOSE)
    assert record.nodes["Attention"] == 1


def test_fast_paths_of_torch_nn():
    first = nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True, norm_first=True)
    mixer = nn.MultiheadAttention(16, 4, batch_first=True)

    def layers(x, padding, later):
        weighed = mixer(x, x, x, padding, average_attn_weights=False)
        return first(x, later), weighed, mixer(x, x, x, attn_mask=later)

    first.eval(), mixer.eval()
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    check(layers, torch.randn(2, 6, 16), padding, torch.ones(6, 6).triu(1).bool(), **CLOSE)


def test_under_autocast():
    def attend(q, k, v, flags, bias):
        with torch.autocast("cpu", torch.bfloat16):
            return sdpa(q, k, v, flags), sdpa(q, k, v, bias)

    record = check(attend, *masked_inputs(), grad=True, rtol=0.03, atol=0.03)
    assert record.nodes["Attention"] == 2


@pytest.mark.parametrize(("length", "causal"), [(77, False), (601, True)])
def test_bfloat16_is_as_near_to_float64_as_eager_is(length, causal):
    def results(attend, dtype):
        inputs = [x.to(dtype).transpose(1, 2).requires_grad_() for x in operands]
        y = attend(*inputs[:3], is_causal=causal)
        return y, *torch.autograd.grad(y, inputs[:3], inputs[3])

    operands = torch.randn(4, 2, length, 3, 40).bfloat16()
    ours = torch.compile(
        lambda *x, **named: sdpa(*x, **named), backend="ortbridge", options={"strict": True}
    )
    found = (
        results(*how)
        for how in [(ours, torch.bfloat16), (sdpa, torch.bfloat16), (sdpa, torch.float64)]
    )
    for actual, eager, exact in zip(*found, strict=True):
        assert (actual - exact).norm() < 1.5 * (eager - exact).norm()


def by_hand(q, k, v, flags, bias):
    scores = [q * 0.3 @ k.mT, q @ k.mT / 3 + bias, (q.flip(0) @ k.mT).masked_fill(~flags, -1e9)]
    scores.append(((q + 1) @ k.mT + bias).where(flags, torch.finfo(q.dtype).min) * 0.5)
    # The row that sees no key is NaN here, as it is in PyTorch.
    scores.append(((q + 2) @ k.mT).masked_fill(~flags, -math.inf))
    flat = [x.flatten(0, 1) for x in (q, k, v)]
    stacked = torch.baddbmm(bias[0], flat[0], flat[1].mT, beta=2, alpha=0.4).softmax(-1) @ flat[2]
    return [x.softmax(-1) @ v for x in scores], stacked


def test_attention_written_by_hand_is_recognised():
    record = check(by_hand, *masked_inputs(), **CLOSE)
    assert (record.nodes["Attention"], record.nodes["Gemm"]) == (6, 0)


def repeated(x):
    batch, groups, length, width = x.shape
    return x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(batch, 3 * groups, length, width)


def test_repeated_heads_are_not_copied():
    inputs = heads(2, 6, 5, 8), heads(2, 2, 7, 8), heads(2, 2, 7, 8)
    record = check(lambda q, k, v: sdpa(q, repeated(k), repeated(v)), *inputs, grad=True, **CLOSE)
    assert list(record.backward_nodes) == ["AttentionGrad"]

    def by_position(q, k, v):
        return ((q @ repeated(k).mT).softmax(-1) @ repeated(v)).transpose(1, 2).contiguous()

    assert check(by_position, *inputs, **CLOSE).nodes == {"Attention": 1}


def test_repeated_heads_keep_their_values_from_before_a_write():
    def attend(q, k, v):
        keys, values = repeated(k), repeated(v)
        k.zero_()
        return sdpa(q, keys, values)

    check(attend, heads(2, 6, 5, 8), heads(2, 2, 7, 8), heads(2, 2, 7, 8), **CLOSE)


def test_weights_that_are_returned_are_kept():
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert check(attend, *masked_inputs()[:3], **CLOSE).nodes["Attention"] == 0


@pytest.mark.parametrize("ops", ["standard", "contrib"])
def test_exported(ops):
    model = check_export(with_masks, *masked_inputs(), ops=ops, **CLOSE)
    assert nodes_of(model)["MultiHeadAttention"] == (6 if ops == "contrib" else 0)


@pytest.mark.parametrize("first", ["fill", "add"])
def test_a_fill_wipes_out_the_masks_before_it(first):
    lowest = torch.finfo(torch.float32).min

    def attend(q, k, v, future, padding):
        scores = q @ k.mT
        scores = scores.masked_fill(future, lowest) if first == "fill" else scores + future * lowest
        return scores.masked_fill(padding, lowest).softmax(-1) @ v

    future, padding = torch.ones(5, 5).triu(1).bool(), torch.arange(5) < 2
    record = check(attend, *(heads(2, 3, 5, 8) for _ in "qkv"), future, padding, **CLOSE)
    assert record.nodes["Attention"] == 1


@pytest.mark.parametrize("groups", [1, 2])
def test_repeated_heads_that_are_also_the_query_or_are_written(groups):
    def repeated(x):
        return x[:, :, None].expand(1, groups, 2, 4, 8).reshape(1, 2 * groups, 4, 8)

    def attend(q, k, v):
        same, keys, values = repeated(k), repeated(k), repeated(v)
        v.mul_(2)
        return sdpa(same, same, same), sdpa(q, keys, values)

    check(attend, heads(1, 2 * groups, 4, 8), *torch.randn(2, 1, groups, 4, 8), **CLOSE)
