import copy

import contenders
import models
import pytest
import torch
from marks import slow_but

HEAVY_WORK = ("mm", "linear", "matmul", "conv", "softmax", "norm", "attention")


def gradients(model, x, slope):
    contenders.step(model, x, slope)
    return [p.grad.double() for p in model.parameters()]


@pytest.mark.parametrize("name", slow_but(models.SUITE, "resnet18", "bert", "llama"))
def test_gradients_are_as_exact_as_eagers_and_pytorch_does_no_work(name):
    model, x = models.build(name, batch=2)
    model = contenders.without_dropout(model)
    x = x[..., :64, :64] if name == "resnet18" else x[:, :48] if x.ndim == 2 else x[:1]
    slope = torch.randn_like(model(x))
    wide = x.double() if x.is_floating_point() else x
    exact = gradients(copy.deepcopy(model).double(), wide, slope.double())
    compiled = contenders.compiled(model, "ortbridge")
    actual = gradients(compiled, x, slope)
    # Some gradients are zero but for rounding, such as those of the keys' biases.
    floor = 1e-7 * max(g.norm() for g in exact)
    for ours, eager, right in zip(actual, gradients(model, x, slope), exact, strict=True):
        assert (ours - right).norm() <= 8 * (eager - right).norm() + floor

    with torch.profiler.profile() as profile:
        contenders.step(compiled, x, slope)
    in_pytorch = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert not [op for op in in_pytorch if any(word in op for word in HEAVY_WORK)]
