"""A model file may come from anywhere. fuzz_test.cpp covers the kernels themselves."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models import model

from ortbridge import Session

BUFFER = torch.arange(24.0)
EXTREMES = st.sampled_from([-(2**63), -(2**31), 2**31, 2**32, 2**62, 2**63 - 1])
NUMBERS = st.one_of(*[st.integers(0, 4)] * 5, st.integers(-3, 25), EXTREMES)


@pytest.fixture(scope="module")
def copy_of_view():
    """A session that takes the view table from its caller, and returns the window flattened."""
    return Session(
        model(
            """g (int64[n] table, float[24] x) => (float[m] flat) <int64[1] all = {-1}, float[] y> {
                y = ortbridge.Concat<axis = 0>(table, x)
                flat = Reshape(y, all)
            }"""
        )
    )


@st.composite
def windows(draw):
    rank = draw(st.integers(1, 3))
    lists = st.lists(NUMBERS, min_size=rank, max_size=rank)
    return draw(NUMBERS), draw(lists), draw(lists)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(windows())
def test_a_view_is_read_only_if_it_lies_inside_its_buffer(copy_of_view, window):
    offset, sizes, strides = window
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    inside = min(offset, *strides) >= 0 and min(sizes) > 0 and last < len(BUFFER)
    table = torch.tensor([len(sizes), offset, *sizes, *strides])
    if inside and max(sizes) < 100:
        strides = [stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True)]
        expected = BUFFER.as_strided(sizes, strides, offset).flatten()
        assert torch.equal(copy_of_view(table, BUFFER)[0], expected)
    elif not inside and 0 not in sizes:
        with pytest.raises(RuntimeError, match=r"Concat: (a view|shape)"):
            copy_of_view(table, BUFFER)


@pytest.mark.parametrize("table", [[], [-2], [-3], [17], [2, 0, 1], [-1, -1], [2**62]])
def test_a_broken_view_table_is_refused(copy_of_view, table):
    with pytest.raises(RuntimeError, match="Concat: "):
        copy_of_view(torch.tensor(table, dtype=torch.int64), BUFFER)


@pytest.mark.parametrize(
    "graph",
    [
        "(float[2] z) <int64[1] v = {-1}, float[2] y> { y, z = ortbridge.Softmax(v, x) }",
        "(double[2] z) <int64[1] v = {-1}> { z = ortbridge.Softmax(v, x) }",
        "(float[2] z) <int32[1] v = {-1}> { z = ortbridge.Softmax(v, x) }",
        '(float[2] z) <int64[1] v = {-1}, string[1] s = {"a"}> { z = ortbridge.Softmax(v, s) }',
        "(float[2] z) <int64[1] v = {-1}> { z = ortbridge.Pointwise<program = 3>(v, x) }",
        "(float[2] z) <int64[1] v = {-1}> { z = ortbridge.Absent(v, x) }",
    ],
)
def test_a_node_of_the_wrong_form_is_refused(graph):
    text = model(f"g (float[2] x) => {graph}")
    with pytest.raises(RuntimeError):
        Session(text)(torch.ones(2))
