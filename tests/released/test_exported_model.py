"""A file that an earlier release exported with ops="native" must still run.

If a kernel's operands, attributes or packed layout have to change, raise the domain's version and
keep the old kernel. Running this file as a script stores a model for the current version.
"""

from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from exported import run, session_for
from torch import nn

import ortbridge

FOLDER = Path(__file__).with_name("stored")


def wave(*shape):
    """The same values with every version of PyTorch, which a seed does not promise."""
    return torch.arange(torch.Size(shape).numel()).double().square().sin().float().view(shape)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2))
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.positions = nn.Embedding(9, 8)
        self.norm = nn.LayerNorm(8)
        self.heads = nn.Linear(8, 24)
        for weight in self.parameters():
            weight.data = wave(*weight.shape) / 3

    def forward(self, image):
        x = self.depthwise(self.stem(image)).flatten(2).mT + self.positions(torch.arange(9))
        parts = self.heads(self.norm(x)).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)
        both = torch.cat([F.gelu(mixed), F.rms_norm(x, [8])], -1)
        return both.softmax(-1).mean(1)


@pytest.mark.parametrize("version", [1])
def test_a_stored_model_still_runs(version):
    path = FOLDER / f"domain_{version}.onnx"
    assert ("ortbridge", version) in [(x.domain, x.version) for x in onnx.load(path).opset_import]
    image = wave(3, 3, 8, 8)
    torch.testing.assert_close(run(session_for(path, "native"), image)[0], Model()(image))


if __name__ == "__main__":
    new = FOLDER / "new.onnx"
    ortbridge.export(Model(), wave(2, 3, 8, 8), new, dynamic_shapes=({0: "batch"},), ops="native")
    number = next(x.version for x in onnx.load(new).opset_import if x.domain == "ortbridge")
    new.rename(FOLDER / f"domain_{number}.onnx")
