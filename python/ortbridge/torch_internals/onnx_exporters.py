"""The two exporters behind torch.onnx.export.

The default one needs onnxscript, which is optional, so these import when they are called.
"""

from collections.abc import Callable
from typing import Any

import torch


def _symbolics(name: str, kind: str) -> dict[int, Callable[..., Any]]:
    from torch.onnx._internal.torchscript_exporter.registration import registry

    group = registry.get_function_group(name)
    return {} if group is None else dict(getattr(group._functions, kind))


def built_in_symbolics(name: str) -> dict[int, Callable[..., Any]]:
    """The TorchScript exporter's own translations of an operator, by opset."""
    return _symbolics(name, "_base")


def custom_symbolics(name: str) -> dict[int, Callable[..., Any]]:
    """The translations given to `register_custom_op_symbolic` for an operator, by opset."""
    return _symbolics(name, "_overrides")


def onnx_element_type(dtype: torch.dtype) -> int:
    from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType

    return JitScalarType.from_dtype(dtype).onnx_type().value


def dtype_of_onnx_element_type(element_type: int) -> torch.dtype:
    from torch.onnx._internal.exporter._core import _TORCH_DTYPE_TO_ONNX

    return next(dtype for dtype, known in _TORCH_DTYPE_TO_ONNX.items() if known == element_type)


def onnx_registry_class() -> Any:
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry


def onnx_recorder() -> Any:
    """What collects the nodes of the translation that the default exporter is running."""
    from torch.onnx._internal.exporter import _core

    return _core.current_tracer


def onnx_symbolic_tensor(opset: Any) -> Any:
    from torch.onnx._internal.exporter._tensors import SymbolicTensor

    return SymbolicTensor(opset)
