"""Turns a graph into bytes and back, with the traced value of each node."""

import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ortbridge.torch_internals import lazy_graph_module, real_tensors
from ortbridge.torch_internals.fingerprints import Unprovable

_KEPT = ("val", "desc", "stack_trace", "custom")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def dumps(module: GraphModule) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(_flat(module))
    sizes = pickler.sizes
    if sizes is not None and any(map(sizes.is_unbacked_symint, sizes.var_to_range)):
        raise Unprovable("a size in its backward graph depends on the data")
    known = (sizes.var_to_range, sizes.backed_var_to_val) if sizes is not None else ({}, {})
    return pickle.dumps(known) + file.getvalue()


def loads(content: bytes) -> GraphModule:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    file, sizes = io.BytesIO(content), ShapeEnv()
    ranges, hints = pickle.load(file)
    sizes.var_to_range.update(ranges)
    sizes.backed_var_to_val.update(hints)
    with real_tensors(), sizes.suppress_guards():
        flat = _Unpickler(file, torch._subclasses.FakeTensorMode(shape_env=sizes)).load()
    # As after Dynamo has made its guards.
    sizes.freeze()
    return _built(flat)


def bare_copy(module: GraphModule) -> GraphModule:
    """Of Dynamo's graph, without its examples and the user's objects that those hold."""
    return _built(_flat(module, kept=("stack_trace",)))


class _Name(str):
    """Stands for a node among the arguments of another."""


def _flat(module: GraphModule, kept: Sequence[str] = _KEPT) -> tuple[list[Any], dict[str, Any]]:
    nodes, held = [], {}
    for node in module.graph.nodes:
        arguments = torch.fx.map_arg((node.args, node.kwargs), lambda source: _Name(source.name))
        meta = {key: node.meta[key] for key in kept if key in node.meta}
        nodes.append((node.op, node.name, node.target, arguments, meta))
        if node.op in ("get_attr", "call_module"):
            value = getattr(module, node.target)
            held[node.target] = _flat(value, kept) if isinstance(value, GraphModule) else value
    return nodes, held


def _built(flat: tuple[list[Any], dict[str, Any]]) -> GraphModule:
    root, graph = torch.nn.Module(), Graph()
    for name, value in flat[1].items():
        setattr(root, name, _built(value) if isinstance(value, tuple) else value)
    made: dict[str, Node] = {}
    for op, name, target, arguments, meta in flat[0]:
        args, kwargs = torch.fx.node.map_aggregate(
            arguments, lambda x: made[x] if isinstance(x, _Name) else x
        )
        made[name] = graph.create_node(op, target, args, kwargs, name)
        made[name].meta = meta
    return lazy_graph_module(root, graph)


class _Pickler(pickle.Pickler):
    sizes: Any = None

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SYMBOLIC:
            self.sizes = value.node.shape_env
            return "number", kind, value.node.expr, value.node.pytype, value.node.hint
        if kind is torch._subclasses.FakeTensor:
            if value.layout != torch.strided or value.is_conj() or value.is_neg():
                raise Unprovable("its backward graph has a tensor that is not plain")
            window = tuple(value.shape), value.stride(), value.storage_offset()
            return "tensor", value.dtype, value.device, value.untyped_storage()._cdata, *window
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return "operator", str(value)
        if isinstance(value, torch._ops.HigherOrderOperator):
            return "operator", f"higher_order.{value.name()}"
        # `F.max_pool2d` and its like were made inside a function, where pickle would look for them.
        if kind is types.FunctionType and "<locals>" in value.__qualname__:
            home, name = value.__module__, value.__name__
            is_found = getattr(sys.modules.get(home), name, None) is value
            return ("function", home, name) if is_found else None
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, mode: Any) -> None:
        super().__init__(file)
        self._mode = mode
        self._storages: dict[int, torch.UntypedStorage] = {}

    def persistent_load(self, stored: Any) -> Any:
        from torch.fx.experimental.sym_node import SymNode

        match stored:
            case "number", kind, expression, python_type, hint:
                return kind(SymNode(expression, self._mode.shape_env, python_type, hint))
            case "tensor", dtype, device, identity, sizes, strides, offset:
                tensor = torch.empty(0, dtype=dtype, device="meta")
                storage = self._storages.setdefault(identity, tensor.untyped_storage())
                tensor.set_(storage, offset, sizes, strides)
                return torch._subclasses.FakeTensor(self._mode, tensor, device)
            case "function", home, name:
                return getattr(importlib.import_module(home), name)
        return functools.reduce(getattr, stored[1].split("."), torch.ops)
