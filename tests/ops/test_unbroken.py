"""Functions that look at their data, and would break the graph."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def compiled(function):
    return torch.compile(function, backend="ortbridge", options={"strict": True})


def test_statistics():
    def function(x, counts, weights):
        weighted = torch.cov(x, correction=2, fweights=counts, aweights=weights)
        return weighted, torch.cov(x[0]), torch.corrcoef(x), torch.combinations(x[0], 3, True)

    check(function, torch.randn(3, 7), torch.randint(1, 4, (7,)), torch.rand(7), grad=True, **CLOSE)


def test_comparisons_of_whole_tensors():
    def function(x, y):
        return torch.equal(x, y), torch.equal(x, y[1:]), torch.allclose(x, y, atol=0.5)

    x, whole = torch.randn(5), torch.compile(function, backend="ortbridge", fullgraph=True)
    for y in (x.clone(), x + 0.1, x + 1):
        assert whole(x, y) == compiled(function)(x, y) == function(x, y)


def test_gaussian_loss_and_its_gradient_below_the_floor():
    def function(x, target, var):
        return F.gaussian_nll_loss(x, target, var, full=True, eps=0.3)

    check(function, torch.randn(6, 2), torch.randn(6, 2), torch.rand(6), grad=True, **CLOSE)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.gaussian_nll_loss(x, x, -x), "var has negative"),
        (lambda x: torch.cov(x, aweights=-x), "aweights cannot be negative"),
        (lambda x: torch.cov(x, aweights=x * 0), "weights sum to zero"),
        (lambda x: torch.cov(x, fweights=x), "integral dtype"),
        (lambda x: torch.segment_reduce(x, "sum", lengths=x.long() * 2), "must sum to"),
    ],
)
def test_bad_data_raises(function, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(function)(torch.ones(3))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="it came with PyTorch 2.13")
def test_a_chunked_loss_keeps_its_logits_in_pieces(operator_set):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=4, allow_retain_graph=True)

    def function(x, weight, target):
        return F.linear_cross_entropy(x, weight, target, ignore_index=1, options=options)

    operands = torch.randn(9, 5), torch.randn(7, 5), torch.arange(9) % 7
    record = check(function, *operands, grad=True, **CLOSE)
    assert record.nodes["LinearCrossEntropy"] == (operator_set == "native")


@pytest.mark.parametrize("kind", ["max", "mean", "prod"])
def test_segments(kind):
    def function(x, lengths):
        return torch.segment_reduce(x, kind, lengths=lengths, initial=2)

    x = torch.randint(-2, 5, (8, 3)).float()
    check(function, x, torch.tensor([3, 0, 4, 1]), grad=True, **CLOSE)


def test_counts_of_integers():
    def function(x, weights):
        return torch.bincount(x), torch.bincount(x, weights, minlength=9)

    then = [(torch.tensor([11, 0, 0, 2]), torch.rand(4))]
    check(function, torch.tensor([3, 1, 3, 0]), torch.rand(4), then=then)
    with pytest.raises(RuntimeError, match="non-negative"):
        torch.compile(function, backend="ortbridge", fullgraph=True)(-then[0][0], torch.rand(4))


def test_a_mask_may_be_wider_than_what_it_selects_from():
    def function(x, mask):
        return x.masked_select(mask), torch.masked_select(x[:, None], mask)

    check(function, torch.randn(4), torch.rand(4, 4) < 0.9, grad=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_new_tensor_may_be_resized(dynamic):
    def function(x):
        kept = x.t().clone()
        kept.resize_(2, x.shape[0])
        grown = x.new_empty(0).resize_as_(x).fill_(2)
        return kept * kept.shape[0], grown + x, torch.resize_as_(x.t().clone(), x.t())

    check(function, torch.randn(3, 4), dynamic=dynamic, then=[(torch.randn(5, 7),)])


def test_resizing_a_tensor_that_has_a_view_breaks_the_graph():
    def function(x):
        y = x.clone()
        first = y[0]
        y.resize_(2, 6).add_(1)
        return first * 2, y

    check(function, torch.randn(3, 4), strict=False)


def test_new_of_a_tensor_shares_its_memory_when_resized():
    def function(x):
        y = x * 2
        x.new(y).resize_(2, 6).add_(1)
        return y

    check(function, torch.randn(3, 4), strict=False)
