"""`segment_reduce` and its gradient, as scatters and gathers by each element's segment."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ortbridge.torch_internals import assert_all

aten = torch.ops.aten

# What an empty segment gives, and the scatter's name for the reduction.
_KINDS = {
    "max": (-math.inf, "amax"),
    "min": (math.inf, "amin"),
    "sum": (0, "sum"),
    "mean": (0, "sum"),
    "prod": (1, "prod"),
}


class _Segments:
    """Elements that lie in none go to one more segment, which is dropped."""

    def __init__(self, data: Tensor, lengths: Any, offsets: Any, axis: int) -> None:
        edges = F.pad(lengths.cumsum(-1), (1, 0)) if offsets is None else offsets.long()
        self._axis = axis = axis % data.dim()
        self._shape = (*data.shape[:axis], edges.shape[-1], *data.shape[axis + 1 :])
        places = torch.arange(data.shape[axis], device=data.device).expand(*edges.shape[:-1], -1)
        found = torch.searchsorted(edges.contiguous(), places.contiguous(), right=True)
        trailing = (..., *[None] * (data.dim() - axis - 1))
        self._index = ((found - 1) % edges.shape[-1])[trailing].expand(data.shape)
        self.lengths = edges.diff()[trailing]

    def reduced(self, x: Tensor, start: Any, kind: str) -> Tensor:
        totals = x.new_full(self._shape, start).scatter_reduce(self._axis, self._index, x, kind)
        return totals.narrow(self._axis, 0, totals.shape[self._axis] - 1)

    def spread(self, x: Tensor) -> Tensor:
        """To each element its segment's value, or 0."""
        padding = (0, 0) * (x.dim() - self._axis - 1) + (0, 1)
        return F.pad(x, padding).gather(self._axis, self._index)


def _is_served(data: Tensor, reduce: str, bounds: Tensor | None, axis: int) -> bool:
    if bounds is None or reduce not in _KINDS or not data.is_floating_point() or data.dim() == 0:
        return False
    return bounds.dim() - 1 == axis % data.dim() and not bounds.is_floating_point()


def _segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Any:
    if indices is not None or not _is_served(
        data, reduce, lengths if offsets is None else offsets, axis
    ):
        return NotImplemented
    if lengths is not None and offsets is None and not unsafe:
        assert_all(lengths >= 0, "lengths contains negative value!")
        message = "segment_reduce(): the lengths must sum to the size of the axis"
        assert_all(lengths.sum(-1) == data.shape[axis], message)
    segments, (empty, kind) = _Segments(data, lengths, offsets, axis), _KINDS[reduce]
    totals = segments.reduced(data, empty if initial is None else initial, kind)
    if reduce == "mean":
        totals = totals / segments.lengths.clamp_min(0 if initial is None else 1)
    return totals.clone(memory_format=torch.contiguous_format)


def _gradient(
    grad: Tensor,
    output: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
) -> Any:
    if not _is_served(data, reduce, lengths if offsets is None else offsets, axis):
        return NotImplemented
    segments = _Segments(data, lengths, offsets, axis)

    def count(flags: Tensor) -> Tensor:
        return segments.spread(segments.reduced(flags.long(), 0, "sum"))

    share = segments.spread(grad / segments.lengths.clamp_min(1) if reduce == "mean" else grad)
    if reduce in ("max", "min"):
        wins = data.isnan() | (data == segments.spread(output))
        # Eager divides only a positive gradient among equal elements.
        share = torch.where(wins, torch.where(share > 0, share / count(wins), share), 0)
    elif reduce == "prod":
        is_nan, is_zero = data.isnan(), data == 0
        is_plain = ~(is_nan | is_zero)
        start = 1 if initial is None else initial
        others = segments.spread(segments.reduced(torch.where(is_plain, data, 1), start, "prod"))
        others = torch.where(count(is_nan) > is_nan, math.nan, others * (count(is_zero) <= is_zero))
        share = share * torch.where(is_plain, segments.spread(output) / data, others)
    return share.contiguous()


SEGMENTS: dict[Any, Any] = {
    aten.segment_reduce.default: _segment_reduce,
    aten._segment_reduce_backward.default: _gradient,
}
