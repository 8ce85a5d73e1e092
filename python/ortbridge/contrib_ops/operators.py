"""The two contrib operators that PyTorch lacks, as torch operators."""

from typing import Any

import torch


def define() -> None:
    """Defines each operator that the user has not."""
    if not hasattr(torch.ops.onnxruntime, "DynamicTimeWarping"):
        warp = torch.library.custom_op(
            "onnxruntime::DynamicTimeWarping", _dynamic_time_warping, mutates_args=()
        )
        warp.register_fake(_dynamic_time_warping_shape)
    if not hasattr(torch.ops.onnxruntime, "UnfoldTensor"):
        unfold = torch.library.custom_op(
            "onnxruntime::UnfoldTensor",
            _unfold,
            mutates_args=(),
            schema="(Tensor input, int dim, int size, int step) -> Tensor",
        )
        unfold.register_fake(_unfold)
        unfold.register_autograd(_unfold_gradient, setup_context=_save_for_unfold_gradient)


def _unfold(input: torch.Tensor, dim: int, size: int, step: int) -> torch.Tensor:
    return input.unfold(dim, size, step).clone(memory_format=torch.contiguous_format)


def _save_for_unfold_gradient(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shape = inputs[0].shape
    ctx.window = inputs[1:]


def _unfold_gradient(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
    return torch.ops.aten.unfold_backward(gradient, ctx.shape, *ctx.window), None, None, None


def _check_costs(costs: torch.Tensor) -> None:
    if not (costs.dim() == 2 or (costs.dim() == 3 and costs.shape[0] == 1)):
        raise ValueError(
            f"DynamicTimeWarping takes costs of shape (M, N) or (1, M, N), not {tuple(costs.shape)}"
        )
    if not costs.is_floating_point():
        raise TypeError(f"DynamicTimeWarping takes floating-point costs, not {costs.dtype}")


def _dynamic_time_warping_shape(input: torch.Tensor) -> torch.Tensor:
    _check_costs(input)
    return input.new_empty(2, torch.library.get_ctx().new_dynamic_size(), dtype=torch.int32)


def _dynamic_time_warping(input: torch.Tensor) -> torch.Tensor:
    """The rows and columns, as int32 of shape (2, length), of the cheapest path through `input`."""
    _check_costs(input)
    row, column = input.shape[-2:]
    path = []
    if row and column:
        up, left = _cheapest_steps(input.reshape(row, column).cpu())
        while row and column:
            path.append((row - 1, column - 1))
            row, column = row - int(up[row, column]), column - int(left[row, column])
    cells = torch.tensor(path[::-1], dtype=torch.int32, device=input.device)
    return cells.reshape(len(path), 2).T.contiguous()


def _cheapest_steps(costs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Whether the path to each cell, counted from 1, comes from the row and the column before."""
    rows, columns = costs.shape
    dtype = torch.promote_types(costs.dtype, torch.float32)
    totals = torch.nn.functional.pad(costs.to(dtype), (1, 0, 1, 0), value=torch.inf).flatten()
    totals[0] = 0
    up = torch.zeros_like(totals, dtype=torch.bool)
    left = torch.zeros_like(up)
    # The cells of an antidiagonal do not depend on each other, and lie `columns` apart.
    for antidiagonal in range(2, rows + columns + 1):
        start = antidiagonal + columns * max(1, antidiagonal - columns)
        stop = antidiagonal + columns * min(rows, antidiagonal - 1) + 1
        cells = slice(start, stop, columns)
        corner, above, before = (
            totals[start - back : stop - back : columns] for back in (columns + 2, columns + 1, 1)
        )
        # As in ONNX Runtime, any tie for the least total steps to the left.
        diagonal = (corner < above) & (corner < before)
        vertical = (above < corner) & (above < before)
        totals[cells] += torch.where(diagonal, corner, torch.where(vertical, above, before))
        up[cells] = diagonal | vertical
        left[cells] = ~vertical
    return up.view(rows + 1, -1), left.view(rows + 1, -1)
