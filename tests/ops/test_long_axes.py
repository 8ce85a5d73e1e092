"""Operators on one long axis take no table that is as long as the axis."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from conformance.compiling import compiled
from exported import check_export
from process_memory import peak_growth

OPERATORS = {
    "flip": lambda x: x.flip(-1),
    "reflect": lambda x: F.pad(x, (200, 31), "reflect"),
    "replicate": lambda x: F.pad(x, (7, 200), "replicate"),
    "reflect and cut": lambda x: F.pad(x, (-3, 31), "reflect"),
    "replicate in 2-d": lambda x: F.pad(x[:, :, None], (2, -1, 0, 1), "replicate"),
    "linear": lambda x: F.interpolate(x, scale_factor=2, mode="linear"),
    "corners": lambda x: F.interpolate(
        x, size=x.shape[-1] * 2 - 1, mode="linear", align_corners=True
    ),
    "nearest": lambda x: F.interpolate(x, scale_factor=1.5),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=0.3, mode="nearest-exact"),
    "average": lambda x: F.avg_pool1d(x, 5, 2, 2, ceil_mode=True),
    "average inside": lambda x: F.avg_pool1d(x, 4, 1, 1, count_include_pad=False),
    "bilinear": lambda x: F.interpolate(x[:, :, None], scale_factor=(1, 2), mode="bilinear"),
    "a column": lambda x: F.avg_pool2d(x[..., None], (3, 1)),
    "adaptive": lambda x: F.adaptive_avg_pool1d(x, x.shape[-1] // 3 + 1),
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_values_and_gradients(name, dynamic):
    x, then = torch.randn(2, 3, 40_001), [(torch.randn(2, 3, 201),)] * dynamic
    record = check(OPERATORS[name], x, grad=True, dynamic=dynamic, then=then, atol=1e-4, rtol=1e-4)
    assert not {"Range", "Resample", "GatherSlices"} & {*record.nodes, *record.backward_nodes}


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_coordinates_round_as_eagers_do(mode):
    x = torch.randn(1, 1, 100_003)
    check(lambda x: F.interpolate(x, size=137_777, mode=mode), x, atol=1e-4, rtol=1e-4)


def test_exported_padding_of_any_length():
    def function(x):
        return OPERATORS["reflect and cut"](x), OPERATORS["linear"](x)

    for ops in "standard", "native":
        x, then = torch.randn(1, 1, 300), [(torch.randn(1, 1, 77),)]
        check_export(function, x, ops=ops, dynamic=[2], then=then)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_flips_of_any_axes_and_layout(dtype):
    x = torch.randint(100, (3, 19, 2, 70)).to(dtype)

    def flips(x):
        views = x, x.permute(0, 2, 3, 1), x[:, ::2, :, 3:], x[:, :1].expand(3, 4, 2, 70)
        return [view.flip(axes) for view in views for axes in ([-1], [0, 1], [0, 1, 2, 3])]

    check(flips, x)


def growth_over_the_tensors(name):
    function = OPERATORS.get(name) or (
        lambda x: torch.diagonal_scatter(x.view(2000, -1), x[0, 0, :2000])
    )
    compiled(function)(torch.ones(1, 1, 4_000_000))
    x, fast, results = torch.ones(1, 1, 16_000_000), compiled(function), []
    growth = peak_growth(lambda: results.append(fast(x)))
    return growth / max(x.nbytes, results[0].nbytes)


@pytest.mark.slow
def test_peak_memory():
    names = ["flip", "reflect", "replicate", "linear", "nearest", "average", "diagonal"]
    # In this process, the arena's idle pages would hide what is taken.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        growths = dict(zip(names, fresh.map(growth_over_the_tensors, names), strict=True))
    assert max(growths.values()) < 2.5, growths
