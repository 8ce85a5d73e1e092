import pytest
import torch
from conformance.compiling import compiled

import ortbridge
from ortbridge.torch_internals import releases


def test_an_untested_release_gets_one_warning(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0a0+git"))
    releases.warn_if_untested.cache_clear()
    with pytest.warns(UserWarning, match=r"torch 2\.99.*tested with torch 2\.10 to") as caught:
        ortbridge.ORTModule(torch.nn.Sequential(*(ortbridge.ORTModule(torch.nn.ReLU()),) * 2))
    assert len(caught) == 1


def test_a_patch_names_what_it_misses(monkeypatch):
    monkeypatch.delattr(torch._dynamo.utils, "graph_break_reasons")
    with pytest.raises(RuntimeError, match=r"has no torch\._dynamo\.utils\.graph_break_reasons"):
        ortbridge.ORTModule(torch.nn.ReLU())


def test_a_patch_of_the_backend_names_what_it_misses(monkeypatch):
    monkeypatch.delattr(torch.ops.aten.cross_entropy_loss.default, "_op_dk")
    with pytest.raises(Exception, match=r"has no .*_op_dk, which ortbridge relies on"):
        compiled(lambda x: x + 1)(torch.ones(2))
