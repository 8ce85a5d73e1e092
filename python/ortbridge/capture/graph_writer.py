"""Puts what tracing recorded of values and arguments into the compiler's form."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ortbridge import _core, torch_internals
from ortbridge.capture.sizes import Sizes

_DTYPES = {getattr(torch, name): dtype for name, dtype in _core.DType.__members__.items()}


class _UnknownArgument(Exception):
    pass


class GraphWriter:
    """Adds values and nodes to the compiler's graph, from what tracing recorded."""

    def __init__(self, device: torch.device, sizes: Sizes | None = None) -> None:
        self.graph = _core.AtenGraph()
        self.graph.default_float = _DTYPES[torch.get_default_dtype()]
        self.device = device
        # Python floats that vary, which the compiler sees as tensors of rank 0.
        self.floats: set[int] = set()
        self._size = sizes or Sizes()

    def add_value(
        self, traced: object, name: str, frozen: bool = False, strides: list[Any] | None = None
    ) -> int:
        if isinstance(traced, torch.Tensor):
            if obstacle := self._obstacle(traced):
                return self.graph.add_other(obstacle)
            sizes = [self._size(size, True) for size in traced.shape]
            steps = [self._size(stride, True) for stride in traced.stride()]
            offset = self._size(traced.storage_offset())
            value = self.graph.add_tensor(name, _DTYPES[traced.dtype], sizes, steps, offset, frozen)
            if strides:
                self.graph.set_strides(value, strides)
            return value
        if torch_internals.is_ragged(traced):
            return self.graph.add_other("sparse or nested tensors")
        if isinstance(traced, int | torch.SymInt | torch.SymBool):
            return self.graph.add_integer(self._size(traced))
        if isinstance(traced, float | torch.SymFloat):
            value = self.graph.add_tensor(name, _core.DType.float64, [], [], 0, False)
            self.floats.add(value)
            return value
        return self.graph.add_other(f"a {type(traced).__name__}")

    def _obstacle(self, tensor: torch.Tensor) -> str:
        if tensor.layout != torch.strided or tensor.is_nested:
            return "sparse or nested tensors"
        if tensor.dtype not in _DTYPES:
            return str(tensor.dtype).removeprefix("torch.")
        if tensor.device != self.device:
            return f"tensors on {tensor.device} in a graph on {self.device}"
        if tensor.ndim > _core.MAX_RANK:
            return f"tensors of more than {_core.MAX_RANK} dimensions"
        return ""

    def arguments_of(
        self, op: Any, args: Any, kwargs: Mapping[str, Any], convert: Callable[[Any], Any]
    ) -> tuple[dict[str, Any], str]:
        """The arguments by name, with defaults, or else the reason why they cannot cross.

        `convert` gives the compiler's form of whatever is not a plain constant.
        """
        arguments = {}
        for index, (name, default) in enumerate(torch_internals.parameters_of(op)):
            given = args[index] if index < len(args) else kwargs.get(name, default)
            try:
                arguments[name] = self._argument(given, convert)
            except _UnknownArgument:
                return {}, f"has no lowering for {name}={given}"
        return arguments, ""

    def _argument(self, given: Any, convert: Callable[[Any], Any]) -> Any:
        if given is None or isinstance(given, bool | float | str):
            return given
        if isinstance(given, int) and -(2**63) <= given < 2**63:
            return given
        if isinstance(given, list | tuple):
            return [self._argument(item, convert) for item in given]
        if isinstance(given, torch.SymInt | torch.SymBool):
            return self._size(given)
        if isinstance(given, torch.dtype) and given in _DTYPES:
            return _DTYPES[given]
        if isinstance(given, torch.dtype | torch.device | torch.layout | torch.memory_format):
            return str(given)
        if isinstance(given, torch.fx.Node | torch.Tensor | torch.SymFloat):
            return convert(given)
        raise _UnknownArgument


def lowers(op: Any, args: Any, kwargs: Any, results: Any, target: _core.Target) -> bool | None:
    """Whether this one call has a lowering. None if its tensors could not cross in any form."""
    traced = results if isinstance(results, list | tuple) else [results]
    tensors = [x for x in torch_internals.pytree.tree_leaves((traced, args)) if torch.is_tensor(x)]
    writer = GraphWriter(tensors[0].device if tensors else torch.device("cpu"))
    if any(map(writer._obstacle, tensors)):
        return None
    arguments, refusal = writer.arguments_of(
        op, args, kwargs, lambda x: _core.TensorId(writer.add_value(x, "x"))
    )
    values = [-1 if x is None else writer.add_value(x, "y") for x in traced]
    kind = _core.NodeKind.operation
    writer.graph.add_node(kind, str(op), arguments, [], values, "", refusal, False)
    if target.has_cuda_kernels:
        writer.graph.set_schema(*torch_internals.schema_of(op), False)
    return _core.can_lower(writer.graph, target)
