import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    monkeypatch.delenv("ORTBRIDGE_OPTIONS", raising=False)
    torch.compiler.reset()
    torch.manual_seed(0)
