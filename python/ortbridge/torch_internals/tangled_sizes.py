"""Fixes the sizes of a frame in which a size depends on a ratio of others.

A detector scales a picture by a ratio of its sides, and pads it to a multiple. SymPy then takes
minutes over the sizes of the layers that follow, where a graph for fixed sizes takes seconds.
"""

import functools
import logging
from collections.abc import Iterable
from typing import Any

import torch

from ortbridge.torch_internals import is_our_backend
from ortbridge.torch_internals.releases import rely_on

log = logging.getLogger("ortbridge")


def _has_ratio(formula: Any) -> bool:
    is_division = type(formula).__name__ in ("IntTrueDiv", "FloatTrueDiv")
    return (is_division and not formula.args[1].is_number) or any(map(_has_ratio, formula.args))


def _untangle(arguments: Iterable[Any]) -> None:
    from torch._dynamo.variables import TensorVariable

    tensors = (
        x.proxy.node.meta.get("example_value") for x in arguments if type(x) is TensorVariable
    )
    for size in (n for x in tensors if x is not None and not x.is_nested for n in x.shape):
        if isinstance(size, torch.SymInt) and size.node.has_hint() and _has_ratio(size.node.expr):
            log.info("A graph gets fixed sizes, because one of them would be %s.", size)
            for symbol in sorted(size.node.expr.free_symbols, key=str):
                size.node.shape_env.evaluate_expr(symbol)


def install() -> None:
    """Looks at the arguments of each module, in the frames that Dynamo converts for us."""
    from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable as Module

    rely_on(Module, "call_function")
    original = Module.call_function

    @functools.wraps(original)
    def call_function(module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if is_our_backend(tx.output.compiler_fn):
            _untangle([*args, *kwargs.values()])
        return original(module, tx, args, kwargs)

    Module.call_function = call_function  # type: ignore[method-assign, assignment]
