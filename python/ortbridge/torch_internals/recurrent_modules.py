"""Lets Dynamo trace `nn.LSTM`, `nn.GRU` and `nn.RNN`, in the frames that it converts for us.

Its own switch, `allow_rnn`, would hold for every backend and every such module. And
`torch.compile` gives a backend no say before a frame is traced.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from ortbridge.torch_internals.releases import rely_on


def _is_ours(backend: Any) -> bool:
    """Looks through the wrappers of `torch.compile`, of Dynamo and of its DDP optimizer."""
    while backend is not None:
        inner = (
            getattr(backend, "_torchdynamo_orig_backend", None)
            or getattr(backend, "compiler_fn", None)
            or getattr(getattr(backend, "__self__", None), "backend_compile_fn", None)
        )
        if inner is None:
            break
        backend = inner
    return str(getattr(backend, "__module__", "")).startswith("ortbridge.backend")


def admit(
    wanted: Callable[[Any], bool], scope: Callable[[], contextlib.AbstractContextManager[None]]
) -> None:
    """From the time that a wanted module is met, `scope` holds for the rest of the frame."""
    from torch._dynamo import config
    from torch._dynamo.variables.builder import VariableBuilder

    rely_on(config, "allow_rnn")
    rely_on(VariableBuilder, "wrap_module")
    original = VariableBuilder.wrap_module

    @functools.wraps(original)
    def wrap_module(builder: Any, value: Any) -> Any:
        is_recurrent = isinstance(value, torch.nn.LSTM | torch.nn.GRU | torch.nn.RNN)
        if not (is_recurrent and _is_ours(builder.tx.output.compiler_fn) and wanted(value)):
            return original(builder, value)
        entered = contextlib.ExitStack()
        entered.enter_context(scope())
        builder.tx.output.add_cleanup_hook(entered.close)
        with config.patch(allow_rnn=True):
            return original(builder, value)

    VariableBuilder.wrap_module = wrap_module  # type: ignore[method-assign, assignment]
