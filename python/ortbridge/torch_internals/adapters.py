"""Has Dynamo trace steps of fine-tuning in transformers and peft that would break the graph."""

import dis
import functools
from typing import Any

import torch

from ortbridge.torch_internals import is_our_backend

with torch.inference_mode(False):
    _ZERO = torch.tensor(-0.0, dtype=torch.float32, device="cpu", requires_grad=True)


def _with_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.add_(_ZERO)


def _copy_with_gradient(x: torch.Tensor) -> torch.Tensor:
    return x + _ZERO


def _may_add_zero(tx: Any, variable: Any) -> bool:
    return (
        tx.f_globals.get("__name__", "").startswith(("transformers.", "peft."))
        and is_our_backend(tx.output.compiler_fn)
        and variable.source is None
        and not variable.requires_grad
        and variable.device.type == "cpu"
    )


def install() -> None:
    _trace_input_hook()
    _trace_waveform_flag()
    _trace_module_names()


def _trace_module_names() -> None:
    """DoRA asks in which module a weight's class was defined."""
    from torch._dynamo.variables import ConstantVariable, GetAttrVariable

    original = GetAttrVariable.call_method

    @functools.wraps(original)
    def call_method(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if variable.name == "__module__" and is_our_backend(tx.output.compiler_fn):
            owner = getattr(variable.obj, "value", None)
            if isinstance(owner, type):
                return ConstantVariable.create(owner.__module__).call_method(tx, *args, **kwargs)
        return original(variable, tx, *args, **kwargs)

    GetAttrVariable.call_method = call_method  # type: ignore[method-assign, assignment]


def _trace_input_hook() -> None:
    """transformers and peft make frozen embeddings need a gradient, by `requires_grad_()`.

    Adding a zero that needs one has the same effect on all that follows, also on a reentrant
    checkpoint that PyTorch runs after a later break.
    """
    from torch._dynamo.variables import TensorVariable, UserFunctionVariable

    original = TensorVariable.call_method

    @functools.wraps(original)
    def call_method(variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_hook = name == "requires_grad_" and tx.f_code.co_name == "make_inputs_require_grads"
        if is_hook and _may_add_zero(tx, variable):
            ours: Any = _with_gradient
            return UserFunctionVariable(ours).call_function(tx, [variable], {})
        return original(variable, tx, name, args, kwargs)

    TensorVariable.call_method = call_method  # type: ignore[method-assign, assignment]


def _trace_waveform_flag() -> None:
    """Wav2Vec2 and its kin do the same by `hidden_states.requires_grad = True`.

    That is a view of their input, which only that local variable holds, so it gets a copy.
    """
    from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslator
    from torch._dynamo.variables import TensorVariable, UserFunctionVariable

    def store_attribute(usual: Any, tx: Any, instruction: Any) -> Any:
        if instruction.argval == "requires_grad" and "conv_layers" in tx.f_code.co_names:
            flag, variable = (x.realize() for x in tx.stack[-2:])
            if (
                isinstance(variable, TensorVariable)
                and variable is tx.symbolic_locals.get("hidden_states")
                and vars(flag).get("value") is True
                and _may_add_zero(tx, variable)
            ):
                tx.popn(2)
                ours: Any = _copy_with_gradient
                copy = UserFunctionVariable(ours).call_function(tx, [variable], {})
                tx.symbolic_locals["hidden_states"] = copy
                return None
        return usual(tx, instruction)

    for translator in (InstructionTranslator, InliningInstructionTranslator):
        table: Any = translator.dispatch_table
        code = dis.opmap["STORE_ATTR"]
        table[code] = functools.partial(store_attribute, table[code])
