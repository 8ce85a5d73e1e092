"""Backward passes with create_graph=True, and torch.func inside a compiled function."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_same, check
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import ortbridge
from ortbridge.compiler import FallbackWarning

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def penalty(model, x):
    y = model(x)
    return y.mean() + (slope(y, x).flatten(1).norm(dim=1) - 1).square().mean()


def residual(model, x):
    """As a physics loss has it: the gradients by the weights are third derivatives."""
    y = model(x)
    return (slope(slope(y, x)[:, 0], x)[:, 0] + y[:, 0]).square().mean()


def gradients(loss, model, x):
    x = x.clone().requires_grad_()
    value = loss(model, x)
    return value, torch.autograd.grad(value, [x, *model.parameters()], materialize_grads=True)


def compare(loss, model, *inputs, strict=True):
    ours = ortbridge.ORTModule(copy.deepcopy(model), strict=strict)
    for x in inputs:
        assert_same(gradients(loss, ours, x), gradients(loss, model, x), "result", **CLOSE)
        assert_same(list(ours.buffers()), list(model.buffers()), "buffer", **CLOSE)


def small():
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 1))


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.inner, self.function = small(), function

    def forward(self, x):
        return self.function(self.inner, x)


def test_gradient_penalty_with_spectral_norm_and_batch_norm():
    normed = nn.utils.parametrizations.spectral_norm
    layers = normed(nn.Conv2d(3, 4, 4, 2, 1)), nn.BatchNorm2d(4), nn.LeakyReLU(0.2), nn.MaxPool2d(2)
    critic = nn.Sequential(*layers, nn.Flatten(), normed(nn.Linear(16, 1)))
    compare(penalty, critic, *torch.randn(2, 5, 3, 8, 8))


def test_third_derivatives():
    compare(residual, small(), torch.randn(6, 2), torch.randn(9, 2))


def test_attention_and_norms():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)
    x, ours = torch.randn(2, 5, 8), ortbridge.ORTModule(copy.deepcopy(layer), strict=True)
    with sdpa_kernel(SDPBackend.MATH):
        expected = gradients(penalty, layer, x)
    assert_same(gradients(penalty, ours, x), expected, "result", **CLOSE)


@pytest.mark.parametrize(
    "function",
    [
        lambda inner, x: inner(x).view(-1)[1:],
        lambda inner, x: checkpoint(inner, x, use_reentrant=False),
        lambda inner, x: torch.fft.rfft(inner(x) * x).abs(),
        lambda inner, x: x * 2,
    ],
)
def test_views_checkpoints_and_constant_slopes(function):
    compare(penalty, Around(function), torch.randn(6, 2))


def test_a_step_of_meta_learning():
    def after_a_step(model, x):
        weights = list(model.parameters())
        steps = torch.autograd.grad(model(x).square().mean(), weights, create_graph=True)
        return sum((w - step).square().sum() for w, step in zip(weights, steps, strict=True))

    compare(after_a_step, small(), torch.randn(6, 2))


def test_random_numbers_are_those_of_the_forward_pass():
    def noisy(x):
        attended = F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)
        return F.dropout(x * x, 0.5) * torch.randn_like(x) + attended.square()

    compiled = torch.compile(noisy, backend="ortbridge", options={"strict": True})
    x = torch.randn(2, 2, 5, 4, requires_grad=True)
    y = compiled(x)
    torch.rand(3)
    before = torch.get_rng_state()
    recorded = slope(y, x)
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(recorded, torch.autograd.grad(y.sum(), x)[0], "slope", **CLOSE)


def test_too_many_sizes_run_in_pytorch_with_one_warning():
    model = nn.Sequential(nn.Tanh(), nn.Linear(2, 1))
    with pytest.warns(FallbackWarning, match="more than 8 sizes") as caught:
        compare(penalty, model, *(torch.randn(n, 2) for n in range(2, 14)), strict=False)
    assert len(caught) == 1


def test_an_input_that_was_written_gives_no_wrong_value():
    compiled = torch.compile(lambda x, y: (x + y).exp(), backend="ortbridge")
    x, y = torch.randn(3, requires_grad=True), torch.randn(3)
    result = compiled(x, y)
    y.add_(1)
    with pytest.warns(UserWarning, match="written to after the call"):
        first = slope(result, x)
    assert_same(first, result, "slope")
    with pytest.raises(RuntimeError, match="double backward"):
        first.sum().backward()


def test_an_ordinary_backward_pass_lets_go_of_the_inputs():
    x = torch.randn(4, 2)
    alive, loss = weakref.ref(x), ortbridge.ORTModule(small())(x).sum()
    loss.backward()
    del x
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.vmap(torch.func.grad(f)),
        lambda f: lambda x: torch.func.hessian(f)(x[0]),
        lambda f: lambda x: torch.func.jacrev(f)(x[0]),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),)),
    ],
)
def test_functional_transforms_inside_a_compiled_function(transform):
    def transformed(x, weight):
        return transform(lambda row: (row @ weight).tanh().square().sum())(x)

    check(transformed, torch.randn(5, 3), torch.randn(3, 4), grad=True, **CLOSE)
