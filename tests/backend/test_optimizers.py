import copy

import pytest
import torch
from agreement import check

from ortbridge import observers


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.AdamW, {"foreach": False}),
        (torch.optim.AdamW, {"foreach": True, "amsgrad": True}),
        (torch.optim.SGD, {"foreach": True, "momentum": 0.9, "weight_decay": 0.1}),
    ],
)
def test_a_compiled_step(kind, settings):
    eager = torch.nn.Linear(4, 3)
    ours = copy.deepcopy(eager)
    steps = [kind(model.parameters(), lr=0.1, **settings).step for model in (eager, ours)]
    steps[1] = torch.compile(steps[1], backend="ortbridge", options={"strict": True})
    with observers.observe() as observer:
        for x in torch.randn(3, 2, 4):
            for model, step in zip((eager, ours), steps, strict=True):
                model.zero_grad()
                model(x).square().sum().backward()
                step()
    parts = [part for graph in observer.graphs for part in graph.partitions]
    assert sum(part.node_counts["ortbridge.CopyInto"] for part in parts) >= 2
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())


def test_operators_on_lists():
    def function(*xs):
        return [
            torch._foreach_norm(xs, 1),
            torch._foreach_pow(2.0, xs),
            torch._foreach_add(xs, xs, alpha=3),
            torch._foreach_addcmul(xs, xs, xs, [2, -1]),
            torch._foreach_mul(xs, xs[0].sum()),
            torch._foreach_minimum(xs, 0.25),
        ]

    check(function, torch.randn(3), torch.randn(2, 5))


def test_norms_of_a_list_in_another_dtype():
    check(lambda x: torch._foreach_norm([x, x[0]], 2, dtype=torch.float64), torch.randn(2, 3))
