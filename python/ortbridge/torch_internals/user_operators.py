"""Operators in general, such as those that users define with `torch.library`."""

from collections.abc import Callable
from typing import Any

import torch

from ortbridge.torch_internals import pytree


def overloads_of(op: Any) -> list[Any]:
    """From an operator in any of its forms, or its name. Empty if there is no such operator."""
    if isinstance(op, str):
        path = op.strip().removeprefix("torch.ops.").replace("::", ".").split(".")
        op = torch.ops
        for name in path:
            op = getattr(op, name, None)
    if isinstance(op, torch.library.CustomOpDef):
        op = op._opoverload
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, torch._ops.OpOverload) else []


def writes_or_aliases(op: Any) -> bool:
    return any(parameter.alias_info for parameter in op._schema.arguments)


def all_of(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The dispatcher leaves out the arguments that have their defaults."""
    rest = op._schema.arguments[len(args) :]
    given = {p: kwargs.get(p.name, p.default_value) for p in rest}
    named = {p.name: value for p, value in given.items() if p.kwarg_only}
    return [*args, *(value for p, value in given.items() if not p.kwarg_only)], named


def call_by_names(op: Any, arguments: list[Any]) -> Any:
    """`arguments` has one for each parameter, those that are given by name too."""
    pairs = list(zip(op._schema.arguments, arguments, strict=True))
    named = {p.name: value for p, value in pairs if p.kwarg_only}
    return op(*(value for p, value in pairs if not p.kwarg_only), **named)


def without_writes(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A decomposition is traced after writes have been taken out of the rest of the graph."""
    from torch._functorch._aot_autograd import functional_utils
    from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

    if any(isinstance(x, FunctionalTensor) for x in pytree.tree_leaves((args, kwargs))):
        return function(*args, **kwargs)
    with FunctionalTensorMode():
        args, kwargs = pytree.tree_map(functional_utils.to_fun, (args, kwargs))
        return pytree.tree_map(functional_utils.from_fun, function(*args, **kwargs))
