"""What a model returns, as named tensors: their errors, and a backward pass through all of them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch


def named_tensors(value: Any, name: str = "output") -> dict[str, torch.Tensor]:
    """The tensors inside tuples, lists, mappings and dataclasses, by their paths."""
    parts: Iterable[tuple[str, Any]]
    if isinstance(value, torch.Tensor):
        return {name: value}
    if isinstance(value, Mapping):
        parts = [(f"{name}[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, tuple | list):
        parts = [(f"{name}[{i}]", item) for i, item in enumerate(value)]
    elif dataclasses.is_dataclass(value):
        parts = [(f"{name}.{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)]
    else:
        return {}
    return {key: t for path, item in parts for key, t in named_tensors(item, path).items()}


def absolute_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Zero where both are the same NaN or infinity, and infinite where only one is."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return (actual - expected).abs().masked_fill_(same, 0).nan_to_num_(torch.inf, torch.inf)


def differentiable(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in named_tensors(value).values() if tensor.requires_grad]


def cotangents(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Gradients to send back: the same at each call, and exact in every floating dtype.

    Ones would not do: the sum of a softmax or of a norm is constant, so its gradient is zero.
    """
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randint(-8, 8, tensor.shape, generator=generator) * 0.125 + 0.0625).to(tensor)
        for tensor in tensors
    ]
