"""The gradient of an activation that leaves the model is eager's, or a warning says otherwise."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ortbridge


class Net(nn.Module):
    def __init__(self, between=lambda: None):
        super().__init__()
        self.features, self.head, self.between = nn.Conv2d(1, 2, 3), nn.Conv2d(2, 1, 3), between

    def forward(self, x):
        features = self.features(x)
        self.between()
        return self.head(features.relu()).sum(), features


@pytest.mark.parametrize(
    "ask", [torch.Tensor.retain_grad, lambda x: x.register_hook(lambda _: None)]
)
def test_asking_for_it_warns_once_with_the_line(ask):
    model = ortbridge.ORTModule(Net(), strict=True)

    def step():
        score, features = model(torch.randn(1, 1, 6, 6))
        ask(features)
        score.backward()

    with pytest.warns(UserWarning, match=r"test_inner_outputs.py:\d+.*graph_break"):
        step()
    with warnings.catch_warnings(action="error"):
        step()


def test_one_that_a_hook_of_a_module_kept():
    model, kept = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), {}
    model[0].register_forward_hook(lambda _, __, out: kept.update(map=out))
    score = ortbridge.ORTModule(model, strict=True)(torch.randn(2, 3)).sum()
    kept["map"].retain_grad()
    with pytest.warns(UserWarning, match="retains its gradient"):
        score.backward()


@pytest.mark.parametrize(("between", "asked"), [(torch._dynamo.graph_break, 1), (lambda: None, 0)])
def test_after_a_break_or_for_a_last_output_it_is_eagers(between, asked):
    model, x, found = Net(between), torch.randn(1, 1, 6, 6), []
    for run in (model, ortbridge.ORTModule(model, strict=True)):
        outputs = run(x)
        outputs[asked].retain_grad()
        with warnings.catch_warnings(action="error"):
            outputs[0].backward()
        found.append(outputs[asked].grad)
    assert_close(found[1], found[0])
