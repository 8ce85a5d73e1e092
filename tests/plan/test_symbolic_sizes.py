import pytest
import torch
from agreement import check


def test_a_new_size_needs_no_new_session():
    def function(x, w):
        rows, length, _ = x.shape
        y = (x @ w).view(rows * length, -1)[: (rows * length + 1) // 2]
        return y * length, rows + length

    w = torch.randn(4, 5)
    more = [(torch.randn(rows, length, 4), w) for rows, length in [(7, 2), (9, 33), (2, 2)]]
    x = torch.randn(3, 6, 4)
    record = check(function, x, w, grad=True, dynamic=True, then=more, rtol=1e-5, atol=1e-4)
    assert [graph.kind for graph in record.graphs] == ["forward", "backward"]


def test_integer_arguments_follow_python():
    def function(x, n):
        return x * (n // 3) + n % 4 - max(n, -2) + abs(n), -n // 2

    x = torch.arange(4)
    check(function, x, 7, dynamic=True, then=[(x, n) for n in (-7, 12, -1000, 2**40)])


def test_float_arguments_and_float_arithmetic_on_sizes():
    def function(x, scale):
        return x[: int(x.shape[0] * 0.7)] * scale / x.shape[0] ** 0.5

    more = [(torch.randn(n), scale) for n, scale in [(10, 0.25), (23, -3.0)]]
    check(function, torch.randn(6), 1.5, grad=True, dynamic=True, then=more)


def test_strided_inputs_of_varying_size():
    more = [(torch.randn(9, 12)[1:, ::3].t(),), (torch.randn(4, 20)[1:, ::3].t(),)]
    check(lambda x: x.flatten() + 1, torch.randn(6, 8)[1:, ::3].t(), dynamic=True, then=more)


@pytest.fixture
def _data_dependent_sizes():
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        yield


@pytest.mark.usefixtures("_data_dependent_sizes")
def test_sizes_from_the_data():
    def function(x):
        picked = x[x[:, 0] > 0]
        return picked.t() * picked.shape[0], torch.cat([picked, x]).sum(0), picked.shape[0]

    check(function, torch.randn(9, 2), grad=True, then=[(-torch.ones(9, 2),), (torch.ones(9, 2),)])


@pytest.mark.usefixtures("_data_dependent_sizes")
def test_numbers_from_the_data_are_checked():
    def function(x, count):
        n = count.item()
        torch._check(n >= 2)
        return x.new_ones(n) * n + x[:n].sum(), x.max().item() * x

    x = torch.randn(6)
    check(function, x, torch.tensor(3), then=[(x, torch.tensor(9))])
    compiled = torch.compile(function, backend="ortbridge", options={"strict": True})
    with pytest.raises(RuntimeError, match=">= 2"):
        compiled(x, torch.tensor(1))


def test_ranges_whose_length_is_worked_out_in_floats():
    def function(x):
        n = x.shape[0]
        return x + torch.arange(0.0, n), torch.arange(0, n, 2.0) * x[0]

    check(function, torch.randn(4), then=[(torch.randn(7),), (torch.randn(10),)])
