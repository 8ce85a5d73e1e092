"""A tensor that a loop fills is written in place."""

import random

import pytest
import torch
from agreement import check
from exported import check_export

STEPS = 12


def rows(out, x, i):
    out[i] = x


def columns(out, x, i):
    out.transpose(0, 1)[:, i] = x


def sums(out, x, i):
    out[i] += x
    out[0] += x


def cells(out, x, i):
    out[i, 1:3] = x[:2]


def by_index(out, x, i):
    out[torch.tensor([i, STEPS - 1 - i])] = torch.stack([x, -x])


def from_the_row_before(out, x, i):
    out[i] = (out[i - 1].clone() * x).sin() + x


def filling(assign):
    def fill(x, w):
        out = x.new_zeros(STEPS, *x.shape)
        for i in range(STEPS):
            x = (x @ w).tanh()
            assign(out, x, i)
        return out

    return fill


def whole_copies(graph):
    (part,) = graph.partitions
    return sum(part.node_counts[f"ortbridge.{op}"] for op in ("Concat", "ScatterSlices"))


@pytest.mark.parametrize(
    ("assign", "dynamic"),
    [
        pytest.param(assign, dynamic, marks=[pytest.mark.slow] * (dynamic and assign is not rows))
        for assign in (rows, columns, sums, by_index, from_the_row_before)
        for dynamic in (False, True)
    ],
)
def test_a_filled_tensor_is_not_copied_at_each_step(assign, dynamic):
    x, w = torch.randn(5, 8), torch.randn(8, 8) / 3
    record = check(filling(assign), x, w, grad=True, dynamic=dynamic, atol=1e-4, rtol=1e-4)
    assert max(map(whole_copies, record.graphs)) <= 4


def test_the_gradient_of_a_loop_that_reads_rows():
    def walk(xs):
        h = xs[0]
        for i in range(1, 80):
            h = (h * xs[i] + xs[i - 1]).tanh()
        return h

    assert max(map(whole_copies, check(walk, torch.randn(80, 8), grad=True).graphs)) <= 4


def test_parts_of_rows():
    check(filling(cells), torch.randn(5, 8), torch.randn(8, 8) / 3, grad=True, atol=1e-4, rtol=1e-4)


def test_an_exported_file_writes_in_place_and_keeps_its_weights():
    start = torch.randn(STEPS, 4)

    def fill(x):
        out = torch.cat([start[:2], start[2:] * 2])
        for i in range(STEPS):
            out[i] = out[i] * x + out[i - 1]
        return out

    model = check_export(fill, torch.randn(4), ops="native", then=[(torch.randn(4),)])
    assert sum(node.op_type == "CopyInto" for node in model.graph.node) >= STEPS - 3


def random_assignments(seed):
    """Writes to two tensors and to an input, and reads their old states early and late."""
    pick = random.Random(seed)
    steps = [(pick.randrange(9), *(pick.randrange(n) for n in (2, 6, 6))) for _ in range(24)]

    def program(x, state):
        tensors, kept = [x.clone(), x * 2], []
        for kind, which, i, j in steps:
            out, other = tensors[which], tensors[1 - which]
            if kind == 0:
                out[i] = other[j]
            elif kind == 1:
                out[:, i] = out[j].clone().sin()
            elif kind == 2:
                out[i] = out[j].clone()
            elif kind == 3:
                out[i, j] += 1
            elif kind == 4:
                out[torch.tensor([i])] = other[j] * 0.5
            elif kind == 5:
                kept.append(out[i].clone())
            elif kind == 6:
                kept.append(out.clone())
            elif kind == 7:
                out[i] = state[j].clone()
                state[i] = other[j].detach()
            elif kept:
                out[i] = kept[j % len(kept)].sum(0).cos()
        return tensors[0] @ tensors[1], [old * tensors[0] for old in kept], kept[:1]

    return lambda x, state: program(x, state.detach())


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=[pytest.mark.slow] * (s >= 8)) for s in range(80)]
)
def test_random_assignments(seed):
    x, state = torch.randn(2, 6, 6)
    check(random_assignments(seed), x, state, grad=seed % 2 == 0, atol=1e-4, rtol=1e-4)
