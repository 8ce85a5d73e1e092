"""Exported files give eager's values where ONNX Runtime's own operators and rewrites would not."""

import pytest
import torch
import torch.nn.functional as F
from exported import FORMS, check_export


@pytest.mark.parametrize("ops", FORMS)
def test_sizes_that_divide_one_and_ranges_of_floats(ops):
    def function(x):
        return x.roll(1, 0), x + torch.arange(0.0, x.shape[0])

    check_export(function, torch.randn(4), ops=ops, dynamic=[0], then=[(torch.randn(7),)])


def test_the_tails_of_gates():
    def function(a, b):
        return (a.sigmoid() * b.sigmoid()).log(), (1 - b.tanh() * b.tanh()).sqrt().isnan()

    check_export(function, torch.tensor([-20.0, -17]), torch.tensor([1, 8.47554]), ops="standard")


def test_a_nan_stays_in_its_channel():
    x = torch.tensor([[[1, 2], [torch.nan, torch.nan], [3, 4]]])
    check_export(lambda x: F.interpolate(x, scale_factor=2, mode="linear"), x, ops="standard")


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_samples_far_outside_the_image(padding):
    def function(x, grid):
        return F.grid_sample(x, grid, padding_mode=padding, align_corners=False)

    grid = torch.tensor([[[[1e19, 0], [0, -1e19], [0.2, 0.3]]]])
    check_export(function, torch.randn(1, 2, 3, 4), grid, ops="standard")


def test_a_pool_that_may_drop_its_last_window_is_reported():
    def function(x):
        return F.max_pool2d(x, 2, 3, 1, 2, ceil_mode=True)

    with pytest.warns(UserWarning, match="right only where"):
        check_export(function, torch.randn(2, 2, 8, 9), ops="native", dynamic=[2])
