"""Layer, RMS and group normalization, and what is fused with them."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Record, check

from ortbridge import observers


def llama_norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_norms_and_their_gradients(operator_set, dtype):
    def norms(x, weight, bias):
        image = x.unsqueeze(2).contiguous(memory_format=torch.channels_last)
        return (
            F.layer_norm(x, (19,), weight, bias),
            F.layer_norm(x.transpose(0, 2), (6, 2)),
            F.rms_norm(x + x.flip(0), (19,), weight),
            F.group_norm(image, 3, weight[:6], bias[:6]),
            F.group_norm(x, 2),
        )

    arguments = [torch.randn(shape, dtype=dtype) for shape in [(2, 6, 19), 19, 19]]
    tolerance = {"rtol": 2e-5, "atol": 2e-5} if dtype == torch.float32 else {}
    check(norms, *arguments, grad=True, **tolerance)


def test_a_large_mean_does_not_cancel(operator_set):
    x = torch.arange(10000.0, 10004.0).expand(1, 2, 4)
    check(lambda x: (F.layer_norm(x, (4,)), F.group_norm(x, 1)), x, atol=2e-3)


def test_half_precision_is_computed_in_float32():
    x, weight = torch.randn(3, 300).bfloat16() + 8, torch.randn(300).bfloat16()
    check(lambda x, weight: F.layer_norm(x, (300,), weight), x, weight)


@pytest.mark.parametrize("dynamic", [False, True])
def test_rms_norm_by_hand_is_one_node_each_way(dynamic):
    def block(x, weight, matrix):
        return x + llama_norm(x, weight) @ matrix

    x, weight, matrix = torch.randn(2, 5, 24), torch.randn(24), torch.randn(24, 24)
    record = check(block, x, weight, matrix, grad=True, dynamic=dynamic, rtol=1e-5, atol=1e-4)
    assert record.nodes["RMSNorm"] == record.backward_nodes["RMSNormGrad"] == 1
    assert not {"Reduce", "Pointwise"} & record.backward_nodes.keys()


def test_look_alikes_of_rms_norm_keep_their_meaning():
    def near_misses(x, weight):
        normal = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)
        other = F.layer_norm(x, (4,))
        return (
            x * torch.rsqrt(x.pow(2).mean(-1) + 0.1),
            x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 0.1),
            normal * weight[:, None],
            other * other[0],
            x / (x * x).mean(-1, keepdim=True).add(0.2).sqrt() * (1 + weight) + weight,
        )

    check(near_misses, torch.randn(4, 4), torch.randn(4), grad=True)


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_dropout_and_the_residual_sum_join_the_norm(rate):
    def block(x, residual, weight):
        total = F.dropout(x, rate) + residual
        return F.layer_norm(total, (37,), weight), total

    def run(optimize):
        torch.compiler.reset()
        torch.manual_seed(0)
        inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 5, 37), (2, 5, 37), 37]]
        with observers.observe(optimize=optimize) as observer:
            outputs = torch.compile(block, backend="ortbridge", options={"strict": True})(*inputs)
            gradients = torch.autograd.grad(outputs, inputs, [torch.randn(2, 5, 37)] * 2)
        return Record(observer.graphs, (outputs, gradients))

    fused, apart = run(True), run(False)
    torch.testing.assert_close(fused.outputs, apart.outputs)
    assert fused.nodes["LayerNorm"] == fused.backward_nodes["LayerNormGrad"] == 1
    if rate:
        assert fused.nodes["Pointwise"] < apart.nodes["Pointwise"]
        assert "Pointwise" not in fused.backward_nodes


def test_the_contrib_operator_set_takes_the_sum_into_rms_norm(monkeypatch):
    def block(x, residual, weight):
        total = x + residual
        return llama_norm(total, weight), total

    monkeypatch.setattr("ortbridge.runtime.providers.operator_set", lambda chosen: "contrib")
    record = check(block, torch.randn(2, 3, 8), torch.randn(2, 3, 8), torch.randn(8))
    assert record.nodes["SkipSimplifiedLayerNormalization"] == 1


@pytest.mark.parametrize("groups", [2, 8])
def test_groups_of_a_few_channels_that_come_last(groups):
    def function(x, weight):
        grouped = x.unflatten(1, (groups, -1))
        return F.group_norm(x, groups, weight), grouped.amax((2, 3, 4)), grouped.sum((0, 2, 3, 4))

    x = torch.randn(2, 24, 17, 19).contiguous(memory_format=torch.channels_last) + 3
    check(function, x, torch.randn(24), grad=True, rtol=1e-4, atol=1e-4)
