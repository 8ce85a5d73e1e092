"""An output that the loss ignores sends nothing back."""

import copy
import gc
import itertools
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ortbridge
from ortbridge import ORTModule, _core


def strict(model, **settings):
    return torch.compile(model, backend="ortbridge", options={"strict": True}, **settings)


def assert_same_gradients(model, run, x, used):
    found = []
    for call in (model, run):
        outputs = call(x)
        loss = sum(outputs[i].square().sum() for i in used)
        found.append(torch.autograd.grad(loss, [x, *model.parameters()], allow_unused=True))
    assert_close(found[1], found[0], atol=1e-4, rtol=1e-4)


class Heads(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body, self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(6, 4)
        self.finish = finish

    def forward(self, x):
        return self.finish(self, self.body(x).tanh())


def with_entropy(model, hidden):
    chances = model.first(hidden).masked_fill(torch.arange(4) == 0, -torch.inf).softmax(-1)
    return chances, (chances * chances.log()).nan_to_num().sum()


def with_a_break(model, hidden):
    second = model.second(hidden)
    torch._dynamo.graph_break()
    return model.first(hidden), second.sin()


def split_with_a_steep_half(model, hidden):
    left, right = hidden.flatten(0, 1).chunk(2, -1)
    return left * 2, (right * 0).sqrt()


FINISHES = {
    "heads": lambda m, h: (m.first(h), m.second(h)),
    "views": lambda m, h: (*m.first(h).chunk(2, -1), *m.second(h).chunk(2, -1)),
    "chain": lambda m, h: (y := m.first(h), y.mT.exp(), h.size(0), h.argmax()),
    "indexed": lambda m, h: (m.first(h)[:, 1:], m.second(h)[h[..., 0] > 0].round()),
    "entropy": with_entropy,
    "break": with_a_break,
    "split": split_with_a_steep_half,
}


@pytest.mark.parametrize("finish", FINISHES)
def test_the_gradients_are_eagers_at_any_size(finish):
    model = Heads(FINISHES[finish])
    run = ortbridge.ORTModule(model, strict=True)
    for batch in (3, 5, 6):
        assert_same_gradients(model, run, torch.randn(batch, 2, 4, requires_grad=True), [0])


def test_each_call_may_use_other_outputs():
    model = Heads(FINISHES["heads"])
    run, x = strict(model), torch.randn(3, 4, requires_grad=True)
    for used in ([0], [1], [0, 1], [0]):
        assert_same_gradients(model, run, x, used)


def test_weight_decay_leaves_an_idle_head_alone():
    model = Heads(FINISHES["heads"])
    before = copy.deepcopy(model)
    ortbridge.ORTModule(model, strict=True)(torch.randn(3, 4))[0].sum().backward()
    torch.optim.AdamW(model.parameters(), weight_decay=0.5).step()
    assert torch.equal(model.second.weight, before.second.weight)
    assert not torch.equal(model.first.weight, before.first.weight)


def test_two_backward_calls_through_separate_outputs():
    a, b = (torch.randn(3, requires_grad=True) for _ in range(2))
    for output in strict(lambda a, b: (a.sin(), b.sin()))(a, b):
        output.sum().backward()
    assert_close((a.grad, b.grad), (a.cos(), b.cos()))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        towers = [nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2)) for _ in range(3)]
        self.towers = nn.ModuleList(towers)

    def forward(self, x):
        return [tower(x).square().sum() for tower in self.towers]


def test_each_tower_has_its_backward_call_and_its_step():
    eager = Towers()
    ours = ORTModule(copy.deepcopy(eager), strict=True)
    for rows in 3, 5, 6:
        x = torch.randn(rows, 4)
        for model in eager, ours:
            model.zero_grad()
            for tower, loss in zip(model.towers, model(x), strict=True):
                loss.backward()
                torch.optim.SGD(tower.parameters(), lr=0.01).step()
        assert_close(ours.state_dict(), eager.state_dict())


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: ORTModule(model, strict=True)])
def test_a_second_call_raises_where_eager_does(wrap):
    model, x = wrap(Towers()), torch.randn(3, 4)
    first, second, _ = model(x)
    first.backward()
    with pytest.raises(RuntimeError, match="second time"):
        first.backward()
    first, second, _ = model(x)
    first.backward()
    with torch.no_grad():
        model.towers[1][2].weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        second.backward()
    first, second, _ = wrap(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Towers()))(x)
    first.backward()
    with pytest.raises(RuntimeError, match="second time"):
        second.backward()


def test_only_what_another_output_needs_outlives_a_backward_call():
    model, x = ORTModule(Towers(), strict=True), torch.randn(4096, 4)
    sum(model(x)).backward()
    gc.collect()
    before, losses = _core.arena_bytes_in_use(), model(x)
    held = [_core.arena_bytes_in_use() - before]
    for loss in losses[:2]:
        loss.backward()
        held.append(_core.arena_bytes_in_use() - before)
    del losses, loss
    held.append(_core.arena_bytes_in_use() - before)
    assert [round(3 * part / held[0]) for part in held] == [3, 2, 1, 0]


STEPS = [
    lambda a, b: a * b,
    lambda a, b: a + b.mT,
    lambda a, b: a @ b,
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: torch.cat([a[:1], b[1:]]),
    lambda a, b: a.softmax(0) - b.mean(1),
    lambda a, b: torch.var_mean(a, 0)[1] * b,
    lambda a, b: torch.stack((a + b).unbind(1)[::-1]),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    pick = random.Random(seed)
    program = [(pick.choice(STEPS), pick.randrange(n), pick.randrange(n)) for n in range(3, 9)]

    class Model(nn.Module):
        def forward(self, x):
            values = [x, self.a, self.b]
            for step, a, b in program:
                values.append(step(values[a], values[b]))
            return values[-3:]

    model = Model()
    model.a, model.b = (nn.Parameter(torch.randn(4, 4)) for _ in range(2))
    run, x = strict(model), torch.randn(4, 4, requires_grad=True)
    for used in (*itertools.combinations(range(3), 1), (0, 2)):
        assert_same_gradients(model, run, x, used)
