"""Sees each call that the model makes of PyTorch while it is captured."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ortbridge.torch_internals import exporting
from ortbridge.user_code import calling_line


class Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # For each condition on a size that arose inside PyTorch, the model's line that led to it.
        self.lines: dict[Any, str] = {}

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        conditions = exporting.conditions_beside(args)
        if conditions is None:
            return call(*args, **(kwargs or {}))
        if call == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise ValueError(
                f"ortbridge: the model assigns to a tensor's .data ({calling_line()}), which "
                "tracing cannot follow, and an ONNX file keeps no state. Use the new tensor "
                "itself, or make that state an input and an output."
            )
        known = len(conditions)
        result = call(*args, **(kwargs or {}))
        self.lines |= {guard.expr: calling_line() for guard in conditions[known:]}
        return result
