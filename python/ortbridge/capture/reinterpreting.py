"""Which views as another dtype have to share memory. The compiler makes a copy of the others."""

import operator
from typing import Any

import torch

from ortbridge import torch_internals

VIEW_AS_DTYPE = torch.ops.aten.view.dtype


def _views(node: torch.fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return torch_internals.may_return_view(source.target)


def _outputs_viewing(node: torch.fx.Node) -> set[torch.fx.Node]:
    found, waiting = set(), [node]
    while waiting:
        node = waiting.pop()
        for user in node.users:
            if user.op == "output":
                found.add(node)
            elif _views(user) and user.args[0] is node:
                waiting.append(user)
    return found


def is_seen_to_alias(view: torch.fx.Node) -> bool:
    """Whether the caller gets the view's memory both through it and in some other way."""
    own = _outputs_viewing(view)
    base: Any = view
    while _views(base):
        base = base.args[0]
    return bool(own) and (base.op == "placeholder" or _outputs_viewing(base) != own)
