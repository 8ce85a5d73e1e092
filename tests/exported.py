"""Exports a model, runs the file in a plain ONNX Runtime session, and compares with eager."""

import tempfile
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
import torch
from agreement import assert_same
from torch.utils import _pytree as pytree

import ortbridge

FORMS = ["standard", "contrib", "native"]
DOMAINS = {"standard": {""}, "contrib": {"", "com.microsoft"}, "native": {"", "ortbridge"}}


def session_for(path, ops="standard"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if ops == "native":
        options.register_custom_ops_library(ortbridge.ops_library_path())
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def run(session, *args):
    tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
    feeds = {i.name: x.numpy() for i, x in zip(session.get_inputs(), tensors, strict=True)}
    return [torch.as_tensor(x) for x in session.run(None, feeds)]


def nodes_of(model):
    return Counter(node.op_type for node in model.graph.node)


def check_export(function, *args, ops, dynamic=None, then=(), rtol=None, atol=None):
    """Gives the model. `dynamic` is a `dynamic_shapes`, or the axes that vary in every input."""
    if isinstance(dynamic, list):
        free = torch.export.Dim.AUTO
        shapes = torch.export.ShapesCollection()
        for tensor in args:
            shapes[tensor] = {axis: free for axis in dynamic if axis < tensor.ndim}
        dynamic = shapes
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        ortbridge.export(function, args, path, dynamic_shapes=dynamic, ops=ops)
        onnx.checker.check_model(path, full_check=True)
        model, session = onnx.load(path), session_for(path, ops)
    assert {node.domain for node in model.graph.node} <= DOMAINS[ops]
    tolerance = {} if rtol is None and atol is None else {"rtol": rtol or 0, "atol": atol or 0}
    for arguments in (args, *then):
        with torch.no_grad():
            expected = [torch.as_tensor(x) for x in pytree.tree_leaves(function(*arguments))]
        assert_same(run(session, *arguments), expected, "output", **tolerance)
    return model
