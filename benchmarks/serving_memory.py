"""Prints the MB that a process gains by loading a file and running it. It imports no PyTorch.

Arguments: the engine, the file, its input as .npy, the threads, and our operators' library.
"""

import re
import sys
from pathlib import Path

import numpy as np


def resident_mb() -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def main(engine: str, path: str, sample: str, threads: str, library: str) -> None:
    x = np.load(sample)
    if engine == "openvino":
        import openvino

        before = resident_mb()
        model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": threads})
        model(x)
    else:
        import onnxruntime

        before = resident_mb()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(threads)
        if engine == "ortbridge":
            options.register_custom_ops_library(library)
        model = onnxruntime.InferenceSession(path, options)
        model.run(None, {model.get_inputs()[0].name: x})
    print(resident_mb() - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
