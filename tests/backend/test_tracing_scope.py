import logging
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from exported import check_export
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import ortbridge
from ortbridge.ops.overrides import overrides_installed


def traces_our_operator():
    def loss(logits, target):
        return F.cross_entropy(logits, target)

    traced = make_fx(loss, tracing_mode="symbolic")(torch.randn(3, 4), torch.zeros(3).long())
    return "ortbridge" in traced.code


def test_another_thread_does_not_see_the_overrides():
    with overrides_installed(), ThreadPoolExecutor(1) as other:
        assert traces_our_operator()
        assert not other.submit(traces_our_operator).result()
    assert not traces_our_operator()


@torch.library.custom_op("tracing_scope::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def seen_during_export(look):
    """What `look` gives in another thread at each stage of an export's tracing."""
    seen = []

    @pause.register_fake
    def ask(x):
        seen.append(other.submit(look).result(60))
        return torch.empty_like(x)

    class Shared(nn.Module):
        """A submodule with two names has torch.export wrap every submodule that is read."""

        def __init__(self):
            super().__init__()
            self.first = self.second = nn.Linear(2, 2)

        def forward(self, x):
            return pause(self.second(self.first(x)))

    with ThreadPoolExecutor(1) as other, pytest.raises(NotImplementedError, match="pause"):
        ortbridge.export(Shared(), torch.ones(2), "never written.onnx")
    assert len(seen) >= 2
    return seen


def test_eager_work_in_another_thread_does_not_see_an_export():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3)), torch.randn(2, 3, 8, 8)
    model.named = layer = nn.Identity()

    def look():
        backends = torch.backends
        return (
            (backends.mkldnn.enabled, backends.cudnn.enabled, torch._C._get_nnpack_enabled()),
            (torch.is_grad_enabled(), logging.getLogger("torch._guards").disabled),
            (repr(math.pow(2, 3)), max(x[0, 0, 0, 0], x[0, 0, 0, 0] + 1, x.sum()).item()),
            (model.named is layer, model(x).tolist()),
        )

    expected = look()
    assert all(seen == expected for seen in seen_during_export(look))


@pytest.mark.filterwarnings("ignore:.*torch.compile is ignored")
def test_a_compiled_function_in_another_thread_works_during_an_export():
    x = torch.arange(3.0)
    compiled = torch.compile(lambda x: x * 2, backend="ortbridge", options={"strict": True})
    expected = compiled(x).tolist()
    assert all(seen == expected for seen in seen_during_export(lambda: compiled(x).tolist()))


@pytest.mark.xfail(strict=True, reason="PyTorch keeps these two flags for the whole process")
def test_another_thread_is_not_told_that_it_is_being_compiled():
    def look():
        return torch.compiler.is_compiling() or torch.compiler.is_exporting()

    assert not any(seen_during_export(look))


def test_the_choice_of_a_library_puts_no_bound_on_a_size():
    """oneDNN and NNPACK are chosen by the batch, and stay on."""
    batch = {0: torch.export.Dim("batch")}
    model, larger = nn.Conv2d(2, 2, 3), torch.randn(40, 2, 5, 5)
    check_export(
        model, larger[:2], ops="standard", dynamic=(batch,), then=[(larger,), (larger[:1],)]
    )
