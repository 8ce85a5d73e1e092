"""`ortbridge.contrib_ops` with `torch.onnx.export`. An export is slow, so one holds many cases."""

import collections
import io
import itertools
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from agreement import check

from ortbridge import contrib_ops

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

ROUTES = ["torchscript", "default", pytest.param("table", marks=pytest.mark.slow)]
SAMPLING = list(
    itertools.product(
        ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [False, True]
    )
)


@pytest.fixture(autouse=True)
def _unregistered():
    torch.manual_seed(0)
    contrib_ops.translation_table()
    yield
    contrib_ops.unregister()


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs)


def export_as_is(function, inputs, route, opset=None, dynamic=False, **options):
    """With `dynamic`, the first dimension of each input may change."""
    if route == "torchscript":
        names = [f"input{i}" for i in range(len(inputs))]
        axes = {name: {0: f"{name}_size"} for name in names} if dynamic else None
        file = io.BytesIO()
        torch.onnx.export(
            Function(function),
            inputs,
            file,
            dynamo=False,
            opset_version=opset,
            input_names=names,
            dynamic_axes=axes,
        )
        return onnx.load_from_string(file.getvalue())
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),) if dynamic else None
    return torch.onnx.export(
        Function(function),
        inputs,
        opset_version=opset,
        dynamic_shapes=shapes,
        verbose=False,
        **options,
    ).model_proto


def export(function, inputs, route, **options):
    if route == "table":
        options["custom_translation_table"] = contrib_ops.translation_table()
    else:
        contrib_ops.register()
    return export_as_is(function, inputs, route, **options)


def contrib_nodes(model):
    return collections.Counter(n.op_type for n in model.graph.node if n.domain == "com.microsoft")


def assert_matches_eager(model, function, inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feeds = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
    actual = [torch.from_numpy(x) for x in session.run(None, feeds)]
    torch.testing.assert_close(actual, list(function(*inputs)), rtol=1e-4, atol=1e-4)


def every_operator(image, grid, matrices, costs):
    unfold = torch.ops.onnxruntime.UnfoldTensor
    path = torch.ops.onnxruntime.DynamicTimeWarping(costs)
    return (
        *(F.grid_sample(image, grid, *sampling) for sampling in SAMPLING),
        torch.inverse(matrices),
        torch.linalg.inv(matrices.double()),
        F.gelu(image),
        F.gelu(image, approximate="tanh"),
        *(part(costs, k) for part in (torch.triu, torch.tril) for k in (-2, 1, 50)),
        costs.triu(),
        path,
        path[1] + 1,
        unfold(costs[0], 0, 3, 2),
        unfold(costs, 0, 2, 3).flatten(1),
        unfold(image, -2, 3, 1),
        unfold(image[None], 4, 7, 1),
    )


def inputs_for_every_operator(batch):
    matrices = torch.randn(batch, 3, 3) + 4 * torch.eye(3)
    grid = torch.randn(batch, 4, 6, 2) * 1.5
    return torch.randn(batch, 3, 5, 7), grid, matrices, torch.rand(batch + 4, 9)


@pytest.mark.parametrize(
    ("route", "opset"),
    [
        *(("torchscript", opset) for opset in (9, 13, 14, 16, 19, None)),
        ("default", None),
        ("table", 23),
        *(pytest.param("default", opset, marks=pytest.mark.slow) for opset in (17, 18, 21, 22)),
    ],
)
def test_every_operator_is_exported_and_matches_eager(route, opset):
    model = export(every_operator, inputs_for_every_operator(2), route, opset=opset, dynamic=True)
    assert contrib_nodes(model) == {
        "GridSample": len(SAMPLING),
        "Inverse": 2,
        "Gelu": 1,
        "Trilu": 7,
        "DynamicTimeWarping": 1,
        "UnfoldTensor": 4,
    }
    assert opset in (None, *(entry.version for entry in model.opset_import if not entry.domain))
    for batch in (2, 5):
        assert_matches_eager(model, every_operator, inputs_for_every_operator(batch))


@pytest.mark.parametrize("route", ROUTES)
def test_what_a_contrib_kernel_refuses_still_runs(route):
    def function(x, volume, grid):
        unfold = torch.ops.onnxruntime.UnfoldTensor
        dtypes = (torch.bool, torch.uint8, torch.int16, torch.int32, torch.float16, torch.float64)
        return (
            *(x.to(dtype).triu(1) for dtype in dtypes),
            *(unfold(x.to(dtype), 1, 2, 2) for dtype in dtypes),
            x.tril(x.shape[0] - 4),
            unfold(x.sum(), 0, 1, 1),
            torch.ops.onnxruntime.DynamicTimeWarping(x.half()[None]),
            F.grid_sample(volume, grid, align_corners=False),
            F.grid_sample(volume[:, 0].double(), grid[:, 0, ..., :2].double(), align_corners=True),
        )

    def inputs(rows):
        x = torch.randint(0, 9, (rows, 5)).float()
        return x, torch.randn(2, 2, 3, 4, 5), torch.randn(2, 2, 2, 2, 3)

    model = export(function, inputs(3), route, dynamic=True)
    assert "GridSample" not in contrib_nodes(model)
    assert_matches_eager(model, function, inputs(6))


def test_every_operator_runs_in_torch_compile():
    check(every_operator, *inputs_for_every_operator(2), rtol=1e-4, atol=1e-4)


def test_the_gradients_and_errors_of_compiled_operators():
    def function(x):
        return torch.inverse(x), torch.ops.onnxruntime.UnfoldTensor(x, 1, 3, 2)

    check(function, torch.randn(2, 5, 5) + 4 * torch.eye(5), grad=True)
    with pytest.raises(RuntimeError, match="singular"):
        torch.compile(function, backend="ortbridge", options={"strict": True})(torch.ones(3, 3))


def test_bool_triangle_before_the_standard_has_one():
    def function(x):
        return (x.tril(-1),)

    inputs = (torch.rand(4, 4) > 0.3,)
    assert_matches_eager(export(function, inputs, "torchscript", opset=11), function, inputs)


def test_scripted_module():
    class Scripted(torch.nn.Module):
        def forward(self, x):
            return (F.gelu(torch.inverse(x)).triu(),)

    contrib_ops.register()
    file, inputs = io.BytesIO(), (torch.randn(3, 3),)
    torch.onnx.export(torch.jit.script(Scripted()), inputs, file, dynamo=False)
    model = onnx.load_from_string(file.getvalue())
    assert contrib_nodes(model) == {"Inverse": 1, "Gelu": 1, "Trilu": 1}
    assert_matches_eager(model, Scripted(), inputs)


@pytest.mark.parametrize("route", ["torchscript", "table"])
def test_what_cannot_run_is_said_at_export_time(route):
    x = torch.randn(1, 1, 2, 2, dtype=torch.float64)
    with pytest.warns(UserWarning, match="Gelu does not take torch.float64"):
        assert not contrib_nodes(export(F.gelu, (x,), route))
    with pytest.raises(Exception, match="sums float32 costs"):
        export(torch.ops.onnxruntime.DynamicTimeWarping, (x[0],), route)
    with pytest.raises(Exception, match="opset_version=20 or later"):
        export(lambda x: F.grid_sample(x, x, align_corners=True), (x,), route, opset=18)


@pytest.mark.parametrize("route", ["torchscript", "default"])
def test_one_unregister_undoes_two_registers(route):
    contrib_ops.register()
    contrib_ops.register()
    contrib_ops.unregister()
    contrib_ops.unregister()
    model = export_as_is(lambda x: F.gelu(x).triu(), (torch.randn(3, 3),), route)
    assert {(n.domain, n.op_type) for n in model.graph.node} >= {("", "Gelu"), ("", "Trilu")}


def test_the_users_symbolic_comes_back():
    def operators(function):
        model = export_as_is(function, (torch.randn(3),), "torchscript", opset=20)
        return [node.op_type for node in model.graph.node]

    torch.onnx.register_custom_op_symbolic("aten::gelu", lambda g, x, _: g.op("Relu", x), 20)
    try:
        contrib_ops.register()
        assert operators(F.gelu) == ["Gelu"]
        assert operators(lambda x: F.gelu(x, approximate="tanh")) == ["Relu"]
        contrib_ops.unregister()
        assert operators(F.gelu) == ["Relu"]
    finally:
        contrib_ops.unregister()
        torch.onnx.unregister_custom_op_symbolic("aten::gelu", 20)


def test_the_users_table_comes_first():
    from onnxscript import opset18

    table = {torch.ops.aten.gelu.default: lambda self: opset18.Relu(self)}
    model = export(F.gelu, (torch.randn(3),), "default", custom_translation_table=table)
    assert [node.op_type for node in model.graph.node] == ["Relu"]


def test_the_users_operator_is_kept_and_onnxscript_is_not_needed():
    script = """
import sys, torch
sys.modules["onnxscript"] = sys.modules["onnx"] = sys.modules["onnx_ir"] = None
from ortbridge import contrib_ops
library = torch.library.Library("onnxruntime", "DEF")
library.define("UnfoldTensor(Tensor x, int dim, int size, int step) -> Tensor")
library.impl("UnfoldTensor", lambda x, dim, size, step: x + 7, "CPU")
contrib_ops.register()
assert torch.ops.onnxruntime.UnfoldTensor(torch.zeros(1), 0, 1, 1).tolist() == [7]
assert torch.ops.onnxruntime.DynamicTimeWarping(torch.zeros(1, 1)).tolist() == [[0], [0]]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_eager_warping_takes_onnx_runtimes_path():
    def function(costs):
        return (torch.ops.onnxruntime.DynamicTimeWarping(costs),)

    model = export(function, (torch.rand(2, 3),), "torchscript", dynamic=True)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "columns"
    for shape in itertools.product([0, 1, 2, 7, 20], repeat=2):
        tied = torch.randint(0, 3, shape).float()
        for costs in (torch.randn(shape), tied, tied.log(), 1 / tied, (tied - 0.5).sqrt()):
            assert_matches_eager(model, function, (costs,))


def test_operators_keep_pytorchs_rules():
    x = torch.randn(4, 6, requires_grad=True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.onnxruntime.UnfoldTensor, (x, 1, 3, 2), test_utils=checks)
    torch.library.opcheck(
        torch.ops.onnxruntime.DynamicTimeWarping, (x.detach(),), test_utils=checks
    )
    assert torch.autograd.gradcheck(torch.ops.onnxruntime.UnfoldTensor, (x.double(), 1, 3, 2))
    with pytest.raises(ValueError, match=r"not \(2, 3, 4\)"):
        torch.ops.onnxruntime.DynamicTimeWarping(torch.zeros(2, 3, 4))
