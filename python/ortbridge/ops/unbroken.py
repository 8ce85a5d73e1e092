"""Functions at which Dynamo would break the graph, because PyTorch's own look at their data.

These check the data inside the graph. A call that eager refuses is left to PyTorch, for its error.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ortbridge.ops.linear_loss import LINEAR_LOSS
from ortbridge.torch_internals import assert_all
from ortbridge.torch_internals.substitutes import Substitute, are_on_host

_REDUCTIONS = ("none", "mean", "sum")
# So many logits take 16 MB, which nobody needs to spare.
_FEW_LOGITS = 1 << 22


def _equal(input: Tensor, other: Tensor) -> Any:
    return input.shape == other.shape and (input == other).all().item()


def _allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    return torch.isclose(input, other, rtol, atol, equal_nan).all().item()


def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if r == 0:
        return input.new_empty(0)
    size = input.shape[0]
    count = math.comb(max(size + r - 1, 0) if with_replacement else size, r)
    places = torch.meshgrid([torch.arange(size, device="cpu")] * r, indexing="ij")
    rises = torch.ones_like(places[0], dtype=torch.bool)
    for k in range(1, r):
        rises = rises & (places[k] - places[k - 1] >= (0 if with_replacement else 1))
    return input[rises.nonzero_static(size=count)]


def _is_a_vector(input: Any, r: Any, **_: object) -> bool:
    is_vector = are_on_host(input) and input.dim() == 1 and isinstance(input.shape[0], int)
    return is_vector and isinstance(r, int) and r >= 0


def _cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    rows = input if input.dim() == 2 else input.reshape(1, -1)
    weights: Any = None
    for name, given in (("fweights", fweights), ("aweights", aweights)):
        if given is not None:
            assert_all(given >= 0, f"cov(): {name} cannot be negative")
            weights = given if weights is None else weights * given
    if weights is None:
        total = torch.full((), rows.shape[1], device="cpu")
    else:
        total = weights.sum()
        assert_all(total != 0, "cov(): weights sum to zero, can't be normalized")
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    freedom = (total - lost).clamp_min(0)
    centred = rows - (rows if weights is None else rows * weights).sum(1, keepdim=True) / total
    if rows.shape[1] == 1 and (fweights is None) != (aweights is None):
        # Rounding would leave something of these zeros.
        centred = centred.zero_()
        freedom = freedom * 0 if aweights is not None and correction == 1 else freedom
    weighted = centred if weights is None else centred * weights
    return (centred @ weighted.mH / freedom).squeeze()


def _has_observations(input: Any, fweights: Any = None, aweights: Any = None, **_: object) -> bool:
    if not are_on_host(input) or input.dim() > 2 or input.dtype == torch.bool:
        return False
    count = input.shape[1] if input.dim() == 2 else input.numel()
    return all(
        x is None
        or (
            are_on_host(x)
            and (x.dim() <= 1 and x.numel() == count)
            and (x.is_floating_point() == is_real and x.dtype != torch.bool and not x.is_complex())
        )
        for x, is_real in ((fweights, False), (aweights, True))
    )


def _corrcoef(input: Tensor) -> Tensor:
    c = _cov(input)
    if c.dim() == 0:
        return c / c
    spread = c.diagonal().real.sqrt()
    c = c / spread[:, None] / spread
    if c.is_complex():
        return torch.complex(c.real.clamp(-1, 1), c.imag.clamp(-1, 1))
    return c.clamp(-1, 1)


def _weighted_counts(input: Tensor, weights: Tensor, minlength: int = 0) -> Tensor:
    """Older releases of PyTorch trace the result as integers."""
    dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
    zeros = torch.zeros_like(torch.bincount(input, minlength=minlength), dtype=dtype)
    return zeros.index_add(0, input.long(), weights.to(dtype))


def _has_weights(input: Any, weights: Any, **_: object) -> bool:
    return are_on_host(input, weights) and weights.dim() == 1 and not weights.requires_grad


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """Tracing bounds the result by the input's size, which a wider mask may pass."""
    return torch.masked_select(*torch.broadcast_tensors(input, mask))


def _has_wider_mask(input: Any, mask: Any) -> bool:
    def is_one(size: object) -> bool:
        return isinstance(size, int) and size == 1

    if not isinstance(input, Tensor) or not isinstance(mask, Tensor):
        return False
    pairs = zip(reversed(input.shape), reversed(mask.shape), strict=False)
    return mask.dim() > input.dim() or any(is_one(a) and not is_one(b) for a, b in pairs)


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    assert_all(~(var < 0), "var has negative entry/entries")
    var = var if var.dim() == input.dim() else var.unsqueeze(-1)
    # The gradient passes through the floor.
    var = torch.where(var < eps, var - var.detach() + eps, var)
    losses = (var.log() + (input - target).square() / var) / 2
    return _reduced(losses + math.log(2 * math.pi) / 2 if full else losses, reduction)


def _has_variances(input: Any, target: Any, var: Any, reduction: Any, **_: object) -> bool:
    if not are_on_host(input, target, var) or reduction not in _REDUCTIONS:
        return False
    if var.dim() != input.dim():
        return var.shape == input.shape[:-1]
    return [b for a, b in zip(input.shape, var.shape, strict=True) if a != b] in ([], [1])


def _linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> Tensor:
    """`options` asks for the logits never to be whole."""
    ignored = -100 if ignore_index is None else ignore_index
    if _has_linear_loss(input, linear_weight, target, weight, reduction):
        total = LINEAR_LOSS(input, linear_weight, linear_bias, target, ignored)
        return total if reduction == "sum" else total / (target != ignored).sum()
    wide = torch.promote_types(input.dtype, torch.float32)
    bias, weight = (x if x is None else x.to(wide) for x in (linear_bias, weight))
    operands = input.to(wide), linear_weight.to(wide)
    losses = F.linear_cross_entropy(  # type: ignore[attr-defined, unused-ignore]
        *operands,
        target.to(wide) if target.is_floating_point() else target,
        linear_bias=bias,
        weight=weight,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    return losses.to(input.dtype)


def _has_linear_loss(x: Tensor, matrix: Tensor, target: Tensor, weight: Any, how: str) -> bool:
    is_plain = x.dtype == torch.float32 and x.dim() == matrix.dim() == 2
    are_classes = target.dtype == torch.int64 and target.shape == x.shape[:1]
    return is_plain and are_classes and weight is None and how in ("mean", "sum")


def _is_chunked(input: Any, linear_weight: Any, target: Any, **named: Any) -> bool:
    if named["options"] is None or not are_on_host(input, linear_weight, target):
        return False
    if input.dtype != linear_weight.dtype or not input.is_floating_point():
        return False
    if torch.is_autocast_enabled("cpu") or named["label_smoothing"] != 0:
        return False
    count = math.prod(input.shape[:-1]) * math.prod(linear_weight.shape[:-1])
    settings = named["weight"], named["reduction"]
    return _has_linear_loss(input, linear_weight, target, *settings) or count <= _FEW_LOGITS


SUBSTITUTES = {
    torch.equal: Substitute(_equal, lambda input, other: are_on_host(input, other)),
    torch.allclose: Substitute(_allclose, lambda input, other, **_: are_on_host(input, other)),
    torch.combinations: Substitute(_combinations, _is_a_vector),
    torch.cov: Substitute(_cov, _has_observations),
    torch.corrcoef: Substitute(_corrcoef, _has_observations),
    F.gaussian_nll_loss: Substitute(_gaussian_nll_loss, _has_variances),
    torch.masked_select: Substitute(_masked_select, _has_wider_mask),
    Tensor.masked_select: Substitute(_masked_select, _has_wider_mask),
}
if torch.__version__ < "2.13":
    SUBSTITUTES[torch.bincount] = Substitute(_weighted_counts, _has_weights)
    SUBSTITUTES[Tensor.bincount] = SUBSTITUTES[torch.bincount]
if hasattr(F, "linear_cross_entropy"):
    SUBSTITUTES[F.linear_cross_entropy] = Substitute(_linear_cross_entropy, _is_chunked)
