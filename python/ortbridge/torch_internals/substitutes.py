"""Has Dynamo trace functions of ours in the place of some that it would put into its graph."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from ortbridge.torch_internals import is_our_backend


def install(functions: Mapping[Any, Any]) -> None:
    """For our backend alone, and for a first argument that is float32 on the CPU."""
    from torch._dynamo.variables import TorchInGraphFunctionVariable, UserFunctionVariable

    original = TorchInGraphFunctionVariable.call_function

    @functools.wraps(original)
    def call_function(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        ours = next((new for old, new in functions.items() if old is variable.value), None)
        if ours and is_our_backend(tx.output.compiler_fn):
            first = args[0] if args else kwargs.get(ours.__code__.co_varnames[0])
            kind = [first and getattr(first.realize(), name, None) for name in ("dtype", "device")]
            if kind == [torch.float32, torch.device("cpu")]:
                return UserFunctionVariable(ours).call_function(tx, args, kwargs)
        return original(variable, tx, args, kwargs)

    TorchInGraphFunctionVariable.call_function = call_function  # type: ignore[method-assign, assignment]
