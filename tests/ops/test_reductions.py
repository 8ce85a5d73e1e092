"""Reductions, scans, sorting, softmax and losses, with our kernels and in standard ONNX."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import check

pytestmark = pytest.mark.usefixtures("operator_set")
NAN, INF = math.nan, math.inf


def test_reductions_and_their_gradients():
    def reductions(x):
        view = x.permute(2, 0, 1)[::2]
        return (
            [x.sum(), view.sum((0, 2), keepdim=True), view.mean(1), x.amax((0, 2)), view.max(0)],
            [x.var(1), torch.std_mean(view, (0, 1), correction=0), x.logsumexp(-1), x.argmin()],
            [x.norm(dim=(0, 2)), x.norm(3, dim=1), x.norm(INF), x.prod(1), x[0, 0, 0].sum(0)],
        )

    check(reductions, torch.randn(3, 4, 37), grad=True, rtol=2e-5, atol=2e-5)


def test_reductions_of_changing_shapes():
    def reductions(x):
        return (
            x.sum(0),
            x.mean(),
            x.var(1),
            x.max(1),
            x.cumsum(0),
            x.cummax(1),
            x.sort(1),
            x.softmax(0),
        )

    check(reductions, torch.randn(5, 7), dynamic=True, then=[(torch.randn(300, 130),)], atol=1e-4)


@pytest.mark.parametrize(
    "dtype", [torch.int64, torch.int8, torch.bool, torch.bfloat16, torch.float64]
)
def test_other_dtypes(dtype):
    def reductions(x):
        extremes = (
            x.amax(0),
            x.min(),
            x.max(1),
            x.cummax(1),
            x.sort(dim=0, stable=True, descending=True),
        )
        return x.sum(1), x.prod(0), x.any(0), x.all(), x.cumsum(1), extremes

    check(reductions, torch.randint(-3, 4, (4, 5)).to(dtype))


def test_large_integers_are_exact():
    x = torch.tensor([[2**31, 1, 2**53 + 1, 3, -(2**40)], [2**62, 2**62, 1, 2**62 + 1, -1]])
    check(lambda x: (x.amax(1), x.amin(0), x.sum(1), x.prod(0), x.argmax(1), x.topk(1)), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nan_and_infinity(dtype):
    def extremes(x):
        return (
            [x.amax(1), x.min(1), x.argmax(0), x.nansum(1), x.logsumexp(1), x.topk(2).values],
            [x.sort(stable=True), x.cummin(1), x.logcumsumexp(1), x.softmax(1), x.log_softmax(1)],
            [torch.ops.aten._safe_softmax(x, 1), x.softmax(0)],
        )

    rows = [[1, NAN, 3, NAN], [-INF] * 4, [2, INF, 0, -INF], [0.0, -0.0, 5, -INF]]
    check(extremes, torch.tensor(rows, dtype=dtype))


def test_empty_axes():
    def reductions(x):
        return x.sum(-1), x.mean(1), x.prod(1), x.all(1), x.any(1), x.logsumexp(1), x.T.topk(1)

    check(reductions, torch.empty(2, 0))


def test_long_sums_keep_their_precision():
    x = torch.full((2**20, 2), 0.1)
    columns, total = check(lambda x: (x.sum(0), x.sum()), x, rtol=1e-5).outputs
    assert columns.tolist() == pytest.approx([0.1 * 2**20] * 2, rel=1e-6)
    assert total.item() == pytest.approx(0.1 * 2**21, rel=1e-6)


def test_scans_sorting_and_softmax_with_gradients():
    def along_axes(x):
        return (
            [x.cumsum(0), x.cummax(1), x.logcumsumexp(0), x.sort(0), x.topk(3, largest=False)],
            [x.softmax(0), x.log_softmax(1), x[0, 0].softmax(0), x.detach().cumprod(1)],
        )

    check(along_axes, torch.randn(5, 19), grad=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_long_sorts_are_stable(dtype):
    x = (torch.randn(2, 500) * 9).round().div(3).to(dtype) * 2**33
    check(lambda x: (x.sort(stable=True), x.sort(stable=True, descending=True)), x)


def test_cross_entropy_and_nll_loss():
    def losses(x, target):
        weight = torch.linspace(0.5, 2, x.shape[-1])
        flat, labels = x.flatten(0, 1), target.flatten()
        return (
            F.cross_entropy(flat, labels),
            F.cross_entropy(flat, labels, weight, reduction="none"),
            F.cross_entropy(x.transpose(1, 2), target, weight),
            F.cross_entropy(flat, labels, label_smoothing=0.1, reduction="sum"),
            F.nll_loss(x.transpose(1, 2).contiguous(), target, weight),
            F.nll_loss(flat[0], labels[0]),
        )

    target = torch.tensor([[1, -100, 20], [0, 7, -100]])
    check(losses, torch.randn(2, 3, 21) * 5, target, grad=True)


def test_bfloat16_is_read_without_a_copy(operator_set):
    def loss(logits, target):
        return F.cross_entropy(logits.float().view(-1, 37), target, reduction="none")

    logits, target = torch.randn(2, 3, 37).bfloat16(), torch.tensor([0, 36, -100, 5, 5, 9])
    record = check(loss, logits, target, grad=True)
    sums = check(lambda x: (x.sum((0, 1)), x.sum(-1, dtype=torch.float32)), logits)
    if operator_set == "native":
        assert (record.nodes, record.backward_nodes) == (
            {"CrossEntropy": 1},
            {"CrossEntropyGrad": 1},
        )
        assert sums.nodes == {"Reduce": 2, "Pointwise": 1}


def test_cross_entropy_is_one_node_each_way(operator_set):
    x, target = torch.randn(4, 33) + 1000, torch.tensor([0, 32, -100, 5])
    record = check(lambda x, y: F.cross_entropy(x, y), x, target, grad=True, dynamic=True)
    if operator_set == "native":
        assert record.nodes["CrossEntropy"] == record.backward_nodes["CrossEntropyGrad"] == 1
        assert "LogSoftmax" not in record.nodes


def test_running_sums_of_many_rows():
    x = torch.randn(2, 37, 300)
    x[0, 3, 7], x[1, 20, 299], x[1, 1] = INF, NAN, -0.0
    check(lambda x: (x.cumsum(2), x.cumsum(1), x[:, :, ::3].cumsum(2)), x, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("first", [1e4, 1e6])
def test_a_variance_far_from_zero_and_from_the_first_element(first):
    x = torch.randn(20, 40000) + 1e4
    x[0], x[:, 0] = first, first
    check(lambda x: (torch.var_mean(x, 1), torch.var_mean(x, 0), x.var()), x, rtol=2e-5, atol=1e-6)
