"""ortbridge.lowering and ortbridge.onnx_node."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from exported import FORMS, check_export, nodes_of

import ortbridge
from ortbridge.compiler import FallbackWarning


def operator(function):
    """Only PyTorch can run it, as the compiler never sees inside."""
    op = torch.library.custom_op(f"users::{function.__name__}", function, mutates_args=())
    op.register_fake(function)
    return op


@operator
def scaled_sum(x: torch.Tensor, y: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
    return (x + y * factor).T.contiguous().T


scaled_sum.register_autograd(
    lambda ctx, grad: (grad, scaled_sum(grad * 0, grad, ctx.factor), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[2]),
)


@ortbridge.lowering(scaled_sum)
def _(x, y, factor):
    if factor < 0:
        return NotImplemented
    total = y * factor
    total += x
    return total


@operator
def soft(x: torch.Tensor, alpha: float) -> torch.Tensor:
    return F.celu(x, alpha)


@ortbridge.lowering("users::soft")
def _(x, alpha):
    return ortbridge.onnx_node("Celu", x, alpha=alpha)


@operator
def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tuple(half.contiguous() for half in (x * x.sigmoid()).chunk(2, 1))


@ortbridge.lowering(torch.ops.users.halves)
def _(x):
    gated = ortbridge.onnx_node("com.microsoft.QuickGelu", x, like=x, alpha=1.0)
    return ortbridge.onnx_node("Split", gated, axis=1, num_outputs=2)


@operator
def mistaken(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def test_in_other_operators_with_gradients(operator_set):
    x, y = torch.randn(2, 3, 4)
    record = check(lambda x, y: scaled_sum(x, y).T.view(-1) * 3, x, y, grad=True)
    assert [len(graph.partitions) for graph in record.graphs] == [1, 1]


def test_as_onnx_nodes(operator_set):
    then = [(torch.randn(5, 6),)]
    record = check(lambda x: halves(soft(x.T, 0.5).T * 2), torch.randn(3, 6), then=then)
    assert record.nodes["Celu"] == record.nodes["QuickGelu"] == record.nodes["Split"] == 2


@pytest.mark.parametrize("ops", FORMS)
def test_export(ops):
    x, then = torch.randn(3, 4), [(torch.randn(6, 4),)]
    model = check_export(lambda x: soft(scaled_sum(x, x), 2.0), x, ops=ops, dynamic=[0], then=then)
    assert nodes_of(model)["Celu"] == 1


def test_a_declined_call_runs_in_pytorch():
    with pytest.warns(FallbackWarning, match="scaled_sum"):
        check(lambda x: scaled_sum(x, x, -1.5), torch.randn(2, 2), strict=False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.double(), r"gives \[\(torch.float64, \(2, 3\)\)\], but the operator"),
        (lambda x: ortbridge.onnx_node("Transpose", x) + 1, "shape"),
        (lambda x: ortbridge.onnx_node("NoSuchThing", x), "NoSuchThing"),
        (lambda x: ortbridge.onnx_node("Add", x, 1), "must be tensors or None, not 1"),
        (lambda x: ortbridge.onnx_node("Elu", x, alpha=x), "the attribute alpha must be"),
    ],
)
def test_a_wrong_lowering_is_an_error(function, message):
    ortbridge.lowering(mistaken)(function)
    with pytest.raises(RuntimeError, match=message):
        check(lambda x: mistaken(x), torch.randn(2, 3))


def test_what_cannot_be_given_a_lowering():
    @torch.library.custom_op("users::writes", mutates_args=["x"])
    def writes(x: torch.Tensor) -> None:
        x.zero_()

    with pytest.raises(ValueError, match="writes to an argument"):
        ortbridge.lowering(writes)
    with pytest.raises(ValueError, match="built in"):
        ortbridge.lowering("aten::relu")
    with pytest.raises(TypeError, match="'users::absent' is none"):
        ortbridge.lowering("users::absent")
    with pytest.raises(RuntimeError, match="only inside"):
        ortbridge.onnx_node("Relu", torch.ones(1))
