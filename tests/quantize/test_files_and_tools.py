"""The option `quantize` in export, explain and verify."""

import onnx
import pytest
import torch
from exported import DOMAINS, FORMS, run, session_for
from quantized import BOUNDS, Residual, TiedModel, error_of, mlp
from torch import nn

import ortbridge


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = TiedModel(), Residual()

    def forward(self, ids, x):
        return self.text(ids), self.image(x)


@pytest.mark.parametrize("ops", FORMS)
@pytest.mark.parametrize(("kind", "share"), [("int8", 0.45), ("int4", 0.37), ("bfloat16", 0.85)])
@torch.no_grad()
def test_a_file_holds_the_small_weights(kind, share, ops, tmp_path):
    model, path = Both().eval(), tmp_path / "model.onnx"
    inputs = [(torch.randint(1000, (n, 5)), torch.randn(n, 64, 9, 12)) for n in (2, 3)]
    shapes = ({0: "batch"}, {0: "batch"})
    ortbridge.export(model, inputs[0], path, ops=ops, quantize=kind, dynamic_shapes=shapes)
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} <= DOMAINS[ops]
    # Padding, and a small model's other parts, weigh more than in a real one.
    assert path.stat().st_size < 1.3 * share * sum(p.nbytes for p in model.parameters())
    errors = list(map(error_of, run(session_for(path, ops), *inputs[1]), model(*inputs[1])))
    assert BOUNDS[kind] / 20 < max(errors) < BOUNDS[kind]


@pytest.mark.parametrize("ops", ["standard", "contrib"])
def test_a_nan_passes_through_onnx_runtimes_operators(ops, tmp_path):
    x, path = torch.randn(4, 96), tmp_path / "model.onnx"
    ortbridge.export(mlp(), x, path, ops=ops, options={"quantize": "int8"})
    x[1, 5], x[2, 70] = torch.nan, torch.inf
    (y,) = run(session_for(path), x)
    assert y.isfinite().sum(1).tolist() == [96, 0, 0, 96]


def test_export_says_what_it_cannot_do(tmp_path):
    x, path = torch.randn(2, 96), tmp_path / "model.onnx"
    with pytest.raises(ValueError, match="one of 'int8', 'int4', 'bfloat16'"):
        ortbridge.export(mlp(), x, path, quantize="fp8")
    with pytest.raises(ValueError, match="'head', which names no layer"):
        ortbridge.export(mlp(), x, path, quantize="int8", options={"keep_precision": ["head"]})
    with pytest.warns(UserWarning, match="weight stays because it is too small"):
        ortbridge.export(nn.Linear(96, 2), x, path, quantize="int8")


class Uneven(nn.Module):
    """The output is nearly all `loud`'s."""

    def __init__(self):
        super().__init__()
        self.quiet, self.loud, self.tiny = nn.Linear(96, 64), nn.Linear(96, 64), nn.Linear(64, 3)

    def forward(self, x):
        return self.tiny(self.quiet(x) + 10 * self.loud(x))


OPTIONS = {"strict": True, "freeze": True, "quantize": "int8"}


@torch.no_grad()
def test_verify_gives_the_error_and_the_layer_that_adds_most():
    model, x = Uneven(), torch.randn(30, 96)
    report = ortbridge.verify(model, x, ortbridge_options=OPTIONS)
    actual = error_of(ortbridge.ORTModule(model, **OPTIONS)(x), model(x))
    assert report.ok
    assert report.quantization.error == pytest.approx(actual, rel=1e-3)
    first, second = report.quantization.layers
    assert (first.name, second.name) == ("loud.weight", "quiet.weight")
    assert first.share == pytest.approx(0.99, abs=0.008)
    assert "loud.weight (int8)" in str(report)


@torch.no_grad()
def test_explain_says_why_a_layer_stays_and_times_the_modules():
    x = torch.randn(30, 96)
    report = ortbridge.explain(Uneven(), x, ortbridge_options=OPTIONS, ortbridge_profile=True)
    assert "too small to gain: tiny.weight" in " ".join(str(report).split())
    runs = {entry.module: entry.runs for entry in report.graphs[0].module_times}
    assert runs == pytest.approx({"quiet": 1, "loud": 1, "tiny": 1})
