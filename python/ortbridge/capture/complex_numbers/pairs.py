"""Arithmetic on a complex tensor as its two real parts."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Pair:
    re: Tensor
    # None for a tensor that is known to be real, which spares half the work of a product.
    known_im: Tensor | None = None

    @staticmethod
    def of(x: Any, like: Tensor) -> "Pair":
        """A pair, a real tensor or a number, with parts as wide as those of `like`."""
        dtype = like.dtype.to_real()
        if isinstance(x, Pair | Tensor):
            return (x if isinstance(x, Pair) else Pair(x)).map(lambda part: part.to(dtype))
        parts = (x.real, x.imag) if isinstance(x, complex) else (x,)
        return Pair(*(torch.scalar_tensor(n, dtype=dtype, device=like.device) for n in parts))

    @property
    def im(self) -> Tensor:
        return torch.zeros_like(self.re) if self.known_im is None else self.known_im

    def map(self, linear: Callable[[Tensor], Tensor]) -> "Pair":
        return Pair(linear(self.re), None if self.known_im is None else linear(self.known_im))

    def times(self, other: "Pair", product: Callable[[Tensor, Tensor], Tensor]) -> "Pair":
        if other.known_im is None:
            return self.map(lambda part: product(part, other.re))
        if self.known_im is None:
            return other.map(lambda part: product(self.re, part))
        return Pair(
            product(self.re, other.re) - product(self.im, other.im),
            product(self.re, other.im) + product(self.im, other.re),
        )

    def _paired(self, other: Any) -> "Pair":
        return other if isinstance(other, Pair) else Pair.of(other, self.re)

    def __neg__(self) -> "Pair":
        return self.map(torch.neg)

    def __add__(self, other: Any) -> "Pair":
        other = self._paired(other)
        re = self.re + other.re
        if self.known_im is None or other.known_im is None:
            im = other.known_im if self.known_im is None else self.known_im
            return Pair(re, None if im is None else im.expand(re.shape))
        return Pair(re, self.im + other.im)

    def __sub__(self, other: Any) -> "Pair":
        return self + -self._paired(other)

    def __mul__(self, other: Any) -> "Pair":
        return self.times(self._paired(other), torch.mul)

    def __truediv__(self, other: Any) -> "Pair":
        other = self._paired(other)
        if other.known_im is None:
            return self.map(lambda part: part / other.re)
        # Scaled, so that the squares neither overflow nor vanish.
        largest = torch.maximum(other.re.abs(), other.im.abs())
        is_zero = largest == 0
        re, im = torch.where(is_zero, 1, other.re / largest), other.im / largest
        unit = Pair(re, torch.where(is_zero, 0, -im))
        return (self * unit).map(
            lambda part: part / (unit.re * unit.re + unit.im * unit.im) / largest
        )

    def conj(self) -> "Pair":
        return Pair(self.re, -self.im)

    def turned(self) -> "Pair":
        """Times i."""
        return Pair(-self.im, self.re)

    def turned_back(self) -> "Pair":
        return Pair(self.im, -self.re)

    def abs(self) -> Tensor:
        return torch.hypot(self.re, self.im)

    def angle(self) -> Tensor:
        return torch.atan2(self.im, self.re)

    def is_nonzero(self) -> Tensor:
        return (self.re != 0) | (self.im != 0)


def where(condition: Tensor, yes: Pair, no: Pair) -> Pair:
    return Pair(torch.where(condition, yes.re, no.re), torch.where(condition, yes.im, no.im))


def polar(length: Tensor, angle: Tensor) -> Pair:
    return Pair(length * angle.cos(), length * angle.sin())


def _scaled(factor: Tensor, x: Tensor) -> Tensor:
    """A zero stays one, even where the factor has overflowed."""
    return torch.where(x == 0, x, factor * x)


def exp(z: Pair) -> Pair:
    length = z.re.exp()
    return Pair(length * z.im.cos(), _scaled(length, z.im.sin()))


def expm1(z: Pair) -> Pair:
    half = (z.im / 2).sin()
    return Pair(z.re.expm1() * z.im.cos() - 2 * half * half, exp(z).im)


def log(z: Pair) -> Pair:
    return Pair(z.abs().log(), z.angle())


def log1p(z: Pair) -> Pair:
    plain = log(z + 1)
    small = (z.re * (z.re + 2) + z.im * z.im).log1p() / 2
    return Pair(torch.where(z.abs() < 0.5, small, plain.re), plain.im)


def sqrt(z: Pair) -> Pair:
    larger = (z.abs() / 2 + z.re.abs() / 2).sqrt()
    smaller = torch.where(larger == 0, 0, z.im.abs() / (2 * larger))
    re, im = torch.where(z.re >= 0, larger, smaller), torch.where(z.re >= 0, smaller, larger)
    return Pair(re, im.copysign(z.im))


def sinh(z: Pair) -> Pair:
    return Pair(z.re.sinh() * z.im.cos(), _scaled(z.re.cosh(), z.im.sin()))


def cosh(z: Pair) -> Pair:
    return Pair(z.re.cosh() * z.im.cos(), _scaled(z.re.sinh(), z.im.sin()))


def tanh(z: Pair) -> Pair:
    # Further out the real part is 1 in any dtype, and the squares would overflow.
    x = z.re.clamp(-40, 40)
    rise, cosine = x.sinh(), z.im.cos()
    divisor = rise * rise + cosine * cosine
    return Pair(rise * x.cosh() / divisor, z.im.sin() * cosine / divisor)


# These three follow Kahan, "Branch cuts for complex elementary functions" (1987).
def asin(z: Pair) -> Pair:
    a, b = sqrt(-z + 1), sqrt(z + 1)
    return Pair(torch.atan2(z.re, (a * b).re), (a.conj() * b).im.asinh())


def acos(z: Pair) -> Pair:
    a, b = sqrt(-z + 1), sqrt(z + 1)
    return Pair(2 * torch.atan2(a.re, b.re), (b.conj() * a).im.asinh())


def acosh(z: Pair) -> Pair:
    a, b = sqrt(z - 1), sqrt(z + 1)
    return Pair((a.conj() * b).re.asinh(), 2 * torch.atan2(a.im, b.re))


def atanh(z: Pair) -> Pair:
    return (log1p(z) - log1p(-z)) * 0.5


def reciprocal(z: Pair) -> Pair:
    return Pair.of(1, z.re) / z


def power(base: Pair, exponent: Pair) -> Pair:
    # The angle may be many turns, and each costs digits.
    general = exp(exponent.map(Tensor.double) * log(base.map(Tensor.double)))
    general = Pair.of(general, base.re)
    at_zero = Pair((~exponent.is_nonzero()).to(base.re.dtype))
    return where(base.is_nonzero() | (exponent.re < 0), general, at_zero)


FUNCTIONS: dict[str, Callable[[Pair], Any]] = {
    **{f.__name__: f for f in (exp, expm1, log, log1p, sqrt, sinh, cosh, tanh, reciprocal)},
    **{f.__name__: f for f in (asin, acos, acosh, atanh)},
    "abs": Pair.abs,
    "angle": Pair.angle,
    "_conj": Pair.conj,
    "_conj_copy": Pair.conj,
    "_conj_physical": Pair.conj,
    "conj_physical": Pair.conj,
    "neg": Pair.__neg__,
    "_neg_view": Pair.__neg__,
    "exp2": lambda z: exp(z * math.log(2)),
    "log2": lambda z: log(z) / math.log(2),
    "log10": lambda z: log(z) / math.log(10),
    "rsqrt": lambda z: reciprocal(sqrt(z)),
    "sigmoid": lambda z: tanh(z * 0.5) * 0.5 + 0.5,
    "sin": lambda z: sinh(z.turned()).turned_back(),
    "cos": lambda z: cosh(z.turned()),
    "tan": lambda z: tanh(z.turned()).turned_back(),
    "asinh": lambda z: asin(z.turned()).turned_back(),
    "atan": lambda z: atanh(z.turned()).turned_back(),
    "sgn": lambda z: z / torch.where(z.is_nonzero(), z.abs(), 1),
    "isnan": lambda z: z.re.isnan() | z.im.isnan(),
    "isinf": lambda z: z.re.isinf() | z.im.isinf(),
}
