"""Providers that are libraries of their own. The real ones come from `make test-providers`."""

import subprocess
import sys

import pytest
import small_models
import torch
from agreement import check

import ortbridge
from ortbridge.runtime import plugins

OPENVINO = "OpenVINOExecutionProvider"
with_plugin = pytest.mark.skipif(OPENVINO not in plugins.installed(), reason="needs the plugin")


def test_a_library_that_is_missing_or_no_provider_is_named(tmp_path):
    def run(provider):
        ortbridge.ORTModule(torch.nn.ReLU(), providers=[provider])(torch.ones(2))

    with pytest.raises(Exception, match=r"gone\.so' does not exist"):
        run(tmp_path / "gone.so")
    (tmp_path / "text.so").write_text("no library")
    with pytest.raises(Exception, match=r"text\.so' cannot be loaded as a provider"):
        run(str(tmp_path / "text.so"))


@with_plugin
@pytest.mark.filterwarnings("error:ortbridge")
@pytest.mark.parametrize("grad", [False, True])
def test_an_installed_plugin_runs_a_model(grad):
    chosen = [(OPENVINO, {"device_type": "cpu"})]
    check(*small_models.build("bert"), grad=grad, providers=chosen, rtol=1e-4, atol=1e-4)


@with_plugin
def test_a_device_that_it_lacks_and_a_graph_that_it_declines_are_named(tmp_path):
    ortbridge.export(torch.nn.Linear(4, 4), (torch.ones(2, 4),), tmp_path / "x.onnx", ops="native")
    with pytest.raises(ValueError, match=f"{OPENVINO} has no NPU"):
        ortbridge.Session(tmp_path / "x.onnx", providers=[(OPENVINO, {"device_type": "NPU"})])
    with pytest.warns(UserWarning, match=f"{OPENVINO} takes no node"):
        ortbridge.Session(tmp_path / "x.onnx", providers=[OPENVINO])


@with_plugin
def test_by_its_path_and_in_doctor(tmp_path):
    ortbridge.export(torch.nn.ReLU(), (torch.ones(2),), tmp_path / "x.onnx")
    program = (
        "import sys, torch, ortbridge; s = ortbridge.Session(sys.argv[1], providers=sys.argv[2:]);"
        "print(s(torch.tensor([-1., 2.]))[0].tolist())"
    )
    arguments = tmp_path / "x.onnx", plugins.installed()[OPENVINO]
    command = [sys.executable, "-W", "error:ortbridge", "-c", program, *arguments]
    assert subprocess.check_output(command, text=True) == "[0.0, 2.0]\n"
    assert OPENVINO in subprocess.check_output(
        [sys.executable, "-m", "ortbridge", "doctor"], text=True
    )
