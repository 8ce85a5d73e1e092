"""`ortbridge.export`: a model as an ONNX file, through the compiler that `torch.compile` uses."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from ortbridge import _core, observers
from ortbridge.capture import weights
from ortbridge.capture.fx_import import location_of, name_of
from ortbridge.exporter import files, key_value_cache, tracing
from ortbridge.exporter.fx_import import ExportImport
from ortbridge.options import Options
from ortbridge.runtime.providers import host_target
from ortbridge.torch_internals.releases import warn_if_untested

# Protocol Buffers' limit is 2 GiB, and its parsers need a little of that.
LARGEST_MODEL = 2**31 - 2**16


def export(
    model: Any,
    args: Sequence[Any] | torch.Tensor,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    ops: Literal["standard", "contrib", "native"] = "standard",
    quantize: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Writes `model`, as it runs on `args` and `kwargs`, to the ONNX file `path`.

    `dynamic_shapes` is as `torch.export.export` takes it, and a dimension may also be just a name.
    `ops` says which operators the file may hold:

    - "standard": those of ONNX, at opset 21, or 22 if a pool has `ceil_mode`.
    - "contrib": also ONNX Runtime's `com.microsoft` operators.
    - "native": also ours, which need the library at `ortbridge.ops_library_path()`.

    `quantize` stores the weights as "int8", "int4" or "bfloat16". `options` are the backend's, of
    which that one and `keep_precision` bear on a file.

    A model of transformers that returns a cache gets that as inputs and outputs. Its sizes are
    then all free.

    Weights past 2 GiB go to a second file beside `path`. If this fails, an earlier file is kept.
    """
    if ops not in ("standard", "contrib", "native"):
        raise ValueError(f'ortbridge: ops must be "standard", "contrib" or "native", not {ops!r}.')
    chosen = Options.parse(options, environment=False)
    if quantize is not None:
        chosen = Options.parse(chosen.given() | {"quantize": quantize}, environment=False)
    warn_if_untested()
    file = files.checked_target(Path(path))
    target = host_target(ops)
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"ortbridge: args must be a tuple of the model's arguments, not a "
            f"{type(args).__name__}. Pass named arguments as kwargs=."
        )
    if cached := key_value_cache.with_cache(model, tuple(args), dict(kwargs or {})):
        traced = cached.trace(target)
    else:
        traced = tracing.trace(model, tuple(args), dict(kwargs or {}), dynamic_shapes, target)
    known = [name for weight in traced.descriptions.values() for name in weight.names]
    weights.check_kept_names(chosen, model, known)
    imported = ExportImport(traced)
    _require_lowerings(imported, target)
    compiled = _core.Export(
        imported.graph,
        target,
        traced.input_names,
        traced.output_names,
        traced.size_names,
        LARGEST_MODEL,
        weights.request(chosen, traced.descriptions, traced.weights),
    )
    files.write(compiled, traced.weights, file)
    _warn_of_bfloat16(traced)
    if chosen.quantize and not any(layer.format for layer in compiled.layers):
        reasons = [f"{x.weight} stays because {x.reason}" for x in compiled.layers[:1]]
        warnings.warn(
            f"ortbridge: quantize={chosen.quantize!r} changed no weight: "
            f"{''.join(reasons) or 'the model has no linear layer, convolution or embedding'}.",
            stacklevel=2,
        )


def _warn_of_bfloat16(traced: tracing.Traced) -> None:
    graph: Any = traced.module.graph
    nodes = [*graph.find_nodes(op="placeholder"), *graph.output_node().args[0]]
    ports = [
        name
        for name, node in zip([*traced.input_names, *traced.output_names], nodes, strict=True)
        if name not in traced.weights
        and getattr(node.meta.get("val"), "dtype", None) == torch.bfloat16
    ]
    if ports:
        warnings.warn(
            f"ortbridge: the file passes {', '.join(ports)} as bfloat16, which NumPy lacks, so "
            "InferenceSession.run cannot run it. Use ortbridge.Session, or export model.float().",
            stacklevel=3,
        )


def _require_lowerings(imported: ExportImport, target: _core.Target) -> None:
    refusals = _core.export_refusals(imported.graph, target)
    if not refusals:
        return
    nodes = [imported.nodes[refusal.node] for refusal in refusals]
    lines = dict.fromkeys(
        f"  {observers.Leftover(name_of(node), refusal.reason, location_of(node))}"
        for node, refusal in zip(nodes, refusals, strict=True)
    )
    advice = "Rewrite them with other operators, or leave them outside the exported model."
    if not _core.export_refusals(imported.graph, host_target("native")):
        advice = 'With ops="native", all of them can be exported.'
    raise NotImplementedError(
        "\n".join(["ortbridge: these operators cannot be exported:", *lines, advice])
    )
