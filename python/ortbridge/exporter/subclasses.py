"""Weights that are tensor subclasses, as torchao's are. A file stores the plain tensors inside."""

from collections.abc import Iterator
from typing import Any

import torch


def _is_wrapper(tensor: object) -> bool:
    return hasattr(tensor, "__tensor_flatten__") and hasattr(tensor, "__tensor_unflatten__")


def parts_of(tensor: Any, name: str) -> dict[str, torch.Tensor]:
    """The tensor itself, or those that it holds, by their paths from `name`."""
    if not _is_wrapper(tensor):
        return {name: tensor}
    inner = (parts_of(getattr(tensor, k), f"{name}.{k}") for k in tensor.__tensor_flatten__()[0])
    return {path: part for parts in inner for path, part in parts.items()}


def assembled(like: Any, parts: Iterator[Any]) -> Any:
    """The reverse, which takes as many of `parts` as it needs."""
    if not _is_wrapper(like):
        return next(parts)
    names, rest = like.__tensor_flatten__()
    inner = {name: assembled(getattr(like, name), parts) for name in names}
    return type(like).__tensor_unflatten__(inner, rest, like.shape, like.stride())
