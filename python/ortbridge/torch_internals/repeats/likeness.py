"""Whether two modules differ only in their tensors' values, and in numbers of their own."""

import collections
import types
from typing import Any

import torch

_SCALARS = (bool, int, float, str, bytes, type(None))


def layout_of(x: torch.Tensor) -> tuple[Any, ...]:
    """All that tracing sees of a tensor. Symbolic sizes are compared as expressions."""
    numbers = (*x.shape, *x.stride(), x.storage_offset())
    sizes = tuple(n.node.expr if isinstance(n, torch.SymInt) else n for n in numbers)
    return type(x), x.dtype, x.device, x.requires_grad, x.is_inference(), sizes


def is_plain_tensor(x: object) -> bool:
    from torch._subclasses import FakeTensor

    kinds = (torch.Tensor, torch.nn.Parameter, FakeTensor)
    return (
        isinstance(x, kinds) and type(x) in kinds and x.layout == torch.strided and not x.is_nested
    )


class Likeness:
    """Pairs each object that the first module holds with its like in the second."""

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Any, Any]] = {}

    @classmethod
    def of(cls, first: torch.nn.Module, second: torch.nn.Module) -> "Likeness | None":
        made = cls()
        if not made._pair(first, second):
            return None
        is_one_to_one = len({id(like) for _, like in made._pairs.values()}) == len(made._pairs)
        return made if is_one_to_one else None

    def unshared(self) -> list[Any]:
        """The objects that one of the two holds, and the other has only a like of."""
        return [x for pair in self._pairs.values() if pair[0] is not pair[1] for x in pair]

    def matches(self, first: Any, second: Any) -> bool:
        """Of two values that the same path leads to, one from each module."""
        if type(first) is not type(second):
            return False
        if type(first) in _SCALARS:
            return repr(first) == repr(second)
        if isinstance(first, types.MethodType):
            return first.__func__ is second.__func__ and self.matches(
                first.__self__, second.__self__
            )
        if isinstance(first, types.MappingProxyType):
            return bool(first == second)
        if type(first) is tuple:
            return len(first) == len(second) and all(map(self.matches, first, second))
        return self._pairs.get(id(first), (first, first))[1] is second

    def _pair(self, first: Any, second: Any) -> bool:
        kind = type(first)
        if kind is not type(second):
            return False
        if kind in _SCALARS:
            return self.matches(first, second)
        if kind is tuple:
            return len(first) == len(second) and all(map(self._pair, first, second))
        if kind is types.MethodType:
            return first.__func__ is second.__func__ and self._pair(first.__self__, second.__self__)
        if id(first) in self._pairs:
            return self._pairs[id(first)][1] is second
        self._pairs[id(first)] = first, second
        if first is second:
            return True
        if isinstance(first, torch.nn.Module):
            return self._pair_attributes(vars(first), vars(second))
        if kind in (dict, collections.OrderedDict):
            return self._pair(tuple(first.items()), tuple(second.items()))
        if kind is list:
            return self._pair(tuple(first), tuple(second))
        if kind in (set, frozenset, torch.Size, torch.device):
            return bool(first == second)
        is_plain = is_plain_tensor(first) and is_plain_tensor(second)
        return is_plain and layout_of(first) == layout_of(second)

    def _pair_attributes(self, first: dict[str, Any], second: dict[str, Any]) -> bool:
        """A number, such as the layer's index, may differ. That matters only if it is read."""
        self._pairs[id(first)] = first, second
        return first.keys() == second.keys() and all(
            (type(value) in _SCALARS and type(value) is type(second[name]))
            or self._pair(value, second[name])
            for name, value in first.items()
        )
