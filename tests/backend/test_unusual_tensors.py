"""Tensors that are more, or less, than their memory, and integers past 64 bits."""

import pytest
import torch
from agreement import check
from conformance.compiling import compiled
from torch.autograd import forward_ad


def test_forward_mode_tangents_are_not_dropped_in_silence():
    double, x = compiled(lambda x: x * 2), torch.ones(2)
    double(x)
    with forward_ad.dual_level():
        torch.testing.assert_close(double(x), x * 2)
        with pytest.raises(NotImplementedError, match="forward-mode AD"):
            double(forward_ad.make_dual(x, x))


def test_a_gradient_of_zeros_with_no_memory():
    x = torch.ones(3, requires_grad=True)
    torch.sgn(compiled(lambda x: x.sin())(x)).sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_batched_gradients_are_refused_by_name():
    with pytest.raises(NotImplementedError, match="vectorize=True"):
        torch.autograd.functional.jacobian(
            compiled(lambda x: x.sin()), torch.ones(3), vectorize=True
        )


@pytest.mark.filterwarnings("ignore:ortbridge")
def test_a_jagged_tensor():
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=torch.jagged)
    torch.testing.assert_close(compiled(lambda x: x * 2, strict=False)(x).values(), x.values() * 2)


def test_a_hash_of_a_python_integer():
    def hashed(x, n):
        return x + (n * 25214903917 + 11) % 1000 + (n * 3) % 2**64 % 7

    x = torch.zeros(2)
    check(hashed, x, 3, then=[(x, 5), (x, 2**40)])


def test_a_product_of_python_integers_does_not_wrap():
    square = compiled(lambda x, n: (x + 1, n * n), dynamic=True)
    with pytest.raises(RuntimeError, match="overflows 64 bits"):
        square(torch.zeros(2), 2**40)
