"""Calls that a frame makes just before its graph, whose results are then inputs of the graph."""

from typing import Any

import torch
from torch import Tensor

from ortbridge.torch_internals.releases import rely_on


def call_early(function: Any, dtype: torch.dtype, *args: Any) -> Tensor:
    """`function(dtype, *args)`, which gives a CPU vector of that dtype.

    `function` belongs to a module, and has `torch.compiler.disable` on it. In code that Dynamo
    traces, the arguments must be constants, sizes of inputs, or objects from outside the frame.
    The calls are made in order, even if nothing reads their results. Nothing guards the vector's
    length, so no shape may depend on it.
    """
    result: Tensor = function(dtype, *args)
    return result


def _early_form(tx: Any, variable: Any) -> Any:
    """What Dynamo's code generator can load before the graph has run, or None."""
    from torch._dynamo import variables

    variable = variable.realize()
    if isinstance(variable, variables.SymNodeVariable):
        size = variable.sym_num.node
        sources = size.shape_env.var_to_sources.get(size.expr) if size.is_int() else None
        return sources[0] if sources else None
    if isinstance(variable, variables.UserDefinedObjectVariable):
        return variable.source
    return variable if variable.is_python_constant() else None


def trace(tx: Any, function: Any, *args: Any) -> Any:
    """What Dynamo does for `call_early`."""
    from torch._dynamo import exc, mark_dynamic
    from torch._dynamo.codegen import PyCodegen
    from torch._dynamo.source import SyntheticLocalSource
    from torch._dynamo.variables.builder import VariableBuilder

    output = tx.output
    rely_on(output, "pregraph_bytecode", "tracked_fakes")
    forms = [_early_form(tx, x) for x in args]
    is_nested = not output.is_root_tracer() or torch._C._functorch.get_dynamic_layer_stack_depth()
    if output.export or is_nested or any(form is None for form in forms):
        exc.unimplemented(
            gb_type="Random numbers from a generator",
            context="",
            explanation="They are drawn before the graph runs. That cannot be done in a branch, a "
            "loop, a checkpoint or a transform, nor with an argument that the graph computes.",
            hints=[],
        )
    called = function.as_python_constant()
    code, name = PyCodegen(output.root_tx), output.new_var()
    code.add_push_null(lambda: code.load_import_from(called.__module__, called.__name__))
    code.foreach(forms)
    code.call_function(len(forms), False)
    code.store(name)
    output.pregraph_bytecode.extend(code.get_instructions())

    example = torch.zeros(2, dtype=args[0].as_python_constant(), device="cpu")
    mark_dynamic(example, 0)
    source = SyntheticLocalSource(name)
    vector = VariableBuilder(tx, source)(example).realize()
    output.guards.remove_guards_with_source(source)
    output.tracked_fakes[:] = [fake for fake in output.tracked_fakes if fake.source != source]
    return vector
