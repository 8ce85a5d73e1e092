"""Gives the optimizer's kernels the tensors that they can take, and says which are left."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortbridge import _core, torch_internals
from ortbridge.runtime import engine

# The step, gradient, parameter, mean and mean square, and for AMSGrad the largest mean square.
Row = tuple[Any, ...]

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _is_plain(x: Tensor) -> bool:
    """Whether it has memory on the host to show. The kernels check the rest."""
    return (
        type(x) in _PLAIN_TYPES
        and x.dtype is torch.float32
        and x.is_cpu
        and x.layout is torch.strided
        and not x.is_nested
    )


@functools.cache
def _may_share_work(process: int) -> bool:
    engine.connect_torch()
    return engine.openmp_is_safe()


def _threads() -> tuple[str, int]:
    count = torch.get_num_threads() if _may_share_work(os.getpid()) else 1
    return torch_internals.extension_path(), count


def update(settings: _core.AdamSettings, rows: Sequence[Row]) -> list[Row]:
    """Takes a step for the rows that the kernel serves, and returns the others."""
    offered = [i for i, row in enumerate(rows) if _is_plain(row[1]) and _is_plain(row[2])]
    refused = _core.adam_step(settings, tuple([rows[i] for i in offered]), *_threads())
    taken = set(offered).difference(offered[i] for i in refused)
    # Autograd's checks and frozen weights go by these counters.
    torch.autograd.graph.increment_version([x for i in taken for x in rows[i][2:]])
    return [row for i, row in enumerate(rows) if i not in taken]


def total_norm(gradients: Sequence[Tensor]) -> Tensor:
    """As `torch.nn.utils.get_total_norm`."""
    plain = tuple([x for x in gradients if _is_plain(x)])
    if not plain:
        return torch.nn.utils.get_total_norm(gradients)
    squares, refused = _core.sum_of_squares(plain, *_threads())
    norm = torch.tensor(squares**0.5, dtype=torch.float32, device="cpu")
    if len(plain) == len(gradients) and not refused:
        return norm
    others = [x for x in gradients if not _is_plain(x)] + [plain[i] for i in refused]
    return torch.nn.utils.get_total_norm([norm, *others])
