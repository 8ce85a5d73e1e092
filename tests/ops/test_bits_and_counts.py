"""Views as another dtype, `mode` and `histogramdd`."""

import pytest
import torch
from agreement import check
from exported import check_export

from ortbridge.compiler import FallbackWarning


def bit_tricks(x):
    cut = ((x * 2).view(torch.int32) & -65536).view(torch.float32)
    others = (torch.uint8, torch.int64, torch.bfloat16)
    return cut, x.t().view(torch.int32) + 1, *(x[1:].view(dtype) * 1 for dtype in others)


def test_views_as_other_dtypes():
    x = torch.randn(3, 4).bfloat16().float()
    x[0, :2] = torch.tensor([torch.nan, -0.0])
    record = check(bit_tricks, x, then=[(x.repeat(2, 2),)], dynamic=True)
    assert record.nodes["Reinterpret"] == 6
    assert len(record.graphs[0].partitions) == 1


def test_a_view_that_the_caller_can_see_shares_memory():
    def function(x):
        y = x + 1
        return x.view(torch.int32)[1:], y, y.view(torch.int16)

    x = torch.randn(4)
    check(function, x)
    of_input, y, of_result = torch.compile(function, backend="ortbridge")(x)
    assert of_input.data_ptr() == x[1:].data_ptr()
    assert of_result.data_ptr() == y.data_ptr()


def test_writes_through_a_view_and_to_its_base():
    def function(x):
        bits = x.view(torch.int32)
        before = bits + 0
        x.mul_(2)
        bits[1:].bitwise_and_(0x7FFFFFFF)
        return before, bits + 0

    check(function, torch.randn(5))


def test_bytes_as_bools_stay_in_pytorch():
    with pytest.warns(FallbackWarning, match="neither 0 nor 1"):
        check(lambda x: ~(x + 0).view(torch.bool), torch.eye(2, dtype=torch.uint8), strict=False)


def test_views_as_other_dtypes_are_exported():
    check_export(lambda x: x.view(torch.int32), torch.randn(3), ops="native")
    signed = torch.tensor([-128, -1, 5], dtype=torch.int8)
    check_export(lambda x: x.view(torch.uint8), signed, ops="standard")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_mode(dtype):
    def function(x):
        return x.mode(), x.mode(0, keepdim=True), x[0, 0].mode()

    x = torch.randint(-3, 4, (5, 90)).to(dtype)
    check(function, x, grad=dtype.is_floating_point)


def test_mode_in_standard_onnx():
    check_export(lambda x: x.mode(0).values, torch.randint(4, (9, 5)).float(), ops="standard")


@pytest.mark.parametrize("density", [pytest.param(False, marks=pytest.mark.slow), True])
def test_histogramdd(density):
    def function(x, weight, edges):
        return (
            torch.histogramdd(x, [3, 4], density=density),
            torch.histogramdd(x, [2, 5], range=[-1, 1, 0, 2], weight=weight, density=density),
            torch.histogramdd(x, [edges, edges[1:]], weight=weight, density=density),
        )

    x = torch.randn(6, 20, 2)
    x[0, 0] = 1
    check(function, x, torch.rand(6, 20), torch.tensor([-2, -0.5, 0, 1]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_common_divisors_and_multiples(dtype):
    limits = torch.iinfo(dtype)
    x = torch.cat([torch.randint(limits.min + 1, limits.max, (40,)), torch.arange(13)]).to(dtype)
    check(lambda x: (torch.gcd(x, x[:, None]), torch.lcm(x, x[:, None])), x)
