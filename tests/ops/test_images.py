"""Pooling, resizing, padding, grid sampling and unfolding."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from agreement import check


def pools(x):
    return [
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x[0], (2, 3), (3, 2), 1, (2, 1), ceil_mode=True, return_indices=True),
        F.max_pool2d(x.relu(), 3, 2, 1, ceil_mode=True),
        F.max_pool1d(x[:, :, 0], 2),
        F.max_pool3d(x[None].contiguous(), 2, ceil_mode=True),
        F.adaptive_max_pool2d(x, (3, 11), return_indices=True),
        F.max_unpool2d(*F.max_pool2d(x.contiguous(), 2, return_indices=True), 2, 2, 0, x.shape),
    ]


def averages(x):
    return [
        F.avg_pool2d(x, 3, 2, 1),
        F.avg_pool2d(x, (2, 3), (3, 2), 1, ceil_mode=True),
        F.avg_pool2d(x[0], 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool3d(x, 2, divisor_override=3),
        F.adaptive_avg_pool2d(x, (3, 11)),
        F.adaptive_avg_pool2d(x, (1, 3)),
        F.adaptive_avg_pool3d(x, 2),
    ]


def resizes(x):
    return [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, scale_factor=(1.05, 0.7)),
        F.interpolate(x, (22, 4), mode="nearest-exact"),
        F.interpolate(x, (12, 5), mode="bilinear"),
        F.interpolate(x, scale_factor=1.7, mode="bilinear", align_corners=True),
        F.interpolate(x, (5, 13), mode="bicubic"),
        F.interpolate(x, (3, 13), mode="bilinear", antialias=True),
        F.interpolate(x, (9, 4), mode="bicubic", antialias=True, align_corners=True),
        F.interpolate(x[0], scale_factor=0.6, mode="linear"),
        F.interpolate(x[None], (2, 9, 1), mode="trilinear"),
    ]


def paddings(x):
    columns = F.unfold(x, (2, 3), (2, 1), 1, (1, 2))
    return [
        F.pad(x, (2, 1, 0, 3), "reflect"),
        F.pad(x, (-1, 2, 3, -2), "replicate"),
        F.pad(x[None].contiguous(), (1, 1, 2, 0, 1, 2), "reflect"),
        F.pad(x[0], (3, 1), "replicate"),
        columns,
        F.fold(columns.sin(), x.shape[2:], (2, 3), (2, 1), 1, (1, 2)),
    ]


FAMILIES = [pools, averages, resizes, paddings]
CLOSE = {"rtol": 1e-5, "atol": 2e-5}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_kernels(family, order):
    check(family, torch.randn(2, 5, 7, 9).contiguous(memory_format=order), grad=True, **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
def test_float64_keeps_its_precision(family):
    check(family, torch.randn(2, 5, 7, 9).double(), grad=True, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("operator_set", ["standard"], indirect=True)
def test_definitions(family, operator_set):
    check(family, torch.randn(2, 5, 7, 9), grad=True, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_changing_sizes(family):
    later = (torch.randn(3, 5, 13, 8),)
    check(family, torch.randn(2, 5, 7, 9), then=[later], dynamic=True, grad=True, **CLOSE)


def special_values():
    x = torch.randn(2, 3, 7, 9)
    x[0, 0] = -torch.inf
    x[0, 1, 2:4, 3] = torch.nan
    x[1, 0] = x[1, 0].round()
    return x


def test_max_pooling_of_nan_infinity_and_ties():
    check(pools, special_values())
    check(pools, special_values().double())


@pytest.mark.parametrize("operator_set", ["standard"], indirect=True)
def test_definition_of_max_pooling_on_nan_infinity_and_ties(operator_set):
    check(pools, special_values())


def test_integers():
    def pool(x):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)

    check(pool, torch.randint(-(2**55), 2**55, (1, 2, 6, 5)))
    check(lambda x: F.interpolate(x, (22, 3)), torch.randint(256, (1, 2, 26, 5), dtype=torch.uint8))


def test_nearest_chooses_the_pixels_that_eager_does():
    def resize(x):
        modes = ("nearest", "nearest-exact")
        return [F.interpolate(x, n, mode=mode) for n in (6, 22, 41, 47, 82) for mode in modes]

    check(resize, torch.arange(26.0).view(1, 1, 26), rtol=0, atol=0)


def test_resizing_is_one_node_in_each_direction():
    x = torch.randn(1, 4, 5, 5)
    record = check(lambda x: F.interpolate(x, (7, 8), mode="bicubic"), x, grad=True, **CLOSE)
    assert record.nodes["Resample"] == record.backward_nodes["Resample"] == 1


def test_fractional_max_pooling():
    def pool(x, samples):
        return [
            F.fractional_max_pool2d(x[:, :, 0], 2, (3, 4), None, True, samples[..., :2].detach()),
            F.fractional_max_pool3d(x, (1, 2, 3), (2, 4, 1), None, True, samples.detach()),
        ]

    check(pool, torch.randn(2, 3, 4, 7, 9), torch.rand(2, 3, 3), grad=True)


def test_unpooling_refuses_an_index_out_of_range():
    unpool = torch.compile(lambda x, i: F.max_unpool2d(x, i, 2), backend="ortbridge")
    x, indices = F.max_pool2d(torch.randn(1, 1, 4, 4), 2, return_indices=True)
    with pytest.raises(Exception, match="out of range"):
        unpool(x, indices + 16)
    torch.testing.assert_close(unpool(x, indices), F.max_unpool2d(x, indices, 2))


def samples(x, theta):
    flat = F.affine_grid(theta[:, :2, :3], (2, 3, 4, 5), align_corners=False)
    deep = F.affine_grid(theta, (2, 3, 2, 3, 4), align_corners=True)
    kinds = itertools.product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"))
    return [
        *(F.grid_sample(x[:, :, 0], flat, *kind, i % 2 == 0) for i, kind in enumerate(kinds)),
        F.grid_sample(x, deep, "bilinear", "reflection", False),
        F.grid_sample(x, deep, "nearest", "zeros", True),
    ]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float64, 1e-11)])
def test_grid_sampling(dtype, tolerance):
    x, theta = torch.randn(2, 3, 3, 6, 7, dtype=dtype), torch.randn(2, 3, 4, dtype=dtype)
    check(samples, x, theta, grad=True, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("operator_set", ["standard"], indirect=True)
def test_definition_of_grid_sampling(operator_set):
    check(
        samples, torch.randn(2, 3, 3, 6, 7), torch.randn(2, 3, 4), grad=True, rtol=2e-4, atol=2e-4
    )
