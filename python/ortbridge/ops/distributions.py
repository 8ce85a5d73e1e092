"""PyTorch's random operators, written in terms of seeded uniform numbers.

Each takes its operator's arguments, and declines those that eager PyTorch refuses, so that
PyTorch gets to raise its own error.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ortbridge import torch_internals
from ortbridge.ops.seeds import draw_seed
from ortbridge.torch_internals.user_operators import overloads_of

aten = torch.ops.aten
Function = Callable[..., Any]

DISTRIBUTIONS: dict[Any, Function] = {}

_RANDOM_BITS = 24
_MANTISSA_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}


class _Declined(Exception):
    pass


def _need(condition: object) -> None:
    if not condition:
        raise _Declined


def _twins(op: Any) -> list[Any]:
    """The overloads that also take a generator, which a call with `generator=None` reaches."""

    def parameters(overload: Any) -> list[str]:
        return [name for name, _ in torch_internals.parameters_of(overload) if name != "generator"]

    twins = [x for x in overloads_of(op.overloadpacket) if "generator" in str(x).lower()]
    return [x for x in twins if parameters(x) == parameters(op) and "Tensor" not in str(x)]


def _replaces(*ops: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        def decomposition(*args: Any, generator: Any = None, **kwargs: Any) -> Any:
            try:
                _need(generator is None)
                return function(*args, **kwargs)
            except _Declined:
                return NotImplemented

        DISTRIBUTIONS.update(dict.fromkeys(ops, decomposition))
        DISTRIBUTIONS.update({twin: decomposition for op in ops for twin in _twins(op)})
        return function

    return register


def _uniform24(like: Tensor) -> Tensor:
    _need(like.layout == torch.strided)
    return torch.ops.ortbridge.uniform(draw_seed(like.device), like.shape)


def _cut(numbers: Tensor, bits: int) -> Tensor:
    """Rounds down, where a cast could round up to 1."""
    return (numbers * 2.0**bits).floor() * 2.0**-bits


def _unit(like: Tensor) -> Tensor:
    """Uniform in [0, 1): float64 for a float64 tensor, or else float32."""
    if like.dtype != torch.float64:
        return _uniform24(like)
    first, second, third = (_uniform24(like).double() for _ in range(3))
    return first + second * 2.0**-24 + _cut(third, 5) * 2.0**-48


def _exponential(like: Tensor) -> Tensor:
    """Never 0, whose logarithm callers take."""
    return -torch.log1p(
        -_unit(like).clamp_min(2.0**-54 if like.dtype == torch.float64 else 2.0**-25)
    )


def _gaussian(like: Tensor) -> Tensor:
    """By Box and Muller's transform."""
    _need(like.dtype in _MANTISSA_BITS)
    return (2 * _exponential(like)).sqrt() * (2 * math.pi * _unit(like)).cos()


def _filled(like: Tensor, values: Tensor) -> Tensor:
    return aten.copy(like, values)


@_replaces(aten.uniform.default)
def _uniform(like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    _need(like.dtype in _MANTISSA_BITS and 0 <= high - low <= torch.finfo(like.dtype).max)
    bits = _MANTISSA_BITS[like.dtype]
    values = _cut(_uniform24(like), bits) if bits < _RANDOM_BITS else _unit(like)
    if (low, high) != (0, 1):
        values = (values * (high - low) + low).to(like.dtype)
        values = torch.where(values < high, values, low)
    return _filled(like, values)


@_replaces(aten.normal_functional.default)
def _normal(like: Tensor, mean: Tensor | float = 0.0, std: Tensor | float = 1.0) -> Tensor:
    if isinstance(std, Tensor):
        torch_internals.assert_all(~(std < 0), "normal expects all elements of std >= 0.0")
    else:
        _need(std >= 0)
    return _filled(like, _gaussian(like) * std + mean)


@_replaces(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def _normal_around(mean: Tensor | float, std: Tensor | float = 1.0) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    return _normal(tensors[0].new_empty(torch.broadcast_tensors(*tensors)[0].shape), mean, std)


@_replaces(aten.log_normal.default)
def _log_normal(like: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    _need(std > 0)
    return _filled(like, (_gaussian(like) * std + mean).exp())


@_replaces(aten.exponential.default)
def _scaled_exponential(like: Tensor, lambd: float = 1.0) -> Tensor:
    _need(like.dtype in _MANTISSA_BITS and lambd > 0)
    least = torch.finfo(like.dtype).tiny if like.dtype == torch.float16 else 0
    return _filled(like, (_exponential(like) / lambd).clamp_min(least))


@_replaces(aten.cauchy.default)
def _cauchy(like: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    _need(like.dtype in _MANTISSA_BITS and sigma > 0)
    return _filled(like, (math.pi * (_unit(like) - 0.5)).tan() * sigma + median)


@_replaces(aten.geometric.default)
def _geometric(like: Tensor, p: float) -> Tensor:
    _need(0 < p < 1 and like.dtype != torch.bool and not like.is_complex())
    return _filled(like, (_exponential(like) / -math.log1p(-p)).ceil())


@_replaces(aten.bernoulli.p, aten.bernoulli.Tensor)
def _bernoulli(like: Tensor, p: Tensor | float = 0.5) -> Tensor:
    if isinstance(p, Tensor):
        _need(p.is_floating_point())
        torch_internals.assert_all((p >= 0) & (p <= 1), "bernoulli expects p to be in [0, 1]")
    else:
        _need(0 <= p <= 1)
    return _filled(like, _unit(like) < p)


@_replaces(aten.bernoulli.default)
def _bernoulli_of(p: Tensor) -> Tensor:
    return _bernoulli(p.new_empty(p.shape), p)


def _largest_whole(dtype: torch.dtype) -> int:
    if dtype in _MANTISSA_BITS:
        return 2 ** _MANTISSA_BITS[dtype]
    _need(not dtype.is_complex and not dtype.is_floating_point)
    return 1 if dtype == torch.bool else torch.iinfo(dtype).max


@_replaces(getattr(aten.random, "from"))
def _integers(like: Tensor, low: int, high: int | None) -> Tensor:
    largest = _largest_whole(like.dtype)
    high = largest + 1 if high is None else high
    least = -largest - 1 if like.dtype.is_signed else 0
    _need(least <= low < high <= largest + 1 and high - low <= 2**63)
    # 63 bits leave no bias to speak of in a remainder.
    first, second, third = ((_uniform24(like) * 2.0**bits).long() for bits in (24, 24, 15))
    bits = first | second << 24 | third << 48
    return _filled(like, (bits if high - low == 2**63 else bits % (high - low)) + low)


_replaces(aten.random.default)(lambda like: _integers(like, 0, None))
_replaces(aten.random.to)(lambda like, high: _integers(like, 0, high))


def _new(size: Sequence[int], otherwise: torch.dtype | None = None, **settings: Any) -> Tensor:
    settings["dtype"] = settings.get("dtype") or otherwise
    return torch.empty(size, **settings)


@_replaces(aten.randint.low)
def _randint(low: int, high: int, size: Sequence[int], **settings: Any) -> Tensor:
    return _integers(_new(size, torch.int64, **settings), low, high)


@_replaces(aten.randint_like.low_dtype)
def _randint_like(like: Tensor, low: int, high: int, **settings: Any) -> Tensor:
    return _integers(torch.empty_like(like, **settings), low, high)


_replaces(aten.randint.default)(lambda *args, **more: _randint(0, *args, **more))
_replaces(aten.randint_like.default)(lambda x, high, **more: _randint_like(x, 0, high, **more))
_replaces(aten.rand.default)(lambda size, **more: _uniform(_new(size, **more)))
_replaces(aten.rand_like.default)(lambda x, **more: _uniform(torch.empty_like(x, **more)))
_replaces(aten.randn.default)(lambda size, **more: _normal(_new(size, **more)))
_replaces(aten.randn_like.default)(lambda x, **more: _normal(torch.empty_like(x, **more)))
_replaces(aten.normal.float_float)(
    lambda mean, std, size, **more: _normal(_new(size, **more), mean, std)
)


@_replaces(aten.randperm.default)
def _permutation(count: int, **settings: Any) -> Tensor:
    like = _new([count], torch.int64, **settings)
    _need(count - 1 <= _largest_whole(like.dtype))
    return _filled(like, _unit(like.double()).argsort())


@_replaces(aten.multinomial.default)
def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    _need(weights.dim() in (1, 2) and weights.dtype in _MANTISSA_BITS)
    _need(count > 0 and weights.shape[-1] >= (1 if replacement else count))
    torch_internals.assert_all(
        (weights >= 0) & (weights < math.inf),
        "probability tensor contains either `inf`, `nan` or element < 0",
    )
    torch_internals.assert_all(
        weights.amax(-1) > 0, "invalid multinomial distribution (sum of probabilities <= 0)"
    )
    if count == 1 or not replacement:
        # The winners of a race between exponential clocks.
        speeds = weights / _exponential(weights)
        return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices
    totals = weights.double().cumsum(-1)
    marks = _unit(totals.new_empty((*weights.shape[:-1], count))) * totals[..., -1:]
    return torch.searchsorted(totals.contiguous(), marks, right=True)


@_replaces(aten.native_dropout.default)
def _dropout_with_mask(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    _need(x.dtype in _MANTISSA_BITS and 0 <= p <= 1)
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    seed = draw_seed(x.device)
    kept = torch.ops.ortbridge.uniform(seed, x.shape) >= p
    mask = _filled(torch.empty_like(x, dtype=torch.bool), kept)
    return torch.ops.ortbridge.dropout(x, seed, float(p)), mask


@_replaces(aten.rrelu_with_noise_functional.default)
def _rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> tuple[Tensor, Tensor]:
    _need(lower <= upper)
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = torch.where(x <= 0, _uniform(x, lower, upper), 1)
    return x * slopes, _filled(noise, slopes)
