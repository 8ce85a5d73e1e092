"""The keys and values of all layers, with room to grow."""

from typing import NamedTuple

import torch
from torch import Tensor

from ortbridge.torch_internals.argument_sizes import mark_free

# Memory that is never written costs nothing, so there is room for a long answer from the start.
_FEWEST_SPARE = 512


class Shape(NamedTuple):
    """Of each layer's cache."""

    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype

    @classmethod
    def of(cls, keys: Tensor, values: Tensor) -> "Shape | None":
        is_usual = keys.ndim == values.ndim == 4 and keys.shape[:3] == values.shape[:3]
        is_plain = keys.is_cpu and keys.is_floating_point() and not keys.requires_grad
        if is_usual and is_plain and keys.dtype == values.dtype:
            return cls(keys.shape[1], keys.shape[3], values.shape[3], keys.dtype)
        return None


class Store:
    """`keys` and `values` are [batch, layers, heads, capacity, width]."""

    def __init__(self, shape: Shape, batch: int, layers: int, length: int) -> None:
        capacity = length + max(length // 2, _FEWEST_SPARE)
        wide = torch.promote_types(shape.dtype, torch.float32)
        self.keys, self.values = (
            torch.empty(batch, layers, shape.heads, capacity, width, dtype=wide)
            for width in (shape.key_width, shape.value_width)
        )
        for held in (self.keys, self.values):
            mark_free(held, (0, 3))
        self.shape, self.batch, self.capacity = shape, batch, capacity
        # For two rows that are known to begin alike, the number of positions that they share.
        self._shared: Tensor | None = None

    def with_room(self, length: int, wanted: int) -> "Store":
        """A store that holds the first `length` positions of this one, and has room for more."""
        if wanted <= self.capacity:
            return self
        larger = Store(self.shape, self.batch, self.keys.shape[1], wanted)
        larger.keys[:, :, :, :length] = self.keys[:, :, :, :length]
        larger.values[:, :, :, :length] = self.values[:, :, :, :length]
        larger._shared = self._shared
        return larger

    def reorder(self, sources: Tensor, length: int) -> None:
        """Makes each row what its source was. Beams share most of their past, which stays."""
        rows = torch.arange(self.batch)
        shared = (
            torch.zeros(self.batch, self.batch, dtype=torch.int64)
            if self._shared is None
            else self._shared
        )
        starts = shared.fill_diagonal_(length)[rows, sources]
        if (start := int(starts.min())) < length:
            moved = rows[starts < length]
            for held in (self.keys, self.values):
                tail = held[:, :, :, start:length]
                tail.index_copy_(0, moved, tail.index_select(0, sources[moved]))
        self._shared = shared[sources][:, sources]

    def cut(self, length: int) -> None:
        if self._shared is not None:
            self._shared.clamp_(max=length)
