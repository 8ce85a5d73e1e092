"""A backward pass frees each saved activation when it has done with it."""

import gc
import weakref

import pytest
import torch
from agreement import check
from process_memory import peak_growth
from torch import nn
from torch.utils.checkpoint import checkpoint

from ortbridge import _core

ROWS, WIDTH, DEPTH = 1 << 16, 16, 10
ACTIVATION = ROWS * WIDTH * 4


@torch.library.custom_op("saved_activations::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)
double.register_autograd(lambda ctx, slope: double(slope))


class Chain(nn.Module):
    """Each layer saves one activation, and has a gradient of that size."""

    def __init__(self, end=torch.neg):
        super().__init__()
        self.shifts = nn.ParameterList(torch.randn(ROWS, WIDTH) for _ in range(DEPTH))
        self.mixes = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 4 for _ in range(DEPTH))
        self.end = end

    def forward(self, x):
        for mix, shift in zip(self.mixes, self.shifts, strict=True):
            x = (x @ mix + shift).tanh()
        return self.end(x.mean())


def gradients(model, loss, **settings):
    return torch.autograd.grad(loss, list(model.parameters()), **settings)


def assert_agree(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got - wanted).abs().max() < 1e-4 * wanted.abs().max()


def release_free_pages():
    """The arena does so when a session dies."""
    torch.compile(lambda x: x + 1, backend="ortbridge")(torch.ones(1))
    torch.compiler.reset()
    gc.collect()


def test_gradients_take_the_place_of_activations():
    model, x = Chain(), torch.randn(ROWS, WIDTH)
    compiled = torch.compile(model, backend="ortbridge", options={"strict": True})
    assert_agree(gradients(model, compiled(x)), gradients(model, model(x)))
    loss = compiled(x)
    release_free_pages()
    assert peak_growth(lambda: gradients(model, loss)) < ACTIVATION * DEPTH / 2


@pytest.mark.filterwarnings("ignore::ortbridge.compiler.FallbackWarning")
def test_a_backward_pass_with_a_fallback_frees_them_too():
    """There they come from malloc, which may keep its pages, so this watches them go."""
    model, x, arena_sizes = Chain(double), torch.randn(ROWS, WIDTH), []

    def unpack(tensor):
        copy = tensor.clone()
        if copy.nbytes == ACTIVATION:
            note = lambda: arena_sizes.append(_core.arena_bytes_in_use())  # noqa: E731
            weakref.finalize(copy.untyped_storage(), note)
        return copy

    with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
        loss = torch.compile(model, backend="ortbridge")(x)
    assert_agree(gradients(model, loss), gradients(model, model(x)))
    assert arena_sizes[-1] - arena_sizes[0] > ACTIVATION * DEPTH / 2


def test_whoever_else_needs_the_activations_keeps_them():
    model, x = Chain(), torch.randn(ROWS, WIDTH)
    expected = gradients(model, model(x))
    compiled = torch.compile(model, backend="ortbridge", options={"strict": True})

    loss = compiled(x)
    for retains in (True, False):
        assert_agree(gradients(model, loss, retain_graph=retains), expected)
    with pytest.raises(RuntimeError, match="second time"):
        gradients(model, loss)

    assert_agree(gradients(model, checkpoint(compiled, x, use_reentrant=False)), expected)

    seen = []

    def pack(tensor):
        seen.append((tensor, tensor.clone()))
        return tensor

    for hooks in [(pack, lambda tensor: tensor), (torch.clone, torch.clone)]:
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            loss = compiled(x)
        assert_agree(gradients(model, loss), expected)
    assert len(seen) >= DEPTH
    assert all(torch.equal(*pair) for pair in seen)


def test_two_equal_calls_with_sizes_that_depend_on_data():
    def function(x):
        return x[(x > 0).nonzero().squeeze(1)].sin(), x[(x > 0).nonzero().squeeze(1)].cos()

    check(function, torch.randn(9), grad=True)
