"""while_loop, scan and map as ONNX's Loop and Scan."""

import pytest
import torch
from agreement import check
from exported import FORMS, check_export, nodes_of
from torch import nn
from torch._higher_order_ops import map as torch_map
from torch._higher_order_ops import scan
from torch.utils.checkpoint import checkpoint


class Settling(nn.Module):
    """Steps until the state is small, so the count depends on the data, and may be 0."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        def step(h, total):
            return self.layer(h).tanh() / 2, total + h.sum(0) / h.shape[0]

        return torch.while_loop(lambda h, _: h.abs().max() > 0.01, step, (x, torch.zeros(4)))


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)

    def forward(self, xs):
        def step(h, x):
            h = (self.cell(h) + x).tanh()
            return h, {"sum": h.sum(-1), "twice": h * 2}

        last, steps = scan(step, torch.zeros_like(xs[0]), xs)
        return last, steps["sum"], steps["twice"]


def counted(x):
    def step(i, total):
        return i + 1, total + x.index_select(0, torch.full((1,), i))[0] * i

    count, total = torch.while_loop(lambda i, _: i < x.shape[0], step, (0, torch.zeros_like(x[0])))
    return total + count


def mapped(xs, weight):
    return torch_map(lambda x, w: (x @ w).softmax(-1), xs, weight)


def test_while_loop_with_gradients(operator_set):
    x = torch.randn(3, 4)
    record = check(Settling(), x, then=[(x / 30,), (x / 1e4,)], grad=True)
    assert record.nodes["Loop"] == 1
    assert record.backward_nodes["Loop"] >= 1


def test_while_loop_with_symbolic_sizes():
    record = check(Settling(), torch.randn(3, 4), then=[(torch.randn(7, 4),)], dynamic=True)
    assert len(record.graphs) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_integer_in_the_state(dynamic):
    assert check(counted, torch.randn(5, 3), dynamic=dynamic).nodes["Loop"] == 1


def test_two_loops_of_the_same_functions():
    check(lambda x: counted(x) + counted(x * 2), torch.randn(5, 3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_scan_with_gradients(operator_set, dynamic):
    longer = [(torch.randn(9, 3, 4),)]
    record = check(Recurrence(), torch.randn(5, 3, 4), then=longer, dynamic=dynamic, grad=True)
    assert record.nodes["Scan"] == len(record.graphs) // 2
    assert record.backward_nodes["Scan"] >= 1


def test_scan_backwards_along_another_axis():
    def sums(x):
        return scan(lambda a, b: (a + b, a * b), torch.ones(3), x, dim=1, reverse=True)

    check(sums, torch.randn(3, 6), grad=True)


def test_map_with_gradients(operator_set):
    assert check(mapped, torch.randn(5, 3, 4), torch.randn(4, 6), grad=True).nodes["Scan"] == 1


def test_a_branch_and_a_loop_inside_a_scan():
    def step(h, x):
        h = torch.cond(x.sum() > 0, lambda: h + x, lambda: h - x * 2)
        (small,) = torch.while_loop(lambda y: y.abs().sum() > 1, lambda y: (y / 2,), (h,))
        return h.clone(), small.clone()

    check(lambda xs: scan(step, torch.zeros(3), xs), torch.randn(6, 3))


def test_an_index_out_of_range_in_a_loop_raises():
    def picked(table, places):
        return torch_map(lambda i: table[i] * 2, places)

    compiled = torch.compile(picked, backend="ortbridge", options={"strict": True})
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        compiled(torch.randn(4), torch.tensor([[0], [9]]))


def test_nested_compile_regions_are_part_of_the_graph():
    @torch.compiler.nested_compile_region
    def block(x, weight):
        return (x @ weight).relu() + x

    @torch.compiler.nested_compile_region
    def outer(x, weight):
        y = checkpoint(lambda x: x.sin() * torch.tensor([1.0, 2, 3, 4]), x, use_reentrant=False)
        return block(block(y, weight), weight), y.sum()

    def function(x, weight):
        for _ in range(2):
            x, total = outer(x, weight)
        return block(x, weight.T) * total

    x, weight = torch.randn(3, 4), torch.randn(4, 4) / 2
    then = [(torch.randn(5, 4), weight)]
    check(function, x, weight, grad=True, then=then, rtol=1e-4, atol=1e-4)
    check_export(lambda x, weight: block(block(x, weight), weight), x, weight, ops="standard")


@pytest.mark.parametrize("ops", FORMS)
def test_export(ops):
    x, xs = torch.randn(3, 4), torch.randn(5, 3, 4)
    others = [(x / 1e4,), (torch.randn(6, 4),)]
    assert nodes_of(check_export(Settling(), x, ops=ops, dynamic=[0], then=others))["Loop"] == 1
    others = [(torch.randn(8, 2, 4),)]
    model = check_export(Recurrence(), xs, ops=ops, dynamic=[0, 1], then=others)
    assert nodes_of(model)["Scan"] == 1
    assert nodes_of(check_export(mapped, xs, torch.randn(4, 6), ops=ops))["Scan"] == 1
    check_export(counted, x, ops=ops)
