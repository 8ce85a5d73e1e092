"""Carries out a running graph's collectives on torch.distributed.

The operators in ort_ops/collectives check the shapes. What arrives here is two flat tensors over
ONNX Runtime's own buffers, which must not be kept. The process group is called directly: the
functions of `torch.distributed` would put the work off inside a coalescing block.

Each is the very collective that eager would start, even where another would be faster, because
another rank may be running the same program in eager.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist

from ortbridge._core import Collective
from ortbridge.torch_internals import gather_flat, process_group_named, reduce_scatter_flat

_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
# Adding the bytes of two true values would give 2.
_ON_BOOLS = {"sum": "max", "product": "min"}
# Transports cannot reduce these. Sums and products wrap around in the same way in a wider type.
_WIDER = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}


def _group(name: str) -> Any:
    try:
        group = process_group_named(name) if name else dist.group.WORLD
    except RuntimeError:
        if dist.is_initialized():
            raise
        group = None
    if group is None:
        raise RuntimeError(
            "there is no process group. Call torch.distributed.init_process_group() in each rank, "
            "and start the ranks with torchrun."
        )
    return group


def group_size(name: str) -> int:
    return int(_group(name).size())


def exchange(
    kind: Collective,
    group_name: str,
    source: torch.Tensor,
    target: torch.Tensor,
    reduce_op: str,
    root: int,
    rows: int,
    sent: list[int],
    received: list[int],
) -> None:
    group = _group(group_name)
    if kind in (Collective.all_reduce, Collective.reduce_scatter):
        _reduce(kind, group, source, target, reduce_op)
        return
    # Bytes cross every transport, whichever dtypes it knows.
    width = source.element_size()
    source, target = source.view(torch.uint8), target.view(torch.uint8)
    if kind == Collective.all_gather:
        _gather(group, source, target, rows)
    elif kind == Collective.all_to_all:
        received, sent = ([count * width for count in counts] for counts in (received, sent))
        group.alltoall_base(target, source, received, sent).wait()
    else:
        options = dist.BroadcastOptions()
        options.rootRank = root
        is_root = group.rank() == root
        work = group.broadcast([source if is_root else target], options)
        if is_root:
            target.copy_(source)  # While the others receive.
        work.wait()


def _gather(group: Any, source: torch.Tensor, target: torch.Tensor, rows: int) -> None:
    if not source.numel():
        return
    if rows == 1:
        gather_flat(group, target, source)
    else:
        pieces = target.view(rows, group.size(), -1).unbind(1)
        group.allgather([list(pieces)], [source.view(rows, -1)]).wait()


def _reduce(
    kind: Collective, group: Any, source: torch.Tensor, target: torch.Tensor, name: str
) -> None:
    if name not in _REDUCTIONS:
        raise ValueError(f"reduce_op must be one of {', '.join(_REDUCTIONS)}, not {name!r}")
    if wider := _WIDER.get(source.dtype):
        result = torch.empty_like(target, dtype=wider)
        _reduce(kind, group, source.to(wider), result, name)
        target.copy_(result)
        return
    if source.dtype == torch.bool:
        name = _ON_BOOLS.get(name, name)
    if kind == Collective.all_reduce:
        group.allreduce([target.copy_(source)], _reducing(dist.AllreduceOptions, name)).wait()
    else:
        reduce_scatter_flat(group, target, source, _reducing(dist.ReduceScatterOptions, name))


@functools.cache
def _reducing(options_class: Any, name: str) -> Any:
    options = options_class()
    options.reduceOp = getattr(dist.ReduceOp, name.upper())
    return options
