"""Random numbers from a `generator=`, which Dynamo cannot put in a graph.

People pass one to get the same numbers again, so these are eager's very numbers: PyTorch draws
them just before the graph runs, and they are its inputs. All that depends on data is in the graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ortbridge.torch_internals import are_plain_tensors, assert_all
from ortbridge.torch_internals.early_calls import call_early
from ortbridge.torch_internals.substitutes import Substitute, are_on_host, are_sizes, size_in

_FILLS = "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"


@torch.compiler.disable
def draw(
    dtype: torch.dtype, generator: Any, fill: str, given: Any, named: Any, *size: int
) -> Tensor:
    if fill == "randperm":
        return torch.randperm(*size, generator=generator, dtype=dtype, device="cpu")
    numbers = torch.empty(size, dtype=dtype, device="cpu").view(-1)
    getattr(numbers, fill)(*given, **dict(named), generator=generator)
    return numbers


def _drawn(
    size: Sequence[int], dtype: torch.dtype, generator: Any, fill: str, /, *given: Any, **named: Any
) -> Tensor:
    numbers = call_early(draw, dtype, generator, fill, given, tuple(named.items()), *size)
    # A slice would ask for their count.
    return numbers[torch.arange(math.prod(size), device="cpu")].view(size)


def _is_on_host(generator: object, device: Any = None) -> bool:
    if not isinstance(generator, torch.Generator):
        return False
    return generator.device.type == torch.device(device or torch.get_default_device()).type == "cpu"


def _are_numbers(*values: object) -> bool:
    return all(x is None or isinstance(x, int | float) for x in values)


def _factory(fill: str) -> Substitute:
    def function(
        *size: Any, generator: Any, dtype: Any = None, device: Any = None, layout: Any = None
    ) -> Tensor:
        return _drawn(size_in(size), dtype or torch.get_default_dtype(), generator, fill)

    def accepts(size: Any, generator: Any, device: Any, layout: Any, **_: object) -> bool:
        is_dense = layout in (None, torch.strided)
        return _is_on_host(generator, device) and is_dense and size and are_sizes(size_in(size))

    return Substitute(function, accepts)


def _like(fill: str) -> Substitute:
    def function(input: Tensor, *, generator: Any, dtype: Any = None) -> Tensor:
        return _drawn(input.shape, dtype or input.dtype, generator, fill)

    return Substitute(function, _fills_like)


def _fills_like(input: Any, generator: Any, **_: object) -> bool:
    """Which element gets which number follows the order in memory."""
    is_plain = _is_on_host(generator, "cpu") and are_on_host(input) and are_plain_tensors(input)
    return is_plain and input.is_contiguous()


def _in_place(fill: str) -> Substitute:
    def function(input: Tensor, *given: Any, generator: Any, **named: Any) -> Tensor:
        return input.copy_(_drawn(input.shape, input.dtype, generator, fill, *given, **named))

    def accepts(input: Any, given: Any, generator: Any, named: Any) -> bool:
        return _fills_like(input, generator) and _are_numbers(*given, *named.values())

    return Substitute(function, accepts)


def _randint(
    *given: Any, generator: Any, size: Any = None, dtype: Any = None, device: Any = None
) -> Tensor:
    *bounds, size = given if size is None else (*given, size)
    return _drawn(size, dtype or torch.int64, generator, "random_", *(0, *bounds)[-2:])


def _has_bounds(given: Any, generator: Any, size: Any, dtype: Any, device: Any) -> bool:
    *bounds, size = given if size is None and given else (*given, size)
    are_bounds = len(bounds) in (1, 2) and all(isinstance(x, int) for x in bounds)
    return _is_on_host(generator, device) and are_bounds and are_sizes(size)


def _randperm(n: int, *, generator: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return _drawn((n,), dtype or torch.int64, generator, "randperm")


def _has_count(n: Any, generator: Any, dtype: Any, device: Any) -> bool:
    return _is_on_host(generator, device) and are_sizes((n,))


def _bernoulli(input: Tensor, *, generator: Any) -> Tensor:
    assert_all((input >= 0) & (input <= 1), "bernoulli(): a probability must be in [0, 1]")
    wide = torch.promote_types(input.dtype, torch.float32)
    outcomes = (_drawn(input.shape, wide, generator, "uniform_") < input).to(input.dtype)
    # As in eager, there is a gradient, and it is zero.
    return outcomes + input * 0 if input.requires_grad else outcomes


def _has_probabilities(input: Any, generator: Any) -> bool:
    return _fills_like(input, generator) and input.is_floating_point()


def _multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any
) -> Tensor:
    """Each class waits an exponential time, at its own rate, and the first ones win."""
    weights = input.detach()
    assert_all(
        (weights >= 0) & (weights < math.inf),
        "probability tensor contains either `inf`, `nan` or element < 0",
    )
    assert_all(weights.sum(-1) > 0, "invalid multinomial distribution (sum of probabilities <= 0)")
    speeds = weights / _drawn(input.shape, input.dtype, generator, "exponential_")
    return speeds.argmax(-1, keepdim=True) if num_samples == 1 else speeds.topk(num_samples).indices


def _is_a_race(input: Any, num_samples: Any, replacement: Any, generator: Any) -> bool:
    if not _has_probabilities(input, generator) or not isinstance(num_samples, int):
        return False
    return input.dim() in (1, 2) and (
        num_samples == 1 or (num_samples > 1 and replacement is False)
    )


def _normal(mean: Any, std: Any, size: Any = None, *, generator: Any) -> Tensor:
    if size is not None:
        return _drawn(size, torch.get_default_dtype(), generator, "normal_", mean, std)
    if not isinstance(std, Tensor):
        return mean + _drawn(mean.shape, mean.dtype, generator, "normal_", 0, std)
    assert_all(std >= 0, "normal expects all elements of std >= 0.0")
    result: Tensor = mean + std * _drawn(std.shape, std.dtype, generator, "normal_")
    return result


def _has_moments(mean: Any, std: Any, size: Any, generator: Any) -> bool:
    tensors = [x for x in (mean, std) if not isinstance(x, int | float)]
    if not tensors:
        return _is_on_host(generator) and are_sizes(size)
    # Eager's gradients are zeros, which these sums would not give.
    return size is None and all(
        _has_probabilities(x, generator)
        and (x.shape, x.dtype, x.requires_grad) == (tensors[0].shape, tensors[0].dtype, False)
        for x in tensors
    )


SUBSTITUTES: dict[Callable[..., Any], Substitute] = {
    torch.rand: _factory("uniform_"),
    torch.randn: _factory("normal_"),
    torch.rand_like: _like("uniform_"),
    torch.randn_like: _like("normal_"),
    torch.randint: Substitute(_randint, _has_bounds),
    torch.randperm: Substitute(_randperm, _has_count),
    torch.normal: Substitute(_normal, _has_moments),
    **dict.fromkeys(
        (torch.bernoulli, Tensor.bernoulli), Substitute(_bernoulli, _has_probabilities)
    ),
    **dict.fromkeys((torch.multinomial, Tensor.multinomial), Substitute(_multinomial, _is_a_race)),
    **{getattr(Tensor, fill): _in_place(fill) for fill in _FILLS.split()},
}
