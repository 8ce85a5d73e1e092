"""Memory that is given back or refused, and sizes at and past the limits. See also `make soak`."""

import gc
import weakref

import pytest
import torch
from agreement import check
from conformance.compiling import compiled
from torch import nn

import ortbridge
from ortbridge import _core
from ortbridge.backend import backend
from ortbridge.compiler import FallbackWarning


def bytes_in_use():
    gc.collect()
    return _core.arena_bytes_in_use()


@pytest.mark.parametrize("wrap", [compiled, ortbridge.ORTModule])
@pytest.mark.parametrize("mode", ["frozen", "training"])
def test_a_dropped_model_is_freed(wrap, mode):
    before = bytes_in_use()
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
    weight = weakref.ref(model[0].weight)
    fast = wrap(model, freeze=mode == "frozen")
    with torch.set_grad_enabled(mode == "training"):
        if mode == "training":
            fast(torch.ones(128, 256)).sum().backward()
        result = fast(torch.ones(128, 256))
    assert bytes_in_use() > before + 100_000
    del model, fast, result
    assert bytes_in_use() < before + 10_000
    assert weight() is None


@pytest.mark.parametrize("too_large", ["result", "intermediate"])
def test_a_failed_allocation_is_an_exception_and_the_model_still_works(too_large):
    def outer(x):
        table = (x[:, None] * x).softmax(-1)
        return table if too_large == "result" else table @ x

    fast = torch.compile(outer, backend=backend, dynamic=True, options={"strict": True})
    small, large = torch.randn(5), torch.zeros(2**23)
    fast(small)
    before = bytes_in_use()
    with pytest.raises(RuntimeError, match=r"out of memory|can't allocate"):
        fast(large)
    assert bytes_in_use() <= before + 1000
    torch.testing.assert_close(fast(small), outer(small))


def test_the_highest_rank_runs():
    def work(x):
        y = (x.transpose(0, -1) * x).softmax(3)
        return y.sum((1, 5)), y.cumsum(2), torch.cat([y, x], 7), y @ x, y.flip(0), y.sort(0)[0]

    check(work, torch.randn([2, 1] * (_core.MAX_RANK // 2 - 1) + [2, 2]), grad=True)


def test_a_higher_rank_is_refused_by_name():
    x = torch.randn([1] * _core.MAX_RANK + [3])
    with pytest.raises(Exception, match=f"more than {_core.MAX_RANK} dimensions"):
        compiled(lambda x: x.sin())(x)
    with pytest.warns(FallbackWarning, match="dimensions"):
        assert torch.equal(compiled(lambda x: x.cos(), strict=False)(x), x.cos())


def test_a_larger_graph_is_refused_by_name(monkeypatch):
    def loop(x):
        for _ in range(10):
            x = x.sin()
        return x

    monkeypatch.setattr("ortbridge.backend.fallback.MOST_NODES", 10)
    x = torch.randn(3)
    with pytest.raises(Exception, match="more than 10 nodes"):
        compiled(loop)(x)
    with pytest.warns(FallbackWarning, match="body of a long loop"):
        assert torch.equal(compiled(loop, strict=False)(x), loop(x))


def test_a_larger_graph_is_refused_before_it_is_traced_again(monkeypatch):
    monkeypatch.setattr("ortbridge.backend.fallback.MOST_NODES", 3)
    monkeypatch.delattr("ortbridge.torch_internals.aot_autograd")
    with pytest.warns(FallbackWarning, match=r"3 of 3 operators in the call at .*test_limits"):
        assert compiled(lambda x: x.neg().abs().neg(), strict=False)(torch.ones(())) == -1


@pytest.mark.slow
def test_a_dropped_wrapper_takes_its_graphs_along():
    class Broken(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return x.sin() if x.sum() > 0 else x.cos()

    def graphs_after_one_more():
        ortbridge.ORTModule(Broken(4, 4))(torch.randn(2, 4)).sum().backward()
        gc.collect()
        gc.collect()
        return sum(type(x) is torch.fx.Graph for x in gc.get_objects())

    before = graphs_after_one_more()
    assert [graphs_after_one_more() for _ in range(2)][-1] <= before
