"""What `ortbridge.export` needs of torch.export and of tracing."""

import contextlib
import os
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ortbridge.torch_internals import pytree
from ortbridge.torch_internals.export_scope import marked_as_compiling


@contextlib.contextmanager
def leaving_no_hooks() -> Iterator[None]:
    """When an export fails, torch 2.10 leaves a hook on all modules that Dynamo cannot trace."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    before = set(hooks)
    try:
        yield
    finally:
        for key in hooks.keys() - before:
            if hooks[key].__module__.startswith("torch._functorch"):
                del hooks[key]


def is_about_dynamic_sizes(error: BaseException | None) -> bool:
    """Whether torch.export found that the model does not take all the sizes that were claimed."""
    from torch._dynamo.exc import UserError, UserErrorType
    from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

    if isinstance(error, UserError) and error.error_type == UserErrorType.CONSTRAINT_VIOLATION:
        return True
    if isinstance(error, ConstraintViolationError):
        return True
    return error is not None and is_about_dynamic_sizes(error.__cause__ or error.__context__)


def conditions_on_sizes(program: Any) -> list[tuple[Any, torch.SymBool, traceback.FrameSummary]]:
    """What tracing assumed of the dynamic sizes: a SymPy expression, its value, and its line."""
    from torch.fx.experimental.sym_node import SymNode

    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    mode = torch._guards.detect_fake_mode(values)
    if mode is None or mode.shape_env is None:
        return []
    return [
        (guard.expr, torch.SymBool(SymNode(guard.expr, mode.shape_env, bool, True)), place)
        for guard in mode.shape_env.guards
        if isinstance(place := _place_of(guard.sloc), traceback.FrameSummary)
    ]


def _place_of(location: Any) -> Any:
    """Dynamo takes a branch on the model's behalf, and notes the model's line as text."""
    place = location.framework_loc
    is_dynamos = os.path.join("torch", "_dynamo") in getattr(place, "filename", "")
    line = re.search(r"([^/ ]+):(\d+) in (\S+)$", location.maybe_user_loc or "")
    return traceback.FrameSummary(line[1], int(line[2]), line[3]) if is_dynamos and line else place


def conditions_beside(arguments: Any) -> list[Any] | None:
    """If an argument is being traced, the growing list of its trace's guards."""
    from torch._subclasses import FakeTensor

    traced = next((x for x in pytree.tree_leaves(arguments) if isinstance(x, FakeTensor)), None)
    return None if traced is None else getattr(traced.fake_mode.shape_env, "guards", [])


def trace_functional(
    module: torch.fx.GraphModule,
    arguments_for: Callable[[list[Any]], list[Any]],
    examples: list[Any],
    decompositions: dict[Any, Callable[..., Any]],
) -> tuple[torch.fx.GraphModule, list[bool]]:
    """Traces `module(*arguments_for(examples))` on fake `examples`, leaving no mutation in it.

    Also says which of the examples `module` writes.
    """
    from torch._functorch._aot_autograd import functional_utils
    from torch._subclasses.functional_tensor import FunctionalTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

    written: list[bool] = []

    def functional(*values: Any) -> list[Any]:
        with FunctionalTensorMode(_allow_token_discovery=True):
            wrapped = [functional_utils.to_fun(value) for value in values]
            results = PropagateUnbackedSymInts(module).run(*arguments_for(wrapped))
            written.extend(map(functional_utils.has_data_mutation, wrapped))
            return [functional_utils.from_fun(result) for result in results]

    with torch.fx.traceback.preserve_node_meta(), marked_as_compiling():
        traced = make_fx(functional, decompositions, tracing_mode="symbolic")(*examples)
    return traced, written


def cond(condition: Any, yes: Callable[..., Any], no: Callable[..., Any], operands: Any) -> Any:
    """`torch.cond`, with both sides traced as the rest of the model is, and not by Dynamo."""
    return torch.ops.higher_order.cond(condition, yes, no, operands)


def assume(condition: Any) -> None:
    """Tells tracing what holds of some sizes."""
    torch._check(condition)
