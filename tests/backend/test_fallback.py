import warnings

import pytest
import torch
from agreement import check

from ortbridge.compiler import FallbackWarning

pytestmark = pytest.mark.filterwarnings("ignore::ortbridge.compiler.FallbackWarning")


@torch.library.custom_op("tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)
triple.register_autograd(lambda ctx, slope: triple(slope))


@torch.library.custom_op("tests::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


def with_foreign_operator(x):
    y = triple(x.sin())
    return triple(y + 1).cos()


def test_one_warning_names_the_operator_and_the_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(with_foreign_operator, torch.randn(3), strict=False)
    (warning,) = [w for w in caught if w.category is FallbackWarning]
    line = with_foreign_operator.__code__.co_firstlineno + 1
    assert f"tests.triple has no lowering (test_fallback.py:{line}, in with_" in str(
        warning.message
    )


def test_strict_raises_and_says_what_to_do():
    with pytest.raises(RuntimeError, match=r"(?s)tests.triple.*test_fallback.py:\d+.*Drop strict"):
        check(with_foreign_operator, torch.randn(3))


def test_a_dtype_is_named_as_the_reason():
    with pytest.raises(RuntimeError, match=r"aten.logcumsumexp has no lowering for complex64"):
        check(lambda x: x.logcumsumexp(0), torch.randn(3, dtype=torch.complex64))


def test_independent_branches_share_partitions():
    def branches(x):
        return sum(triple(x * scale).sin() for scale in (2, 3, 4))

    assert len(check(branches, torch.randn(3), strict=False).graphs[0].partitions) == 2


def test_views_make_no_partition():
    record = check(lambda x: triple(triple(x.t())[1:])[0], torch.randn(3, 4), strict=False)
    assert record.graphs[0].partitions == []


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_pass_through_pytorch(dynamic):
    def function(x, w):
        return triple((x @ w).t().tanh()).reshape(x.shape[0], -1)[1:] * x.shape[0]

    w = torch.randn(4, 5)
    more = [(torch.randn(6, 4), w)] if dynamic else []
    check(function, torch.randn(3, 4), w, grad=True, dynamic=dynamic, then=more, strict=False)


def test_writes_keep_their_order():
    def function(x, y):
        before = triple(x)
        bump(y)
        x.mul_(y)
        return before, triple(x), y * 2

    check(function, torch.randn(3), torch.randn(3), strict=False)


def test_sparse_gradient():
    table = torch.nn.Embedding(5, 3, sparse=True)
    index = torch.tensor([1, 3, 1])
    compiled = torch.compile(lambda i: table(i).sin(), backend="ortbridge")
    (actual,) = torch.autograd.grad(compiled(index).sum(), table.weight)
    (expected,) = torch.autograd.grad(table(index).sin().sum(), table.weight)
    assert actual.is_sparse
    torch.testing.assert_close(actual.to_dense(), expected.to_dense())


def test_meta_tensors_stay_in_pytorch():
    result = torch.compile(lambda x: x.sin() + 1, backend="ortbridge")(torch.ones(3, device="meta"))
    assert (result.device.type, result.shape) == ("meta", (3,))


def test_pytorchs_random_operators_keep_their_order():
    def function(x):
        return torch.poisson(triple(x.exp())), torch.poisson(x)

    x = torch.full((50,), 2.0)
    torch.manual_seed(1)
    expected = function(x)
    compiled = torch.compile(function, backend="ortbridge", options={"torch_ops": ["aten.poisson"]})
    torch.manual_seed(1)
    torch.testing.assert_close(compiled(x), expected)


def bits_before_a_write(a, b):
    old = a.view(torch.int32).clone()
    a.index_copy_(0, torch.arange(2), b[:2])
    return old + a.long()


def swap_through_complex(a, b):
    old = torch.view_as_real(torch.view_as_complex(a)).clone()
    a.copy_(b)
    b.copy_(old)
    return a + 1


@pytest.mark.filterwarnings("ignore:ortbridge")
@pytest.mark.parametrize("function", [bits_before_a_write, swap_through_complex])
def test_a_write_waits_for_readers_of_pytorchs_views(function):
    check(function, torch.randn(4, 2), torch.randn(4, 2), strict=False)
