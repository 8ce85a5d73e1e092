"""Compiles a model with the option `quantize`, and measures it against eager."""

import torch
from agreement import Record
from torch import nn

from ortbridge import observers

# Of a few layers with normal weights: one layer adds about 0.002, 0.012 or 0.085.
BOUNDS = {"bfloat16": 0.01, "int8": 0.035, "int4": 0.2}


def error_of(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return float((actual.detach() - expected).double().norm() / expected.detach().double().norm())


def mlp(width=96, hidden=200):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)).eval()


@torch.no_grad()
def run(model, *inputs, quantize="int8", dynamic=None, **options):
    """Gives what was compiled, and each input's error."""
    options = {"strict": True, "freeze": True, "quantize": quantize} | options
    compiled = torch.compile(model, backend="ortbridge", dynamic=dynamic, options=options)
    with observers.observe() as observer:
        outputs = [compiled(x) for x in inputs]
    errors = [error_of(y, model(x)) for x, y in zip(inputs, outputs, strict=True)]
    return Record(observer.graphs, outputs), errors


def formats_of(record):
    return {layer.name: layer.format for layer in record.graphs[0].layers}


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1000, 72)
        self.body = mlp(72, 128)
        self.head = nn.Linear(72, 1000, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.body(self.table(ids)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.reduce = nn.Conv2d(64, 80, 1)
        self.norm = nn.BatchNorm2d(80)
        self.spread = nn.Conv2d(80, 64, 3, padding=1)
        self.depthwise = nn.Conv2d(64, 64, 7, groups=64)
        self.strided = nn.Conv2d(64, 48, 1, stride=2)

    def forward(self, x):
        x = (x + self.spread(self.norm(self.reduce(x)).relu())).relu()
        return nn.functional.silu(self.strided(self.depthwise(x)))
