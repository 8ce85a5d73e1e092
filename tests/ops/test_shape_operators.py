"""Views, creation and assembly. Each family is one compiled function."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from agreement import check


def views(x):
    return [
        x.permute(2, 0, 1).reshape(-1),
        x.transpose(0, -1)[1:, ::2, -1],
        x[:, -100:100:3].squeeze().unsqueeze(-1),
        x[0, :, None].expand(2, -1, 3, -1),
        *x.split([1, x.shape[1] - 1], 1),
        x.diagonal(1, 0, 2),
        x.diagonal(-2, 2, 1),
        x.unfold(1, 2, 2),
        (x + 1).as_strided((2, 3), (2, 1), 1),
        x[:, 3:1],
    ]


def assembly(x):
    return [
        torch.cat([x, x.new_empty(0), x[:, :1], x[:, :0]], 1),
        torch.stack([x, x * 2], -1),
        x.slice_scatter(x[:, 1::2] * 2, 1, 1, None, 2),
        x.select_scatter(x[0] * 2, 0, -1),
        x.diagonal_scatter(x.diagonal(1, 1, 2) * 2, 1, 1, 2),
        F.pad(x, (1, -2, -1, 3), value=1),
        x.flip(0, 2),
        x.roll((1, -7), (0, 2)),
        x.roll(5),
        x.repeat(2, 1, 2, 1),
        x.triu(1),
        x.tril(-1),
    ]


def creation(x):
    rows = x.shape[0]
    return [
        x.new_zeros(rows, 2),
        torch.ones_like(x.transpose(0, 1)),
        torch.full((rows,), rows, dtype=torch.int16),
        torch.arange(rows),
        torch.arange(2000, 1, -rows),
        torch.arange(0.5, 3, 0.1),
        torch.eye(rows, 4),
        torch.tensor([[1.5, 2], [3, 4]], dtype=torch.bfloat16).t(),
        torch.full((2,), 0.1, dtype=torch.float16),
        x.clone().fill_(3),
    ]


@pytest.mark.parametrize("family", [views, assembly, creation])
@pytest.mark.parametrize("dynamic", [False, True])
def test_with_gradients(family, dynamic):
    more = [(torch.randn(4, 6, 9),)] if dynamic else []
    x = torch.randn(3, 5, 7)
    check(lambda x: [y * 2 for y in family(x)], x, grad=True, dynamic=dynamic, then=more)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16])
def test_other_dtypes(dtype):
    x = torch.randn(3, 5, 7).mul(3).to(dtype)
    check(lambda x: [y.clone() for y in views(x) + assembly(x)], x)


def test_views_cost_no_node():
    record = check(lambda x: x.t()[1:].unsqueeze(0).expand(2, -1, -1).sin(), torch.randn(3, 4))
    assert record.nodes.total() <= 2
    assert check(lambda x: x.t()[1:], torch.randn(3, 4)).nodes.total() == 0


def test_a_reshape_that_must_copy_copies_once():
    assert check(lambda x: x.t().reshape(2, 6), torch.randn(3, 4)).nodes == {"Pointwise": 1}


def some_view(x, choice):
    axis, kind = choice % x.ndim, choice // 7 % 5
    if kind == 0:
        return x.transpose(axis, -1)
    if kind == 1:
        return x.narrow(axis, x.shape[axis] // 3, (x.shape[axis] + 1) // 2)
    if kind == 2:
        return x.unsqueeze(axis).expand(*x.shape[:axis], 2, *x.shape[axis:])
    if kind == 3:
        return x.flatten(axis, min(axis + 1, x.ndim - 1))
    return x.unflatten(axis, (2 - x.shape[axis] % 2, -1))


@pytest.mark.parametrize("seed", range(4))
def test_random_chains_of_views(seed):
    generator = random.Random(seed)
    chains = [[generator.randrange(1000) for _ in range(6)] for _ in range(10)]

    def function(x):
        return [functools.reduce(some_view, choices, x).clone() for choices in chains]

    check(function, torch.randn(4, 6, 8))


@pytest.mark.filterwarnings("ignore::ortbridge.compiler.FallbackWarning")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float16])
def test_a_fill_that_the_dtype_cannot_hold_raises(dtype):
    compiled = torch.compile(lambda x: x + torch.full((2,), 1e6, dtype=dtype), backend="ortbridge")
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(torch.ones(2))
