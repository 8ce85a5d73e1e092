"""Layers that are alike are traced once, and layers that only look alike are not."""

import pytest
import torch
from agreement import check
from torch import nn
from torch.testing import assert_close

import ortbridge
from ortbridge import observers
from ortbridge.capture import layers, names
from ortbridge.torch_internals import tracing_state
from ortbridge.torch_internals.repeats.copies import TracedCall

pytestmark = pytest.mark.skipif(not tracing_state.is_checked_release(), reason="needs torch 2.13")
SPECIAL = []


class Layer(nn.Module):
    def __init__(self, index, body):
        super().__init__()
        self.linear, self.index, self.scale, self.body = nn.Linear(4, 4), index, 0.5, body

    def forward(self, x, *more):
        return self.body(self, x, *more)


def plain(layer, x):
    for _ in range(4):
        x = x + layer.linear(x).tanh() * layer.scale
    return x


class Stack(nn.Module):
    def __init__(self, body=plain, loop=None):
        super().__init__()
        self.layers = nn.ModuleList(Layer(index, body) for index in range(4))
        self.loop = loop or (lambda stack, layer, x, first: layer(x))
        self.notes = {}

    def forward(self, x):
        first = x = x * 2
        for layer in self.layers:
            x = self.loop(self, layer, x, first)
        return x


@pytest.fixture
def counts(monkeypatch):
    """How many calls Dynamo copied, and how many layers AOTAutograd took for one operator."""
    found = {"copied": 0, "outlined": 0}

    def counting(holder, name, key):
        function = getattr(holder, name)

        def counted(*arguments):
            result = function(*arguments)
            found[key] += key == "outlined" or result is not None
            return result

        monkeypatch.setattr(holder, name, counted)

    counting(TracedCall, "copy_for", "copied")
    counting(layers, "_replace", "outlined")
    return found


@pytest.mark.parametrize("grad", [False, True])
def test_layers_that_are_alike_are_traced_once(grad, counts):
    check(Stack(), torch.randn(3, 4), grad=grad, rtol=1e-4, atol=1e-4)
    assert counts == {"copied": 3, "outlined": 0 if grad else 4}


def by_index(layer, x):
    return plain(layer, x) + (1 if layer.index == 2 else 0)


def by_identity(layer, x):
    return layer.linear(x) + (1 if layer is SPECIAL[0] else 0)


def through_the_stack(layer, x):
    return layer.linear(x) + layer.stack[0].layers[0].linear.bias


def through_a_global(layer, x):
    return layer.linear(x) + SPECIAL[1].linear.bias


def counting_calls(layer, x):
    layer.stack[0].notes["calls"] = calls = layer.stack[0].notes.get("calls", 0) + 1
    return layer.linear(x) * calls


def with_a_setting(stack, layer, x, first):
    layer.scale = 0.1 * layer.index
    return layer(x)


def with_the_first_kept(stack, layer, x, first):
    layer.shared.setdefault("first", x)
    return layer(x)


def under_autocast(stack, layer, x, first):
    with torch.autocast("cpu", enabled=layer.index == 2):
        return layer(x).float()


def drawing(layer, x):
    return layer.linear(x) + next(layer.stack[0].notes["numbers"])


def with_an_iterator(stack, layer, x, first):
    stack.notes.setdefault("numbers", iter([1, 2, 3, 4]))
    return layer(x)


CASES = {
    "index": (by_index, None),
    "identity": (by_identity, None),
    "stack": (through_the_stack, None),
    "global": (through_a_global, None),
    "counter": (counting_calls, None),
    "setting": (plain, with_a_setting),
    "kept": (lambda layer, x: layer.linear(x) + layer.shared["first"], with_the_first_kept),
    "twice": (lambda layer, x, y: layer.linear(x) * y, lambda _, layer, x, first: layer(x, first)),
    "argument": (
        lambda layer, x, n: layer.linear(x) + n,
        lambda _, layer, x, first: layer(x, layer.index),
    ),
    "write": (lambda layer, x: x.add_(layer.linear(x)), None),
    "view": (lambda layer, x: layer.linear(x).flip(0).t().t(), None),
    "autocast": (plain, under_autocast),
    "iterator": (drawing, with_an_iterator),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_layers_that_only_look_alike(case):
    model, x, shared = Stack(*CASES[case]), torch.randn(3, 4), {}
    for layer in model.layers:
        layer.stack, layer.shared = (
            [model] if case in ("stack", "counter", "iterator") else None,
            shared,
        )
    SPECIAL[:] = model.layers[2], model.layers[0]
    actual = ortbridge.ORTModule(model, strict=True)(x)
    for state in (model.notes, shared):
        state.clear()
    tolerance = 0.05 if case == "autocast" else 1e-4
    assert_close(actual, model(x), atol=tolerance, rtol=tolerance)


@torch.no_grad()
def test_each_copy_has_its_own_guards():
    model, x = Stack(), torch.randn(3, 4)
    model.layers[3].linear.weight = model.layers[1].linear.weight
    wrapped = ortbridge.ORTModule(model, strict=True)
    assert_close(wrapped(x), model(x))
    model.layers[2].scale = 0.25
    assert_close(wrapped(x), model(x))


@torch.no_grad()
def test_each_copy_has_its_own_names_and_random_numbers(counts):
    def noisy(layer, x):
        return plain(layer, x) * 0 + x + torch.rand_like(x)

    with observers.observe() as seen:
        sums = ortbridge.ORTModule(Stack(noisy), strict=True)(torch.zeros(500, 4))
    assert counts == {"copied": 3, "outlined": 4}
    assert sums.var() == pytest.approx(4 / 12, rel=0.15)
    modules = set(map(names.module_of, seen.graphs[0].module.graph.nodes))
    assert {f"layers.{index}.linear" for index in range(4)} <= modules


@pytest.mark.slow
@torch.no_grad()
def test_the_tools_see_each_layer():
    model, x = (
        nn.Sequential(*(nn.TransformerEncoderLayer(64, 2, 64) for _ in range(3))).eval(),
        torch.randn(5, 2, 64),
    )
    assert ortbridge.verify(model, x).ok
    with observers.observe() as seen:
        ortbridge.ORTModule(model, freeze=True, quantize="int8", keep_precision=["1"])(x)
    kept = {layer.name[0] for layer in seen.graphs[0].layers if not layer.format}
    assert kept == {"1"}
