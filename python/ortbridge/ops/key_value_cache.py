"""The operator that adds keys or values to a cache, in place.

A *store* is a [batch, slots, heads, capacity, width], with a slot for each layer. `append` writes
only past the end of what a slot holds, which nothing can read before it has run. So tracing is told
of no write, and needs no copy of the store to undo one. A store holds 16-bit floats as float32,
which is what attention reads.
"""

import collections

import torch
from torch import Tensor

_library = torch.library.Library("ortbridge", "FRAGMENT")
_library.define("append(Tensor store, SymInt slot, SymInt length, Tensor new) -> Tensor")
# Marks the place where a model asks what a slot holds.
_library.define("look(Tensor store, SymInt slot) -> ()")


class Unserved(Exception):
    """The model does more with its cache than add to each layer's once, and read the result."""


def _append(store: Tensor, slot: int, length: int, new: Tensor) -> Tensor:
    held = store[:, slot, :, : length + new.shape[2]]
    held[:, :, length:] = new
    return held.to(new.dtype, copy=True, memory_format=torch.contiguous_format)


def _all_so_far(store: Tensor, slot: int, length: int, new: Tensor) -> Tensor:
    batch, heads, count, width = new.shape
    return new.new_empty(batch, heads, length + count, width)


_library.impl("append", _append, "CompositeExplicitAutograd")
_library.impl("look", lambda store, slot: None, "CompositeExplicitAutograd")
torch.library.register_fake("ortbridge::append", _all_so_far, lib=_library)
APPEND = torch.ops.ortbridge.append.default
LOOK = torch.ops.ortbridge.look.default


def settle(module: torch.fx.GraphModule) -> None:
    """Checks Dynamo's graph, and gives each `append` a plain number for its slot.

    A store's length stays the same during a call, which is right only for a slot that has not been
    added to yet. A slot is symbolic only so that Dynamo can copy a layer. This guards its value.
    """
    graph, filled = module.graph, collections.defaultdict[torch.fx.Node, set[int]](set)
    uses = [x for op in (APPEND, LOOK) for x in graph.find_nodes(op="call_function", target=op)]
    for node in sorted(uses):
        store, slot = node.args[:2]
        slot = int(slot.meta["example_value"] if isinstance(slot, torch.fx.Node) else slot)
        if slot in filled[store]:
            raise Unserved("it uses a layer's cache again after it has added to it")
        if node.target is LOOK:
            graph.erase_node(node)
        else:
            filled[store].add(slot)
            node.update_arg(1, slot)
    for store, slots in filled.items():
        if slots and slots != set(range(store.meta["example_value"].shape[1])):
            raise Unserved("its graph does not add to each layer's cache")
    if uses:
        module.recompile()
