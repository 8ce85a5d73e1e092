"""Providers that are libraries of their own, with a small one that these tests build."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from agreement import check

import ortbridge

NAME = "DoublingExecutionProvider"
PACKAGE = f"""
def get_library_path(): return __path__[0] + "/plugin.so"
def get_ep_names(): return ["{NAME}"]
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin") / "onnxruntime_ep_doubling"
    folder.mkdir()
    (folder / "__init__.py").write_text(PACKAGE)
    root = Path(__file__).parents[2]
    subprocess.run(["cmake", "--build", root / "build", "--target", "test_plugin"], check=True)
    (folder / "plugin.so").write_bytes((root / "build" / "libtest_plugin.so").read_bytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder.parent)
        yield folder


def test_a_library_that_is_missing_or_no_provider_is_named(tmp_path):
    def run(provider):
        ortbridge.ORTModule(torch.nn.ReLU(), providers=[provider])(torch.ones(2))

    with pytest.raises(Exception, match=r"gone\.so' does not exist"):
        run(tmp_path / "gone.so")
    (tmp_path / "text.so").write_text("no library")
    with pytest.raises(Exception, match=r"text\.so' cannot be loaded as a provider"):
        run(str(tmp_path / "text.so"))


def test_an_installed_plugin_runs_its_nodes(package, tmp_path):
    x = torch.randn(3, 4)
    fast = torch.compile(
        lambda x: (-x.sin()).exp(),
        backend="ortbridge",
        options={"providers": [NAME], "strict": True},
    )
    torch.testing.assert_close(fast(x), (-2 * x.sin()).exp())

    with pytest.warns(UserWarning, match=f"{NAME} takes no node"):
        check(torch.sin, x, providers=[(NAME, {"device_type": "cpu"})])
    ortbridge.export(torch.neg, (x,), tmp_path / "x.onnx")
    with pytest.raises(ValueError, match=f"{NAME} has no NPU"):
        ortbridge.Session(tmp_path / "x.onnx", providers=[(NAME, {"device_type": "NPU"})])


@pytest.mark.slow
def test_by_its_path_and_in_doctor(package, tmp_path):
    ortbridge.export(torch.neg, (torch.ones(2),), tmp_path / "x.onnx")
    program = (
        "import sys, torch, ortbridge; s = ortbridge.Session(sys.argv[1], providers=sys.argv[2:]);"
        "print(s(torch.tensor([-1., 2.]))[0].tolist())"
    )
    command = [sys.executable, "-c", program, tmp_path / "x.onnx", package / "plugin.so"]
    assert subprocess.check_output(command, text=True) == "[2.0, -4.0]\n"
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    report = subprocess.check_output([sys.executable, "-m", "ortbridge", "doctor"], env=environment)
    assert f"for {NAME}".encode() in report
