"""Where ONNX Runtime has no code for a failure, we go by its words. This pins them.

`make test` runs these on the oldest release of ONNX Runtime too.
"""

import onnx
import pytest
import torch
from conformance.compiling import compiled
from onnx_models import model, parse

from ortbridge import Session

NEGATION = "g (float[1] x) => (float[1] y) { y = Neg(x) }"


def without(field):
    proto = parse(NEGATION)
    proto.ClearField(field)
    return proto.SerializeToString()


@pytest.mark.parametrize(
    "content",
    [b"", b"not a model", model(NEGATION)[:-9], without("graph"), without("opset_import")],
)
def test_what_is_no_model(content, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    for source in content, tmp_path / "model.onnx":
        with pytest.raises(ValueError, match="expected an ONNX model"):
            Session(source)


@pytest.mark.parametrize("op", ["Abacus", "com.microsoft.Abacus"])
def test_a_model_that_cannot_run_is_still_a_model(op):
    with pytest.raises(RuntimeError, match=r"cannot load.*Abacus"):
        Session(model(NEGATION.replace("Neg", op)))


@pytest.mark.parametrize("states_version", [True, False])
def test_a_missing_collective_is_recognized(states_version):
    proto = parse(NEGATION.replace("Neg", "com.microsoft.AllReduce"))
    if not states_version:
        proto.ClearField("opset_import")
        proto.opset_import.append(onnx.helper.make_opsetid("", 21))
    assert Session(proto.SerializeToString()).outputs[0].name == "y"


def test_only_a_bad_matrix_is_an_error_of_linear_algebra():
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(lambda x: torch.linalg.cholesky(x))(-torch.eye(2))
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(lambda x: torch.linalg.eigvalsh(x))(torch.full((2, 2), torch.nan))

    def asserts(x):
        torch._assert_async(x.sum() > 0, "torch.linalg wants more")
        return x + 1

    with pytest.raises(RuntimeError, match="wants more") as caught:
        compiled(asserts)(-torch.ones(2))
    assert caught.type is RuntimeError
