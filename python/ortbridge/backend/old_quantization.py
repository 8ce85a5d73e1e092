"""Dynamo cannot trace the layers that `torch.ao.quantization` makes. This says so, once."""

import os
import warnings

import torch

_ADVICE = (
    "The layers of torch.ao.quantization cannot be compiled, and run in PyTorch. Give ortbridge "
    'the model as it was before, with the options freeze=True and quantize="int8".'
)
_FOLDER = os.path.dirname(torch.ao.nn.quantized.__file__)

# Holds the advice once it has been given.
warned: set[str] = set()


def advice_for(model: torch.nn.Module) -> str:
    """For the caller to pass on, if the model has such layers."""
    homes = (type(part).__module__ for part in model.modules())
    return _ADVICE if any(home.startswith("torch.ao.nn.quantized.") for home in homes) else ""


def warn_if_it_ends(module: torch.fx.GraphModule) -> None:
    """Warns if Dynamo ended this graph at such a layer."""
    stack = getattr(getattr(module, "compile_subgraph_reason", None), "user_stack", ())
    if not warned and any(frame.filename.startswith(_FOLDER) for frame in stack):
        warned.add(_ADVICE)
        warnings.warn(f"ortbridge: {_ADVICE}", stacklevel=1)
