"""The cost of a call: torch tensors into ONNX Runtime and back, by three routes."""

import statistics
import time
from collections.abc import Callable, Sequence

import no_cache  # noqa: F401
import numpy as np
import onnx.parser
import onnxruntime
import torch
from onnxruntime.capi import _pybind_state as ort_core

import ortbridge

Route = Callable[[], Sequence[torch.Tensor]]


def model(count: int, operator: str, result: str) -> bytes:
    inputs = ", ".join(f"float[n] x{i}" for i in range(count))
    outputs = ", ".join(f"{result} y{i}" for i in range(count))
    nodes = "\n".join(f"y{i} = {operator}(x{i})" for i in range(count))
    header = '<ir_version: 10, opset_import: ["": 21]>'
    graph = f"g ({inputs}) => ({outputs}) {{ {nodes} }}"
    return onnx.parser.parse_model(f"{header} {graph}").SerializeToString()


def routes(model: bytes, tensors: list[torch.Tensor]) -> dict[str, Route]:
    ours = ortbridge.Session(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    stock = onnxruntime.InferenceSession(model, options)
    inputs, outputs = ([port.name for port in ports] for ports in (ours.inputs, ours.outputs))
    run_options = onnxruntime.RunOptions()
    cpu = ort_core.OrtDevice(ort_core.OrtDevice.cpu(), ort_core.OrtDevice.default_memory(), 0)
    devices = [cpu] * len(outputs)
    dtypes = [np.dtype(np.float32)] * len(inputs)

    def through_numpy() -> list[torch.Tensor]:
        feeds = {name: tensor.numpy() for name, tensor in zip(inputs, tensors, strict=True)}
        return [torch.from_numpy(array) for array in stock.run(outputs, feeds)]

    def through_vector() -> Sequence[torch.Tensor]:
        feeds, fetches = ort_core.OrtValueVector(), ort_core.OrtValueVector()
        addresses, shapes = [x.data_ptr() for x in tensors], [x.shape for x in tensors]
        feeds.push_back_batch(tensors, addresses, dtypes, shapes, devices)
        stock.run_with_ortvaluevector(run_options, inputs, feeds, outputs, fetches, devices)
        return fetches.to_dlpacks(torch._C._from_dlpack)

    return {"ortbridge": lambda: ours(*tensors), "NumPy": through_numpy, "vector": through_vector}


def microseconds(contenders: dict[str, Route], calls: int) -> dict[str, float]:
    for route in contenders.values():
        torch.testing.assert_close(list(route()), list(contenders["NumPy"]()))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(15):
        for name, route in contenders.items():
            start = time.perf_counter()
            for _ in range(calls):
                route()
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def main() -> None:
    print("Microseconds a call. NumPy: InferenceSession.run; vector: run_with_ortvaluevector.")
    print(f"{'inputs':<24}{'ortbridge':>10}{'NumPy':>17}{'vector':>17}")
    cases = [(count, 16, "Neg", "float[n]") for count in (1, 20, 200)]
    # Shape does the same work at any size, so whatever grows is the imported.
    cases += [(1, size, "Shape", "int64[1]") for size in (16, 2**24)]
    for count, size, operator, result in cases:
        tensors = [torch.randn(size) for _ in range(count)]
        times = microseconds(routes(model(count, operator, result), tensors), 2000 // count)
        ours = times.pop("ortbridge")
        peers = "".join(f"{peer:>9.1f} ({peer / ours:4.2f}x)" for peer in times.values())
        print(f"{f'{count} x {size}, {operator}':<24}{ours:>10.1f}{peers}")


if __name__ == "__main__":
    main()
