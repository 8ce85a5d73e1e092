"""Session runs what InferenceSession runs, and gives the same."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx_models import ELEMENT_TYPES, parse
from torch.utils._pytree import tree_map, tree_map_only

from ortbridge import Session

TWO = torch.tensor([1.0, 2.0])


def model(graph):
    proto = parse(graph)
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    return proto.SerializeToString()


def plain(value):
    return tree_map(lambda x: x.tolist() if hasattr(x, "tolist") else x, value)


OPTIONAL = """g (optional(float[2]) x) => (bool has, optional(float[2]) y) {
    has = OptionalHasElement(x)
    y = Identity(x)
}"""
STRINGS = "g (string[] x) => (string[] y) { y = StringConcat(x, x) }"
APPEND = """g (seq(float[]) s, float[2] x) => (seq(float[]) longer) {
    longer = SequenceInsert(s, x)
}"""
VECTORIZER = """g (map(string, float) counts) => (float[1, 2] y) {
    y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(counts)
}"""
CLASSIFIER = """g (float[n, 2] x) => (string[n] label, seq(map(string, float)) chances) {
    label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings = ["no", "yes"],
        coefficients = [1.0, 0.0, 0.0, 1.0], intercepts = [0.0, 0.5]>(x)
    chances = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(scores)
}"""
CASES = [
    (OPTIONAL, {"x": TWO}),
    (OPTIONAL, {"x": None}),
    (OPTIONAL, {}),
    ("g (int64 x) => (int64 y) { y = Neg(x) }", {"x": torch.tensor([16000])}),
    (STRINGS, {"x": np.array([["é", ""], ["two words", "日本"]], dtype=object)}),
    (STRINGS, {"x": np.array(["a", "bc"])}),
    (STRINGS, {"x": ["a", "bc"]}),
    (APPEND, {"s": [TWO * 3, torch.ones(4)[::2], torch.ones(2, 1)], "x": TWO}),
    (APPEND, {"s": [], "x": TWO}),
    (VECTORIZER, {"counts": {"b": 2.5}}),
    (
        """g (map(int64, float) m) => (float[1, 2] y) {
            y = ai.onnx.ml.DictVectorizer<int64_vocabulary = [7, 9]>(m)
        }""",
        {"m": {9: 1.0, 7: 3.0}},
    ),
    (CLASSIFIER, {"x": torch.tensor([[3.0, 1], [0, 2]])}),
    (
        """g (float[1, 2] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 2]>(x)
        }""",
        {"x": TWO[None]},
    ),
]


@pytest.mark.parametrize(("graph", "feeds"), CASES)
def test_values_and_types_are_those_of_inference_session(graph, feeds):
    ours, stock = Session(model(graph)), onnxruntime.InferenceSession(model(graph))
    arrays = tree_map_only(torch.Tensor, lambda x: x.contiguous().numpy(), feeds)
    assert plain(ours.run(None, feeds)) == plain(stock.run(None, arrays))
    assert plain(list(ours(**feeds))) == plain(stock.run(None, arrays))
    for ports in "get_inputs", "get_outputs":
        assert [p.type for p in getattr(ours, ports)()] == [p.type for p in getattr(stock, ports)()]


@pytest.mark.parametrize("name", ELEMENT_TYPES)
def test_the_type_of_a_port(name):
    session = Session(model(f"g ({name}[1] x) => ({name}[1] y) {{ y = Identity(x) }}"))
    assert session.inputs[0].type == f"tensor({name})"


def test_any_bytes_pass_as_a_string():
    assert Session(model(STRINGS))([b"\xff\0", "a\0b"])[0].tolist() == ["\udcff\0" * 2, "a\0b" * 2]


def test_items_of_a_result_share_no_memory_with_the_inputs():
    given = [TWO.clone()]
    first, again = Session(model(APPEND)).run(["longer"] * 2, {"s": given, "x": given[0]})
    for item in first:
        item.zero_()
    assert plain([given, again]) == [[[1, 2]], [[1, 2]] * 2]


@pytest.mark.parametrize(
    ("graph", "values", "error", "message"),
    [
        (STRINGS, [[1, 2]], TypeError, r"'x' is tensor\(string\), and takes strings, not int"),
        (CLASSIFIER, [None], TypeError, "'x' must be a torch.Tensor, not NoneType"),
        (APPEND, [TWO, TWO], TypeError, "'s' .* takes a list, not Tensor"),
        (APPEND, [[TWO.long()], TWO], TypeError, "'s' must have dtype torch.float32"),
        (VECTORIZER, [["a"]], TypeError, "'counts' .* takes a dict, not list"),
        (VECTORIZER, [{"a": "b"}], TypeError, "'counts' .* takes numbers, not str"),
        (VECTORIZER, [{1: 1}], TypeError, "'counts' .* takes strings, not int"),
        (OPTIONAL, [torch.ones(3)], ValueError, r"'x' .* shape \[2\]"),
        ("g (float x) => (float y) { y = Neg(x) }", [TWO], ValueError, "'x' must have rank 0"),
    ],
)
def test_a_wrong_value_is_explained(graph, values, error, message):
    with pytest.raises(error, match=message):
        Session(model(graph))(*values)


def test_what_a_model_says_of_itself():
    proto = parse("g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {2}> { y = Mul(x, w) }")
    proto.producer_name, proto.doc_string, proto.model_version = "maker", "Doubles.", 7
    onnx.helper.set_model_props(proto, {"labels": "ä,b", "rate": "16000"})
    source = proto.SerializeToString()
    ours = Session(source)
    stock = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    for field in (name for name in dir(stock.get_modelmeta()) if not name.startswith("_")):
        assert getattr(ours.get_modelmeta(), field) == getattr(stock.get_modelmeta(), field)
    assert ours.get_providers() == stock.get_providers()
    assert [port.name for port in ours.get_overridable_initializers()] == ["w"]
