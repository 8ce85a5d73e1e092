"""ortbridge.export beside torch.onnx.export: time, peak memory, and the speed of each file.

Each export runs in a process of its own, with a dynamic batch and, for text, a dynamic length.
"""

import argparse
import functools
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import models
import onnxruntime
import timing
import torch

import ortbridge

PEER = "torch.onnx"
CONTENDERS = [PEER, "standard", "contrib", "native"]


def export(name: str, contender: Any, path: Path) -> tuple[float, float]:
    """The seconds, and the process's peak in MB. Both include the imports that exporting needs."""
    model, x = models.build(name)
    model.eval()
    shapes = ({0: "batch", 1: "length"} if x.ndim == 2 else {0: "batch"},)
    start = time.perf_counter()
    if contender == PEER:
        torch.onnx.export(model, (x,), path, dynamic_shapes=shapes, verbose=False)
    else:
        ortbridge.export(model, (x,), path, dynamic_shapes=shapes, ops=contender)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def runner(path: Path, x: torch.Tensor) -> functools.partial[Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.register_custom_ops_library(ortbridge.ops_library_path())
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, None, {"x": x.numpy()})


def measure(name: str, folder: Path, rounds: int) -> None:
    paths = {contender: folder / f"{name}.{contender}.onnx" for contender in CONTENDERS}
    costs = {}
    # A process forked from this one would start with this one's peak.
    context = multiprocessing.get_context("forkserver")
    for contender, path in paths.items():
        with ProcessPoolExecutor(1, context) as process:
            costs[contender] = process.submit(export, name, contender, path).result()
    model, x = models.build(name)
    runs = {contender: runner(path, x) for contender, path in paths.items()}
    with torch.no_grad():
        expected = model.eval()(x)
    for run in runs.values():
        torch.testing.assert_close(torch.from_numpy(run()[0]), expected, rtol=1e-3, atol=1e-3)
    for contender, seconds in timing.take_turns(runs, rounds).items():
        took, peak = costs[contender]
        print(
            f"| {name} | {contender} | {took:.1f} | {peak:.0f} | {seconds * 1e3:.1f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = models.SUITE | models.OTHERS
    parser.add_argument("--models", nargs="+", choices=known, default=list(models.SUITE))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print("| model | file | export, s | peak, MB | run, ms |\n|---|---|---|---|---|")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
