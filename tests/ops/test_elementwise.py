"""Elementwise operators on awkward values, in every dtype. One graph holds a whole table."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import check

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


UNARY = named(torch, "neg abs sign floor ceil round trunc signbit isnan isinf logical_not square")
FLOAT_UNARY = named(
    torch,
    "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh erf erfc sigmoid reciprocal deg2rad rad2deg angle nan_to_num isposinf",
) | {f"pow {p}": (lambda x, p=p: x**p) for p in (0.0, 0.5, -0.5, -1.0, -2.0, 3.0, 1.5)}
BINARY = named(
    torch, "add sub mul maximum minimum fmax fmin eq ne lt le gt ge logical_xor heaviside"
) | {
    "alpha": lambda x, y: torch.sub(x, y.clamp(0, 100), alpha=2),
    "clamp": lambda x, y: x.clamp(y, y.abs()),
    "numbers": lambda x, y: (3 - x, x * 0.1, x / 3, x + 0.3, x == 0.1, x < 2.5, y.clamp(1, 7)),
    "where": lambda x, y: (torch.where(x > y, x, 2.5), x.masked_fill(y > 1, 3)),
}
DIVISIONS = named(torch, "div floor_divide remainder fmod") | {
    "trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc")
}
FLOAT_BINARY = named(torch, "pow atan2 copysign hypot logaddexp logaddexp2 xlogy")
BITWISE = named(torch, "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift")
ACTIVATIONS = named(
    F,
    "relu relu6 gelu silu mish elu selu celu leaky_relu hardtanh hardsigmoid hardswish softplus "
    "logsigmoid hardshrink softshrink softsign tanhshrink sigmoid tanh glu",
) | {
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus beta": lambda x: F.softplus(x, 2, 5),
    "threshold": lambda x: F.threshold(x, 0.5, -2),
    "prelu": lambda x: F.prelu(x[None], x),
    "logit": lambda x: x.logit(0.1),
    "sinc": torch.sinc,
    "lerp": lambda x: (x.lerp(x * x, 0.75), x.lerp(x * x, x)),
    "addcmul": lambda x: (x.addcmul(x, x, value=2), x.addcdiv(x, x.abs() + 1, value=3)),
}


def awkward(dtype):
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        values = [0, 1, -1, 2, -2, 3, 7, -7, 10, 64, 2**31 + 5, 2**53 + 1, info.max, info.min + 1]
        return torch.tensor(values).to(dtype)
    values = [0.0, 1e-6, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, 20, 100, 6e4, math.inf]
    return torch.tensor([*values, *(-value for value in values), math.nan], dtype=dtype)


def agree(table, *args):
    def function(*args):
        return {name: operator(*args) for name, operator in table.items()}

    torch.compiler.reset()
    run = torch.compile(function, backend="ortbridge", fullgraph=True, options={"strict": True})
    torch.testing.assert_close(run(*args), function(*args), equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats(dtype):
    x = awkward(dtype)
    agree(UNARY | FLOAT_UNARY | named(torch, "frac"), x)
    agree(BINARY | DIVISIONS | FLOAT_BINARY, x[:, None], x)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype):
    x = awkward(dtype)
    unary = UNARY | named(torch, "bitwise_not sqrt relu")
    table = {name: (lambda x, y, f=f: f(x)) for name, f in unary.items()}
    agree(table | BINARY | DIVISIONS | BITWISE | {"pow": torch.pow}, x[:, None], x[x != 0])


def test_bool():
    table = named(torch, "add mul div maximum minimum eq lt ge logical_or bitwise_xor")
    agree(table, torch.tensor([[True], [False]]), torch.tensor([True, False]))


def test_casts():
    def casts(*tensors):
        return [x.to(dtype) for x in tensors for dtype in (*FLOATS, *INTEGERS, torch.bool)]

    floats = [torch.tensor([0, 0.7, 1, 2.5, 100.9], dtype=dtype) for dtype in FLOATS]
    check(casts, *floats, *map(awkward, INTEGERS), torch.tensor([True, False]), rtol=0, atol=0)


def test_promotion():
    def function(*tensors):
        return [(x + y, x < y, x == y[1], x * y[1]) for x in tensors for y in tensors]

    dtypes = (torch.float64, torch.float16, torch.int64, torch.uint8, torch.bool)
    check(function, *(torch.tensor([0, 0.1, 200.5]).to(dtype) for dtype in dtypes))


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)], ids=str
)
def test_activations_and_their_gradients(dtype):
    def function(*copies):
        return [operator(x) for operator, x in zip(ACTIVATIONS.values(), copies, strict=True)]

    x = torch.tensor([0, 1e-3, 0.25, 0.5, 1, 2, 3, 6, 9, 25], dtype=dtype)
    check(function, *(torch.cat([x, -x]) for _ in ACTIVATIONS), grad=True)


def test_activations_pass_nan_on():
    agree(ACTIVATIONS, torch.full((20,), math.nan))


def test_logarithms_of_powers_are_whole():
    x = torch.tensor([2.0**n for n in range(-120, 120)] + [10.0**n for n in range(11)])
    check(lambda x: (x.log2().floor(), x.log2().ceil(), x.log10().floor()), x, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod", "trunc"])
def test_integer_division_by_zero_raises(name):
    torch.compiler.reset()
    run = torch.compile(
        lambda x, y: DIVISIONS[name](x, y), backend="ortbridge", options={"strict": True}
    )
    x = torch.tensor([-7, 7])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(x, torch.tensor([2, 0]))
    assert torch.equal(run(x, x + 9), DIVISIONS[name](x, x + 9))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_neighbours_of_every_16_bit_float(dtype):
    x = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    towards = torch.tensor([[-torch.inf], [0.0], [torch.inf]], dtype=dtype)
    check(torch.nextafter, x, towards, rtol=0, atol=0)


def test_the_diagonal_of_a_cast():
    check(lambda x: x.double() / x.double().diagonal()[:, None], torch.rand(3, 3) + 1)
