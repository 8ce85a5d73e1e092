import gc
import os

import pytest
import torch
from release_gaps import GAPS, RACE

# Verifies each graph after each pass, and runs each compiled graph from its bytes.
os.environ["ORTBRIDGE_VERIFY"] = "1"
# Also for the processes that tests start. A test of the cache names a folder of its own.
os.environ["ORTBRIDGE_CACHE_DIR"] = "off"


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := GAPS.get(item.name):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=not reason.startswith(RACE)))


def pytest_collection_finish():
    # Or each full collection walks all that the imports made.
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    monkeypatch.delenv("ORTBRIDGE_OPTIONS", raising=False)
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def cuda(monkeypatch):
    """By default, eager rounds the operands of a float32 convolution to 10 bits."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture(params=["native", "standard"])
def operator_set(request, monkeypatch):
    """Runs a test with our kernels, and again with their definitions in standard ONNX."""
    monkeypatch.setattr("ortbridge.runtime.providers.operator_set", lambda chosen: request.param)
    return request.param
