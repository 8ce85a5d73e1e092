"""Gives a result eager's memory order where PyTorch's tracing predicts another.

`as_strided` turns that order into values, and `view` into an error.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ortbridge import torch_internals

aten = torch.ops.aten
# From the result and the arguments, a tensor with eager's order.
Rule = Callable[..., Tensor]

_is_inside = contextvars.ContextVar("is_inside", default=False)


def copy_in_order(x: Tensor, order: list[int]) -> Tensor:
    """A dense copy whose axes lie in memory in that order, from the largest stride."""
    dense = x.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute(sorted(range(len(order)), key=order.__getitem__))


def _as_operands(_: Tensor, first: Any, second: Any, *__: Any) -> Tensor:
    return aten.eq(first, second) if isinstance(first, Tensor) else aten.eq(second, first)


def _as_input_on_the_cpu(result: Tensor, x: Tensor, *_: Any) -> Tensor:
    if x.device.type != "cpu":
        return result
    return torch.empty_like(result, memory_format=torch_internals.memory_format_of(x))


def _as_roll(result: Tensor, x: Tensor, _: Any, dims: Any = ()) -> Tensor:
    return _as_input_on_the_cpu(result, x) if dims else result


def _as_indexing(result: Tensor, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """Eager walks the source and the indices together. Tracing heeds the source alone."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if (
        x.device.type != "cpu"
        or all(map(_is_in_order, (x, *given)))
        or axes != list(range(axes[0], axes[-1] + 1))
        or any(index.dtype in (torch.bool, torch.uint8) for index in given)
        or has_free_unbacked_symbols(result)
    ):
        return result
    before, after = x.stride()[: axes[0]], x.stride()[axes[-1] + 1 :]
    strides = *before, *[0] * (result.ndim - x.ndim + len(axes)), *after
    index = max(given, key=lambda index: index.ndim)
    source = torch.empty_strided(result.shape, strides, dtype=index.dtype, device=x.device)
    return aten.eq(source, index[(..., *[None] * len(after))])


def _is_in_order(x: Tensor) -> bool:
    axes = _long_axes(x, torch_internals.traced_dim_order(x))
    return axes == sorted(axes)


RULES: dict[Any, Rule] = {
    aten.copysign.Tensor: _as_operands,
    aten.copysign.Scalar: _as_operands,
    aten.div.Tensor_mode: _as_operands,
    aten.div.Scalar_mode: _as_operands,
    aten.floor_divide.default: _as_operands,
    aten.heaviside.default: _as_operands,
    aten.logaddexp.default: _as_operands,
    aten.logaddexp2.default: _as_operands,
    aten.logical_and.default: _as_operands,
    aten.logical_or.default: _as_operands,
    aten.logical_xor.default: _as_operands,
    aten.special_xlog1py.default: _as_operands,
    aten.xlogy.Tensor: _as_operands,
    aten.index.Tensor: _as_indexing,
    aten.roll.default: _as_roll,
    aten.channel_shuffle.default: _as_input_on_the_cpu,
    aten.native_group_norm.default: _as_input_on_the_cpu,
    aten.max_unpool2d.default: _as_input_on_the_cpu,
    aten.reflection_pad3d.default: _as_input_on_the_cpu,
    aten.replication_pad3d.default: _as_input_on_the_cpu,
}


def in_eagers_order(op: Any, decompose: Callable[..., Any] | None) -> Callable[..., Any]:
    """A decomposition of `op`, around the one that it has."""

    def plainly(*args: Any, **kwargs: Any) -> Any:
        result = decompose(*args, **kwargs) if decompose else NotImplemented
        if result is not NotImplemented:
            return result
        token = _is_inside.set(True)
        try:
            return op(*args, **kwargs)
        finally:
            _is_inside.reset(token)

    def reordered(*args: Any, **kwargs: Any) -> Any:
        if _is_inside.get():
            return NotImplemented
        result = plainly(*args, **kwargs)
        if isinstance(result, tuple):
            return in_order(result[0], args), *result[1:]
        return in_order(result, args)

    def in_order(result: Tensor, args: tuple[Any, ...]) -> Tensor:
        with torch_internals.untraced():
            order = torch_internals.traced_dim_order(RULES[op](result, *args))
        if _long_axes(result, order) == _long_axes(
            result, torch_internals.traced_dim_order(result)
        ):
            return result
        return copy_in_order(result, order)

    return reordered


def _long_axes(x: Tensor, order: list[int]) -> list[int]:
    return [axis for axis in order if not isinstance(x.shape[axis], int) or x.shape[axis] > 1]
