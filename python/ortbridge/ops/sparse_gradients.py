"""The sparse gradient of an EmbeddingBag, as dense work and one wrapper round its results."""

from typing import Any

import torch
from torch import Tensor

_SUM, _MEAN = 0, 1


def sparse_bag_gradient(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_of_index: Tensor,
    bag_sizes: Tensor,
    largest: Tensor,
    rows: int,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Any:
    # With padding, the number of rows in the gradient would depend on the data.
    if not sparse or scale_by_frequency or padding >= 0 or mode not in (_SUM, _MEAN):
        return NotImplemented
    count, starts = indices.shape[0], offsets[: grad.shape[0]].long()
    if mode == _MEAN:
        ends = torch.cat([starts[1:], starts.new_full((1,), count)])
        grad = grad / (ends - starts).clamp(min=1).unsqueeze(1)
    # The last bag that starts at each place or before it.
    marks = starts.new_zeros(count + 1).index_add(0, starts, torch.ones_like(starts))
    values = grad.index_select(0, marks[:count].cumsum(0) - 1)
    if weights is not None:
        values = values * weights.unsqueeze(1)
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        *(1, 1, [rows, grad.shape[1]], indices.long().clone().unsqueeze(0), values),
        dtype=grad.dtype,
        layout=torch.sparse_coo,
        device=grad.device,
    )
