"""The real CUDA provider has a kernel for each node of our graphs. See cuda_stand_in.py."""

import ctypes
import os

import onnx
import onnxruntime
import pytest
import small_models
import torch
from agreement import check
from gpu import stand_in

from ortbridge.runtime import providers

pytestmark = pytest.mark.skipif(
    "ORTBRIDGE_CUDA_STAND_IN" not in os.environ, reason="`make test-providers` runs these"
)


def work_of_the_provider():
    runtime = ctypes.CDLL("libcudart.so.13")
    names = ("launches", "copies", "waits", "allocated")
    return {name: ctypes.c_long.in_dll(runtime, name).value for name in names}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", small_models.NAMES)
def test_our_operators_run_in_the_provider_which_does_nothing_else(name, dynamic, monkeypatch):
    stand_in.install(monkeypatch.setattr)
    model, x = small_models.build(name)
    options = {"strict": True, "providers": [providers.CUDA]}
    allocated = work_of_the_provider()["allocated"]
    check(
        model.train(name == "resnet"),
        x,
        grad=True,
        dynamic=dynamic,
        atol=1e-3,
        rtol=1e-3,
        **options,
    )
    run = torch.compile(model, backend="ortbridge", dynamic=dynamic, options=options)
    run(x).sum().backward()
    before = work_of_the_provider()
    run(x).sum().backward()
    assert work_of_the_provider() == before
    # Each session tries the device with one byte.
    assert before["allocated"] - allocated <= 4


def test_the_providers_own_gather_gets_no_index_out_of_range():
    options = {"strict": True, "providers": [providers.CUDA]}
    run = torch.compile(lambda x, i: x[i] * 2, backend="ortbridge", options=options)
    run(torch.randn(4, 3), torch.tensor([1, -4]))
    with pytest.raises(RuntimeError, match="index 7 is out of bounds"):
        run(torch.randn(4, 3), torch.tensor([1, 7]))


def graphs_for_cuda(name, folder, training):
    """Compiles with the CUDA provider's operators, but runs on the CPU."""
    model, x = small_models.build(name)
    torch.compiler.reset()
    options = {"strict": True, "dump_dir": folder}
    compiled = torch.compile(model.train(training), backend="ortbridge", options=options)
    with torch.set_grad_enabled(training):
        result = compiled(x)
    if training:
        result.sum().backward()
    return sorted(folder.glob("*.onnx"))


def host_copies(path):
    """What the provider would copy between the device and the host, and why."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(path.with_suffix(".placed"))
    session = onnxruntime.InferenceSession(path, options, providers=[providers.CUDA])
    assert session.get_providers()[0] == providers.CUDA
    nodes = onnx.load(options.optimized_model_filepath, format="protobuf").graph.node
    copied = {node.output[0] for node in nodes if node.op_type == "MemcpyToHost"}
    return [node.op_type for node in nodes if copied.intersection(node.input)]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", small_models.NAMES)
def test_no_tensor_goes_to_the_host(name, training, tmp_path, monkeypatch):
    operator_set = providers.operator_set([(providers.CUDA, {})])
    monkeypatch.setattr(providers, "operator_set", lambda chosen: operator_set)
    paths = graphs_for_cuda(name, tmp_path, training)
    assert len(paths) >= 1 + training
    assert {path.name: host_copies(path) for path in paths} == {path.name: [] for path in paths}


@pytest.mark.parametrize(("current", "given"), [(0, 1), (0xABC0, 0xABC0)])
def test_the_provider_works_on_pytorchs_stream(current, given, monkeypatch):
    class Stream:
        device, cuda_stream = torch.device("cuda", 0), current

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream)
    chosen = providers.choose(None, Stream.device)
    assert chosen[0][1]["use_tf32"] == "0"
    torch.compiler.reset()
    options = {"strict": True, "providers": chosen}
    torch.compile(lambda x: x @ x, backend="ortbridge", options=options)(torch.ones(2, 2))
    assert ctypes.c_void_p.in_dll(ctypes.CDLL("libcublas.so.13"), "last_stream").value == given
