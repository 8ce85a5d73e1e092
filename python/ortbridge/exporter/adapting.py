"""Changes to a model, for the time of its capture, without which torch.export would refuse it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ortbridge.torch_internals import pytree

_PLAIN = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, str, type(None))
_SWITCHES = ("observer_enabled", "fake_quant_enabled")


@contextlib.contextmanager
def adapted(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(model.register_forward_hook(_with_objects_opened))
        for name, part in model.named_modules():
            if _is_fake_quantizer(part) and "forward" not in vars(part):
                part.forward = _as_switched(name, part)
                undo.callback(vars(part).pop, "forward")
        yield


def _with_objects_opened(module: nn.Module, arguments: Any, result: Any) -> Any:
    is_plain = all(isinstance(leaf, _PLAIN) for leaf in pytree.tree_leaves(result))
    return None if is_plain else _opened(result, ())


def _opened(value: Any, parents: tuple[Any, ...]) -> Any:
    """`value`, with a dict of its attributes in the place of each object."""

    def open_object(leaf: Any) -> Any:
        if isinstance(leaf, _PLAIN):
            return leaf
        if isinstance(leaf, nn.Module) or callable(leaf) or any(leaf is p for p in parents):
            return None
        return _opened(_fields_of(leaf), (*parents, leaf))

    return pytree.tree_map(open_object, value)


def _fields_of(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return list(value)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        names = [*getattr(value, "__slots__", ()), *getattr(value, "__dict__", ())]
    return {name: getattr(value, name, None) for name in names if not name.startswith("__")}


def _is_fake_quantizer(part: nn.Module) -> bool:
    """torch.ao and torchao each have such a class."""
    wanted = (*_SWITCHES, "scale", "zero_point", "ch_axis", "is_per_channel")
    return all(hasattr(part, name) for name in (*wanted, "activation_post_process"))


def _as_switched(name: str, part: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Its own `forward` branches on two buffers, which tracing cannot read."""
    observes, rounds = (bool(getattr(part, switch)) for switch in _SWITCHES)
    if observes:
        raise ValueError(
            f"ortbridge: {name or 'the model'} changes its scale when it runs, and an ONNX file "
            "keeps no state. Call model.apply(torch.ao.quantization.disable_observer) first."
        )
    levels = part.activation_post_process.quant_min, part.activation_post_process.quant_max

    def forward(x: torch.Tensor) -> torch.Tensor:
        if not rounds:
            return x
        if part.is_per_channel:
            grid = part.scale, part.zero_point, part.ch_axis
            return torch.fake_quantize_per_channel_affine(x, *grid, *levels)
        return torch.fake_quantize_per_tensor_affine(x, part.scale, part.zero_point, *levels)

    return forward
