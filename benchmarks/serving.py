"""Pretrained models in each format, beside ONNX Runtime and OpenVINO: time, error and memory."""

import argparse
import functools
import logging
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import contenders
import models
import numpy as np
import onnx
import openvino
import pretrained_models
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from timing import take_turns

import ortbridge
from ortbridge import _core
from ortbridge.formats import FORMATS
from ortbridge.tools import machine

Call = Callable[[], Any]
FLOAT_PEERS = ("onnxruntime", "openvino float32")
# OpenVINO as it comes computes in bfloat16 where the processor has that.
ALL_PEERS = (*FLOAT_PEERS, "openvino", "onnxruntime int8")

# Small convolutional nets, with random weights, on 1 and 4 pictures.
MOBILE = {
    f"{name}-{batch}": functools.partial(models.build, name, batch)
    for name in ("mobilenet", "efficientnet")
    for batch in (1, 4)
}
CASES = pretrained_models.CASES | MOBILE


def peer_files(model: torch.nn.Module, x: torch.Tensor, folder: Path) -> dict[str, Path]:
    plain, quantized = folder / "plain.onnx", folder / "dynamic.onnx"
    torch.onnx.export(model, (x,), plain, input_names=["x"], verbose=False, external_data=False)
    graph = onnx.load(plain)
    # The quantizer transposes weights, and then trips over the shapes that were noted for them.
    del graph.graph.value_info[:]
    # Without VNNI its sums saturate, unless the weights have seven bits.
    saturates = "vnni" not in Path("/proc/cpuinfo").read_text()
    # As it comes, it also takes embeddings and convolutions, and is then far off and no faster.
    kinds = ["MatMul", "Gemm"]
    quantize_dynamic(graph, quantized, kinds, per_channel=True, reduce_range=saturates)
    return {name: quantized if "int8" in name else plain for name in ALL_PEERS}


def peer_call(name: str, path: Path, x: torch.Tensor) -> Call:
    if name.startswith("onnxruntime"):
        session = contenders.stock_session(str(path))
        return lambda: session.run(None, {"x": x.numpy()})[0]
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    precision = {"INFERENCE_PRECISION_HINT": "f32"} if "float32" in name else {}
    request = (
        openvino.Core().compile_model(path, "CPU", settings | precision).create_infer_request()
    )
    return lambda: request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0]


def served_mb(name: str, path: Path, x: torch.Tensor) -> float:
    np.save(sample := path.with_name("x.npy"), x.numpy())
    script = Path(__file__).with_name("serving_memory.py")
    facts = [name.split()[0], path, sample, torch.get_num_threads(), ortbridge.ops_library_path()]
    return float(subprocess.check_output([sys.executable, script, *map(str, facts)]))


@torch.no_grad()
def measure(case: str, formats: list[str], rounds: int, memory: bool) -> dict[str, float]:
    torch.compiler.reset()
    model, x = CASES[case]()
    expected = model.eval()(x)
    with tempfile.TemporaryDirectory() as folder:
        files = peer_files(model, x, Path(folder))
        calls = {name: peer_call(name, path, x) for name, path in files.items()}
        for kind in formats:
            name, quantize = f"ortbridge {kind}", None if kind == "float32" else kind
            options: Any = {"strict": True, "freeze": True, "quantize": quantize}
            compiled = torch.compile(model, backend="ortbridge", options=options)
            calls[name] = functools.partial(compiled, x)
            if memory:
                files[name] = Path(folder, f"{kind}.onnx")
                ortbridge.export(model, (x,), files[name], ops="native", quantize=quantize)
        errors = {
            n: (torch.as_tensor(c()) - expected).norm() / expected.norm() for n, c in calls.items()
        }
        seconds = take_turns(calls, rounds)
        for name in calls:
            cells = [case, name, f"{1e3 * seconds[name]:.2f}", f"{errors[name]:.4f}"]
            if memory:
                path = files[name]
                size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
                cells += [f"{size / 1e6:.0f}", f"{served_mb(name, path, x):.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    return seconds


def main() -> None:
    known, formats = list(pretrained_models.CASES), ["float32", *FORMATS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=known)
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-memory", action="store_true", help="skip the files and their memory")
    given = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()

    print(f"{machine.processor()}, {torch.get_num_threads()} threads, {_core.simd_target()}")
    versions = machine.versions() | {"openvino": openvino.__version__.partition("-")[0]}
    print(", ".join(f"{name} {version}" for name, version in versions.items()), end="\n\n")
    columns = ["model", "contender", "ms", "error"]
    columns += [] if given.no_memory else ["file, MB", "to serve it, MB"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    results = [measure(m, given.formats, given.rounds, not given.no_memory) for m in given.models]
    print(f"\n| over the best peer | {' | '.join(given.models)} | geometric mean |")
    print("|---" * (len(results) + 2) + "|")
    for kind in given.formats:
        peers = {"float32": FLOAT_PEERS, "bfloat16": ("openvino",)}.get(kind, ALL_PEERS)
        ratios = [min(times[p] for p in peers) / times[f"ortbridge {kind}"] for times in results]
        cells = (f"{ratio:.2f}x" for ratio in (*ratios, statistics.geometric_mean(ratios)))
        print(f"| {kind} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
