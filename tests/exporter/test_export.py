"""`ortbridge.export`: what the file holds, and what happens when it cannot be written."""

import math
import os
import warnings

import onnx
import pytest
import small_models
import torch
import torch.nn.functional as F
from exported import FORMS, check_export, run, session_for
from torch import nn
from torch.export import Dim

import ortbridge
from ortbridge import contrib_ops, exporter
from ortbridge.exporter import files

every_form = pytest.mark.parametrize("ops", FORMS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def mlp():
    return nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24)).eval()


def shapes_of(values):
    return {
        value.name: [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]
        for value in values
    }


@every_form
def test_inputs_outputs_and_dimensions_have_names(path, ops):
    class Model(nn.Module):
        def forward(self, tokens, scale, *, mask, unused, nothing=None):
            scores = tokens * mask * scale
            return {"scores": scores, "mask": mask, "pair": (scores, scores.flatten(), None)}

    x = torch.randn(1, 5)
    sizes = {0: "batch", 1: Dim("length")}
    ortbridge.export(
        Model(),
        (x, 3),
        path,
        kwargs={"mask": x, "unused": x, "nothing": None},
        dynamic_shapes=(sizes, None, sizes, None, None),
        ops=ops,
    )
    model = onnx.load(path)
    both = ["batch", "length"]
    assert shapes_of(model.graph.input) == {"tokens": both, "mask": both, "unused": [1, 5]}
    assert list(shapes_of(model.graph.output)) == ["scores", "mask_1", "pair_0", "pair_1"]
    assert shapes_of(model.graph.output)["scores"] == both
    assert model.opset_import[0].version == 21
    tokens, mask = torch.randn(2, 3, 7)
    scores = tokens * mask * 3
    session = session_for(path, ops)
    torch.testing.assert_close(
        run(session, tokens, mask, x), [scores, mask, scores, scores.ravel()]
    )
    with pytest.raises(Exception, match=r"dimension 1 of the input mask|broadcast"):
        run(session, tokens, torch.randn(3, 8), x)


@every_form
def test_sizes_are_worked_out_in_the_file(ops):
    def function(x, y):
        rows = x.shape[0]
        halves = x[: rows // 2] / math.sqrt(2) + y[: rows // 2]
        longer = F.interpolate(x.T[None], scale_factor=1.5)
        return halves, x * rows**-0.5, longer, torch.arange(rows + 1), rows * 2, torch.ones(2)

    rows = Dim("rows", min=2)
    check_export(
        function,
        torch.randn(6, 3),
        torch.randn(13, 3),
        ops=ops,
        dynamic=({0: rows}, {0: 2 * rows + 1}),
        then=[(torch.randn(9, 3), torch.randn(19, 3))],
    )


@every_form
def test_sizes_and_numbers_from_the_data(ops):
    def function(x):
        chosen = x[x > 0]
        return chosen * 2, x.nonzero(), x * x.max().item(), torch.zeros(chosen.shape[0] + 1)

    check_export(function, torch.randn(8), ops=ops, dynamic=[0], then=[(-torch.rand(3),)])


def test_an_integer_input_may_vary(path):
    ortbridge.export(
        lambda x, n: x[:n] * n, (torch.ones(9), 3), path, dynamic_shapes=(None, Dim.DYNAMIC)
    )
    assert run(session_for(path), torch.ones(9), torch.tensor(4))[0].tolist() == [4.0] * 4


@every_form
def test_the_six_contrib_operators(ops):
    contrib_ops.translation_table()

    def function(image, grid, matrices, costs):
        path = torch.ops.onnxruntime.DynamicTimeWarping(costs)
        return (
            F.grid_sample(image, grid, "bilinear", "reflection", align_corners=True),
            torch.inverse(matrices),
            torch.linalg.inv(matrices.double()),
            F.gelu(image),
            costs.triu(1),
            path,
            path[1] + 1,
            torch.ops.onnxruntime.UnfoldTensor(image, -2, 3, 2),
        )

    def inputs(batch, n):
        matrices = torch.randn(batch, n, n) + 4 * torch.eye(n).flip(0)
        costs = torch.randint(0, 4, (batch + 3, n + 2)).float()
        return torch.randn(batch, 3, 5, 7), torch.randn(batch, 4, 6, 2), matrices, costs

    free = Dim.DYNAMIC
    dynamic = ({0: free}, {0: free}, {0: free, 1: free, 2: free}, {0: free, 1: free})
    model = check_export(
        function,
        *inputs(2, 3),
        ops=ops,
        dynamic=dynamic,
        then=[inputs(5, 6), inputs(1, 1)],
        rtol=1e-4,
        atol=1e-4,
    )
    if ops == "contrib":
        theirs = {node.op_type for node in model.graph.node if node.domain}
        assert theirs == {
            "Inverse",
            "Gelu",
            "DynamicTimeWarping",
            "UnfoldTensor",
            "GridSample",
            "Trilu",
        }


@every_form
def test_work_on_weights_is_done_at_export(ops):
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(2), mlp())
    net[1].running_var.uniform_(0.5, 2)
    net = net.eval().to(memory_format=torch.channels_last)
    model = check_export(net, torch.randn(2, 3, 6, 8), ops=ops, dynamic=[0])
    stored = {tensor.name for tensor in model.graph.initializer}
    assert not [node.op_type for node in model.graph.node if stored.issuperset(node.input)]
    assert [value.name for value in model.graph.input] == ["input"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_portable_file_is_no_larger_than_its_weights(dtype):
    net = nn.Sequential(nn.Embedding(2048, 64), nn.Linear(64, 2048, bias=False)).to(dtype)
    net[1].weight = net[0].weight
    model = check_export(net, torch.tensor([[3, 1, 4]]), ops="standard", rtol=1e-3, atol=1e-3)
    assert model.ByteSize() < net[0].weight.nbytes * 1.02


@every_form
def test_a_random_operator_draws_anew_at_each_run(path, ops):
    ortbridge.export(lambda x: (F.dropout(x), F.dropout(x)), torch.ones(4000), path, ops=ops)
    session = session_for(path, ops)
    draws = [*run(session, torch.ones(4000)), *run(session, torch.ones(4000))]
    assert len({tuple(draw.tolist()) for draw in draws}) == 4
    assert all(set(draw.tolist()) == {0, 2} and abs(draw.mean() - 1) < 0.1 for draw in draws)


def test_a_pool_that_rounds_up_needs_a_later_opset():
    model = check_export(
        nn.MaxPool2d(2, 2, 1, ceil_mode=True), torch.randn(1, 2, 5, 5), ops="standard"
    )
    assert model.opset_import[0].version == 22


def test_an_exported_program_is_taken_as_it_is(path):
    net, x = mlp(), torch.randn(3, 24)
    ortbridge.export(torch.export.export(net, (x,)), (), path)
    torch.testing.assert_close(run(session_for(path), x)[0], net(x))


@every_form
def test_large_weights_go_to_a_second_file(path, ops, monkeypatch):
    monkeypatch.setattr(exporter, "LARGEST_MODEL", 8000)
    x = torch.randn(3, 24)
    for data in ("model.onnx.data", "model.onnx.1.data", "model.onnx.data"):
        net = mlp()
        ortbridge.export(net, (x,), path, ops=ops)
        assert sorted(os.listdir(path.parent)) == ["model.onnx", data]
        assert path.stat().st_size < 4000
        onnx.checker.check_model(path, full_check=True)
        torch.testing.assert_close(run(session_for(path, ops), x)[0], net(x))
    monkeypatch.undo()
    ortbridge.export(net, (x,), path, ops=ops)
    assert os.listdir(path.parent) == ["model.onnx"]


@pytest.mark.slow
@pytest.mark.parametrize("ops", ["standard", "native"])
def test_weights_past_two_gibibytes(path, ops):
    net = nn.Sequential(nn.Embedding(2**19 + 9, 1024), nn.Linear(1024, 8)).eval()
    tokens = torch.tensor([0, 2**19 + 8])
    ortbridge.export(net, (tokens,), path, ops=ops)
    data = path.with_name("model.onnx.data")
    assert data.stat().st_size > 2**31
    torch.testing.assert_close(run(session_for(path, ops), tokens)[0], net(tokens))
    data.unlink()


@pytest.mark.parametrize("largest", [exporter.LARGEST_MODEL, 8000])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_export_leaves_the_earlier_files(path, monkeypatch, largest, failure):
    monkeypatch.setattr(exporter, "LARGEST_MODEL", largest)
    ortbridge.export(mlp(), torch.randn(3, 24), path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}

    def fail(descriptor):
        assert all(file.read_bytes() == contents for file, contents in before.items())
        raise failure

    monkeypatch.setattr(files.os, "fsync", fail)
    with pytest.raises(failure):
        ortbridge.export(mlp(), torch.randn(3, 24), path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_a_file_that_only_looks_like_external_data_is_kept(path):
    other = path.with_name("model.onnx.data")
    other.write_text("mine")
    for _ in range(2):
        ortbridge.export(torch.neg, torch.ones(2), path)
    assert other.read_text() == "mine"


def test_every_operator_with_no_lowering_is_listed(path):
    class Model(nn.Module):
        def forward(self, x):
            values = torch.linalg.eigvals(x)
            products = (x * 1j).logcumsumexp(0)
            return values, products

    with pytest.raises(NotImplementedError) as error:
        ortbridge.export(Model(), torch.randn(3, 3), path)
    first = Model.forward.__code__.co_firstlineno
    for op, line in (("eig", first + 1), ("logcumsumexp", first + 2)):
        assert any(op in x and f"test_export.py:{line}," in x for x in str(error.value).split("\n"))
    assert not os.listdir(path.parent)


def test_a_function_gets_its_line_and_the_form_that_would_do(path):
    with pytest.raises(NotImplementedError, match=r'(?s)lgamma.*test_export.py:.*ops="native"'):
        ortbridge.export(lambda x, scale=2: x.lgamma() * scale, torch.ones(3), path)


def test_writes_are_reported(path):
    with pytest.raises(ValueError, match=r"changes running_mean.*eval\(\)"):
        ortbridge.export(nn.BatchNorm1d(3), torch.randn(4, 3), path)
    x = torch.tensor([-1.0, 1.0])
    with pytest.warns(UserWarning, match="writes to its input input"):
        ortbridge.export(nn.ReLU(inplace=True), x, path)
    assert x.tolist() == [-1, 1]
    assert run(session_for(path), x)[0].tolist() == [0, 1]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ortbridge.export(lambda x: (x + 1).relu_(), x, path)


def test_bad_arguments(path):
    net, x = mlp(), torch.randn(3, 24)
    with pytest.raises(ValueError, match='"standard", "contrib" or "native", not \'fast\''):
        ortbridge.export(net, (x,), path, ops="fast")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        ortbridge.export(net, (x,), path / "model.onnx")
    with pytest.raises(IsADirectoryError):
        ortbridge.export(net, (x,), path.parent)
    with pytest.raises(TypeError, match="kwargs="):
        ortbridge.export(net, {"input": x}, path)
    with pytest.raises(TypeError, match="takes a module, not a str"):
        ortbridge.export("net", (x,), path)
    with pytest.raises(ValueError, match="returns no tensor"):
        ortbridge.export(lambda x: None, (x,), path)
    with pytest.raises(Exception, match="specialized"):
        ortbridge.export(net, (x,), path, dynamic_shapes=({1: "width"},))


@pytest.mark.parametrize("size", ["n", Dim("n")])
@pytest.mark.parametrize(
    ("function", "condition"),
    [
        (lambda x: x * 2 if x.shape[0] > 4 else x * 3, "n > 4"),
        (lambda x: F.pad(x, (0, 1)) if x.shape[0] % 4 else x + 1, r"Mod\(n, 4\)"),
        (lambda x: x * 2 if x.shape[0] == 1 else x * 3, r"Ne\(n, 1\)"),
    ],
)
def test_a_branch_on_a_dynamic_size_is_reported(path, size, function, condition):
    with pytest.warns(UserWarning, match=f"right only where .*{condition}.*test_export.py"):
        ortbridge.export(function, (torch.ones(8),), path, dynamic_shapes=({0: size},))


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_transformer_has_no_branch_to_report(path, name):
    model, tokens = small_models.build(name)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ortbridge")
        ortbridge.export(model.eval(), (tokens,), path, dynamic_shapes=({0: "b", 1: "n"},))


def test_a_compiled_model_keeps_its_names_and_an_axis_may_count_from_the_end(path):
    model, shapes = nn.Linear(4, 2), ({-2: "batch"},)
    ortbridge.export(torch.compile(model), (torch.ones(3, 4),), path, dynamic_shapes=shapes)
    assert [(i.name, i.shape) for i in session_for(path).get_inputs()] == [("input", ["batch", 4])]
    assert shapes == ({-2: "batch"},)
    with pytest.raises(ValueError, match="the axis 2 of a tensor of shape"):
        ortbridge.export(model, (torch.ones(3, 4),), path, dynamic_shapes=({2: "batch"},))


def test_a_failed_export_leaves_its_example_usable(path):
    model, x = nn.Linear(4, 2), torch.ones(3, 4)
    with pytest.raises(Exception, match="Constraints violated"):
        ortbridge.export(model, (x,), path, dynamic_shapes=({1: "width"},))
    ortbridge.export(model, (x,), path)
    torch.testing.assert_close(ortbridge.Session(path)(x)[0], model(x))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(layer):
    check_export(layer(4, 6).eval(), torch.randn(3, 2, 4), ops="standard")


def test_sizes_of_one_that_change_the_meaning_are_reported(path):
    shapes = ({0: "b"},)
    with pytest.warns(UserWarning, match="right only where b is not 1"):
        ortbridge.export(lambda x: x.squeeze(0) * 2, torch.ones(2, 4), path, dynamic_shapes=shapes)
    with pytest.raises(ValueError, match="squeezes a dynamic size"):
        ortbridge.export(lambda x: x.squeeze() * 2, torch.ones(1, 4), path, dynamic_shapes=shapes)
    with pytest.raises(ValueError, match="b cannot be dynamic"):
        ortbridge.export(
            lambda x: x.expand(3, 4) * 2, torch.ones(1, 4), path, dynamic_shapes=shapes
        )


def test_inputs_keep_their_capitals(path):
    x = torch.randn(3)
    ortbridge.export(lambda X, attnMask: X * attnMask, (x,), path, kwargs={"attnMask": x})
    session = ortbridge.Session(path)
    torch.testing.assert_close(session.run(names=None, feeds={"X": x, "attnMask": x}), [x * x])
    torch.testing.assert_close(session.run(None, {"X": x, "attnMask": x}, None), [x * x])
