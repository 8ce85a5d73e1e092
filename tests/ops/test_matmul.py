import importlib
import math

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from exported import check_export
from marks import slow
from torch import nn

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def products(a, b, c):
    return (
        a[0] @ b[0],
        b[0].T @ a[0].T,
        a @ b,
        a @ b[0],
        a[0] @ b[0, :, 0],
        a[0, 0] @ b[0],
        a[0, 0] @ a[1, 0],
        a[:, None] @ b[None],
        torch.addmm(c, a[0], b[0]),
        torch.addmm(c[:, :1], a[0], b[0], beta=2, alpha=3),
        torch.addmv(c[:, 0], a[0], b[0, :, 0], alpha=2),
        torch.addmv(c[0, 0], a[0], b[0, :, 0]),
        torch.baddbmm(c[0], a, b, beta=3),
        torch.addmm(c, a[0, :, :0], b[0, :0], beta=2),
        a[:, :0] @ b,
        a[..., :0] @ b[:, :0],
    )


def operands(dtype, rows=3, depth=5, columns=4):
    shapes = (2, rows, depth), (2, depth, columns), (rows, columns)
    return [torch.randint(0, 9, shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, slow(torch.float16)]
)
def test_products_and_gradients(dtype):
    loose = {"rtol": 0.03, "atol": 0.5} if dtype.itemsize == 2 else CLOSE
    check(products, *operands(dtype), grad=True, **({} if dtype == torch.float64 else loose))


@pytest.mark.parametrize("dtype", [torch.int64, slow(torch.int32), torch.int8, slow(torch.uint8)])
def test_integer_products_wrap(dtype):
    factor = torch.iinfo(dtype).max // 9
    check(products, *(x * factor for x in operands(dtype)))


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float64)])
def test_any_sizes_from_one_graph(dtype):
    more = [operands(dtype, 70, 130, 33)]
    assert len(check(products, *operands(dtype), dynamic=True, then=more).graphs) == 1


@pytest.mark.filterwarnings("ignore:ortbridge")
@pytest.mark.parametrize("product", [torch.mv, torch.dot, torch.vdot])
def test_a_product_of_bools_raises_eagers_error(product):
    x = torch.ones(3, dtype=torch.bool)
    ours = torch.compile(lambda a, b: product(a, b), backend="ortbridge")
    with pytest.raises(NotImplementedError, match="not implemented for 'Bool'"):
        ours(x[None] if product is torch.mv else x, x)


def test_a_factor_of_zero_drops_nan():
    def added(x, nan):
        return torch.addmm(nan, x, x, beta=0), torch.baddbmm(nan, x[None], x[None], beta=0)

    check(added, torch.randn(3, 3), torch.full((3, 3), math.nan))


def test_float64_keeps_its_factors():
    x = torch.randn(3, 3, dtype=torch.float64)
    check(lambda x: torch.addmm(x, x, x, alpha=0.1, beta=0.3), x, rtol=1e-14, atol=1e-14)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(25, 40), nn.Linear(25, 40), nn.Linear(40, 25)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_elementwise_steps_run_inside_the_products(freeze):
    more = [(torch.randn(3, 50, 25),)]
    record = check(Gated(), torch.randn(2, 4, 25), dynamic=True, then=more, freeze=freeze, **CLOSE)
    assert (record.nodes["Gemm"], record.nodes["Pointwise"]) == (3, 0)
    assert record.prologue_nodes["PackWeight"] == (3 if freeze else 0)


def test_a_product_that_is_saved_still_takes_its_epilogue():
    model = nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 8))
    record = check(model, torch.randn(2, 5, 8), grad=True, **CLOSE)
    assert record.nodes["Pointwise"] == record.backward_nodes["Pointwise"] == 0


def test_an_epilogue_that_would_be_wrong_is_left_out():
    def steps(x, w, state):
        y, z, old = x @ w, w @ x, state @ w
        state.copy_(x + 1)
        return y + y.T, z - z.sum(1, keepdim=True), (x @ x)[1:].tanh(), old * state

    check(steps, *(torch.randn(6, 6) for _ in range(3)), **CLOSE)


def test_a_constant_factor_joins_the_product():
    record = check(lambda x, w: (x / 4).T @ (0.3 * w), torch.randn(5, 3), torch.randn(5, 4))
    assert (record.nodes["Gemm"], record.nodes["Pointwise"]) == (1, 0)


@pytest.mark.parametrize("freeze", [False, True])
def test_bfloat16_weights(freeze):
    x = torch.randn(2, 4, 25, dtype=torch.bfloat16)
    check(Gated().bfloat16(), x, grad=not freeze, freeze=freeze, rtol=0.03, atol=0.06)


def test_exported():
    check_export(products, *operands(torch.float32), ops="standard")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_experts_of_transformers(dtype):
    importlib.import_module("transformers.integrations.moe")

    def experts(x, weights, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, weights.mT, ends)

    x, weights = torch.randn(30, 7, dtype=dtype), torch.randn(4, 19, 7, dtype=dtype)
    check(experts, x, weights, torch.tensor([2, 2, 21, 28], dtype=torch.int32), grad=True)


def test_grouped_products():
    def grouped(x, weights, ends):
        return (
            F.grouped_mm(x, weights, offs=ends),
            F.grouped_mm(weights.mT, x.T, offs=ends),
            F.grouped_mm(x.T, x, offs=ends),
            F.grouped_mm(weights, weights.mT),
        )

    x, weights = torch.randn(32, 8).bfloat16(), torch.randn(3, 8, 16).bfloat16()
    ends = torch.tensor([8, 16, 32], dtype=torch.int32)
    check(grouped, x, weights, ends, grad=True, rtol=0.03, atol=0.3)
