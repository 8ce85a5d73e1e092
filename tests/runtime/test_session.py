import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models import ELEMENT_TYPES, model, parse
from process_memory import resident_bytes

import ortbridge
from ortbridge import Session, _core

SUM_AND_PRODUCT = model(
    """g (float[n, 3] a, float[n, 3] b) => (float[n, 3] sum, float[n, 3] product) {
        sum = Add(a, b)
        product = Mul(a, b)
    }"""
)
LOOKUP = model("g (float[n] table, int64[k] at) => (float[k] y) { y = Gather(table, at) }")


def identity(element_type="float"):
    return Session(model(f"g ({element_type}[] x) => ({element_type}[] y) {{ y = Identity(x) }}"))


@pytest.fixture(scope="module")
def session():
    return Session(SUM_AND_PRODUCT)


def test_calls_by_position_and_by_name(session):
    a, b = torch.randn(2, 3), torch.randn(2, 3, requires_grad=True)
    for results in session(a, b), session(a, b=b), session(b=b, a=a):
        assert isinstance(results, tuple)
        torch.testing.assert_close(results, (a + b, a * b))


def test_run_chooses_outputs(session):
    feeds = {"a": torch.randn(2, 3), "b": torch.randn(2, 3)}
    total, product = session.run(None, feeds)
    chosen = session.run(["product", "sum", "product"], MappingProxyType(feeds))
    assert isinstance(chosen, list)
    torch.testing.assert_close(chosen, [product, total, product])
    assert chosen[0].data_ptr() != chosen[2].data_ptr()


def test_describes_itself(session):
    assert [port.name for port in session.get_outputs()] == ["sum", "product"]
    assert (session.inputs[0].dtype, session.inputs[0].shape) == (torch.float32, ("n", 3))
    assert "a: torch.float32[n, 3]" in repr(session)
    assert identity().inputs[0].shape is None


@pytest.mark.parametrize(("name", "dtype"), ELEMENT_TYPES.items())
def test_every_dtype_crosses(name, dtype):
    bits = torch.randint(0, 2 if dtype == torch.bool else 256, (3, 8), dtype=torch.uint8)
    (y,) = identity(name)(bits.view(dtype))
    assert y.dtype == dtype
    assert torch.equal(y.view(torch.uint8), bits)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 7)), max_size=4), st.integers(0, 5))
def test_any_strides_cross(dimensions, offset):
    sizes, strides = ([d[i] for d in dimensions] for i in (0, 1))
    x = torch.arange(100.0).as_strided(sizes, strides, offset)
    torch.testing.assert_close(identity()(x)[0], x)


def test_a_lazy_negation_is_applied():
    x = torch.tensor([1 + 2j]).conj().imag
    assert x.is_neg()
    assert identity()(x)[0].item() == -2


def test_contiguous_inputs_are_not_copied():
    shape_of = Session(model("g (float[] x) => (int64[] y) { y = Shape(x) }"))
    untouched = torch.empty(2**28)
    before = resident_bytes()
    assert shape_of(untouched)[0].tolist() == [2**28]
    assert resident_bytes() - before < 2**26


def test_an_output_shape_may_depend_on_data():
    nonzero = Session(model("g (float[n] x) => (int64[1, k] y) { y = NonZero(x) }"))
    for x in torch.tensor([0.0, 2, 0, 1]), torch.zeros(3):
        assert torch.equal(nonzero(x)[0], x.nonzero().T)


def test_outputs_never_share_memory():
    session = Session(
        model(
            """g (float[2] x) => (float[2] x, float[2] w, float[2] y, float[2] y, float[2] z,
                                 float[2] folded) <float[2] w = {1, 2}> {
                y = Identity(x)
                z = Identity(y)
                folded = Neg(w)
            }"""
        )
    )
    x = torch.tensor([5.0, 6.0])
    expected = [[5, 6], [1, 2], [5, 6], [5, 6], [5, 6], [-1, -2]]
    first, second = session(x), session(x)
    for tensor, values in zip(first + second, expected * 2, strict=True):
        assert tensor.tolist() == values
        tensor.zero_()
    assert [tensor.tolist() for tensor in session(x)] == expected


def test_an_input_with_a_default_may_be_left_out():
    session = Session(
        model("g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {2}> { y = Mul(x, w) }")
    )
    x = torch.tensor([3.0])
    assert (session(x)[0].item(), session(x, w=x)[0].item()) == (6, 9)


def test_an_output_outlives_its_session_and_is_freed_once():
    gc.collect()
    before = _core.arena_bytes_in_use()
    session, x = identity(), torch.randn(2**20)
    alive = weakref.ref(session)
    tail = session(x)[0][1:]
    del session
    assert alive() is None
    assert torch.equal(tail, x[1:])
    assert _core.arena_bytes_in_use() - before == x.nbytes
    del tail
    assert _core.arena_bytes_in_use() == before


def test_nothing_leaks_over_100000_calls():
    lookup = Session(LOOKUP)
    table, at, outside = torch.randn(8)[::2], torch.tensor([1, 2]), torch.tensor([9])

    def call(count):
        failures = 0
        for i in range(count):
            try:
                lookup(table, at=outside if i % 100 == 0 else table if i % 100 == 1 else at)
            except (RuntimeError, TypeError):
                failures += 1
        assert failures == count // 50

    def counts():
        gc.collect()
        return [*map(sys.getrefcount, (table, at, outside, lookup)), _core.arena_bytes_in_use()]

    call(1000)
    before, resident = counts(), resident_bytes()
    call(100_000)
    assert counts() == before
    assert resident_bytes() - resident < 2**20


def test_threads_share_a_session(session):
    def work(seed):
        a = torch.full((5000 + seed, 3), float(seed))
        return all(torch.equal(session(a, a)[1], a * a) for _ in range(50))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_external_weights(tmp_path):
    proto = parse("g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }")
    w, x = torch.randn(64, 64), torch.randn(2, 64)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w.numpy(), "w"))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    torch.testing.assert_close(Session(tmp_path / "m.onnx")(x)[0], x @ w, atol=1e-4, rtol=1e-4)
    folder = {"session.model_external_initializers_file_folder_path": tmp_path}
    from_bytes = Session((tmp_path / "m.onnx").read_bytes(), session_options=folder)
    torch.testing.assert_close(from_bytes(x)[0], x @ w, atol=1e-4, rtol=1e-4)
    (tmp_path / "w.bin").unlink()
    with pytest.raises(RuntimeError, match=r"m\.onnx.*w\.bin"):
        Session(tmp_path / "m.onnx")


def test_our_operators_run_here_and_in_stock_sessions():
    inverse = model(
        """g (float[2, 2] x) => (float[2, 2] y, int32 info) <int64[1] views = {-1}> {
            y, info = ortbridge.Inverse(views, x)
        }"""
    )
    x = torch.tensor([[2.0, 1], [1, 3]])
    torch.testing.assert_close(Session(inverse)(x)[0], x.inverse())
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(ortbridge.ops_library_path())
    stock = onnxruntime.InferenceSession(inverse, options)
    np.testing.assert_allclose(stock.run(None, {"x": x.numpy()})[0], x.inverse(), rtol=1e-6)


GOOD = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s(GOOD, GOOD, GOOD), TypeError, r"2 inputs \('a', 'b'\), but 3"),
        (lambda s: s(GOOD), TypeError, "'b' is missing.* 2 inputs.* 1 came"),
        (lambda s: s(GOOD, a=GOOD), TypeError, "'a' was given twice"),
        (lambda s: s(GOOD, c=GOOD), ValueError, "no input 'c'.*'a', 'b'"),
        (lambda s: s(GOOD, GOOD.long()), TypeError, "'b'.*torch.float32, not torch.int64"),
        (lambda s: s(GOOD, GOOD[0]), ValueError, r"'b'.*rank 2.*\[n, 3\].*rank 1"),
        (lambda s: s(GOOD, GOOD.T), ValueError, r"'b'.*\[n, 3\].*\[3, 2\]"),
        (lambda s: s(GOOD, GOOD.to("meta")), ValueError, "'b'.*cpu.*meta"),
        (lambda s: s(GOOD, GOOD.to_sparse()), ValueError, "'b'.*strided.*sparse"),
        (lambda s: s(GOOD, GOOD.numpy()), TypeError, "'b'.*torch.Tensor, not numpy.ndarray"),
        (lambda s: s(GOOD, torch.ones(5, 3)), RuntimeError, "Add|Mul"),
        (lambda s: s.run(["z"], {}), ValueError, "no output 'z'.*'sum', 'product'"),
        (lambda s: s.run("sum", {}), TypeError, "list of output names"),
        (lambda s: s.run(None, [GOOD]), TypeError, "mapping"),
        (lambda s: s.run(None, {0: GOOD}), TypeError, "must be a str, not int"),
    ],
)
def test_a_wrong_call_is_explained(session, call, error, message):
    with pytest.raises(error, match=message):
        call(session)
    assert torch.equal(session(GOOD, GOOD)[1], GOOD)


@pytest.mark.parametrize("content", [b"", b"not a model", SUM_AND_PRODUCT[:-40]])
def test_a_bad_file_is_named(tmp_path, content):
    path = tmp_path / "bad.onnx"
    with pytest.raises(FileNotFoundError, match=r"bad\.onnx"):
        Session(path)
    path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"ONNX model.*bad\.onnx.*{len(content)} bytes"):
        Session(path)
    with pytest.raises(ValueError, match="expected an ONNX model"):
        Session(content)


def test_options_are_checked():
    with pytest.raises(ValueError, match=r"unknown option 'provider'.*providers"):
        Session(LOOKUP, provider=[])
    with pytest.raises(ValueError, match=r"no AbacusExecutionProvider.*CPUExecutionProvider"):
        Session(LOOKUP, providers=["AbacusExecutionProvider"])
    with pytest.raises(TypeError, match="path or the bytes"):
        Session(3)


def test_a_failed_allocation_is_an_exception():
    zeros = Session(model("g (int64[1] n) => (float[k] y) { y = ConstantOfShape(n) }"))
    with pytest.raises(RuntimeError, match="out of memory"):
        zeros(torch.tensor([2**50]))
    assert zeros(torch.tensor([2]))[0].tolist() == [0, 0]


@pytest.mark.slow
def test_a_model_exported_by_others():
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A short one.", "A longer sentence, so that the first is padded."]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    (hidden,) = Session(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))(**batch)
    expected = AutoModel.from_pretrained(name)(**batch).last_hidden_state
    torch.testing.assert_close(hidden, expected, atol=1e-4, rtol=1e-4)
