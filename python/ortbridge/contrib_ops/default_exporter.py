"""Plugs the translations into the exporter that is built on `torch.export`.

Only that exporter needs onnxscript, so this module imports it only inside functions.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ortbridge.contrib_ops.translations import TRANSLATIONS, Shape, Value
from ortbridge.torch_internals import onnx_exporters


class _Call:
    def __init__(self, target: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._recorder = onnx_exporters.onnx_recorder()
        self._op = self._recorder.opset
        self._call = target, arguments, keywords
        self.opset: int = self._op.version

    def dtype(self, x: Value) -> torch.dtype:
        return onnx_exporters.dtype_of_onnx_element_type(x.dtype)

    def shape(self, x: Value) -> Shape | None:
        if x.shape is None:
            return None
        return [size if isinstance(size, int) else None for size in x.shape]

    def static(self, argument: Any) -> Any:
        if not isinstance(argument, int | str):
            raise ValueError(
                f"ortbridge: {self._call[0]} is exported with its settings as attributes, but one "
                f"comes from a tensor or its shape. Pass a Python constant."
            )
        return argument

    def integer(self, argument: Any) -> Value:
        return self._op.Constant(value_int=argument) if isinstance(argument, int) else argument

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        from onnxscript import ir

        element_type = ir.DataType(onnx_exporters.onnx_element_type(dtype))
        result = self._op.Cast(x, to=element_type)
        result.dtype, result.shape = element_type, x.shape
        return result

    def unsqueeze(self, x: Value) -> Value:
        return self._op.Unsqueeze(x, [0])

    def contrib(
        self,
        op_type: str,
        inputs: Sequence[Value],
        attributes: dict[str, int | str] | None = None,
        result: tuple[torch.dtype, Shape | None] | None = None,
    ) -> Value:
        from onnxscript import ir

        output = onnx_exporters.onnx_symbolic_tensor(self._op)
        if result is None:
            output.dtype, output.shape = inputs[0].dtype, inputs[0].shape
        else:
            dtype, shape = result
            output.dtype = ir.DataType(onnx_exporters.onnx_element_type(dtype))
            output.shape = None if shape is None else ir.Shape(shape)
        node = ir.node(
            op_type, inputs, attributes, domain="com.microsoft", version=1, outputs=[output]
        )
        self._recorder.nodes.append(node)
        return output

    def standard(self) -> Value:
        target, arguments, keywords = self._call
        return _standard_translation(target, self.opset)(*arguments, **keywords)


@functools.cache
def _standard_translation(target: Any, opset: int) -> Callable[..., Value]:
    candidates = onnx_exporters.onnx_registry_class().from_torchlib(opset).get_decomps(target)
    return next(c.onnx_function for c in candidates if not c.is_custom and not c.is_complex)


def _adapted(target: Any, translation: Callable[..., Value]) -> Callable[..., Value]:
    def translate(*arguments: Any, **keywords: Any) -> Value:
        return translation(_Call(target, arguments, keywords), *arguments, **keywords)

    # PyTorch 2.10 passes over a function that has a parameter which the operator lacks.
    translate.__signature__ = inspect.Signature()  # type: ignore[attr-defined]
    return translate


def translation_table() -> dict[Any, Callable[..., Value]]:
    table = {}
    for name, translation in TRANSLATIONS.items():
        namespace, operator = name.split("::")
        target = getattr(getattr(torch.ops, namespace), operator).default
        table[target] = _adapted(target, translation)
    return table


@contextlib.contextmanager
def registered() -> Iterator[None]:
    """The exporter has no hook, so this wraps the method that builds each export's registry."""
    try:
        registry_class = onnx_exporters.onnx_registry_class()
    except ModuleNotFoundError:
        # Without its optional packages this exporter cannot run, and the other one still can.
        registry_class = None
    if registry_class is None:
        yield
        return
    original = vars(registry_class)["from_torchlib"]
    active = True

    def from_torchlib(cls: type, *arguments: Any, **keywords: Any) -> Any:
        registry = original.__get__(None, cls)(*arguments, **keywords)
        if active:
            for target, translation in translation_table().items():
                registry.register_op(target, translation)
        return registry

    wrapper: Any = classmethod(from_torchlib)
    registry_class.from_torchlib = wrapper
    try:
        yield
    finally:
        # If somebody has wrapped our wrapper, theirs has to stay, and ours with it.
        active = False
        if vars(registry_class)["from_torchlib"] is wrapper:
            registry_class.from_torchlib = original
