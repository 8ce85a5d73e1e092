"""Lets Dynamo trace `nn.LSTM`, `nn.GRU` and `nn.RNN`, in the frames that it converts for us.

Its own switch, `allow_rnn`, would hold for every backend and every such module. And
`torch.compile` gives a backend no say before a frame is traced.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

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
