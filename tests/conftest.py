import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    monkeypatch.delenv("ORTBRIDGE_OPTIONS", raising=False)
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["native", "standard"])
def dialect(request, monkeypatch):
    """Runs a test with our kernels, and again with their definitions in standard ONNX."""
    monkeypatch.setattr("ortbridge.providers.dialect", lambda chosen: request.param)
    return request.param
