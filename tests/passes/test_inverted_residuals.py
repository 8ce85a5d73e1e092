"""The blocks of MobileNet and EfficientNet, whose convolutions run inside each other."""

import random

import pytest
import torch
from agreement import check
from torch import nn

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


class InvertedResidual(nn.Module):
    def __init__(self, activation, stride=1, dilation=1, shows=None, squeezes=False):
        super().__init__()
        self.widen = nn.Sequential(nn.Conv2d(8, 40, 1), nn.BatchNorm2d(40), activation())
        self.mix = nn.Sequential(
            nn.Conv2d(40, 40, 3, stride, dilation, dilation, groups=40), activation()
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(40, 40, 1), nn.Sigmoid())
        self.narrow = nn.Conv2d(40, 8, 1)
        self.adds, self.shows, self.squeezes = stride == 1, shows, squeezes

    def forward(self, x):
        wide = self.widen(x * 5)
        mixed = self.mix(wide)
        scaled = self.gate(mixed) * mixed if self.squeezes else mixed
        y = self.narrow(scaled)
        shown = {"wide": wide, "scaled": scaled}.get(self.shows)
        return (y + x if self.adds else y).clamp(-1, 2), shown


@pytest.mark.parametrize(
    ("settings", "convolutions"),
    [
        ({"activation": nn.ReLU6}, 1),
        ({"activation": nn.ReLU6, "stride": 2, "dilation": 3}, 1),
        ({"activation": nn.ReLU6, "shows": "wide"}, 2),
        ({"activation": nn.ReLU6, "shows": "scaled"}, 2),
        ({"activation": nn.SiLU}, 2),
        ({"activation": nn.Hardswish, "stride": 2}, 2),
    ],
)
def test_one_by_one_convolutions_join_the_depthwise_one(settings, convolutions):
    block = InvertedResidual(**settings).eval()
    x, later = (
        torch.randn(shape).to(memory_format=torch.channels_last)
        for shape in [(3, 8, 27, 53), (2, 8, 4, 5)]
    )
    assert check(block, x, freeze=True, **CLOSE).nodes["Conv"] == convolutions
    check(block, x, then=[(later,)], dynamic=True, freeze=True, **CLOSE)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_convolution_applies_the_gate_of_squeeze_and_excitation(freeze):
    x, later = torch.randn(3, 8, 9, 30), [(torch.randn(2, 8, 4, 5),)]
    fused, shown = (
        InvertedResidual(nn.SiLU, stride=2, squeezes=True, shows=shows).eval()
        for shows in (None, "scaled")
    )
    counts = [check(block, x, freeze=freeze, **CLOSE).nodes for block in (fused, shown)]
    assert counts[0]["Pointwise"] < counts[1]["Pointwise"]
    check(fused, x, then=later, dynamic=True, freeze=freeze, **CLOSE)
    check(fused, x, grad=True, rtol=1e-3, atol=1e-3)


class RandomBlock(nn.Module):
    """Some of an inverted residual's parts. It may write to its input between any two."""

    def __init__(self, rng):
        super().__init__()
        narrow = rng.choice([3, 8, 17])
        wide = rng.choice([narrow, 16, 37])
        kernel = rng.choice([3, 5])

        def activated(layer):
            return nn.Sequential(layer, rng.choice([nn.Identity, nn.ReLU6, nn.SiLU, nn.GELU])())

        widen = [activated(nn.Conv2d(narrow, wide, 1))] if wide != narrow else []
        mix = activated(nn.Conv2d(wide, wide, kernel, padding=kernel // 2, groups=wide))
        self.layers = nn.ModuleList([*widen, mix, nn.Conv2d(wide, narrow, 1, bias=kernel == 3)])
        self.gate = nn.Conv2d(wide, wide, 1) if rng.random() < 0.3 else None
        self.writes_after = rng.randrange(len(self.layers) + 1)
        self.shape = (rng.randint(1, 3), narrow, rng.randint(1, 9), rng.randint(22, 40))

    def forward(self, x, row):
        y = x
        for place, layer in enumerate(self.layers):
            if layer is self.layers[-1] and self.gate:
                y = y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()
            y = layer(y)
            if place == self.writes_after:
                x[:, :, :1] = row
        return y + x


@pytest.mark.parametrize("seed", range(12))
def test_random_blocks(seed):
    block = RandomBlock(random.Random(seed)).eval()
    x = torch.randn(block.shape).contiguous(memory_format=torch.channels_last)
    row = torch.randn_like(x[:, :, :1])
    check(block, x, row, freeze=True, dynamic=seed % 4 == 0, strides=False, **CLOSE)


def test_a_gated_input_is_written_before_its_convolution():
    convolution = nn.Conv2d(8, 8, 1)

    def function(x, gate, row):
        gated = x * gate
        x[:, :, :1] = row
        return convolution(gated) + x

    x = torch.randn(2, 8, 5, 30).contiguous(memory_format=torch.channels_last)
    check(function, x, torch.randn(2, 8, 1, 1), torch.randn(2, 8, 1, 30), **CLOSE)
