"""A second real provider, from the package onnxruntime-openvino."""

import json

import pytest
import small_models
import torch
from agreement import check

import ortbridge
from ortbridge import observers
from ortbridge.runtime import providers

OPENVINO = "OpenVINOExecutionProvider"

pytestmark = pytest.mark.skipif(
    OPENVINO not in providers.available(), reason="`make test-providers` runs these"
)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", small_models.NAMES)
def test_models_match_eager(name, grad):
    check(*small_models.build(name), grad=grad, providers=[OPENVINO], rtol=1e-4, atol=1e-4)


def test_frozen_weights_and_other_sizes():
    model, x = small_models.build("bert")
    more = [(torch.randint(50, (3, 11)),)]
    check(
        model, x, dynamic=True, then=more, freeze=True, providers=[OPENVINO], rtol=1e-4, atol=1e-4
    )


def test_the_provider_does_the_work(tmp_path):
    with observers.observe(profile_prefix=str(tmp_path / "profile")):
        record = check(torch.nn.Linear(8, 8), torch.randn(3, 8), providers=[OPENVINO])
    with open(record.graphs[0].partitions[0].runner.end_profiling()) as file:
        used = {event["args"].get("provider") for event in json.load(file) if "args" in event}
    assert used - {None} == {OPENVINO}


def test_a_session_runs_an_exported_file(tmp_path):
    model, x = small_models.build("resnet")
    ortbridge.export(model, (x,), tmp_path / "model.onnx")
    session = ortbridge.Session(tmp_path / "model.onnx", providers=[OPENVINO])
    torch.testing.assert_close(session(x)[0], model(x), rtol=1e-4, atol=1e-4)
