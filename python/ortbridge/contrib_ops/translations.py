"""What each PyTorch operator becomes, written once for both exporters."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

# A tensor in an exporter's graph.
Value = Any
Shape = list[int | None]


class Call(Protocol):
    """One call of a PyTorch operator, which an exporter wants translated."""

    opset: int

    def dtype(self, x: Value) -> torch.dtype: ...

    def shape(self, x: Value) -> Shape | None:
        """None stands for a size, or a rank, that is not known."""

    def static(self, argument: Any) -> Any:
        """The Python value of an argument that has to be a constant."""

    def integer(self, argument: Any) -> Value:
        """An integer argument, constant or not, as an int64 tensor."""

    def cast(self, x: Value, dtype: torch.dtype) -> Value: ...

    def unsqueeze(self, x: Value) -> Value: ...

    def contrib(
        self,
        op_type: str,
        inputs: Sequence[Value],
        attributes: dict[str, int | str] | None = None,
        result: tuple[torch.dtype, Shape | None] | None = None,
    ) -> Value:
        """A `com.microsoft` node. Without `result`, its output is like its first input."""

    def standard(self) -> Value:
        """What the exporter would have made of this call without us."""


# ONNX Runtime runs a float16 node in float32 where a provider has no float16 kernel.
_FLOATS = (torch.float32, torch.float16)


def _through_wider_type(call: Call, x: Value, operator: Callable[[Value], Value]) -> Value:
    """Applies `operator` in a dtype that holds all of `x`'s values."""
    dtype = call.dtype(x)
    wide = torch.float32 if dtype.is_floating_point else torch.int64
    return call.cast(operator(call.cast(x, wide)), dtype)


def grid_sampler(
    call: Call, input: Value, grid: Value, mode: Any, padding_mode: Any, align_corners: Any
) -> Value:
    image = call.shape(input) or [None] * 4
    if len(image) != 4 or call.dtype(input) not in _FLOATS:
        if call.opset < 20:
            raise ValueError(
                f"ortbridge: before opset 20, ONNX Runtime samples only 4-d float32 and float16 "
                f"inputs, and this one is {len(image)}-d {call.dtype(input)}. "
                f"Export with opset_version=20 or later."
            )
        return call.standard()
    attributes: dict[str, int | str] = {
        "mode": ("bilinear", "nearest", "bicubic")[call.static(mode)],
        "padding_mode": ("zeros", "border", "reflection")[call.static(padding_mode)],
        "align_corners": int(call.static(align_corners)),
    }
    points = call.shape(grid) or [None] * 4
    result = call.dtype(input), image[:2] + points[1:3]
    return call.contrib("GridSample", [input, grid], attributes, result)


def inverse(call: Call, matrices: Value) -> Value:
    return call.contrib("Inverse", [matrices])


def gelu(call: Call, x: Value, approximate: Any = "none") -> Value:
    if call.static(approximate) != "none":
        return call.standard()
    if call.dtype(x) in _FLOATS:
        return call.contrib("Gelu", [x])
    if call.dtype(x) == torch.bfloat16:
        return _through_wider_type(call, x, lambda wide: call.contrib("Gelu", [wide]))
    warnings.warn(
        f"ortbridge: com.microsoft.Gelu does not take {call.dtype(x)}, so the standard operators "
        f"are exported. ONNX Runtime's CPU provider may have no kernel for those either.",
        stacklevel=1,
    )
    return call.standard()


def triangle(upper: bool, call: Call, x: Value, diagonal: Any = 0) -> Value:
    def trilu(matrices: Value) -> Value:
        return call.contrib("Trilu", [matrices, call.integer(diagonal)], {"upper": int(upper)})

    if call.dtype(x) in (*_FLOATS, torch.float64, torch.int64):
        return trilu(x)
    if call.dtype(x) == torch.bool and call.opset >= 14:
        return call.standard()
    return _through_wider_type(call, x, trilu)


def dynamic_time_warping(call: Call, input: Value) -> Value:
    if call.dtype(input) not in (*_FLOATS, torch.bfloat16):
        raise ValueError(
            f"ortbridge: com.microsoft.DynamicTimeWarping sums float32 costs, and these are "
            f"{call.dtype(input)}. Convert them with .float()."
        )
    if call.dtype(input) != torch.float32:
        input = call.cast(input, torch.float32)
    return call.contrib("DynamicTimeWarping", [input], result=(torch.int32, [2, None]))


def unfold_tensor(call: Call, input: Value, dim: Any, size: Any, step: Any) -> Value:
    dim, size, step = call.static(dim), call.static(size), call.static(step)
    shape = call.shape(input)
    if size == 0:
        raise ValueError("ortbridge: com.microsoft.UnfoldTensor needs a size of 1 or more, not 0.")
    if shape == []:
        # ONNX Runtime needs a dimension to unfold. A 0-d tensor's one window is the tensor itself.
        return call.unsqueeze(input)
    if shape is not None:
        dim %= len(shape)
        length = shape[dim]
        shape[dim] = None if length is None else (length - size) // step + 1
        shape.append(size)

    def unfold(x: Value) -> Value:
        window = {"dim": dim, "size": size, "step": step}
        return call.contrib("UnfoldTensor", [x], window, (call.dtype(x), shape))

    if call.dtype(input) in (torch.float32, torch.float64, torch.int32, torch.int64):
        return unfold(input)
    return _through_wider_type(call, input, unfold)


TRANSLATIONS: dict[str, Callable[..., Value]] = {
    "aten::grid_sampler": grid_sampler,
    "aten::grid_sampler_2d": grid_sampler,
    "aten::inverse": inverse,
    "aten::linalg_inv": inverse,
    "aten::gelu": gelu,
    "aten::triu": functools.partial(triangle, True),
    "aten::tril": functools.partial(triangle, False),
    "onnxruntime::DynamicTimeWarping": dynamic_time_warping,
    "onnxruntime::UnfoldTensor": unfold_tensor,
}
