"""The process holds each prepared weight once, however many graphs read it."""

import gc

import pytest
import torch
from conformance.compiling import compiled
from torch import nn

import ortbridge
from ortbridge import _core, observers
from ortbridge.capture.fx_import import FxImport
from ortbridge.runtime.providers import host_target


def bytes_in_use():
    gc.collect()
    return _core.arena_bytes_in_use()


def decoder():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=2000, n_embd=128, n_layer=2, n_head=2, use_cache=False)
    shapes = [(1, 9), (1, 23), (4, 12), (1, 1)]
    return GPT2LMHeadModel(config), [torch.randint(2000, shape) for shape in shapes]


def convolutions():
    layers = [(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(3)]
    sizes = [(1, 9), (1, 12), (2, 8), (3, 7)]
    return nn.Sequential(*sum(layers, ())), [torch.randn(n, 64, side, side) for n, side in sizes]


@pytest.mark.slow
@pytest.mark.parametrize("build", [decoder, convolutions])
@torch.no_grad()
def test_three_more_shapes_add_under_a_tenth_of_the_weights(build):
    model, (first, *others) = build()
    weights = sum(p.nbytes for p in model.eval().parameters())
    before, wrapped = bytes_in_use(), ortbridge.ORTModule(model, freeze=True, strict=True)
    with observers.observe() as observer:
        wrapped(first)
        once = bytes_in_use()
        for x in others:
            torch.testing.assert_close(wrapped(x)[0], model(x)[0], atol=1e-4, rtol=1e-4)
    assert len(observer.graphs) >= 3
    assert once - before > weights / 2
    assert bytes_in_use() - once < weights / 10


@torch.no_grad()
def test_a_new_graph_sees_a_write_that_left_no_trace():
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    earlier = ortbridge.ORTModule(model, freeze=True)
    earlier(x)
    model.weight.data[-1, -1] += 5
    torch.testing.assert_close(ortbridge.ORTModule(model, freeze=True)(x), model(x))


@torch.no_grad()
def test_one_weight_prepared_in_two_ways():
    class Both(nn.Linear):
        def forward(self, x):
            return x @ self.weight, x @ self.weight.T, x @ (self.weight * 2), x @ (self.weight * 3)

    model, x = Both(32, 32), torch.randn(2, 32)
    torch.testing.assert_close(compiled(model, freeze=True)(x), model(x))


def test_damaged_bytes_of_a_compiled_graph_are_refused():
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda x: [x.sin()])(torch.ones(3))
    graph, target = FxImport(traced, device=torch.device("cpu")).graph, host_target("native")
    (part,) = _core.partition(graph, target).steps
    whole = _core.compile(graph, part, target, True, False, _core.Quantization()).to_bytes()
    assert _core.Executable.from_bytes(whole).to_bytes() == whole
    for damaged in b"", whole[:-1], whole[:40] + bytes([whole[40] ^ 1]) + whole[41:]:
        with pytest.raises(ValueError, match="a compiled graph is"):
            _core.Executable.from_bytes(damaged)
