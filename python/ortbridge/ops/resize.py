"""Interpolation as one operator.

While it traces, PyTorch takes interpolation apart into many gathers, whose gradients are scatters.
`ortbridge::resize` stands for the ATen operator that `kind` names. A scale of 0 is not given.
"""

from typing import Any

import torch
from torch import Tensor

from ortbridge import torch_internals
from ortbridge.ops.overrides import override

_KINDS = [
    *(f"upsample_nearest{axes}d" for axes in (1, 2, 3)),
    *(f"_upsample_nearest_exact{axes}d" for axes in (1, 2, 3)),
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "upsample_bicubic2d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
    "_upsample_lanczos2d_aa",
]
_SETTINGS = "SymInt[] size, str kind, bool align_corners, float[] scales"

_library = torch.library.Library("ortbridge", "FRAGMENT")
_library.define(f"resize(Tensor self, {_SETTINGS}) -> Tensor")
_library.define(f"resize_backward(Tensor grad_output, {_SETTINGS}) -> Tensor")


def _last_arguments(kind: str, align_corners: bool, scales: list[float]) -> list[Any]:
    return ([] if "nearest" in kind else [align_corners]) + [scale or None for scale in scales]


def _forward(x: Tensor, size: list[int], kind: str, *settings: Any) -> Tensor:
    y: Tensor = getattr(torch.ops.aten, kind).default(x, size, *_last_arguments(kind, *settings))
    return y.contiguous(memory_format=torch_internals.memory_format_of(x))


def _backward(grad: Tensor, size: list[int], kind: str, *settings: Any) -> Tensor:
    op = getattr(torch.ops.aten, f"{kind}_backward").default
    dx: Tensor = op(
        grad, grad.shape[2:], [*grad.shape[:2], *size], *_last_arguments(kind, *settings)
    )
    return dx.contiguous(memory_format=torch_internals.memory_format_of(grad))


def _shape(x: Tensor, size: list[int], *settings: Any) -> Tensor:
    order = torch_internals.memory_format_of(x)
    return torch.empty([*x.shape[:2], *size], dtype=x.dtype, device=x.device, memory_format=order)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = (inputs[0].shape[2:], *inputs[2:])


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
    return torch.ops.ortbridge.resize_backward(grad, *ctx.arguments), None, None, None, None


_library.impl("resize", _forward, "CompositeExplicitAutograd")
_library.impl("resize_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("ortbridge::resize", _shape, lib=_library)
torch.library.register_fake("ortbridge::resize_backward", _shape, lib=_library)
torch.library.register_autograd("ortbridge::resize", _gradient, setup_context=_save, lib=_library)


def _override_for(kind: str) -> None:
    axes = int(next(filter(str.isdigit, kind)))

    @override(getattr(torch.ops.aten, kind).vec)
    def interpolate(x: Tensor, size: list[int] | None, *settings: Any) -> Any:
        *align_corners, scales = settings
        given = scales if size is None else size
        # Only on other devices does autocast change the dtype, and it does so further down.
        if (
            x.dim() != axes + 2
            or not torch_internals.are_plain_tensors(x)
            or (size is None) == (scales is None)
            or len(given) != axes
            or (x.device.type != "cpu" and torch.is_autocast_enabled(x.device.type))
        ):
            return NotImplemented
        scales = [float(scale) for scale in scales or [0] * axes]
        if size is None:
            size = [
                n * int(scale) if scale.is_integer() else torch.sym_int(n * scale)
                for n, scale in zip(x.shape[2:], scales, strict=True)
            ]
        if not all(n > 0 for n in (*x.shape[1:], *size)):
            raise RuntimeError(
                "Input and output sizes should be greater than 0, "
                f"but got input {list(x.shape[1:])} and output {size}"
            )
        return torch.ops.ortbridge.resize(x, size, kind, any(align_corners), scales)


for _kind in _KINDS:
    if hasattr(torch.ops.aten, _kind):
        _override_for(_kind)
