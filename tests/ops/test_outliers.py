"""A large value reaches only the results that read it, whichever way a convolution is computed."""

import random

import pytest
import torch
import torch.nn.functional as F
from conformance.compiling import compiled


def results(function, x, w, dy):
    leaves = [t.clone().requires_grad_() for t in (x, w)]
    y = function(*leaves)
    return y, *torch.autograd.grad(y, leaves, dy)


@pytest.mark.parametrize(("batch", "channels", "size"), [(2, 32, 18), (1, 200, 13)])
@pytest.mark.parametrize("padding", [0, 1, 3])
def test_each_error_is_small_beside_its_own_terms(batch, channels, size, padding):
    def convolve(x, w):
        return F.conv2d(x, w, padding=padding)

    pick, fast, side = random.Random(0), compiled(convolve), size + 2 * padding - 2
    for trial in range(18):
        shapes = (
            (batch, channels, size, size),
            (channels, channels, 3, 3),
            (batch, channels, side, side),
        )
        operands = [torch.randn(shape) for shape in shapes]
        chosen = operands[trial % 3]
        if trial % 6 == 3:
            chosen.zero_()
        place = tuple(pick.choice([0, n - 1, pick.randrange(n)]) for n in chosen.shape)
        chosen[place] = pick.choice([1e6, -1e9, 1e20])
        exact = results(convolve, *(t.double() for t in operands))
        terms = results(convolve, *(t.double().abs() for t in operands))
        for ours, wanted, scale in zip(results(fast, *operands), exact, terms, strict=True):
            assert ((ours - wanted).abs() <= 1e-4 * scale).all(), (trial, place)


def test_an_outlier_in_bfloat16():
    x, w = torch.randn(2, 32, 16, 16).bfloat16(), torch.randn(32, 32, 3, 3).bfloat16() / 17
    x[0, 0, 5, 5] = 1e9
    ours = compiled(lambda x, w: F.conv2d(x, w, padding=1))(x, w)
    torch.testing.assert_close(ours, F.conv2d(x, w, padding=1), atol=2e-2, rtol=2e-2)
