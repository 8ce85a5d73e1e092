"""Nodes that call PyTorch's own kernels from inside a graph."""

import pytest
import small_models
import torch
import torch.nn.functional as F
from agreement import check
from conformance.compiling import compiled
from marks import slow_but
from torch import nn

import ortbridge
from ortbridge.compiler import FallbackWarning
from ortbridge.ops.cuda_only import CUDA_ONLY

HALF = {"rtol": 0.03, "atol": 0.03}


@pytest.mark.slow
@pytest.mark.parametrize("name", slow_but(small_models.NAMES, "gpt2", "resnet"))
def test_outputs_and_gradients_at_changing_sizes(gpu, name):
    model, x = (part.to(gpu) for part in small_models.build(name))
    then = [(x.repeat_interleave(2, 0),)]
    check(model, x, grad=True, dynamic=True, then=then, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", slow_but(small_models.NAMES, "llama"))
def test_autocast_is_as_near_to_float32_as_eagers(gpu, name):
    model, x = (part.to(gpu) for part in small_models.build(name))

    def gradients(run, autocast):
        with torch.autocast(gpu, torch.bfloat16, enabled=autocast):
            y = run(x).float()
        weights = torch.arange(y.numel(), device=gpu).view(y.shape).sin()
        found = torch.autograd.grad(y, list(model.parameters()), weights, materialize_grads=True)
        return torch.cat([part.flatten() for part in (y.detach(), *found)])

    exact = gradients(model, False)
    ours, eagers = ((gradients(run, True) - exact).norm() for run in (compiled(model), model))
    assert ours < 2 * eagers


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_product_stays_in_its_dtype(gpu, dtype):
    x = torch.randn(8, 16, dtype=dtype, device=gpu)
    record = check(lambda x, y: F.linear(x @ x.t(), y[:, :8], y[0, :8]), x, x + 1, **HALF)
    assert record.nodes == {"aten::mm": 1, "aten::linear": 1}
    check(lambda x: torch.baddbmm(x[:, :8], x[None], x.t()[None], alpha=0.5, beta=2), x, **HALF)


def test_rows_are_padded_for_the_tensor_cores(gpu):
    model = nn.Linear(256, 301).to(gpu, torch.bfloat16)
    x = torch.randn(264, 256, device=gpu).bfloat16()
    record = check(lambda x: model(x).log_softmax(1), x, grad=True, rtol=0.03, atol=0.2)
    assert any("padded" in text for _, text in record.graphs[1].partitions[0].programs)
    check(model, x, grad=True, rtol=0.03, atol=0.2)


def test_autocast_casts_the_weights_in_one_launch_and_not_their_gradients(gpu):
    model = nn.Sequential(*(nn.Linear(24, 24, bias=False) for _ in range(4))).to(gpu)
    with torch.autocast(gpu, torch.bfloat16):
        record = check(model, torch.randn(5, 24, device=gpu), grad=True, **HALF)
    assert record.nodes == {"CastAll": 1, "aten::mm": 4}
    assert record.backward_nodes == {"aten::mm": 8}


def test_autocast_does_not_reach_a_product_that_the_model_keeps_from_it(gpu):
    def function(x):
        with torch.autocast(gpu, enabled=False):
            return x @ x

    with torch.autocast(gpu, torch.bfloat16):
        check(function, torch.randn(8, 8, device=gpu))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolutions_and_pools(gpu, dtype):
    layers = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.AvgPool2d(2), nn.ConvTranspose2d(8, 8, 2, groups=4)]
    x = torch.randn(2, 3, 10, 10, device=gpu, dtype=dtype)
    tolerance = {"rtol": 0.05, "atol": 0.1} if dtype == torch.bfloat16 else {"atol": 1e-4}
    check(nn.Sequential(*layers).to(gpu, dtype), x, grad=True, **tolerance)
    check(lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True), x, grad=True)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_resizing(gpu, mode):
    x = torch.randn(2, 3, 5, 6, device=gpu)
    record = check(lambda x: F.interpolate(x, (8, 7), mode=mode), x, grad=True, atol=1e-4)
    assert not [op for op in record.nodes + record.backward_nodes if op.startswith("ortbridge::")]


def test_a_loss_under_autocast_is_float32(gpu):
    model, target = nn.Linear(8, 8).to(gpu), torch.arange(4, device=gpu)
    with torch.autocast(gpu, torch.bfloat16):
        check(lambda x: F.cross_entropy(model(x), target), torch.randn(4, 8, device=gpu), **HALF)


def test_an_operand_gets_the_strides_that_eager_gives_it(gpu):
    def function(x):
        return x.t().contiguous().cumsum(0), x[:, 1::2].sort(0), x[:1].expand(3, -1).topk(2)

    check(function, torch.randn(6, 8, device=gpu), grad=True)


@pytest.mark.parametrize(
    ("mask_of", "is_kept"),
    [
        (lambda rows, columns, x: (rows >= 0).expand(8, 8), False),
        (lambda rows, columns, x: columns <= rows, False),
        (lambda rows, columns, x: columns <= rows + 1, True),
        (lambda rows, columns, x: (columns <= rows) | (x[0, 0, :, :8] > 1e9), True),
        (lambda rows, columns, x: (columns <= rows).index_fill_(1, columns[-1:], True), True),
    ],
)
def test_a_mask_that_no_input_changes_is_dropped_if_it_can_be(gpu, mask_of, is_kept):
    def function(x):
        places = torch.arange(8, device=x.device)
        return F.scaled_dot_product_attention(x, x, x, mask_of(places[:, None], places, x))

    record = check(function, torch.randn(2, 2, 8, 16, device=gpu), grad=True, atol=1e-4)
    assert ("Pointwise" in record.nodes) == is_kept


@pytest.mark.parametrize("assigns", [False, True])
def test_a_mask_that_is_written_through_a_view_is_kept(gpu, assigns):
    def function(x):
        mask = torch.ones(8, 8, dtype=torch.bool, device=x.device)
        if assigns:
            mask.t()[3] = False
        else:
            mask[:, 3].zero_()
        return F.scaled_dot_product_attention(x, x, x, mask)

    check(function, torch.randn(2, 2, 8, 16, device=gpu), atol=1e-4)


def test_explain_shows_them_as_pytorchs(gpu):
    with torch.no_grad():
        report = ortbridge.explain(lambda x: (x @ x).relu(), torch.randn(4, 4, device=gpu))
    (partition,) = report.graphs[0].partitions
    assert (partition.nodes.total(), partition.pytorch_kernels) == (1, {"aten::mm": 1})
    assert "ONNX Runtime runs 1 operator, and PyTorch 1." in str(report)


def test_a_failed_factorization_raises_eagers_error(gpu):
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        compiled(torch.linalg.cholesky)(-torch.eye(2, device=gpu))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_the_fused_cells_of_cuda_traces_are_the_cpus_cells(kind, has_bias):
    cell, aten = kind(3, 4, has_bias), torch.ops.aten
    x, h, c, dh, dc = (torch.randn(2, n, requires_grad=True) for n in (3, 4, 4, 4, 4))
    given = (x @ cell.weight_ih.t(), h @ cell.weight_hh.t())
    biases = (cell.bias_ih, cell.bias_hh)
    if kind is nn.LSTMCell:
        wanted = cell(x, (h, c))
        *results, saved = CUDA_ONLY[aten._thnn_fused_lstm_cell.default](*given, c, *biases)
        backward = CUDA_ONLY[aten._thnn_fused_lstm_cell_backward_impl.default]
        found = backward(dh, dc, c, results[1], saved, has_bias)
        leaves = (given[0], c, biases[0])
    else:
        wanted, c = (cell(x, h),), h.clone()
        *results, saved = CUDA_ONLY[aten._thnn_fused_gru_cell.default](*given, c, *biases)
        found = CUDA_ONLY[aten._thnn_fused_gru_cell_backward.default](dh, saved, has_bias)
        leaves = (*given, c, *biases)
    torch.testing.assert_close(results, list(wanted))
    leaves = [leaf for leaf in leaves if leaf is not None]
    gradients = torch.autograd.grad(results, leaves, (dh, dc)[: len(results)])
    torch.testing.assert_close([part for part in found if part is not None], list(gradients))


def test_a_branch_is_left_to_pytorch(gpu):
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,))

    x = torch.ones(3, device=gpu)
    with pytest.warns(FallbackWarning, match="cond has no lowering"):
        check(function, x, then=[(-x,)], strict=False)
