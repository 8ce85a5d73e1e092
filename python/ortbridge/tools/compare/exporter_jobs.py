"""The measurements of `compare exporters`. Each runs in a new process."""

import cProfile
import dataclasses
import functools
import pstats
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

import ortbridge
from ortbridge.tools import whole_files
from ortbridge.tools.compare.accuracy import judge_outputs, tolerance_for
from ortbridge.tools.compare.meters import PeakMemory, steady, timed
from ortbridge.tools.compare.model_jobs import build, on_gpu, state_keeper
from ortbridge.tools.compare.settings import Settings
from ortbridge.tools.outputs import named_tensors
from ortbridge.tools.workload import Workload
from ortbridge.torch_internals import pytree

Tensors = tuple[torch.Tensor, ...]

_MODEL = "model.onnx"
_PROGRAM = "model.pt2"
_SAMPLE = "sample.pt"


class Flat(torch.nn.Module):
    """The model with only tensors in and out, which is the one form that every exporter takes."""

    def __init__(self, built: Workload) -> None:
        super().__init__()
        self.model = built.model
        self.training = False
        leaves, self.structure = pytree.tree_flatten((built.args, built.kwargs))
        self.slots = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.leaves = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        leaves = list(self.leaves)
        for slot, tensor in zip(self.slots, inputs, strict=True):
            leaves[slot] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return tuple(named_tensors(self.model(*args, **kwargs)).values())


def _torch_onnx(model: Flat, inputs: Tensors, folder: Path, **options: Any) -> None:
    names = [f"inputs_{i}" for i in range(len(inputs))]
    torch.onnx.export(model, inputs, str(folder / _MODEL), input_names=names, **options)


def _ortbridge(model: Flat, inputs: Tensors, folder: Path, **options: Any) -> None:
    ortbridge.export(model, inputs, folder / _MODEL, **options)


def _torch_export(model: Flat, inputs: Tensors, folder: Path) -> None:
    torch.export.save(torch.export.export(model, inputs), folder / _PROGRAM)


_EXPORTERS: dict[str, Callable[..., None]] = {
    "script": functools.partial(_torch_onnx, dynamo=False),
    "dynamo": functools.partial(_torch_onnx, dynamo=True, optimize=False),
    "dynamo-optimized": functools.partial(_torch_onnx, dynamo=True, optimize=True),
    "ortbridge": functools.partial(_ortbridge, ops="standard"),
    "ortbridge-contrib": functools.partial(_ortbridge, ops="contrib"),
    "ortbridge-native": functools.partial(_ortbridge, ops="native"),
    "torch.export": _torch_export,
}


def _exporter(name: str, settings: Settings) -> Callable[[Flat, Tensors, Path], None]:
    options = {"quantize": settings.quantize} if settings.quantizes(name) else {}
    return functools.partial(_EXPORTERS[name], **options)


def _count_nodes(graph: onnx.GraphProto) -> int:
    bodies = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return len(graph.node) + sum(map(_count_nodes, bodies))


def _onnx_size(folder: Path) -> dict[str, float]:
    graph = onnx.load(folder / _MODEL, load_external_data=False).graph
    entries = [entry for weight in graph.initializer for entry in weight.external_data]
    files = {_MODEL} | {entry.value for entry in entries if entry.key == "location"}
    size = sum((folder / file).stat().st_size for file in files)
    return {"nodes": _count_nodes(graph), "file_mb": size / 1e6}


@torch.no_grad()
def export(settings: Settings, name: str, folder: Path) -> dict[str, Any]:
    """Exports the model, and keeps its inputs and eager's answer beside it.

    Each contender has its own answer, because the user's function may not build the same weights
    twice.
    """
    built = build(settings)
    model, inputs = Flat(built), tuple(built.inputs())
    restore = state_keeper(built)
    expected = [tensor.clone() for tensor in model(*inputs)]
    restore()
    folder.mkdir(parents=True, exist_ok=True)
    for stale in [*folder.glob(f"{_MODEL}*"), *folder.glob("optimized-*.onnx*")]:
        stale.unlink()
    torch.save(([tensor.detach() for tensor in inputs], expected), folder / _SAMPLE)

    memory = PeakMemory(on_gpu(built))
    _, seconds = timed(lambda: _exporter(name, settings)(model, inputs, folder))
    figures = {"export_s": seconds} | memory.read("export")
    if name == "torch.export":
        return figures | {"file_mb": (folder / _PROGRAM).stat().st_size / 1e6}
    return figures | _onnx_size(folder)


@torch.no_grad()
def profile(settings: Settings, name: str, folder: Path) -> dict[str, Any]:
    """Exports again under cProfile, which would distort the time of the first export."""
    built = build(settings)
    profiler = cProfile.Profile()
    with tempfile.TemporaryDirectory(dir=folder) as spare:
        profiler.runcall(_exporter(name, settings), Flat(built), tuple(built.inputs()), Path(spare))
    profiler.dump_stats(folder / "export.prof")
    with whole_files.replacing(folder / "export-profile.txt") as draft, draft.open("w") as file:
        pstats.Stats(profiler, stream=file).sort_stats("cumulative").print_stats(60)
    return {}


def _measure(
    load: Callable[[], Callable[[], Any]],
    expected: list[torch.Tensor],
    settings: Settings,
    gpu: bool,
) -> dict[str, Any]:
    memory = PeakMemory(gpu)
    run, load_s = timed(load)
    outputs, first_s = timed(run)
    actual = [torch.as_tensor(output).clone() for output in outputs]
    del outputs
    figures = {"load_s": load_s, "first_run_ms": first_s * 1e3} | steady(run, settings, "run")
    return figures | memory.read("run") | judge_outputs(actual, expected, settings.tolerance)


def _session(
    folder: Path, provider: str, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    if folder.name == "ortbridge-native":
        options.register_custom_ops_library(str(ortbridge.ops_library_path()))
    session = onnxruntime.InferenceSession(folder / _MODEL, options, providers=[provider])
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not load")
    return session


def run_onnx(settings: Settings, folder: Path, provider: str, optimizer: bool) -> dict[str, Any]:
    inputs, expected = torch.load(folder / _SAMPLE, map_location="cpu")
    arrays = [tensor.contiguous().numpy() for tensor in inputs]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads or torch.get_num_threads()
    if not optimizer:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL

    def load() -> Callable[[], Any]:
        session = _session(folder, provider, options)
        names = [value.name for value in session.get_inputs()]
        if len(names) == len(arrays):
            feeds = dict(zip(names, arrays, strict=True))
        else:  # The exporter dropped the inputs that the model does not read.
            feeds = {name: arrays[int(name.rpartition("_")[2])] for name in names}
        return lambda: session.run(None, feeds)

    gpu = provider.startswith(("CUDA", "Tensorrt")) and torch.cuda.is_available()
    settings = dataclasses.replace(settings, tolerance=tolerance_for(settings, folder.name))
    return _measure(load, expected, settings, gpu)


def save_optimized(folder: Path, provider: str) -> dict[str, Any]:
    """Writes the graph that ORT runs. It has its own session, because writing adds to load time."""
    file = f"optimized-{provider.removesuffix('ExecutionProvider').lower()}.onnx"
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / file)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", f"{file}.data"
    )
    options.add_session_config_entry("session.disable_prepacking", "1")
    _session(folder, provider, options)
    return {"nodes_run": _count_nodes(onnx.load(folder / file, load_external_data=False).graph)}


@torch.no_grad()
def run_program(settings: Settings, folder: Path) -> dict[str, Any]:
    inputs, expected = torch.load(folder / _SAMPLE)
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)
    nodes = {}

    def load() -> Callable[[], Any]:
        program = torch.export.load(folder / _PROGRAM)
        nodes["nodes"] = sum(node.op == "call_function" for node in program.graph.nodes)
        return functools.partial(program.module(), *inputs)

    return _measure(load, expected, settings, any(tensor.is_cuda for tensor in inputs)) | nodes


@torch.no_grad()
def run_eager(settings: Settings) -> dict[str, Any]:
    built = build(settings)
    model = Flat(built)
    run = functools.partial(model, *built.inputs())
    memory = PeakMemory(on_gpu(built))
    _, first_s = timed(run)
    figures = {"first_run_ms": first_s * 1e3} | steady(run, settings, "run") | memory.read("run")
    # The other contenders load their weights after the baseline, so eager's count too.
    weights = sum(weight.nbytes for weight in model.parameters()) / 1e6
    figures["run_gpu_peak_mb" if on_gpu(built) else "run_peak_mb"] += weights
    return figures | {"max_abs_error": 0.0}
