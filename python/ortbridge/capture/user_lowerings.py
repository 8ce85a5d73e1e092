"""`ortbridge.lowering` and `ortbridge.onnx_node`: how users' own operators are compiled."""

import contextvars
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ortbridge import _core, torch_internals
from ortbridge.capture.graph_writer import lowers
from ortbridge.ops.layouts import copy_in_order
from ortbridge.torch_internals import pytree, user_operators

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("ortbridge", "FRAGMENT")
_library.define(
    "onnx_node(str type, Tensor?[] inputs, str attributes, int[] ranks, SymInt[] sizes,"
    " str[] dtypes) -> Tensor[]"
)


def _results(
    kind: str, inputs: Any, attributes: str, ranks: list[int], sizes: list[Any], dtypes: list[str]
) -> list[Tensor]:
    given = iter(sizes)
    shapes = [[next(given) for _ in range(rank)] for rank in ranks]
    pairs = zip(shapes, dtypes, strict=True)
    return [torch.empty(shape, dtype=getattr(torch, dtype), device="cpu") for shape, dtype in pairs]


torch.library.register_fake("ortbridge::onnx_node", _results, lib=_library)

_lowerings: dict[Any, Callable[..., Any]] = {}
# While a lowering runs: the target, and what its operator returns.
_running: contextvars.ContextVar[tuple[_core.Target, Any]] = contextvars.ContextVar("lowering")


class _Declined(Exception):
    """PyTorch has to run the operator itself."""


def lowering(op: Any) -> Callable[[Function], Function]:
    """Has `torch.compile`, ORTModule and `export` trace the decorated function in place of `op`.

    `op` is a `torch.library` operator, or its name as in "mylib::scale". The function takes the
    operator's arguments, and may return NotImplemented to leave a call to PyTorch.
    """
    overloads = user_operators.overloads_of(op)
    if not overloads:
        raise TypeError(
            f"ortbridge: lowering takes an operator that torch.library has defined, such as "
            f'torch.ops.mylib.scale or "mylib::scale", and {op!r} is none.'
        )
    for overload in overloads:
        if overload.namespace in ("aten", "prims", "ortbridge"):
            raise ValueError(f"ortbridge: {overload} is built in, so it takes no other lowering.")
        if user_operators.writes_or_aliases(overload):
            raise ValueError(
                f"ortbridge: {overload} writes to an argument or returns a view of one. "
                "Only an operator that returns new tensors can be given a lowering."
            )

    def register(function: Function) -> Function:
        _lowerings.update(dict.fromkeys(overloads, function))
        return function

    return register


def onnx_node(op_type: str, /, *inputs: Tensor | None, like: Any = None, **attributes: Any) -> Any:
    """Inside a lowering, one ONNX node. `op_type` may start with a domain: "com.microsoft.Gelu".

    Its results have the shapes and dtypes of `like`, a tensor or a tuple of them. By default that
    is what the lowered operator returns.
    """
    if (running := _running.get(None)) is None:
        raise RuntimeError("ortbridge: onnx_node works only inside an ortbridge.lowering.")
    if not re.fullmatch(r"(?!ortbridge\.)([\w-]+\.)*\w+", op_type):
        raise ValueError(f"ortbridge: {op_type!r} is no name of an ONNX operator.")
    for x in inputs:
        if x is not None and not isinstance(x, Tensor):
            raise TypeError(
                f"ortbridge: the inputs of {op_type} must be tensors or None, not {x!r}. "
                "Give attributes by name."
            )
    target, returned = running
    results, structure = pytree.tree_flatten(returned if like is None else like)
    arguments = (
        op_type.removeprefix("ai.onnx.") if op_type.count(".") == 2 else op_type,
        list(inputs),
        _core.encode_attributes({k: _attribute(k, v) for k, v in attributes.items()}).hex(),
        [x.ndim for x in results],
        [size for x in results for size in x.shape],
        [str(x.dtype).removeprefix("torch.") for x in results],
    )
    op = torch.ops.ortbridge.onnx_node.default
    with torch_internals.untraced():
        if not lowers(op, arguments, {}, op(*arguments), target):
            raise _Declined
    return pytree.tree_unflatten(op(*arguments), structure)


def _attribute(name: str, value: Any) -> Any:
    """A number that tracing took to vary is fixed here."""
    is_list = isinstance(value, list | tuple)
    items = value if is_list else [value]
    for kinds, convert in (
        (int | torch.SymInt, int),
        (int | float | torch.SymInt | torch.SymFloat, float),
        (str, str),
    ):
        if all(isinstance(item, kinds) for item in items):
            return [convert(item) for item in items] if is_list else convert(value)
    raise TypeError(
        f"ortbridge: the attribute {name} must be a number, a string or a list of either, "
        f"not {value!r}."
    )


def decompositions(target: _core.Target) -> dict[Any, Callable[..., Any]]:
    return {op: _checked(op, function, target) for op, function in _lowerings.items()}


def _checked(op: Any, function: Callable[..., Any], target: _core.Target) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        with torch_internals.untraced():
            expected = op(*args, **kwargs)
        token = _running.set((target, expected))
        try:
            found = user_operators.without_writes(
                function, *user_operators.all_of(op, args, kwargs)
            )
        except _Declined:
            return NotImplemented
        finally:
            _running.reset(token)
        if found is NotImplemented:
            return found
        results, (wanted, structure) = pytree.tree_leaves(found), pytree.tree_flatten(expected)
        if list(map(_type_of, results)) != list(map(_type_of, wanted)):
            raise TypeError(
                f"ortbridge: the lowering of {op} gives {list(map(_type_of, results))}, but the "
                f"operator gives {list(map(_type_of, wanted))}."
            )
        return pytree.tree_unflatten(map(_new_like, results, wanted), structure)

    return decompose


def _type_of(x: Any) -> Any:
    return (x.dtype, tuple(x.shape)) if isinstance(x, Tensor) else x


def _new_like(x: Any, expected: Any) -> Any:
    """The code after the operator counts on its strides, and on memory of its own."""
    if not isinstance(x, Tensor):
        return x
    order = torch_internals.traced_dim_order(expected)
    if order == sorted(order):
        return x.clone(memory_format=torch.contiguous_format)
    return copy_in_order(x, order)
