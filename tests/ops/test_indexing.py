"""Gathering and scattering, with our kernels and in standard ONNX."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import check


def test_reading_and_its_gradients(operator_set):
    def read(x, i):
        return (
            [F.embedding(i, x[0]), F.embedding(i, x[1].T, padding_idx=2, scale_grad_by_freq=True)],
            [x.index_select(2, i[0].int()), x.gather(1, i[None]), x.take(-i), x[:, -i]],
            [x[i, :, i[0]], x[:, i[:, :1], i - 3], x[0, 0, 0].index_select(0, i[0, :1])],
        )

    check(read, torch.randn(3, 4, 5), torch.tensor([[0, 2, 2], [1, 0, 2]]), grad=True)


def test_writing_and_its_gradients(operator_set):
    def write(x, v, i, unique):
        spread = i[:, None].expand(4, 3)
        return (
            [x.index_add(0, i, v, alpha=2), x.index_copy(0, unique, v), x.index_fill(1, -i, 7)],
            [x.index_put((i, -i), v[:, 0], accumulate=True), x.index_put((unique,), v[:1])],
            [
                x.scatter_add(0, spread, v),
                x.scatter(0, unique[:, None], v[:, :1]),
                x.scatter(1, spread, 2),
            ],
            [x.scatter_reduce(0, spread, v, how, include_self=False) for how in ("mean", "amax")],
        )

    indices = torch.tensor([0, 2, 2, 1]), torch.tensor([4, 0, 1, 3])
    check(write, torch.randn(5, 3), torch.randn(4, 3), *indices, grad=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.bool, torch.float16])
def test_other_dtypes(operator_set, dtype):
    def both(x, i):
        reduced = [x.scatter_reduce(0, i, x, how, include_self=False) for how in ("prod", "amin")]
        return x.gather(0, i), x[i], x.index_add(0, i[0], x), reduced

    check(both, torch.randint(-3, 4, (3, 3)).to(dtype), torch.randint(3, (3, 3)))


def test_indices_that_meet(operator_set):
    def meet(x, i, v):
        return x.index_put((i,), v[:1], accumulate=True), x.scatter_reduce(0, i[:3], v, "amax")

    check(meet, torch.zeros(2), torch.zeros(40000).long(), torch.tensor([1, math.nan, 2]))


def test_masks(operator_set):
    def masked(x, v, mask, repeats):
        filled, rows = x.clone(), x.clone()
        filled[mask] = 3.0
        rows[:, mask[0]] = v[:, :2]
        return (
            [filled, rows, x.masked_scatter(mask, v), mask.nonzero_static(size=5)],
            [x.repeat_interleave(repeats, 1, output_size=5)],
        )

    mask = torch.tensor([[True, False, True], [False, False, True]])
    check(masked, torch.randn(2, 3), torch.randn(2, 4), mask, torch.tensor([2, 0, 3]))


def test_sizes_that_depend_on_the_data(operator_set):
    def select(x, repeats):
        return (
            (x > 0).nonzero(),
            x[0, 0].nonzero(),
            x[x > 0],
            x[x[:, 0] > 0].sort(),
            x.masked_select(x[0] > 0),
            repeats.repeat_interleave(repeats),
        )

    x = torch.randn(3, 4)
    check(select, x, torch.tensor([2, 0, 3]), then=[(-x.abs(), torch.tensor([0, 0, 0]))])


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x[i * 0, i], 3),
        (lambda x, i: x.scatter_add(1, i[None], x), 3),
        (lambda x, i: F.cross_entropy(x[:1], i), 3),
    ],
)
def test_an_index_out_of_range_raises(operator_set, function, bad):
    compiled = torch.compile(function, backend="ortbridge", options={"strict": True})
    x, good = torch.randn(3, 3), torch.tensor([1])
    with pytest.raises((IndexError, RuntimeError), match=r"(?i)out of"):
        compiled(x, torch.tensor([bad]))
    torch.testing.assert_close(compiled(x, good), function(x, good))


def test_arguments_that_only_eager_checks_raise():
    x, mask = torch.zeros(2, 2), torch.ones(2, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="source of shape"):
        torch.compile(lambda: x.index_add(0, torch.arange(2), x[0]), backend="ortbridge")()
    with pytest.raises(RuntimeError, match="bool"):
        torch.compile(lambda: x.masked_scatter(mask, x), backend="ortbridge")()


def test_embedding_with_a_largest_norm():
    check(
        lambda table, i: F.embedding(i, table, max_norm=1.5),
        torch.randn(5, 4),
        torch.tensor([3, 0, 3]),
    )


def test_a_cache_is_written_in_place():
    def step(keys, values, window, position, new):
        keys.index_copy_(1, position, new)
        values[:, position] = new
        window[:, 2:3] = new
        return keys.sum(1) + values.sum(1) + window.sum(1)

    caches = [torch.randn(2, 6, 4) for _ in range(3)]
    record = check(step, *caches, torch.tensor([3]), torch.randn(2, 1, 4))
    assert record.nodes["ScatterSlicesInPlace"] == 3
    assert not {"CopyInto", "Concat"} & record.nodes.keys()


def test_a_cache_whose_old_contents_are_still_read():
    def step(first, second, third, position):
        old = first.clone()
        first.index_copy_(0, position, first[:1] + 1)
        second[1:] = second[:-1].clone()
        third.T.index_add_(0, position, old[:1])
        return first - old, second * 2, third + 1

    check(step, *(torch.randn(4, 4) for _ in range(3)), torch.tensor([2]), strides=False)


def test_embedding_bags(operator_set):
    def bags(table, weights, indices, offsets):
        return (
            F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights),
            F.embedding_bag(indices, table, offsets, mode="mean", padding_idx=1),
            F.embedding_bag(indices, table, offsets, mode="max", include_last_offset=True),
        )

    indices, offsets = torch.tensor([1, 3, 3, 0, 1, 2]), torch.tensor([0, 3, 3, 6])
    check(bags, torch.randn(4, 5), torch.randn(6), indices, offsets, grad=True)


def test_a_tied_embedding_adds_into_the_other_gradient():
    def tied(table, tokens):
        return F.linear(F.embedding(tokens, table), table)

    record = check(tied, torch.randn(7, 4), torch.tensor([1, 5, 1]), grad=True)
    assert record.backward_nodes == {"Gemm": 2, "ScatterSlices": 1}


def test_small_additions_to_a_large_count_are_kept():
    def count(counts, index):
        return counts + torch.zeros(2).index_add(0, index, torch.ones(100))

    check(count, torch.full([2], 2.0**24), torch.zeros(100).long(), rtol=0, atol=0)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_few_of_a_long_row_with_ties_and_nans(largest, dtype):
    x = (torch.randn(4, 3000) * 20).round().to(dtype)
    x[1], x[2] = x[1].sort().values, x[2].sort(descending=True).values
    if dtype.is_floating_point:
        x[3, ::500] = x[0, :300] = torch.nan
    check(lambda x: (x.topk(9, largest=largest), x.topk(1, largest=largest)), x)


@pytest.mark.parametrize(
    "passing",
    [
        lambda x, edges, w: torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]),
        lambda x, edges, w: x.index_add(0, edges[1], w[:, None] * x.index_select(0, edges[0])),
        lambda x, edges, w: x.scatter_add(0, edges[1][:, None].expand(-1, 19), x[edges[0] - 7]),
        lambda x, edges, w: torch.zeros(7, 2, 9).index_add(
            0, edges[1], x[:, 1:].view(7, 2, 9)[edges[0]] * torch.stack([w, w.sin()], 1)[..., None]
        ),
    ],
)
def test_messages_along_edges_are_never_stored(passing):
    arguments = torch.randn(7, 19), torch.randint(7, (2, 30)), torch.randn(30)
    assert check(passing, *arguments).nodes["AddGathered"] == 1
    check(passing, *arguments, grad=True, dynamic=True)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("last", [False, True])
def test_sparse_gradients_of_bags(mode, last):
    bags = torch.nn.EmbeddingBag(10, 4, mode=mode, sparse=True, include_last_offset=last)
    offsets = torch.tensor([0, 2, 2, 5, 7])
    weights = [torch.randn(7)] if mode == "sum" else []
    check(bags, torch.randint(10, (7,)), offsets, *weights, grad=True)


def test_sparse_gradients_of_an_embedding():
    check(torch.nn.Embedding(10, 4, sparse=True), torch.randint(10, (7, 2)), grad=True)


@pytest.mark.parametrize("largest", [True, False])
def test_a_few_of_a_long_row_of_distinct_numbers(largest):
    x = torch.randn(9, 1003)
    x[1, -1], x[2, -2], x[3, 5], x[4, -1], x[5, 7] = 9, -9, torch.inf, torch.nan, torch.nan
    x[6], x[7, 10:] = torch.arange(1003.0), -torch.inf
    check(lambda x: [x.topk(k, largest=largest) for k in (1, 5, 15)], x)


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_many_short_rows_by_an_expanded_index(reduce):
    def passing(x, rows, targets):
        return x.scatter_reduce(0, targets[:, None].expand_as(rows), rows, reduce)

    check(
        passing, torch.randn(900, 21), torch.randn(2000, 21), torch.randint(900, (2000,)), grad=True
    )


def test_a_bags_maximum_keeps_only_a_nan_that_comes_first():
    weight, indices = torch.randn(4, 3), torch.tensor([[0, 1, 2], [1, 0, 3], [3, 2, 1]])
    weight[1, 1] = torch.nan
    check(lambda w, i: torch.nn.functional.embedding_bag(i, w, mode="max"), weight, indices)


@pytest.mark.parametrize("lowest", [0, -3])
def test_long_rows_of_indices_are_checked_as_they_are_read(lowest):
    def function(x, index):
        return x.gather(1, index), x.scatter_add(1, index, x), x.take_along_dim(index + lowest, 1)

    x, index = torch.randn(300, 130), torch.randint(130, (300, 130))
    check(function, x, index, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("bad", [-1, 130, 2**62])
@pytest.mark.parametrize("operator", [torch.gather, lambda x, d, i: x.scatter_add(d, i, x)])
def test_one_bad_index_in_a_long_row_raises(operator, bad):
    index = torch.randint(130, (300, 130))
    index[-1, -2] = bad
    run = torch.compile(lambda x, i: operator(x, 1, i), backend="ortbridge")
    with pytest.raises(RuntimeError, match=f"index {bad} is out of bounds"):
        run(torch.randn(300, 130), index)


def test_narrow_messages_are_summed_where_they_lie():
    def function(x, edges):
        return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])

    x, edges = torch.randn(9, 20).bfloat16(), torch.randint(9, (2, 30))
    record = check(function, x, edges, grad=True, rtol=0.03, atol=0.05)
    assert not record.nodes["GatherSlices"]
