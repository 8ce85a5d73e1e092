"""Lets Dynamo trace `nn.LSTM`, `nn.GRU` and `nn.RNN`, in the frames that it converts for us.

Its own switch, `allow_rnn`, would hold for every backend and every such module. And
`torch.compile` gives a backend no say before a frame is traced.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from ortbridge.torch_internals import is_our_backend
from ortbridge.torch_internals.releases import rely_on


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
        if not (is_recurrent and is_our_backend(builder.tx.output.compiler_fn) and wanted(value)):
            return original(builder, value)
        entered = contextlib.ExitStack()
        entered.enter_context(scope())
        builder.tx.output.add_cleanup_hook(entered.close)
        with config.patch(allow_rnn=True):
            return original(builder, value)

    VariableBuilder.wrap_module = wrap_module  # type: ignore[method-assign, assignment]


def _is_on_host(variable: Any) -> bool:
    """Of a tensor, or of a packed sequence."""
    if variable.python_type() is PackedSequence:
        variable = variable.items[0]
    return getattr(variable.realize(), "device", None) == torch.device("cpu")


def override(functions: Mapping[Any, Any], methods: Mapping[Any, Any]) -> None:
    """Has Dynamo trace each value in the place of its key.

    `functions` are ones that it would skip, and are replaced for data on the CPU. `methods` are
    replaced for a packed input. `torch.compiler.substitute_in_graph` would hold for all backends.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables import SkipFunctionVariable, UserFunctionVariable

    rely_on(InstructionTranslatorBase, "inline_user_function_return")
    skip = SkipFunctionVariable.call_function
    inline = InstructionTranslatorBase.inline_user_function_return

    @functools.wraps(skip)
    def call_skipped(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        ours = next((new for old, new in functions.items() if old is variable.value), None)
        if ours and is_our_backend(tx.output.compiler_fn):
            first = args[0] if args else kwargs.get("input", kwargs.get("sequence"))
            if first is not None and _is_on_host(first):
                return UserFunctionVariable(ours).call_function(tx, args, kwargs)
        return skip(variable, tx, args, kwargs)

    @functools.wraps(inline)
    def call_inlined(
        tx: Any, function: Any, args: Any, kwargs: Any, *more: Any, **named: Any
    ) -> Any:
        called = vars(function).get("fn")
        ours = methods.get(called) if isinstance(called, FunctionType) else None
        if ours and is_our_backend(tx.output.compiler_fn):
            given = args[1] if len(args) > 1 else kwargs.get("input")
            if given is not None and given.python_type() is PackedSequence and _is_on_host(given):
                function = UserFunctionVariable(ours)
        return inline(tx, function, args, kwargs, *more, **named)

    SkipFunctionVariable.call_function = call_skipped  # type: ignore[method-assign, assignment]
    InstructionTranslatorBase.inline_user_function_return = call_inlined  # type: ignore[method-assign, assignment]


def run_packed(module: Any, data: torch.Tensor, batch_sizes: torch.Tensor, start: Any) -> Any:
    """The operator that the module calls, with its weights and settings."""
    module._update_flat_weights()
    layers = {"LSTM": torch.lstm, "GRU": torch.gru, "RNN_TANH": torch.rnn_tanh}
    layer: Any = layers.get(module.mode, torch.rnn_relu)
    settings = module.bias, module.num_layers, module.dropout, module.training, module.bidirectional
    return layer(data, batch_sizes, start, module._flat_weights, *settings)


@contextlib.contextmanager
def without_warning_of_flat_weights() -> Iterator[None]:
    """torch.export takes a recurrent module's list of its own weights for state that it changes."""
    with warnings.catch_warnings():
        only_those = r"The tensor attributes? ([^ ]*\._flat_weights\[\d+\],? )+(was|were) assigned"
        warnings.filterwarnings("ignore", only_those)
        yield
