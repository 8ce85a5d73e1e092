"""Random operators: their distributions, and when two draws must and must not agree."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import Record
from torch.utils.checkpoint import checkpoint

from ortbridge import observers

COUNT = 20_000


def compiled(function, dynamic=None, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    options = {"strict": True} | options
    return torch.compile(
        function, backend="ortbridge", fullgraph=True, dynamic=dynamic, options=options
    )


def test_dropout_keeps_its_share_and_scales_it():
    out = compiled(lambda x: F.dropout(x, 0.25))(torch.ones(COUNT))
    assert set(out.tolist()) == {0, torch.tensor(1 / 0.75).item()}
    assert abs((out == 0).float().mean() - 0.25) < 0.015


def test_draws_follow_the_seed_and_are_independent():
    function = compiled(
        lambda x: (F.dropout(x), F.dropout(x), torch.rand(COUNT), torch.rand(COUNT))
    )
    x = torch.ones(COUNT)
    torch.manual_seed(1)
    first, later = function(x), function(x)
    torch.manual_seed(1)
    torch.testing.assert_close(function(x), first, rtol=0, atol=0)
    correlations = torch.corrcoef(torch.stack(first + later)) - torch.eye(8)
    assert correlations.abs().max() < 0.03


@pytest.mark.parametrize("dynamic", [False, True])
def test_draws_are_the_reference_bits_in_any_layout(dynamic, operator_set):
    def function(x, y, seed):
        dropout, uniform = torch.ops.ortbridge.dropout, torch.ops.ortbridge.uniform
        return (
            dropout(x, seed, 0.3),
            dropout(x.permute(2, 0, 1), seed, 0.3) * 2,
            dropout(y, seed, 0.3).flatten(1) + 1,
            dropout(x.bfloat16(), seed, 0.5),
            dropout(x.double(), seed, 0.5),
            uniform(seed, (x.shape[0], 1, x.shape[2])) + x,
            uniform(seed, x.shape)[:, 1:] * 2,
        )

    x = torch.randn(3, 21, 37)
    args = x, x.transpose(1, 2).contiguous().transpose(1, 2), torch.tensor(-(2**62) + 12345)
    torch.testing.assert_close(compiled(function, dynamic)(*args), function(*args), rtol=0, atol=0)


def test_dropout_saves_only_its_seed():
    x = torch.randn(64, 33, requires_grad=True)
    saved = []
    function = compiled(lambda x, y: F.dropout(x, 0.5) + y)
    with observers.observe() as observer:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            out = function(x, torch.zeros(64, 33))
        out.backward(torch.ones_like(out))
    assert [t.numel() for t in saved] == [1]
    torch.testing.assert_close(x.grad * x, out)
    record = Record(observer.graphs, out)
    assert record.backward_nodes == {"Pointwise": 1}


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 1), (40, 5)])
def test_dropout_in_place_and_at_the_ends_of_its_range(shape):
    def function(x):
        return F.dropout(x, 0.0) * 1, F.dropout(x, 1.0), F.dropout(x, 0.5, inplace=True) + 0

    x = torch.ones(shape)
    whole, none, half = compiled(function)(x)
    assert whole.eq(1).all()
    assert none.eq(0).all()
    assert torch.equal(half, x)
    assert set(x.flatten().tolist()) <= {0, 2}


def _block(x):
    return F.dropout(x, 0.5).square() * (torch.rand_like(x) + 1)


@pytest.mark.parametrize("form", ["inside", "outside", "reentrant"])
def test_a_checkpoint_draws_the_same_numbers_again(form):
    x = (torch.rand(500) + 1).requires_grad_()
    if form == "inside":
        out = compiled(lambda x: checkpoint(_block, x, use_reentrant=False))(x)
    else:
        out = checkpoint(compiled(_block), x, use_reentrant=form == "reentrant")
    out.sum().backward()
    assert 0 < out.count_nonzero() < 500
    torch.testing.assert_close(x.grad, 2 * out / x)


def _samples(x):
    p = torch.full_like(x, 0.3)
    weights = torch.arange(4.0)
    return {
        "rand": torch.rand(COUNT),
        "rand64": torch.rand(COUNT, dtype=torch.float64),
        "rand16": torch.rand_like(x, dtype=torch.bfloat16),
        "uniform": x.clone().uniform_(-3, 5),
        "randn": torch.randn(COUNT),
        "randn_like": torch.randn_like(x.view(100, -1).t()),
        "normal": torch.normal(x + 2, p),
        "normal_": x.clone().normal_(1, 3),
        "log_normal": x.clone().log_normal_(0, 0.5),
        "exponential": x.clone().exponential_(2),
        "cauchy": x.clone().cauchy_(1, 2),
        "geometric": x.clone().geometric_(0.3),
        "bernoulli": torch.bernoulli(p),
        "bernoulli_": x.bool().bernoulli_(0.8),
        "randint": torch.randint(-3, 9, (COUNT,)),
        "randint_like": torch.randint_like(x, 7),
        "random": torch.ops.aten.random(x.to(torch.uint8)),
        "randperm": torch.randperm(COUNT),
        "multinomial": torch.multinomial(weights, COUNT, replacement=True),
        "without_replacement": torch.multinomial(weights.expand(COUNT, 4), 2)[:, 1],
        "dropout2d": F.dropout2d(p.view(-1, 2, 1, 1).expand(-1, 2, 2, 2), 0.5),
        "alpha_dropout": F.alpha_dropout(p, 0.2, training=True),
        "native_dropout": torch.native_dropout(p, 0.5, True)[0],
        "rrelu": F.rrelu(-p, training=True),
    }


def test_distributions_are_eagers():
    x = torch.zeros(COUNT)
    actual, expected = compiled(_samples)(x), _samples(x)
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        assert got.stride() == wanted.stride(), name
        got, wanted = (t.flatten().double().round(decimals=5).sort().values for t in (got, wanted))
        # Kolmogorov and Smirnov's statistic, at a level of about 1e-5.
        gap = torch.searchsorted(got, wanted, right=True) - torch.searchsorted(
            wanted, wanted, right=True
        )
        assert gap.abs().max() / len(got) < 2.5 * math.sqrt(2 / COUNT), name
    assert actual["rand16"].max() < 1
    assert torch.equal(actual["randperm"].sort().values, torch.arange(COUNT))
    assert (actual["rand64"] != actual["rand64"].float()).any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.bernoulli, "bernoulli expects"),
        (lambda x: torch.normal(x, x), "std >= 0"),
        (lambda x: torch.multinomial(x, 1), "probability tensor"),
    ],
)
def test_bad_parameters_raise(function, message):
    run = compiled(lambda x: function(x))
    with pytest.raises(RuntimeError, match=message):
        run(torch.tensor([0.5, -0.1]))
    run(torch.tensor([0.5, 0.1]))


def test_no_generator_is_the_default_one():
    def function(x, **named):
        drawn = torch.randn(3, **named), torch.randint(9, (3,), **named), torch.randperm(3, **named)
        return [x + numbers for numbers in drawn]

    run, results = torch.compile(function, backend="ortbridge", options={"strict": True}), []
    for named in ({}, {"generator": None}):
        torch.manual_seed(1)
        results.append(run(torch.ones(3), **named))
    torch.testing.assert_close(*results)
