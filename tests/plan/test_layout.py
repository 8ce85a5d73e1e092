"""Strides, aliasing and mutation of a graph's inputs and outputs."""

import gc

import pytest
import torch
import torch.nn.functional as F
from agreement import check


def layouts():
    base = torch.randn(4, 6, 5, 3)
    return [
        base.permute(2, 0, 3, 1),
        base.contiguous(memory_format=torch.channels_last),
        base[1:, ::2],
        base[:, :1].expand(4, 7, 5, 3),
        base[2:],
        base.flatten().unfold(0, 5, 2),
        base[:0],
        base[1, 2, 3, 1],
    ]


@pytest.mark.parametrize("grad", [False, True])
def test_inputs_of_any_layout(grad):
    check(lambda *xs: [(x.sin(), x.flatten() * 2) for x in xs], *layouts(), grad=grad)


def test_negative_bit():
    x = torch.randn(3, dtype=torch.complex64).conj().imag
    compiled = torch.compile(lambda x: x + 1, backend="ortbridge", options={"strict": True})
    torch.testing.assert_close(compiled(x), x + 1)


def same_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


@pytest.mark.parametrize("grad", [False, True])
def test_outputs_alias_as_in_eager(grad):
    def function(x):
        y = x * 2
        return x, x.t()[1:], y, y, y[1], y.expand(2, 3, 4), y.clone(), x * 2, x.clone(), x * 1

    x = torch.randn(5, 4)[2:]
    actual = check(function, x, grad=grad).outputs
    expected = function(x)
    for i in range(len(actual)):
        assert actual[i].storage_offset() == expected[i].storage_offset()
        for j in range(i):
            assert same_memory(actual[i], actual[j]) == same_memory(expected[i], expected[j]), (
                i,
                j,
            )


def test_outputs_are_the_callers():
    def function(x):
        return torch.ones(3), torch.arange(3.0).exp(), x + 1

    compiled = torch.compile(function, backend="ortbridge", options={"strict": True})
    x = torch.zeros(3)
    for output in compiled(x):
        output.fill_(7).resize_(1000)
    kept = compiled(x)
    del compiled
    torch.compiler.reset()
    gc.collect()
    torch.testing.assert_close(kept, function(x))


def test_writing_an_output_does_not_change_a_gradient():
    def function(x):
        y = x @ x
        return y.clone(), y @ y

    gradients = []
    for run in (function, torch.compile(function, backend="ortbridge", options={"strict": True})):
        x = torch.eye(3).add(1).requires_grad_()
        copy, result = run(x)
        copy.detach().zero_()
        gradients.append(torch.autograd.grad(result.sum(), x))
    torch.testing.assert_close(*gradients)


def test_writes_reach_inputs_of_any_layout():
    def function(*xs):
        return [x.mul_(2).add_(1).sin() for x in xs]

    check(function, *[x for x in layouts() if x.ndim != 2 and 0 not in x.stride()])


def test_writes_through_views():
    def function(x, y):
        old = x.flip(0)
        x[1:, ::2] = 5
        x.t()[0] += y
        x.diagonal().neg_()
        y.unsqueeze(0).zero_()
        return old, x[0]

    check(function, torch.randn(3, 4), torch.randn(3))


def test_swap():
    def function(x, y):
        old = x.clone()
        x.copy_(y.t())
        y.copy_(old)

    check(function, torch.randn(3, 3), torch.randn(3, 3))


def test_a_write_from_itself():
    check(lambda x: x.copy_(x.t().clone()), torch.randn(40, 40))


def test_overlapping_inputs():
    def function(a, b):
        a.add_(1)
        return b * 2

    actual, expected = torch.arange(6.0), torch.arange(6.0)
    compiled = torch.compile(function, backend="ortbridge", options={"strict": True})
    torch.testing.assert_close(
        compiled(actual[:4], actual[2:]), function(expected[:4], expected[2:])
    )
    torch.testing.assert_close(actual, expected)


def test_a_write_bumps_the_version():
    x = torch.ones(3)
    torch.compile(lambda x: x.add_(1), backend="ortbridge", options={"strict": True})(x)
    assert x._version > 0


def test_retain_graph():
    x = torch.randn(3, 3, requires_grad=True)
    y = torch.compile(lambda x: (x @ x).tanh() @ x, backend="ortbridge", options={"strict": True})(
        x
    )
    (expected,) = torch.autograd.grad(((x @ x).tanh() @ x).sum(), x)
    for keep in (True, False):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x, retain_graph=keep)[0], expected)


def loss_then_write(x, w):
    logits = x @ w
    loss = F.cross_entropy(logits, torch.arange(4))
    logits /= 2
    return loss, logits


def mask_then_write(x, w):
    mask = (x @ w > 0) | torch.eye(4).bool()
    y = F.scaled_dot_product_attention(x, x, w, mask).mul_(2)
    return y, mask.logical_not_()


def gelu_then_write(x, w):
    h = x @ w
    h += 0.5 * h * (1 + torch.erf(h / 2**0.5))
    return h


@pytest.mark.parametrize("function", [loss_then_write, mask_then_write, gelu_then_write])
def test_what_eager_does_not_save_may_be_written(function):
    check(function, *torch.randn(2, 4, 4), grad=True, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "outputs",
    [lambda y: (y[:1], y[1:]), lambda y: (y, y.view(-1)), lambda y: (F.relu6(y),)],
    ids=["halves", "base and view", "clamped"],
)
def test_the_caller_may_write_an_output_in_training(outputs):
    def function(x, w):
        return outputs(x @ w)

    x, w, gradients = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True), []
    for run in (function, torch.compile(function, backend="ortbridge", options={"strict": True})):
        results = run(x, w)
        results[0].mul_(2)
        gradients.append(torch.autograd.grad(sum(y.square().sum() for y in results), w))
    torch.testing.assert_close(*gradients)


def test_a_bfloat16_input_is_read_before_and_after_a_write():
    def function(cache):
        old = cache.float()
        cache[0] = old.sum(0)
        return old @ cache.float().T

    check(function, torch.randint(4, (4, 4)).bfloat16())


class Remembering(torch.nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read = read
        self.weight = torch.nn.Parameter(torch.randn(3, 3, 3))
        self.register_buffer("state", torch.rand(3, 3, 6)[..., ::2] + 1)

    def forward(self, x):
        y = self.read(x, self.state, self.weight)
        self.state.lerp_(x.detach().exp(), 0.5)
        return y


@pytest.mark.parametrize(
    "read",
    [
        lambda x, state, weight: (x - state) * weight,
        lambda x, state, weight: x * weight * state.rsqrt(),
        lambda x, state, weight: x * weight * state[0].clone(),
        lambda x, state, weight: x + F.conv1d(F.pad(state, (2, 0)), weight),
    ],
)
def test_gradients_use_a_buffer_as_it_was_before_its_update(read):
    x = torch.randn(3, 3, 3)
    check(Remembering(read), x, then=[(x,)], grad=True, rtol=1e-4, atol=1e-5)


def test_logits_that_are_returned_and_saved_are_not_copied():
    def function(x, w, target):
        logits = x @ w
        return F.cross_entropy(logits.view(-1, 4), target), logits

    record = check(function, torch.randn(2, 2, 3), torch.randn(3, 4), torch.arange(4), grad=True)
    texts = [text for _, text in record.graphs[0].partitions[0].programs]
    assert "input float32; output %0" not in texts
