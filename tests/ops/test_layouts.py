"""Results have eager's strides, which `as_strided` turns into values."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check

ORDERS = {"dense": (0, 1, 2, 3), "channels_last": (0, 2, 3, 1), "reversed": (3, 2, 1, 0)}
CALLS = {
    "copysign": lambda x, y: (x.copysign(y), x.copysign(-1.0), x.copysign(y[0, 0, 0, 0])),
    "floor": lambda x, y: (x // y, x // 0.5, x.div(y[0, 0, 0, 0], rounding_mode="floor")),
    "logs": lambda x, y: (x.xlogy(y), torch.special.xlog1py(x, y), x[:, :1].logaddexp(y[0])),
    "logic": lambda x, y: (x[:, :1].logical_and(y[0]), x.logical_xor(y), x.heaviside(y)),
    "roll": lambda x, y: (x.roll(1, 2), x.roll((1, 2), (0, 3)), x.roll(3), x[0].roll(1, 0)),
    "index": lambda x, y: (y[x.long()], x[y.long()[0, 0].T], x[:, y.long()[0, 0], x.long()[0, 0]]),
    "shuffle": lambda x, y: F.channel_shuffle(x, 2),
    "unpool": lambda x, y: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "pad": lambda x, y: [
        F.pad(x.unflatten(3, (2, 3)), (1,) * 6, mode) for mode in ("reflect", "replicate")
    ],
    "as_strided": lambda x, y: x.roll(1, 2).as_strided((4, 6), (3, 1)) + 0,
}


def laid_out(order):
    x = torch.rand(2, 4, 5, 6) + 0.5
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", CALLS)
def test_strides(name, order):
    check(CALLS[name], laid_out(ORDERS[order]), laid_out(ORDERS["dense"]))


def test_with_gradients_and_free_sizes():
    def function(x):
        return x.roll(1, 2).copysign(x.mean()).as_strided((4, 6), (3, 1)) * 2

    check(function, laid_out(ORDERS["channels_last"]), grad=True, dynamic=True)


@pytest.mark.xfail(strict=True, reason="Tracing keeps the input's order, and eager does not.")
def test_batch_norm_of_a_transposed_input():
    check(lambda x: F.batch_norm(x, None, None, training=True), laid_out(ORDERS["reversed"]))
