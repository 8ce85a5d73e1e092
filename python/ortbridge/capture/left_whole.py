"""Lets `torch_ops` name composite operators, such as `aten.linear`.

PyTorch takes those apart before a backend sees the graph, so their pieces get a mark.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ortbridge import torch_internals
from ortbridge.options import Options, operator_named
from ortbridge.torch_internals.user_operators import overloads_of

_MARK = "ortbridge_left_to_pytorch"


@contextlib.contextmanager
def marking_composites(options: Options) -> Iterator[None]:
    def marked() -> contextlib.AbstractContextManager[Any]:
        return torch.fx.traceback.annotate({_MARK: True})

    named = {op for name in options.torch_ops for op in overloads_of(operator_named(name))}
    with contextlib.ExitStack() as stack:
        for op in filter(torch_internals.is_composite, named):
            stack.enter_context(torch_internals.composite_surrounded(op, marked))
        yield


def is_asked_of_pytorch(node: torch.fx.Node, options: Options) -> bool:
    """Whether `torch_ops` names the node's operator, or one that it is a piece of."""
    if not options.torch_ops or not torch_internals.is_operator(node.target):
        return False
    is_piece = _MARK in node.meta.get("custom", {}) and not torch_internals.is_symbolic(node)
    return is_piece or options.leaves_to_torch(node.target)
