"""A snapshot stands in for a model's guards, and misses no change that they would notice."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ortbridge
from ortbridge.torch_internals import compiled_graph_count, quick_guards, tracing_state

pytestmark = pytest.mark.skipif(not tracing_state.is_checked_release(), reason="needs torch 2.13")
OFFSET = 1.0


def shifted(x, by=2.0):
    return x + by + OFFSET


def doubled(x, by=2.0):
    return x * by


def scaler(factor):
    return lambda x: x * factor


class Settings:
    gain = 1.5


class Model(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, 2)])
        self.register_buffer("mean", torch.ones(2))
        self.factors, self.table, self.settings = [0.5], {"a": 1.0}, Settings()
        self.scale, self.rate = scaler(3.0), 0.25

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        for value in self.table.values():
            x = x * value + 1
        x = self.scale(shifted(x)) * self.factors[0] * self.settings.gain * self.rate
        return (x - self.mean) ** self.power + getattr(self, "extra", 0)


@pytest.fixture
def walks(monkeypatch):
    """Tells of each call whether it needed more than the snapshot."""
    monkeypatch.setattr(quick_guards, "_FEWEST_GUARDS", 1)
    found, passes = [], quick_guards._Watch.passes

    def noting(watch, variables):
        hits, result = watch._hits, passes(watch, variables)
        found.append(watch._hits != hits + 1)
        return result

    monkeypatch.setattr(quick_guards._Watch, "passes", noting)
    return found


def changes(model, patch):
    module = sys.modules[__name__]
    yield patch.setattr(model, "rate", 0.75)
    yield model.factors.__setitem__(0, 4.0)
    yield model.table.update(b=2.0)
    yield patch.setattr(Settings, "gain", 2.5)
    yield patch.setattr(model.settings, "gain", 3.5)
    yield patch.setattr(Model, "power", 2)
    yield patch.setattr(module, "OFFSET", 5.0)
    yield patch.setattr(shifted, "__defaults__", (7.0,))
    yield patch.setattr(shifted, "__code__", doubled.__code__)
    yield patch.setattr(model.scale.__closure__[0], "cell_contents", 6.0)
    yield patch.setattr(model, "extra", 1, raising=False)
    yield model.layers[0].register_forward_hook(lambda layer, given, result: -result)
    yield setattr(model.mean, "data", torch.ones(1))
    yield model.layers.append(nn.Tanh())
    yield setattr(model.layers[1], "__class__", nn.Sigmoid)


# Dynamo would free each float that changes, and trace twice for it.
@torch._dynamo.config.patch(specialize_float=True)
@torch.no_grad()
def test_no_change_is_missed(walks, monkeypatch):
    model, x = Model(), torch.randn(3, 2)
    wrapped = ortbridge.ORTModule(model, strict=True)
    wrapped(x)
    for _ in changes(model, monkeypatch):
        assert_close(wrapped(x), model(x))
        walks.clear()
        assert_close(wrapped(x), model(x))
        assert walks == [False]


@torch.no_grad()
def test_other_weights_and_instances_need_no_graph_and_are_not_kept(walks):
    models, x, before = [Model(), Model()], torch.randn(3, 2), compiled_graph_count()
    compiled = [torch.compile(model, backend="ortbridge") for model in models]
    for turn in range(8):
        if turn == 3:
            models[0].layers[0].weight = nn.Parameter(torch.randn(2, 2))
        walks.clear()
        assert_close([call(x) for call in compiled], [model(x) for model in models])
    assert walks == [False, False]
    assert compiled_graph_count() - before == 1

    weight = weakref.ref(models[1].layers[0].weight)
    del models[1], compiled[1]
    gc.collect()
    assert weight() is None
    fresh = Model()
    assert_close(torch.compile(fresh, backend="ortbridge")(x), fresh(x))


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))

    def forward(self, x):
        self.total.add_(1)
        return x * 2


@torch.no_grad()
def test_a_buffer_may_come_as_the_argument(walks):
    wrapped = ortbridge.ORTModule(Accumulating(), strict=True)
    for _ in range(2):
        wrapped(torch.ones(2))
    assert wrapped(wrapped.total).tolist() == [8, 8]


@torch.no_grad()
def test_a_reset_and_a_stance_reach_a_wrapper():
    wrapped, x = ortbridge.ORTModule(nn.Linear(2, 2), strict=True), torch.ones(2)
    wrapped(x)
    with torch.compiler.set_stance("force_eager"), torch.profiler.profile() as profile:
        wrapped(x)
    assert "aten::linear" in {event.name for event in profile.events()}
    before = compiled_graph_count()
    torch.compiler.reset()
    wrapped(x)
    assert compiled_graph_count() == before + 1
