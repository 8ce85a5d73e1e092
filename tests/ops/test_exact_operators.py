"""Inputs for which ONNX Runtime's own operators or its optimizer do not give PyTorch's answer."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from conformance.closeness import require_agreement
from conformance.compiling import compiled
from torch import inf, nan, tensor

SMALLEST = torch.iinfo(torch.int64).min


def agree(function, *args):
    require_agreement(compiled(function)(*args), function(*args))


def test_large_integers():
    def function(x, one, odd):
        extremes = torch.maximum(x, one), torch.minimum(x, one), x.clamp(1, 2**40), x.sign()
        return (
            extremes,
            x.amax(),
            x.amin(),
            x.relu(),
            odd.fmod(10),
            odd % 10,
            odd**1,
            (3 * one) ** 39,
        )

    agree(function, tensor([2**31, 1, -(2**32)]), tensor([1]), tensor([2**53 + 1]))


def test_integer_division_rounds_as_asked():
    def function(x, y):
        halves = x.div(y, rounding_mode="trunc")
        return x // y, halves, x % y, x.fmod(y), torch.div(1, y, rounding_mode="trunc") * 10

    agree(function, tensor([-7, 7, -7, 7]), tensor([2, -2, -2, 2]))


def test_the_smallest_integer_over_minus_one_does_not_crash():
    function = compiled(lambda x, y: (x.div(y, rounding_mode="trunc"), x // y, x % y, x.fmod(y)))
    results = function(tensor([SMALLEST]), tensor([-1]))
    assert [result.item() for result in results] == [SMALLEST, SMALLEST, 0, 0]


def test_nan_wins():
    def function(x):
        orders = x.topk(2), x.sort(), x.argmax(1), x.argmin(1), x.max(1), x.cummax(1)
        return orders, x.amax(1), x.amin(1), F.max_pool1d(x, 3), x.erf(), x.relu(), x.clamp(0, 1)

    agree(function, tensor([[1, nan, 2], [nan, 3, 1], [5, 4, nan]]))


def test_infinities_stay():
    def function(x):
        return x.clamp(min=0), x.clamp(max=0), F.max_pool1d(x, 2), x.amax(1), x.logsumexp(1)

    agree(function, tensor([[inf, inf], [-inf, -inf]]))


def test_a_large_mean_does_not_cancel():
    def function(x):
        norms = F.layer_norm(x, [4]), F.group_norm(x[None], 1), F.instance_norm(x[None])
        return norms, x.var()

    x = tensor([[10000.0, 10001, 10002, 10003]])
    ours, exact = compiled(function)(x), function(x.double())
    torch.testing.assert_close(ours, exact, atol=1e-3, rtol=0, check_dtype=False)


def test_long_sums_keep_their_digits():
    x = torch.full((2**22, 2), 0.1)
    for total in compiled(lambda x: (x.sum(0), x.sum() / 2, x.mean(0) * 2**22, x.cumsum(0)[-1]))(x):
        torch.testing.assert_close(total, torch.full_like(total, 0.1 * 2**22), atol=0, rtol=1e-5)


def test_tails_are_accurate_and_bounded():
    x = torch.cat([tensor([-20, 17.844, 8.47554, -80]), torch.linspace(5, 20, 1000)])
    ours = compiled(lambda x: torch.stack([x.sigmoid(), x.tanh()]))(x)
    torch.testing.assert_close(ours, torch.stack([x.sigmoid(), x.tanh()]), atol=0, rtol=2e-6)
    assert ours.max() <= 1


def test_empty_tensors():
    def function(wide, tall, vector):
        sums = wide.sum(-1), wide.mean(-1), wide.prod(1), wide.sum(), wide.all(1), wide.any()
        return sums, tall.topk(1), tall @ vector, wide @ tall, wide.reshape(0, 5), tall.softmax(0)

    agree(function, torch.ones(2, 0), torch.ones(0, 2), torch.ones(2))


def test_equal_indices_all_count():
    def function(total, index, ones):
        put = total.index_put((index,), ones, accumulate=True)
        return put, total.index_add(0, index, ones), total.scatter_add(0, index, ones)

    agree(function, torch.zeros(3), torch.zeros(4096, dtype=torch.int64), torch.ones(4096))


def test_a_fully_masked_row_of_attention_is_zero():
    def function(q, mask):
        masks = mask, torch.where(mask, 0, -inf)
        return [F.scaled_dot_product_attention(q, q, q, m) for m in masks]

    agree(function, torch.randn(1, 2, 3, 4), torch.ones(3, 3, dtype=torch.bool).tril(-1))


def test_resizing():
    def function(x):
        nearest = [F.interpolate(x, 22, mode=mode) for mode in ("nearest", "nearest-exact")]
        return nearest, F.interpolate(x, 9, mode="bilinear", antialias=True, align_corners=True)

    agree(function, torch.randn(1, 2, 26, 26))


def test_no_rewrite_changes_a_result():
    def function(x, m):
        pooled = F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 2)
        return pooled, F.avg_pool2d(x, 2, 2, 1, ceil_mode=True), m @ m * 0.1

    arguments = -torch.ones(1, 1, 3, 3), torch.eye(2, dtype=torch.float64)
    torch.testing.assert_close(compiled(function)(*arguments), function(*arguments), atol=0, rtol=0)


def test_two_draws_are_independent():
    first, second = compiled(lambda p: (p.bernoulli(), p.bernoulli()))(torch.full((4000,), 0.5))
    assert 0.45 < (first == second).float().mean() < 0.55


def test_float64_never_passes_through_float32():
    def function(x, weight):
        windows = F.conv2d(x, weight), F.avg_pool2d(x, 2), F.interpolate(x, 5, mode="bilinear")
        return windows, x.erf(), x.cos(), F.gelu(x), x.softmax(-1), F.layer_norm(x, [4], eps=0.1)

    arguments = torch.randn(1, 2, 4, 4).double(), torch.randn(3, 2, 2, 2).double()
    ours, eagers = compiled(function)(*arguments), function(*arguments)
    torch.testing.assert_close(ours, eagers, atol=1e-13, rtol=1e-13)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.int16, torch.int32, torch.float16, torch.bfloat16]
)
def test_dtypes_that_onnx_runtime_lacks(dtype):
    def function(x, mask, index):
        product = x if dtype == torch.bool else x @ x
        moved = torch.where(mask, x, x.T), x.tril(), x.scatter_add(0, index, x)
        return moved, product, x.sum(0), x.cumsum(1), x + x, x * 2.5, x + index

    index = torch.arange(9).view(3, 3) % 2
    agree(function, (torch.arange(9).view(3, 3) % 4).to(dtype), index.bool(), index)


def test_a_grid_of_five_dimensions():
    def function(x, grid):
        return F.grid_sample(x, grid, align_corners=False)

    agree(function, torch.randn(1, 2, 3, 3, 3), torch.rand(1, 2, 2, 2, 3) * 2 - 1)


TABLE = torch.arange(12.0).view(3, 4)
BAD_DATA = {
    "embedding": (lambda i: F.embedding(i, TABLE), -1),
    "index": (lambda i: TABLE[i], 3),
    "index_select": (lambda i: TABLE.index_select(0, i), -1),
    "gather": (lambda i: TABLE[0].gather(0, i), -1),
    "scatter": (lambda i: TABLE[0].scatter(0, i, 1.0), 4),
    "index_put": (lambda i: TABLE.index_put((i,), TABLE[0]), -4),
    "index_add": (lambda i: TABLE.index_add(0, i, TABLE[:1]), -1),
    "index_copy": (lambda i: TABLE.index_copy(0, i, TABLE[:1]), -1),
    "index_fill": (lambda i: TABLE.index_fill(0, i, 1), 3),
    "take": (lambda i: TABLE.take(i), 12),
    "put": (lambda i: TABLE.put(i, TABLE[0, :1]), -13),
    "one_hot": (lambda i: F.one_hot(i, 3), 3),
    "nll_loss": (lambda i: F.nll_loss(TABLE[:1], i), -1),
    "cross_entropy": (lambda i: F.cross_entropy(TABLE[:1], i), 4),
    "multi_margin_loss": (lambda i: F.multi_margin_loss(TABLE[:1], i), -1),
    "binary_cross_entropy": (lambda i: F.binary_cross_entropy(i / 2, TABLE[0, :1]), 3),
    "floor_divide": (lambda i: 7 // i, 0),
    "remainder": (lambda i: 7 % i, 0),
    "cholesky": (lambda i: torch.linalg.cholesky(torch.eye(2) * i), -1),
    "inverse": (lambda i: torch.linalg.inv(torch.eye(2) * i), 0),
    "solve": (lambda i: torch.linalg.solve(torch.eye(3) * i, TABLE), 0),
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_bad_data_raises_and_the_function_still_works(name):
    function, bad = BAD_DATA[name]
    ours = compiled(function)
    for candidate in (function, ours):
        with pytest.raises((RuntimeError, IndexError)):
            candidate(tensor([bad]))
    require_agreement(ours(tensor([1])), function(tensor([1])))


def test_a_python_float_counts_as_the_default_dtype():
    x = torch.tensor([16777217])
    torch.set_default_dtype(torch.float64)
    try:
        check(lambda x: (x > 16777216.5, torch.bucketize(16777216.5, x), x.logsumexp(0)), x)
    finally:
        torch.set_default_dtype(torch.float32)


def test_searches_and_nansum_convert_as_eager_does():
    def function(point, bounds, whole, coarse):
        found = torch.bucketize(point, bounds, right=True), torch.bucketize(whole, coarse)
        return found, (bounds * torch.tensor([torch.nan, 10])).nansum(dtype=torch.int64)

    point, bounds = torch.tensor(0.1, dtype=torch.float64), torch.tensor([0.1, 0.2])
    check(function, point, bounds, torch.tensor([257]), torch.tensor([256, 2048]).bfloat16())
