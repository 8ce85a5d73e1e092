"""Stored native files that hold each packed format still give their models' answers.

Run as a script, this writes those files. Packed weights depend on a layout, a rotation and a table
of levels, none of which may change.
"""

from pathlib import Path

import onnx
import torch
from torch import nn

import ortbridge

BOUNDS = {"int8": 0.03, "int4": 0.15, "exact": 1e-6}


def wave(*shape):
    count = torch.Size(shape).numel()
    return torch.arange(1, count + 1).double().square().sin().float().view(shape)


class Layers(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.weight = nn.Parameter(wave(70, 40), requires_grad=False)
        self.filters = nn.ParameterList([wave(40, 70, 1, 1), wave(16, 70, 2, 2)])
        for name, dtype in (("half_weight", torch.float16), ("levels", torch.int8)):
            self.register_buffer(name, (100 * wave(70, 20)).to(dtype))
        self.kind = kind

    def forward(self, x):
        if self.kind == "exact":
            whole = torch._int_mm((100 * x).to(torch.int8), self.levels).float()
            return x @ self.half_weight.float(), x @ self.levels.float(), whole
        image = x.T.reshape(1, 70, 5, 6)
        return x @ self.weight, *(nn.functional.conv2d(image, f) for f in self.filters)


def file_of(kind):
    return Path(__file__).with_name("stored") / f"formats_1_{kind}.onnx"


@torch.no_grad()
def test_the_stored_files_give_their_models_answers():
    x, formats = wave(31, 70)[1:], set()
    for kind, bound in BOUNDS.items():
        for ours, eagers in zip(ortbridge.Session(file_of(kind))(x), Layers(kind)(x), strict=True):
            assert (ours - eagers).norm() < bound * eagers.norm()
        nodes = onnx.load(file_of(kind)).graph.node
        formats |= {a.s.decode() for node in nodes for a in node.attribute if a.name == "format"}
    assert formats == {"int8", "refined_int8", "int4", "exact_int8"}


if __name__ == "__main__":
    for kind in BOUNDS:
        quantize = None if kind == "exact" else kind
        ortbridge.export(Layers(kind), wave(30, 70), file_of(kind), ops="native", quantize=quantize)
