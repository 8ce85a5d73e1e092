"""Random programs against eager, as graphs for a GPU."""

import random

import pytest
import torch
from agreement import check
from conformance import programs
from plan.test_assignments import random_assignments

from gpu import stand_in

KNOWN_GAPS = {
    **dict.fromkeys([1, 117], "a product of integers, which eager refuses on a GPU"),
}


def seeds(quick, gaps=()):
    def marks(seed):
        known = [pytest.mark.xfail(reason=gaps[seed])] if seed in gaps else []
        return known + [pytest.mark.slow] * (seed >= quick)

    return [pytest.param(seed, marks=marks(seed)) for seed in range(150)]


@pytest.mark.parametrize("seed", seeds(4, KNOWN_GAPS))
def test_a_program_of_all_kinds_of_operators(seed, monkeypatch):
    stand_in.install(monkeypatch.setattr)
    fault = programs.fault(seed)
    assert not fault, fault


# Each keeps a cube's shape, so that a total may be mistaken for one along another axis.
STEPS = [
    "{a} + {b}.sum({axis}, keepdim=True) / 8",
    "{a} - {b}.mean({axis})",
    "{a} * {b}.mean({axes}, keepdim=True).tanh()",
    "{a} + {b}.amax({axis}).unsqueeze({other})",
    "{a} + {b}.var({axis}, keepdim=True).sqrt()",
    "{a} - {b}.sum() / 512",
    "{a}.softmax({axis}) + {b}",
    "{a}.transpose({axis}, {other}) + {b}.sin()",
    "({a}.reshape(-1, 8) - {b}.reshape(-1, 8).mean(0)).reshape({a}.shape)",
    "{a}.reshape(8, -1).log_softmax(1).reshape({a}.shape) * 0.2",
    "torch.nn.functional.layer_norm({a}, (8,), {b}[0, 0])",
    "torch.cat([-{a}[..., 4:], {a}[..., :4]], -1) * {b}.cos()",
]


@pytest.mark.parametrize("seed", seeds(5))
def test_reductions_merged_at_random(gpu, seed):
    rng, names, lines = random.Random(seed), ["x", "y"], []
    for step in range(7):
        axis, other = rng.sample(range(3), 2)
        words = {
            "a": names[-1] if rng.random() < 0.6 else rng.choice(names),
            "b": rng.choice(names),
        }
        text = rng.choice(STEPS).format(axis=axis, other=other, axes=(axis, other), **words)
        lines.append(f"    v{step} = {text}")
        names.append(f"v{step}")
    results = f"{names[-1]}, {rng.choice(names[2:])}.sum({rng.randrange(3)})"
    scope = {"torch": torch}
    exec("\n".join(["def function(x, y):", *lines, f"    return {results}"]), scope)
    x, y = torch.randn(2, 8, 8, 8, dtype=torch.float64, device=gpu)
    check(scope["function"], x, y, grad=True, dynamic=seed % 4 == 3, strides=False)


@pytest.mark.parametrize("seed", [0, 1])
def test_assignments_write_in_place(seed, gpu):
    x, state = torch.randn(2, 6, 6, device=gpu)
    record = check(random_assignments(seed), x, state, grad=seed == 0, atol=1e-4, rtol=1e-4)
    assert record.nodes["CopyInto"] > 1
