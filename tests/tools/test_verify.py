import contextlib
import runpy
from unittest import mock

import pytest
import torch
from torch import nn

import ortbridge
from ortbridge.backend.graph_compiler import GraphCompiler

aten = torch.ops.aten


@contextlib.contextmanager
def miscompiled(op, wrong, when=lambda node: True):
    """The backend computes `wrong` in place of `op`, as if a lowering or a fusion were faulty."""
    start = GraphCompiler.__init__

    def planted(self, module, *arguments):
        for node in module.graph.nodes:
            if node.target is op and when(node):
                node.target = wrong
        start(self, module, *arguments)

    with mock.patch.object(GraphCompiler, "__init__", planted):
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 3)
        self.dropout, self.norm = nn.Dropout(0.5), nn.BatchNorm1d(8)

    def forward(self, x):
        x = self.dropout(self.norm(self.first(x)))
        x = torch.tanh(x.sin() * 2)
        return {"scores": self.second(x).softmax(-1), "best": x.argmax(-1)}


def exit_code(script):
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(script), run_name="__main__")
    return stop.value.code


def test_a_right_model_passes_and_is_left_alone():
    model, x = Net(), torch.randn(5, 8, requires_grad=True)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    generator = torch.get_rng_state()
    report = ortbridge.verify(model, x)
    assert (report.ok, report.outputs, report.gradients) == (True, 2, 7)
    assert "Dropout was off" in str(report)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(leaf.grad is None for leaf in (x, *model.parameters()))
    assert torch.equal(generator, torch.get_rng_state())


def test_finds_a_wrong_lowering_and_reproduces_it(tmp_path):
    with miscompiled(aten.tanh.default, aten.erf.default):
        report = ortbridge.verify(Net(), torch.randn(5, 8), ortbridge_repro=tmp_path)
        assert not report.ok
        assert report.operator == "tanh (aten.tanh)"
        assert report.location.startswith("test_verify.py:")
        assert "on its own" in report.explanation
        assert "linear" not in report.script.read_text()
        assert exit_code(report.script) == 1
    assert exit_code(report.script) == 0


def test_finds_a_wrong_gradient_behind_a_graph_break(tmp_path):
    weight = torch.randn(6, requires_grad=True)

    def model(x):
        x = x * weight
        torch._dynamo.graph_break()
        return x.mul_(2).sin().exp()

    with miscompiled(aten.cos.default, aten.cosh.default):
        report = ortbridge.verify(model, torch.randn(6), ortbridge_repro=tmp_path)
        assert [difference.name for difference in report.differences] == [
            "gradient of tensor 0 of shape [6]"
        ]
        assert report.operator.startswith("sin (aten.sin, aten.cos")
        assert "its gradient differs" in report.explanation
        assert "and float64" in report.differences[0].description
        assert exit_code(report.script) == 1


@torch.no_grad()
def test_finds_a_fault_that_only_a_fusion_has(tmp_path):
    def after_a_product(node):
        return node.args[0].target is aten.mul.Tensor

    def model(x):
        with torch.autocast("cpu"):
            return torch.tanh(torch.tanh(x @ x).sin() * 2).exp()

    with miscompiled(aten.tanh.default, aten.sinh.default, after_a_product):
        report = ortbridge.verify(model, torch.randn(4, 4), ortbridge_repro=tmp_path)
        assert report.operator == "tanh (aten.tanh)"
        assert "only after mul," in report.explanation
        assert exit_code(report.script) == 1


def test_finds_a_wrong_write_to_an_input():
    def model(x):
        x[1:].sin_()
        return x[0] * 2

    with miscompiled(aten.sin.default, aten.cos.default):
        report = ortbridge.verify(model, torch.ones(3), ortbridge_repro=False)
    assert report.differences[0].name == "input[0] after the call"
    assert report.operator.startswith("sin_")


def test_tells_a_fault_of_tracing_from_one_of_ours():
    def model(x):
        x = x.sin()
        return (x * (1.001 if torch.compiler.is_compiling() else 1)).exp()

    report = ortbridge.verify(model, torch.randn(6))
    assert (report.ok, report.operator) == (False, "mul")
    assert "Dynamo's trace" in report.explanation


def test_float64_acquits_us_where_eager_is_the_one_that_is_off():
    def model(x):
        # Equal on paper. The second form loses most of its digits.
        return torch.expm1(x) if torch.compiler.is_compiling() else x.exp() - 1

    assert ortbridge.verify(model, torch.rand(50) * 1e-5).ok


def test_what_follows_a_random_number_is_not_blamed():
    report = ortbridge.verify(lambda x: x.sin() + torch.rand_like(x), torch.ones(9))
    assert report.ok


def test_mixed_precision_is_refereed_by_float64():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0), torch.randn(9, 2, 16)
    with torch.autocast("cpu"):
        report = ortbridge.verify(layer, x)
        assert report.ok, report
        with miscompiled(aten.relu.default, aten.abs.default):
            report = ortbridge.verify(
                nn.Sequential(layer.linear1, nn.ReLU()), x, ortbridge_repro=False
            )
    assert len(report.differences) > 1
    assert all("and float64" in difference.description for difference in report.differences)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(4))
        self.last, self.calls = None, 0

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.mean(0)
        self.last = x if self.last is None else self.last + x
        self.calls += 1
        return (x - self.average - self.last).tanh() * self.calls


@pytest.mark.parametrize("tool", ["verify", "explain"])
def test_state_that_a_call_rebinds_is_put_back(tool):
    model = Averaging()
    average = model.average
    assert getattr(ortbridge, tool)(model, torch.randn(3, 4))
    assert model.average is average
    assert (model.last, model.calls) == (None, 0)


def test_does_not_claim_to_agree_where_nothing_was_compiled():
    skipped = nn.LSTM(2, 520, proj_size=1)
    assert str(ortbridge.verify(skipped, torch.ones(3, 2))).startswith("PyTorch ran all")


def test_a_weight_that_the_model_writes_hides_no_fault():
    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4), requires_grad=False)

        def forward(self, x):
            self.weight.mul_(0.9)
            return x * self.weight * (1.2 if torch.compiler.is_compiling() else 1)

    model = Decaying()
    assert not ortbridge.verify(model, torch.randn(3, 4), ortbridge_repro=False)
    assert model.weight.tolist() == [1, 1, 1, 1]


def test_a_lazy_module():
    assert ortbridge.verify(
        nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), torch.randn(5, 4)
    )
