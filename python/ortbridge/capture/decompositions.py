"""Which operators PyTorch takes apart before our compiler sees them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ortbridge import _core, torch_internals
from ortbridge.capture import complex_numbers, user_lowerings
from ortbridge.capture.fx_import import has_lowering
from ortbridge.capture.graph_writer import lowers
from ortbridge.ops import layouts
from ortbridge.ops.cuda_only import CUDA_ONLY
from ortbridge.ops.distributions import DISTRIBUTIONS
from ortbridge.ops.foreach import FOREACH
from ortbridge.ops.segments import SEGMENTS
from ortbridge.ops.sparse_gradients import sparse_bag_gradient
from ortbridge.ops.windows import WINDOWS
from ortbridge.options import Options

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

_NEVER = {
    # Its backward operator is not taken apart with it, and would get a wrong logsumexp.
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    # Taken apart, they would multiply bools, which eager refuses.
    aten.mv.default,
    aten.dot.default,
    aten.vdot.default,
}

# Outside PyTorch's core table, and exact.
_ALSO = (
    aten.dist.default,
    aten.narrow_copy.default,
    aten.rrelu_with_noise_backward.default,
    aten.tril_indices.default,
    aten.triu_indices.default,
)


def _binary_cross_entropy(chance: Tensor, target: Tensor, *more: Any) -> Any:
    """PyTorch's decomposition leaves out eager's checks."""
    for name, x in (("input", chance), ("target", target)):
        message = f"all elements of {name} should be between 0 and 1"
        aten._assert_async.msg(((x >= 0) & (x <= 1)).all(), message)
    unchecked = torch_internals.decomposition_of(aten.binary_cross_entropy.default)
    return unchecked(chance, target, *more)


def _weight_norm_backward(
    grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(v.dtype, torch.float32)
    grad, norms = grad.to(wide), norms.to(wide).reshape(g.shape)
    direction = v / norms
    along = (grad * direction).sum_to_size(g.shape)
    return (g / norms * (grad - along * direction)).to(v.dtype), along.to(g.dtype)


def _guarding_empty(op: Any) -> Callable[..., Any]:
    """PyTorch's decomposition of a mean's gradient divides by the count, which may be 0."""

    def backward(grad: Tensor, x: Tensor, *more: Any, **named: Any) -> Any:
        if isinstance(x.numel(), int) and x.numel() == 0:
            return torch.zeros_like(x)
        return torch_internals.decomposition_of(op)(grad, x, *more, **named)

    return backward


def _unique_along_first(x: Tensor, dim: int, *more: Any) -> Any:
    """Eager lays the slices out one after the other, which tracing does not foresee."""
    if dim == 0 or x.ndim == 0:
        return NotImplemented
    values, *others = aten.unique_dim(x.movedim(dim, 0), 0, *more)
    return values.movedim(0, dim), *others


def _runs_along_first(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    if not dim or x.ndim == 0:
        return NotImplemented
    values, *others = aten.unique_consecutive(x.movedim(dim, 0), inverse, counts, 0)
    return values.movedim(0, dim), *others


def _angle_by_sign_bit(x: Tensor) -> Any:
    return torch.atan2(torch.zeros_like(x), x) if x.is_floating_point() else NotImplemented


@functools.cache
def _in_place_of_lowerings() -> Table:
    """Where this release of PyTorch gives another answer than the one that our lowering follows."""
    with torch_internals.real_tensors():
        minus_zero_is_negative = bool(torch.tensor(-0.0, device="cpu").angle())
    return {aten.angle.default: _angle_by_sign_bit} if minus_zero_is_negative else {}


_GRADIENTS_OF_MEANS = (
    aten.mse_loss_backward.default,
    aten.smooth_l1_loss_backward.default,
    aten.huber_loss_backward.default,
)

_OURS: Table = {
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    **CUDA_ONLY,
    **DISTRIBUTIONS,
    **FOREACH,
    **SEGMENTS,
    **WINDOWS,
}
_OURS |= {op: _guarding_empty(op) for op in _GRADIENTS_OF_MEANS}


def decompositions(options: Options, target: _core.Target) -> Table:
    """A fresh table, which later changes to PyTorch's own do not reach."""
    table = torch_internals.core_decompositions()
    table |= {op: torch_internals.decomposition_of(op) for op in _ALSO}
    table = {
        op: _unless_lowered(op, decompose, target) if has_lowering(op) else decompose
        for op, decompose in (table | _OURS).items()
    }
    table |= {op: layouts.in_eagers_order(op, table.get(op)) for op in layouts.RULES}
    table |= {
        aten.unique_dim.default: _unique_along_first,
        aten.unique_consecutive.default: _runs_along_first,
        aten._embedding_bag_backward.default: sparse_bag_gradient,
        **user_lowerings.decompositions(target),
    }
    return {
        op: decompose
        for op, decompose in (table | _in_place_of_lowerings()).items()
        if op not in _NEVER and not options.leaves_to_torch(op)
    }


def _unless_lowered(op: Any, decompose: Callable[..., Any], target: _core.Target) -> Any:
    def decompose_if_declined(*args: Any, **kwargs: Any) -> Any:
        with torch_internals.untraced():
            results = op(*args, **kwargs)
            if complex_numbers.splits_for(target) and complex_numbers.has_complex((args, results)):
                declined = not complex_numbers.has_rule(op)
            else:
                declined = lowers(op, args, kwargs, results, target) is False
        return decompose(*args, **kwargs) if declined else NotImplemented

    return decompose_if_declined
