"""Has Dynamo trace functions of ours in the place of some of PyTorch's, for our backend alone.

`torch.compiler.substitute_in_graph` would hold for all backends.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ortbridge.torch_internals import early_calls, is_our_backend
from ortbridge.torch_internals.releases import rely_on


class Substitute(NamedTuple):
    function: Any
    # Gets examples of all the arguments, by the names that `function` has for them.
    accepts: Callable[..., object]
    # The result takes the place of the first argument, which must be new and not yet read.
    renews: bool = False


_MAKERS = {"clone", "new", "new_empty", "new_zeros", "new_ones", "empty", "zeros", "ones"}


def _is_fresh(tx: Any, variable: Any) -> bool:
    """Then nothing else knows its shape, or shares its memory."""
    node = getattr(vars(variable).get("proxy"), "node", None)
    if node is None or node.graph is not tx.output.graph or node.users:
        return False
    if node.op == "call_method":
        # Given a tensor, `new` shares its memory.
        return node.target in _MAKERS and (node.target != "new" or len(node.args) == 1)
    return any(node.target is getattr(torch, name, None) for name in _MAKERS)


def _traced(ours: Substitute, tx: Any, args: Any, kwargs: Any) -> Any:
    from torch._dynamo.variables import UserFunctionVariable

    result = UserFunctionVariable(ours.function).call_function(tx, args, kwargs)
    if not ours.renews:
        return result
    vars(args[0]).update(vars(result), mutation_type=args[0].mutation_type)
    return args[0]


def are_on_host(*examples: object) -> bool:
    return all(
        isinstance(x, torch.Tensor) and x.is_cpu and x.layout == torch.strided for x in examples
    )


def size_in(given: Any) -> Any:
    """From arguments that spell a size either as `2, 3` or as `(2, 3)`."""
    return given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given


def are_sizes(example: Any) -> bool:
    return isinstance(example, tuple) and all(isinstance(x, int | torch.SymInt) for x in example)


def _example(variable: Any) -> Any:
    """A sequence gives a tuple, and what Dynamo knows no value of gives None."""
    from torch._dynamo.variables import SymNodeVariable, TensorVariable
    from torch._dynamo.variables.lists import BaseListVariable

    variable = variable.realize()
    if isinstance(variable, TensorVariable | SymNodeVariable):
        return variable.as_proxy().node.meta["example_value"]
    # In older releases, a tuple of a class that has its own constructor holds a plain one.
    variable = vars(variable).get("_tuple_vt") or variable
    if isinstance(variable, BaseListVariable) or hasattr(variable, "tuple_cls"):
        return tuple(map(_example, variable.items))
    return vars(variable).get("value")


def install(substitutes: Mapping[Any, Substitute]) -> None:
    from torch._dynamo import variables
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator

    by_identity = {id(original): ours for original, ours in substitutes.items()}

    def chosen(original: object, tx: Any, args: Any, kwargs: Any) -> Any:
        ours = by_identity.get(id(original))
        if not ours or not is_our_backend(tx.output.compiler_fn):
            return None
        if ours.renews and not (args and _is_fresh(tx, args[0])):
            return None
        named = {name: _example(x) for name, x in kwargs.items()}
        try:
            call = inspect.signature(ours.function).bind(*map(_example, args), **named)
        except TypeError:
            return None
        call.apply_defaults()
        return ours if ours.accepts(**call.arguments) else None

    def intercept(kind: Any) -> None:
        usual = kind.call_function

        @functools.wraps(usual)
        def call_function(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            ours = chosen(variable.value, tx, args, kwargs)
            return _traced(ours, tx, args, kwargs) if ours else usual(variable, tx, args, kwargs)

        kind.call_function = call_function

    # The functions that it puts into its graph, those that it skips, and those that it inlines.
    intercept(variables.TorchInGraphFunctionVariable)
    intercept(variables.SkipFunctionVariable)
    usual_method = variables.TensorVariable.call_method

    @functools.wraps(usual_method)
    def call_method(tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if ours := chosen(getattr(torch.Tensor, name, None), tx, [tensor, *args], kwargs):
            return _traced(ours, tx, [tensor, *args], kwargs)
        return usual_method(tensor, tx, name, args, kwargs)

    variables.TensorVariable.call_method = call_method  # type: ignore[method-assign, assignment]
    rely_on(Translator, "inline_user_function_return")
    inline = Translator.inline_user_function_return

    @functools.wraps(inline)
    def inlined(tx: Any, function: Any, args: Any, kwargs: Any, *more: Any, **named: Any) -> Any:
        original = vars(function).get("fn")
        if original is early_calls.call_early:
            return early_calls.trace(tx, *args)
        if ours := chosen(original, tx, args, kwargs):
            function = variables.UserFunctionVariable(ours.function)
        return inline(tx, function, args, kwargs, *more, **named)

    Translator.inline_user_function_return = inlined  # type: ignore[method-assign, assignment]
