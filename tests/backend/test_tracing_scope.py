from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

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
