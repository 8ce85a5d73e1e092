"""Elementwise operators as standard ONNX, on the values where ONNX Runtime and PyTorch part."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from exported import run, session_for

import ortbridge

UNARY = """neg abs floor ceil round trunc sqrt rsqrt exp expm1 log log1p sin cos tan asin acos atan
sinh cosh tanh asinh acosh atanh erf erfc sigmoid relu sign"""
BINARY = "add sub mul div floor_divide fmod remainder maximum minimum eq ne lt le"
EDGES = [0, 1e-30, 1e-9, 1e-4, 0.3, 0.5, 0.9999, 1, 1.5, 2.5, 4.3, 8.47554, 17.844, 20, 88, 1e20]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def operators(names):
    return {name: getattr(torch, name) for name in names.split()}


def exported(tmp_path, functions, *args):
    path = tmp_path / "model.onnx"
    ortbridge.export(lambda *xs: [f(*xs) for f in functions.values()], args, path)
    session = session_for(path)
    return dict(zip(functions, run(session, *args), strict=True)), session


def disagreements(results, functions, *args, rtol=0.0, atol=0.0):
    found = {}
    for name, got in results.items():
        wanted = functions[name](*args)
        assert got.dtype == wanted.dtype, name
        close = got == wanted
        if got.is_floating_point():
            close = torch.isclose(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
        if not close.all():
            found[name] = [x[~close][:3].tolist() for x in (*args, got, wanted)]
    return found


def edges(dtype):
    x = torch.tensor([*EDGES, math.inf], dtype=dtype)
    return torch.cat([x, -x, torch.tensor([math.nan])])


def pairs(values):
    return tuple(x.contiguous() for x in torch.cartesian_prod(values, values).T)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 4e-6), (torch.float64, 3e-14)])
def test_functions_of_one_float_keep_their_relative_precision(tmp_path, dtype, rtol):
    functions = operators(UNARY) | {"relu6": F.relu6, "clamp": lambda x: x.clamp(min=-1)}
    drawn = torch.randn(300, dtype=dtype, generator=torch.Generator().manual_seed(0))
    x = torch.cat([edges(dtype), drawn * 2, drawn / 4])
    results, _ = exported(tmp_path, functions, x)
    if dtype == torch.float64:
        # Near its zeros ONNX Runtime's float64 sine is off by 1e-16, and these are made of it.
        waves = {name: results.pop(name) for name in ("sin", "cos", "tan")}
        assert disagreements(waves, functions, x, rtol=1e-12) == {}
    assert disagreements(results, functions, x, rtol=rtol, atol=torch.finfo(dtype).tiny) == {}
    assert not (results["tanh"].abs() > 1).any()
    assert not (results["sigmoid"] > 1).any()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
def test_activations_and_their_slopes(tmp_path, dtype, tolerance):
    functions = {"silu": F.silu}
    for form in ("none", "tanh"):
        functions[form] = lambda x, form=form: F.gelu(x, approximate=form)
        functions[f"{form} slope"] = lambda x, form=form: torch.ops.aten.gelu_backward(
            torch.ones_like(x), x, approximate=form
        )
    x = torch.cat([torch.linspace(-30, 30, 601, dtype=dtype), torch.tensor([math.nan])])
    results, _ = exported(tmp_path, functions, x)
    assert disagreements(results, functions, x, rtol=tolerance, atol=tolerance) == {}


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 4e-6), (torch.float64, 1e-14)])
def test_functions_of_two_floats(tmp_path, dtype, rtol):
    functions = operators(BINARY + " pow atan2 copysign")
    values = edges(dtype)
    args = pairs(values[values.abs() != 1e-30])
    results, _ = exported(tmp_path, functions, *args)
    assert disagreements(results, functions, *args, rtol=rtol, atol=torch.finfo(dtype).tiny) == {}


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8])
def test_integers_are_exact_and_never_trap(tmp_path, dtype):
    limits = torch.iinfo(dtype)
    large = [limits.min, limits.max, 2**31, 2**53 + 1, -(2**31) - 5]
    x, y = pairs(torch.tensor([0, 1, -1, 2, -2, 3, -7, 10, 31, 63, 64, *large]).to(dtype))
    y = y.where(y != 0, 5)
    # This is the one quotient that eager PyTorch itself traps on.
    overflows = (x == limits.min) & (y == -1)
    bitwise = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
    functions = operators(f"{BINARY} pow {bitwise}") | {
        "trunc": lambda x, y: x.div(y, rounding_mode="trunc"),
        "constants": lambda x, y: x // 3 + x % 5 + x.fmod(7) + x**3 + x.clamp(1, 9),
        "unary": lambda x, y: x.abs() + ~y - x.neg().sign() + x.relu(),
        "where": lambda x, y: torch.where(x < y, x, y),
    }
    safe = x.where(~overflows, 0)
    results, session = exported(tmp_path, functions, safe, y)
    assert disagreements(results, functions, safe, y, rtol=1e-6) == {}
    assert len(run(session, x, y)) == len(functions)
    with pytest.raises(Exception, match="out of data bounds"):
        run(session, x, torch.zeros_like(y))


def test_bool_and_casts(tmp_path):
    functions = operators("add mul maximum minimum eq ne lt le logical_xor")
    functions["where"] = lambda x, y: torch.where(x, y, ~y)
    dtypes = [torch.bool, torch.bfloat16, torch.float16, torch.float64, *INTEGERS]
    for first, second in itertools.permutations(dtypes, 2):
        functions[f"{first} to {second}"] = lambda x, y, first=first, second=second: (
            (x * 200.7 - y * 3.6).to(first).to(second).double()
        )
    args = pairs(torch.tensor([False, True]))
    results, _ = exported(tmp_path, functions, *args)
    assert disagreements(results, functions, *args) == {}
