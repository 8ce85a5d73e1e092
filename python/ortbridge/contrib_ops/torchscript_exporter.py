"""Plugs the translations into the exporter that `dynamo=False` selects."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ortbridge.contrib_ops.translations import TRANSLATIONS, Shape, Value
from ortbridge.torch_internals import onnx_exporters

# The exporter takes the function of the latest opset that has one, ours or not, so we take them
# all. It goes no further than 20 today.
_OPSETS = range(7, 32)


class _Call:
    def __init__(self, graph: Any, standard: Callable[[], Value]) -> None:
        self._graph = graph
        self.opset: int = graph.opset
        self.standard = standard

    def dtype(self, x: Value) -> torch.dtype:
        # Where the exporter's type inference has given up, the trace still knows.
        traced = self._graph.original_node.inputsAt(0)
        return x.type().dtype() or traced.type().dtype() or torch.float32

    def shape(self, x: Value) -> Shape | None:
        return x.type().varyingSizes()

    def static(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Value):
            return argument
        node = argument.node()
        if node.kind() != "onnx::Constant":
            raise ValueError(
                f"ortbridge: {self._graph.original_node.kind()} is exported with its settings as "
                f"attributes, but one comes from a tensor or its shape. Pass a Python constant."
            )
        return node.s("value") if node.kindOf("value") == "s" else node.t("value").item()

    def integer(self, argument: Any) -> Value:
        return argument

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return self._graph.op("Cast", x, to_i=onnx_exporters.onnx_element_type(dtype))

    def unsqueeze(self, x: Value) -> Value:
        return self._graph.op("Reshape", x, self._graph.op("Constant", value_t=torch.tensor([1])))

    def contrib(
        self,
        op_type: str,
        inputs: Sequence[Value],
        attributes: dict[str, int | str] | None = None,
        result: tuple[torch.dtype, Shape | None] | None = None,
    ) -> Value:
        typed = {
            f"{name}_{'s' if isinstance(value, str) else 'i'}": value
            for name, value in (attributes or {}).items()
        }
        output_type = inputs[0].type()
        if result is not None:
            dtype, shape = result
            output_type = output_type.with_dtype(dtype)
            if shape is not None:
                output_type = output_type.with_sizes(shape)
        return self._graph.op(f"com.microsoft::{op_type}", *inputs, **typed).setType(output_type)


def _symbolic(name: str, displaced: dict[int, Callable[..., Any]]) -> Callable[..., Value]:
    def standard(graph: Any, *arguments: Any) -> Value:
        functions = onnx_exporters.built_in_symbolics(name) | displaced
        # Opsets 7 and 8 borrow the functions of opset 9.
        usable = [opset for opset in functions if opset <= max(graph.opset, 9)]
        if not usable:
            raise ValueError(
                f"ortbridge: ONNX Runtime's contrib operator does not take this call of {name}, "
                f"and the exporter has no standard form for it at opset {graph.opset}."
            )
        return functions[max(usable)](graph, *arguments)

    def symbolic(graph: Any, *arguments: Any) -> Value:
        call = _Call(graph, functools.partial(standard, graph, *arguments))
        return TRANSLATIONS[name](call, *arguments)

    return symbolic


@contextlib.contextmanager
def _overridden(name: str) -> Iterator[None]:
    displaced = onnx_exporters.custom_symbolics(name)
    symbolic = _symbolic(name, displaced)
    for opset in _OPSETS:
        torch.onnx.register_custom_op_symbolic(name, symbolic, opset)
    try:
        yield
    finally:
        for opset, current in onnx_exporters.custom_symbolics(name).items():
            if current is not symbolic:
                continue
            if opset in displaced:
                torch.onnx.register_custom_op_symbolic(name, displaced[opset], opset)
            else:
                torch.onnx.unregister_custom_op_symbolic(name, opset)


@contextlib.contextmanager
def registered() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name in TRANSLATIONS:
            undo.enter_context(_overridden(name))
        yield
