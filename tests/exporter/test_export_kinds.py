"""What torch.onnx.export writes, ortbridge.export writes too, and in a form that tools know."""

import dataclasses
import math
import types

import onnx
import pytest
import torch
from agreement import check
from exported import FORMS, check_export, nodes_of, run, session_for
from torch import nn
from torch.ao import quantization

import ortbridge

X, LONGER = torch.linspace(-9, 9, 24).view(6, 4).roll(5), torch.linspace(-5, 4, 36).view(9, 4)
SCALES, ZEROS = torch.tensor([0.1, 0.03, 0.5, 1.1]), torch.tensor([0, 3, 9, 1], dtype=torch.int32)


def fake_quantized(x):
    return (
        torch.fake_quantize_per_tensor_affine(x, 0.05, 3, -128, 127),
        torch.fake_quantize_per_tensor_affine(x, SCALES[:1], ZEROS[1:2], 0, 127),
        torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 1, 0, 255),
        torch.fake_quantize_per_tensor_affine(x, 0.001, 0, -4096, 4095),
    )


@pytest.mark.parametrize("ops", FORMS)
def test_fake_quantization(ops):
    nodes = nodes_of(check_export(fake_quantized, X, ops=ops))
    assert nodes["QuantizeLinear"] == nodes["DequantizeLinear"] == (0 if ops == "native" else 3)


def test_fake_quantization_trains():
    extremes = torch.tensor([[1e6, -1e6, 0, 1e-30]])
    check(fake_quantized, torch.cat([X, extremes]), grad=True)


def test_pt2e_operators():
    import torch.ao.quantization.fx._decomposed

    ops = torch.ops.quantized_decomposed

    def function(x):
        whole, each = (
            (0.1, 2, -128, 127, torch.int8),
            (SCALES, ZEROS.long(), 1, 0, 255, torch.uint8),
        )
        return (
            ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *whole), *whole),
            ops.dequantize_per_channel(ops.quantize_per_channel(x, *each), *each),
        )

    assert nodes_of(check_export(function, X, ops="standard"))["DequantizeLinear"] == 2
    check(function, X)


@pytest.mark.filterwarnings("ignore:Please use quant_min")
def test_a_model_from_quantization_aware_training(tmp_path):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    model(X)
    with pytest.raises(ValueError, match="disable_observer"):
        ortbridge.export(model.eval(), (X,), tmp_path / "model.onnx")
    exported = check_export(model.apply(quantization.disable_observer), X, ops="standard")
    assert nodes_of(exported)["DequantizeLinear"] == 3
    assert not any("forward" in vars(part) for part in model.modules())


def uniques(x):
    x = (x / 4).round()
    both = {"return_inverse": True, "return_counts": True}
    return (
        x.unique(),
        x.long().unique(**both),
        x.unique(dim=0, **both),
        (x > 0).unique(dim=1, return_counts=True),
        x.unique_consecutive(**both),
        x.sign().unique_consecutive(dim=0, **both),
    )


@pytest.mark.parametrize("ops", FORMS)
def test_unique(ops):
    check_export(uniques, X, ops=ops, dynamic=[0], then=[(LONGER,), (torch.zeros(2, 4),)])


def test_unique_compiles():
    check(uniques, X, then=[(X.flip(0),)])
    check(lambda x: x.unique(return_counts=True), torch.tensor([1, torch.nan, 0, torch.nan, 1]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(0) / len(x),
        lambda x: x * float(x.shape[0]),
        lambda x: x / math.sqrt(x.size(0)),
        lambda x: x[: int(x.shape[0] * 0.5)],
    ],
)
@pytest.mark.filterwarnings("error:ortbridge")
def test_a_size_as_a_number(function):
    check_export(function, X, ops="standard", dynamic=({0: "n"},), then=[(LONGER,)])


def test_a_branch_on_a_length_is_reported():
    with pytest.warns(UserWarning, match=r"n > 1 \(test_export_kinds.py:\d+\)"):
        check_export(lambda x: x * 2 if len(x) > 1 else x, X, ops="standard", dynamic=({0: "n"},))


@dataclasses.dataclass(slots=True)
class Result:
    score: torch.Tensor
    note: str
    more: object


def test_results_that_are_objects(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            more = types.SimpleNamespace(parts=[x + 1, None], model=self, dtype=x.dtype)
            more.again = more
            return Result(x * 2, "text", more), x - 1

    model = Model()
    ortbridge.export(model, (X,), tmp_path / "model.onnx")
    session = session_for(tmp_path / "model.onnx")
    names = ["output_0_score", "output_0_more_parts_0", "output_1"]
    assert [port.name for port in session.get_outputs()] == names
    torch.testing.assert_close(run(session, X), [X * 2, X + 1, X - 1])
    assert isinstance(model(X)[0], Result)


@pytest.mark.parametrize("ops", ["standard", "contrib"])
def test_a_linear_layer_is_a_matmul_with_a_stored_weight(ops):
    model = nn.Sequential(nn.Linear(4, 128), nn.GELU(), nn.Linear(128, 64, bias=False)).eval()
    graph = check_export(model, torch.randn(2, 5, 4), ops=ops, dynamic=[0, 1]).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor).shape for tensor in graph.initializer}
    weights = [stored[node.input[1]] for node in graph.node if node.op_type == "MatMul"]
    assert weights == [(4, 128), (128, 64)]


def test_ports_of_bfloat16_get_a_warning(tmp_path):
    model, ids = nn.Embedding(10, 8).bfloat16(), torch.tensor([1, 2])
    with pytest.warns(UserWarning, match=r"output as bfloat16.*ortbridge\.Session"):
        ortbridge.export(model, (ids,), tmp_path / "model.onnx")
    torch.testing.assert_close(ortbridge.Session(tmp_path / "model.onnx")(ids)[0], model(ids))
