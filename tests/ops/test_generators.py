"""Random numbers from a `generator=` are eager's, and do not break the graph."""

import copy

import pytest
import torch
from agreement import assert_same
from torch import nn

import ortbridge
from ortbridge import observers


def same_draws(function, *inputs, fullgraph=True, **settings):
    """Gives how many graphs it took."""
    run = torch.compile(
        function, backend="ortbridge", fullgraph=fullgraph, options={"strict": True}, **settings
    )
    with observers.observe() as observer:
        for seed, x in enumerate(inputs):
            ours, eagers = (torch.Generator().manual_seed(seed) for _ in range(2))
            assert_same(run(x.clone(), ours), function(x.clone(), eagers), "output", strides=True)
            assert torch.equal(ours.get_state(), eagers.get_state())
    return len(observer.graphs)


def every_kind(x, g):
    p = x.sigmoid()
    torch.rand(3, generator=g)  # Nothing reads this one.
    return (
        x + torch.randn(x.shape, generator=g),
        torch.rand(2, x.shape[0], generator=g, dtype=torch.float64, device=x.device),
        torch.randn((), generator=g),
        torch.randn_like(x, generator=g),
        torch.randint(9, (4,), generator=g),
        torch.randint(-3, 3, size=[x.shape[1]], generator=g, dtype=torch.int32),
        x[torch.randperm(x.shape[0], generator=g)],
        torch.bernoulli(p, generator=g),
        p.double().bernoulli(generator=g),
        torch.multinomial(p, 1, generator=g),
        p.multinomial(3, generator=g),
        torch.normal(x, 2.0, generator=g),
        torch.normal(x, p, generator=g),
        torch.normal(1.0, 2.0, (5,), generator=g),
        torch.empty_like(x).bernoulli_(0.3, generator=g),
        torch.empty_like(x).exponential_(lambd=2, generator=g),
        x.uniform_(-1, 1, generator=g),
    )


def test_each_call_has_a_new_generator_and_the_same_graph():
    assert same_draws(every_kind, torch.randn(5, 7), torch.randn(5, 7)) == 1


def test_one_graph_serves_all_sizes():
    def function(x, g):
        return x + torch.randn(x.shape, generator=g), x[torch.randperm(len(x), generator=g)]

    inputs = (torch.randn(size) for size in [(5, 7), (2, 3), (30, 40)])
    assert same_draws(function, *inputs, dynamic=True) == 1


def test_what_cannot_be_drawn_early_breaks_the_graph():
    def function(x, g):
        first = x + torch.rand(x.shape, generator=g)
        second = torch.randn(2 * x.shape[0] + 1, generator=g)
        g.manual_seed(7)
        third = x.t().normal_(generator=g)
        return (
            first.cos(),
            second,
            third.sin(),
            torch.multinomial(first.exp(), 9, True, generator=g),
        )

    same_draws(function, torch.randn(5, 7), torch.randn(6, 8), fullgraph=False, dynamic=True)


def test_under_vmap_each_item_has_its_own_numbers():
    def function(x, g):
        return torch.vmap(lambda row: row + torch.rand(7, generator=g), randomness="different")(x)

    same_draws(function, torch.randn(5, 7), fullgraph=False)


@pytest.mark.parametrize("autocast", [False, True])
def test_other_dtypes(autocast):
    def function(p, g):
        with torch.autocast("cpu", enabled=autocast):
            return (
                p.multinomial(1, generator=g),
                p.bernoulli(generator=g),
                torch.randn_like(p, generator=g),
                torch.randn(20, generator=g, dtype=torch.complex64) * 2,
                torch.empty(20, dtype=torch.bool).bernoulli_(0.5, generator=g),
                torch.rand(0, 3, generator=g),
            )

    same_draws(function, torch.rand(40, 9).bfloat16(), torch.rand(40, 9).half())


def test_bad_probabilities_raise():
    run = torch.compile(lambda p, g: p.multinomial(1, generator=g), backend="ortbridge")
    with pytest.raises(RuntimeError, match="either `inf`, `nan` or element < 0"):
        run(torch.tensor([0.5, -0.1]), torch.Generator())


class Noisy(nn.Linear):
    def __init__(self, generator):
        super().__init__(4, 4)
        self.generator = generator

    def forward(self, x):
        return super().forward(x).tanh() * torch.rand(x.shape, generator=self.generator)


def test_layers_that_are_alike_each_draw_their_own():
    shared = torch.Generator().manual_seed(1)
    model = nn.Sequential(*(Noisy(shared) for _ in range(4)))
    reference, wrapped = copy.deepcopy(model), ortbridge.ORTModule(model, strict=True)
    for rows in (3, 3, 5, 6, 1):
        x = torch.randn(rows, 4)
        outputs = wrapped(x), reference(x)
        torch.testing.assert_close(*outputs)
        for y in outputs:
            y.sum().backward()
        torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad)
