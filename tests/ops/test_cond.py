"""torch.cond as ONNX's If."""

import math

import onnx
import pytest
import torch
import torch.nn.functional as F
from agreement import check
from exported import FORMS, check_export, nodes_of
from torch import nn

import ortbridge
from ortbridge.compiler import FallbackWarning


def both_ways(*shape):
    x = torch.rand(shape) + 0.1
    return {"then": [(-x,)]}, x


class Experts(nn.Module):
    """Weights, views, a constant and a second branch inside the first, and two results."""

    def __init__(self):
        super().__init__()
        self.first, self.wide, self.narrow = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(3, 6)

    def forward(self, x):
        def positive(h):
            y = F.layer_norm(self.wide(h), [6])
            y = torch.cond(x.max() > 2, torch.sin, lambda y: y.softmax(-1), (y,))
            return y, y.sum(0) / x.shape[0]

        def negative(h):
            return self.narrow(h[:, ::2]), h[-1] * torch.arange(6)

        y, summary = torch.cond(x.sum() > 0, positive, negative, (self.first(x).tanh(),))
        return y * 2, summary


def all_ways(rows):
    x = torch.rand(rows, 4) + 0.1
    return [(x,), (x + 2,), (-x,)]


def test_values_and_gradients(operator_set):
    first, *others = all_ways(5)
    record = check(Experts(), *first, then=others, grad=True)
    assert record.nodes["If"] == 2
    assert record.backward_nodes["If"] >= 2


def test_frozen_weights_and_symbolic_sizes():
    first, *others = all_ways(5) + all_ways(2)
    record = check(Experts(), *first, then=others, dynamic=True, freeze=True)
    assert len(record.graphs) == 1
    assert record.nodes["Pointwise"] > 0


@pytest.mark.parametrize("ops", FORMS)
def test_export(ops):
    first, *others = all_ways(5) + all_ways(2)
    model = check_export(Experts(), *first, ops=ops, dynamic=[0], then=others)
    assert nodes_of(model)["If"] == 1


def test_a_condition_on_a_size_and_a_size_that_no_operand_has():
    def function(x, y):
        n = y.shape[0]
        return torch.cond(n > 4, lambda x: x * n, lambda x: x + torch.arange(n).sum(), (x,))

    x = torch.randn(3)
    record = check(function, x, torch.ones(6), then=[(x, torch.ones(2))], dynamic=True)
    assert len(record.graphs) == 1


def uneven(x):
    y = torch.cond(x.sum() > 0, lambda x: x[:2].exp(), lambda x: x.repeat(2), (x,))
    return y + 1, y.sum()


def test_results_of_different_sizes():
    more, x = both_ways(5)
    check(uneven, x, **more)
    check_export(uneven, x, ops="standard", **more)


def test_only_the_branch_that_is_taken_runs():
    def lookup(x, index):
        return torch.cond(index.max() < 3, lambda: x[index], lambda: x[:2] * 0, ())

    x = torch.randn(3)
    check(lookup, x, torch.tensor([2, 0]), then=[(x, torch.tensor([7, 0]))])
    with pytest.raises(RuntimeError, match="out of"):
        torch.compile(lookup, backend="ortbridge")(x, torch.tensor([-7, 0]))


def test_a_branch_reads_an_input_that_is_then_written():
    def function(x):
        y = torch.cond(x.sum() > 0, torch.clone, torch.neg, (x,))
        x.mul_(3)
        return y

    more, x = both_ways(4)
    check(function, x, **more)


def test_a_pool_in_a_branch_decides_the_opset():
    def function(x):
        def pooled(x):
            return F.max_pool2d(x, 2, 2, 1, ceil_mode=True).sum()

        return torch.cond(x.sum() > 0, pooled, torch.sum, (x,))

    more, x = both_ways(1, 1, 5, 5)
    model = check_export(function, x, ops="standard", **more)
    assert onnx.helper.make_opsetid("", 22) in model.opset_import


@pytest.mark.parametrize(
    ("side", "reason"),
    [
        (lambda x: torch.linalg.eigvals(x.diag()).abs(), "aten.*linalg_eig.* has no lowering"),
        (lambda x: x + (torch.rand(4) > 1), "draws random numbers"),
    ],
)
def test_what_a_branch_cannot_hold_leaves_it_to_pytorch(side, reason):
    def function(x):
        return torch.cond(x.sum() > 0, side, torch.cos, (x * 2,)) + 1

    more, x = both_ways(4)
    with pytest.warns(FallbackWarning, match=f"cond has a branch in which .*{reason}"):
        check(function, x, strict=False, **more)


def test_export_names_what_a_branch_cannot_hold(tmp_path):
    def function(x):
        return torch.cond(x.sum() > 0, torch.lgamma, torch.cos, (x,))

    with pytest.raises(NotImplementedError, match=r'(?s)branch in which aten.lgamma.*ops="native"'):
        ortbridge.export(function, torch.ones(3), tmp_path / "model.onnx")


def test_export_takes_max_in_a_branch_for_max():
    """torch.export alone gives the minimum."""

    def extremes(x):
        n = x.shape[0]
        return x * max(n, 3) + min(n, 4) + max(x[0], x[1]) + max([n, 1, 2 * n]) + math.pow(n, 2)

    def function(x):
        return torch.cond(x.sum() > 0, extremes, torch.neg, (x,))

    check_export(function, torch.rand(5), ops="standard", dynamic=[0], then=[(torch.rand(2),)])
