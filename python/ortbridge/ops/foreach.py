"""Takes apart the operators on lists of tensors that optimizers and gradient clipping call."""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten

# Each is `torch._foreach_<name>`, which is `torch.<name>` on each tensor.
_NAMES = (
    "abs add addcdiv addcmul clamp_max clamp_min div exp lerp log mul neg pow reciprocal rsqrt "
    "sigmoid sign sqrt sub tanh"
)


def _on_each(function: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
        return [function(*row, **kwargs) for row in zip(*columns, strict=True)]

    return decompose


def _with_factor(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, a, b, value=1: function(x, a, b, value=value)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(torch, name) for name in _NAMES.split()
} | {
    "addcdiv": _with_factor(torch.addcdiv),
    "addcmul": _with_factor(torch.addcmul),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
}


def _overloads(name: str) -> list[Any]:
    packet = getattr(aten, f"_foreach_{name}")
    # These two hold one factor for each tensor in their overload "Tensor".
    skipped = ("out", "Tensor") if name.startswith("addc") else ("out",)
    return [getattr(packet, each) for each in packet.overloads() if not each.endswith(skipped)]


FOREACH = {op: _on_each(each) for name, each in _FUNCTIONS.items() for op in _overloads(name)}
