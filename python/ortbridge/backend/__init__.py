"""The `torch.compile` backend: takes Dynamo's graph through AOTAutograd to our compiler."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ortbridge import _core, torch_internals
from ortbridge.backend import fallback, old_quantization, progress
from ortbridge.backend.caching import graphs
from ortbridge.backend.caching.attempts import Warnings, attempt
from ortbridge.backend.higher_gradients import differentiable
from ortbridge.backend.inner_outputs import InnerOutputs
from ortbridge.backend.quantizing import Quantizer
from ortbridge.backend.replay import Replays
from ortbridge.backend.stages import Stages
from ortbridge.capture import complex_numbers, flex_attention, layers, nested_regions, unseen_logits
from ortbridge.capture.decompositions import decompositions
from ortbridge.capture.fixed_masks import drop_fixed_masks
from ortbridge.capture.fx_import import location_of
from ortbridge.capture.grouped_heads import share_repeated_heads
from ortbridge.capture.left_whole import is_asked_of_pytorch, marking_composites
from ortbridge.observers import Leftover
from ortbridge.ops import (
    activations,
    ctc_loss,
    generators,
    key_value_cache,
    linalg,
    packed_sequences,
    recurrent,
    resizing_in_place,
    unbroken,
)
from ortbridge.ops.linear_loss import LINEAR_LOSS
from ortbridge.ops.overrides import overrides_installed
from ortbridge.options import Options
from ortbridge.runtime import engine, providers
from ortbridge.torch_internals import (
    adapters,
    cuda_graphs,
    gradients,
    quick_guards,
    recompilations,
    recurrent_modules,
    repeats,
    saved_graphs,
    substitutes,
    tangled_sizes,
)

recurrent_modules.admit(recurrent.serves, recurrent.traced_whole)
substitutes.install(
    ctc_loss.SUBSTITUTES
    | generators.SUBSTITUTES
    | linalg.SUBSTITUTES
    | packed_sequences.SUBSTITUTES
    | resizing_in_place.SUBSTITUTES
    | unbroken.SUBSTITUTES
)
adapters.install()
repeats.install()
tangled_sizes.install()
quick_guards.install(_core.Snapshot)


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """On a GPU, `mode="reduce-overhead"` replays CUDA graphs. Any other `mode` changes nothing."""
    old_quantization.warn_if_it_ends(module)
    return compile_graph(module, example_inputs, Options.parse(options), mode)[1]


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    mode: str | None = None,
    name: str = "",
) -> tuple[str | None, Callable[..., Any]]:
    """The name that the cache keeps the graph under, if it does, and the graph's call."""
    nested_regions.inline(module)
    if reason := fallback.size_refusal(len(module.graph.nodes)):
        return None, _left_to_pytorch(module, reason, options)
    engine.start(options.threads)
    key_value_cache.settle(module)
    key = graphs.key_of(module, options)
    result: tuple[str | None, Callable[..., Any]] | None = None
    name, reason = name or recompilations.frame_name() or "a graph", recompilations.reason()
    if key and (result := graphs.find(key, options)):
        progress.log.info("Loaded %s from the cache%s.", name, reason and f", because of {reason}")
    else:
        with progress.compiling(name, reason):
            result = _compile(module, example_inputs, options, mode, key)
    torch_internals.drop_profiler_marks()
    return result


def _compile(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    mode: str | None,
    key: str | None,
) -> tuple[str | None, Callable[..., Any]]:
    with contextlib.ExitStack() as listening:
        if key:
            known_guards = saved_graphs.SizeGuards.count()
            heard = listening.enter_context(Warnings())
            wrappers = listening.enter_context(saved_graphs.noting_wrappers())
        stages, wrapped = _through_autograd(module, example_inputs, options, mode)
    inner_outputs = InnerOutputs(module.graph) if stages.node_finder else None
    # For a small model, AOTAutograd's wrappers take longer than the work, even with nothing to do.
    bare = stages.bare_call
    if bare and not torch_internals.same_plain_signature(module, stages.inference_module):
        bare = None
    if key:
        with attempt("A graph is not cached"):
            heard.require_none()
            wrappers.require_plain()
            guards = saved_graphs.SizeGuards.since(known_guards)
            saved = stages.saved(guards, None if bare else wrappers, inner_outputs)
            stages.entry = graphs.store(key, saved)
    stages.forget_graphs()
    if stages.node_finder and inner_outputs:
        finder = stages.node_finder
        wrapped = gradients.passing_missing_gradients(wrapped, finder, inner_outputs.watch)
        return stages.entry, differentiable(wrapped, stages.recipe, finder, options)
    return stages.entry, (lambda *arguments: bare(list(arguments))) if bare else wrapped


def _through_autograd(
    module: torch.fx.GraphModule, example_inputs: Sequence[Any], parsed: Options, mode: str | None
) -> tuple[Stages, Callable[..., Any]]:
    devices = [x.device for x in example_inputs if isinstance(x, torch.Tensor)]
    device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
    # Where all stays in PyTorch, it had better keep PyTorch's own operators.
    stays = providers.refusal(device, parsed.providers) is not None
    if stays:
        target = providers.host_target("native")
    else:
        target = providers.target_on(device, providers.choose(parsed.providers, device))
    on_gpu = target.has_cuda_kernels
    if not stays and not parsed.torch_ops:
        activations.recognize_gelu(module)
    if on_gpu and drop_fixed_masks(module.graph):
        module.recompile()
    if not stays and share_repeated_heads(module.graph, on_gpu):
        module.recompile()
    if not stays and device.type == "cpu":
        flex_attention.rewrite(module)
    is_plain = not (stays or on_gpu or parsed.torch_ops or parsed.quantize)
    has_linear_loss = is_plain and target.has_our_kernels
    if has_linear_loss and unseen_logits.fuse(module.graph):
        module.recompile()
    replays = on_gpu and device.type == "cuda" and mode == "reduce-overhead"
    quantizer = Quantizer(module.graph, example_inputs, parsed, target)
    table = {} if stays else decompositions(parsed, target)
    is_complex = complex_numbers.has_complex(list(example_inputs))

    def split_complex(traced: torch.fx.GraphModule) -> None:
        if not stays and complex_numbers.splits_for(target):
            complex_numbers.split(traced, table, lambda node: is_asked_of_pytorch(node, parsed))

    stages = Stages(module, parsed, Replays() if replays else None, quantizer, split_complex)
    compile_with_autograd = torch_internals.aot_autograd(
        inference_compiler=stages.inference,
        fw_compiler=stages.forward,
        bw_compiler=stages.backward,
        partition_fn=stages.split,
        decompositions=table,
        # Only our own kernels can write an input, and they know no complex one.
        keep_inference_input_mutations=target.has_our_kernels and not stays and not is_complex,
    )

    def is_overridden(op: Any) -> bool:
        if op is LINEAR_LOSS:
            return has_linear_loss
        # On a GPU, PyTorch's own kernels do these.
        is_pytorchs = on_gpu and ("attention" in op.name() or "upsample" in op.name())
        return not (stays or is_pytorchs or parsed.leaves_to_torch(op))

    with (
        overrides_installed(is_overridden),
        marking_composites(parsed),
    ):
        if device.type == "cpu" and not on_gpu:
            layers.outline(module, table)
        return stages, compile_with_autograd(module, example_inputs)


def _left_to_pytorch(module: torch.fx.GraphModule, reason: str, options: Options) -> Any:
    calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
    whole = Leftover("all of this", f"stays in PyTorch because {reason}", location_of(calls[-1]))
    fallback.report([whole] * len(calls), len(calls), False, options.strict)
    return module.forward


def _reset() -> None:
    cuda_graphs.forget_recordings()
    old_quantization.warned.clear()


# `torch.compiler.reset` calls this.
backend.reset = _reset  # type: ignore[attr-defined]
