"""Chains of elementwise steps become one node, whatever views lie between them."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from agreement import check

ONE = {"Pointwise": 1}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, b: torch.where(x > b, x.exp(), b) * 2 + 1,
        lambda x, b: (x + b).transpose(0, 1).sigmoid().permute(2, 0, 1) * 3,
        lambda x, b: ((x + b[:, 0, None]).flatten(0, 1) * 2).tanh(),
        lambda x, b: (x * b).sin()[:, 1:, ::2] + 1,
        lambda x, b: (x.transpose(0, 1) * 2).flatten(1),
        lambda x, b: x.transpose(0, 1).flatten(1) * 2,
        lambda x, b: ((y := x + b), y.relu(), y * y),
        lambda x, b: F.glu(x + b),
        lambda x, b: torch.cat([x + b, x * b], 1),
        lambda x, b: (x.bfloat16() * 3).float() + b,
    ],
)
def test_one_node(function, dynamic):
    tolerance = {"rtol": 1e-5, "atol": 1e-5}
    nodes = check(function, randn(6, 20, 36), randn(20, 36), dynamic=dynamic, **tolerance).nodes
    # Symbolic sizes add nodes that compute the views' strides.
    assert nodes["Pointwise"] == 1 if dynamic else nodes == ONE


def test_a_broadcast_operand_is_computed_once():
    assert check(lambda x, b: x * b.exp(), randn(100, 64), randn(64)).nodes == {"Pointwise": 2}


def test_groups_do_not_close_a_cycle():
    def function(x):
        y = x.exp()
        return y / y.sum(0), y

    assert check(function, randn(70, 50)).nodes["Pointwise"] == 2


def test_channels_last_is_kept_with_no_copy():
    x = randn(2, 20, 5, 7).contiguous(memory_format=torch.channels_last)
    record = check(lambda x, b: torch.cat([(x + b).relu(), x[:, :3]], 1), x, randn(20, 1, 1))
    assert record.nodes == {"Pointwise": 1, "Concat": 1}


def test_a_saved_result_keeps_its_operands_order():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run = torch.compile(lambda x, w: F.conv2d(F.conv2d(x, w).tanh(), w), backend="ortbridge")
        run(randn(2, 16, 9, 9), randn(16, 16, 3, 3).requires_grad_())
    assert {t.stride(1) for t in saved if t.shape == (2, 16, 7, 7)} == {1}


def test_a_view_may_depend_on_what_its_neighbour_computes():
    def function(x):
        positive = x[:4] > 0
        count = positive.sum().item()
        torch._check(count >= 0)
        torch._check(count <= 4)
        return positive, x.narrow(0, count, 4) * 2

    check(function, randn(8), then=[(-randn(8),)])


def test_old_contents_are_read_before_they_are_overwritten():
    def function(x, y):
        before = x * 2
        x.copy_(y.cumsum(0))
        return before + x.cumsum(1)

    check(function, randn(5, 7), randn(5, 7) + 1)


def test_a_long_chain_with_many_inputs_is_split():
    def function(*terms):
        total = terms[0]
        for index, term in enumerate(terms):
            total = total * 0.5 + term * index
        return total

    record = check(function, *(randn(19) + i for i in range(60)))
    assert 2 <= record.nodes["Pointwise"] <= 8


def rotary(x, cos, sin):
    x = x.transpose(1, 2)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def sliced_rotary(x, cos, sin):
    x = x.transpose(1, 2)
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


@pytest.mark.parametrize("function", [rotary, sliced_rotary])
def test_rotary_embedding_is_one_pass_each_way(function):
    cos, sin = randn(11, 32).cos(), randn(11, 32).sin()
    record = check(lambda x: function(x, cos, sin), randn(2, 11, 5, 32), grad=True)
    assert (record.nodes, record.backward_nodes) == (ONE, ONE)


def test_gradients_of_slices_are_joined_not_added():
    record = check(lambda x: (x[:, :3] * 2, x[:, 3:8] * 3, x[:, 9:] * 4), randn(5, 16), grad=True)
    assert record.backward_nodes["Concat"] == 1


def test_a_gated_activation_is_one_pass_each_way():
    record = check(lambda a, b: F.silu(a) * b, randn(50, 70), randn(50, 70) + 1, grad=True)
    assert (record.nodes, record.backward_nodes) == (ONE, ONE)


@pytest.mark.parametrize(
    ("function", "approximate"),
    [
        (
            lambda x: (
                0.5
                * x
                * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
            ),
            "tanh",
        ),
        (lambda x: x * 0.5 * (1 + (0.79788456 * x * (1 + 0.044715 * x * x)).tanh()), "tanh"),
        (lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2, "none"),
    ],
)
def test_gelu_written_by_hand_is_recognized(function, approximate):
    x = randn(50, 70) * 3
    written = check(lambda x: function(x * 2), x, grad=True, rtol=1e-5, atol=2e-5)
    builtin = check(lambda x: F.gelu(x * 2, approximate=approximate), x)
    assert torch.equal(written.outputs, builtin.outputs)


def test_what_only_resembles_gelu_is_left_alone():
    def function(x):
        other_constant = 0.5 * x * (1 + torch.erf(x * 0.7))
        y = x.clone()
        gate = 1 + torch.erf(y / math.sqrt(2))
        y.add_(1)
        return other_constant, gate * y * 0.5

    check(function, randn(50))


def _random_program(seed):
    """Steps that are exact in float32, over views, with values used any number of times."""
    choose = random.Random(seed)
    unary = [
        lambda x: x.transpose(0, -1),
        lambda x: x.permute(1, 2, 0),
        lambda x: x.reshape(x.shape[1], x.shape[0], -1),
        lambda x: x.flatten(1).abs().view(x.shape),
        lambda x: x.contiguous() - 1,
        lambda x: x[:1].expand(x.shape),
        lambda x: torch.cat([-x[..., 8:], x[..., :8]], -1),
        lambda x: F.pad(x[..., 8:], (8, 0)),
        lambda x: F.pad(x[..., :8], (0, 8)),
        lambda x: x.amax(1, keepdim=True) - x,
        lambda x: x.bfloat16().float(),
        lambda x: x * 2,
    ]
    binary = [torch.add, torch.sub, torch.maximum, lambda x, y: torch.where(x > y, x, 1 - y)]
    steps = [
        (choose.choice(unary), [choose.randrange(max(0, i - 3), i)])
        if choose.random() < 0.55
        else (choose.choice(binary), [i - 1, choose.randrange(i)])
        for i in range(2, 26)
    ]
    kept = [*choose.sample(range(2, 25), 3), 25]

    def function(x, y):
        values = [x, y]
        for step, operands in steps:
            values.append(step(*[values[i] for i in operands]))
        return [values[i] * 3 for i in kept]

    return function


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 60))]
)
def test_random_programs(seed):
    x = (randn(16, 16, 16) * 9).round()
    check(_random_program(seed), x, x.flip(0).permute(2, 0, 1), rtol=0, atol=0, strides=False)
