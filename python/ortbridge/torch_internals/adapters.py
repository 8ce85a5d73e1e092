"""Has Dynamo trace two steps of fine-tuning with adapters, at which it would break the graph."""

import functools
from typing import Any

import torch

from ortbridge.torch_internals import is_our_backend

with torch.inference_mode(False):
    _ZERO = torch.tensor(-0.0, dtype=torch.float32, device="cpu", requires_grad=True)


def _with_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.add_(_ZERO)


def install() -> None:
    _trace_input_hook()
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

    original = TensorVariable.method_requires_grad_

    @functools.wraps(original)
    def requires_grad_(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            tx.f_code.co_name == "make_inputs_require_grads"
            and tx.f_globals.get("__name__", "").startswith(("transformers.", "peft."))
            and is_our_backend(tx.output.compiler_fn)
            and variable.source is None
            and not variable.requires_grad
            and variable.device.type == "cpu"
        ):
            ours: Any = _with_gradient
            return UserFunctionVariable(ours).call_function(tx, [variable], {})
        return original(variable, tx, *args, **kwargs)

    TensorVariable.method_requires_grad_ = requires_grad_  # type: ignore[method-assign, assignment]
