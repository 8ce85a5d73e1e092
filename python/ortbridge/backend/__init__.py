"""The `torch.compile` backend: takes Dynamo's graph through AOTAutograd to our compiler."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from ortbridge import _core, torch_internals
from ortbridge.backend import fallback, old_quantization
from ortbridge.backend.graph_compiler import GraphCompiler
from ortbridge.backend.inner_outputs import InnerOutputs
from ortbridge.backend.quantizing import Quantizer
from ortbridge.backend.replay import Replays
from ortbridge.backend.unusual_tensors import with_plain_gradients
from ortbridge.capture import idle_outputs, saving
from ortbridge.capture.decompositions import decompositions
from ortbridge.capture.fixed_masks import drop_fixed_masks
from ortbridge.capture.fx_import import location_of
from ortbridge.capture.grouped_heads import share_repeated_heads
from ortbridge.capture.left_whole import marking_composites
from ortbridge.observers import Leftover
from ortbridge.ops import activations, packed_sequences, recurrent
from ortbridge.ops.overrides import overrides_installed
from ortbridge.options import Options
from ortbridge.runtime import engine, providers
from ortbridge.torch_internals import BoxedCall, cuda_graphs, gradients, recurrent_modules

recurrent_modules.admit(recurrent.serves, recurrent.traced_whole)
recurrent_modules.override(packed_sequences.FUNCTIONS, packed_sequences.METHODS)


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """On a GPU, `mode="reduce-overhead"` replays CUDA graphs. Any other `mode` changes nothing."""
    parsed = Options.parse(options)
    if reason := fallback.size_refusal(len(module.graph.nodes)):
        return _left_to_pytorch(module, reason, parsed)
    old_quantization.warn_if_it_ends(module)
    engine.start(parsed.threads)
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
    replays = on_gpu and device.type == "cuda" and mode == "reduce-overhead"
    quantizer = Quantizer(module.graph, example_inputs, parsed, target)
    stages = _Stages(parsed, Replays() if replays else None, quantizer)
    compile_with_autograd = torch_internals.aot_autograd(
        inference_compiler=stages.inference,
        fw_compiler=stages.forward,
        bw_compiler=stages.backward,
        partition_fn=stages.split,
        decompositions={} if stays else decompositions(parsed, target),
        # Only our own kernels can write an input.
        keep_inference_input_mutations=target.has_our_kernels and not stays,
    )

    def is_overridden(op: Any) -> bool:
        # On a GPU, PyTorch's own kernels do these.
        is_pytorchs = on_gpu and ("attention" in op.name() or "upsample" in op.name())
        return not (stays or is_pytorchs or parsed.leaves_to_torch(op))

    with (
        overrides_installed(is_overridden),
        marking_composites(parsed),
    ):
        wrapped = compile_with_autograd(module, example_inputs)
    torch_internals.drop_profiler_marks()
    if stages.node_finder:
        watch = InnerOutputs(module.graph).watch
        return gradients.passing_missing_gradients(wrapped, stages.node_finder, watch)
    # For a small model, AOTAutograd's wrappers take longer than the work, even with nothing to do.
    call = stages.bare_call
    if call and torch_internals.same_plain_signature(module, stages.inference_module):
        return lambda *arguments: call(list(arguments))
    return wrapped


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


class _Stages:
    """What AOTAutograd calls for one of Dynamo's graphs."""

    def __init__(self, options: Options, replays: Replays | None, quantizer: Quantizer) -> None:
        self._quantizer = quantizer
        self._options = options
        self._replays = replays
        self._first_saved_output: int | None = None
        self._saved_strides: dict[str, list[_core.Size]] = {}
        # Set if the graph is one program, and no input is written nor any output an alias.
        self.bare_call: BoxedCall | None = None
        self.inference_module: Any = None
        # Set if the backward graph can leave out the outputs that the loss ignores.
        self.node_finder: gradients.NodeFinder | None = None

    def _compile(
        self, compiler: GraphCompiler, frozen: Collection[int] = (), **settings: Any
    ) -> BoxedCall:
        is_backward = compiler.kind == "backward"
        unwritten = () if is_backward else torch_internals.unwritten_static_inputs()
        call = compiler.compile(**settings, **self._quantizer.settings(compiler, frozen, unwritten))
        if not is_backward:
            self._quantizer.report(compiler.layers)
        return self._replays.wrap(call, compiler) if self._replays else call

    def inference(self, module: torch.fx.GraphModule, _: object) -> BoxedCall:
        # A recording would keep reading what was prepared from the old weights.
        freezes = self._options.freeze and not self._replays
        frozen = torch_internals.unwritten_static_inputs() if freezes else set()
        compiler = GraphCompiler(module, "inference", self._options)
        call = self._compile(compiler, frozen=frozen)
        if compiler.is_one_program and torch_internals.leaves_no_work_to_wrappers():
            self.bare_call, self.inference_module = call, module
        return call

    def split(
        self, joint: torch.fx.GraphModule, inputs: object, *, num_fwd_outputs: int, **more: Any
    ) -> tuple[torch.fx.GraphModule, torch.fx.GraphModule]:
        forward, backward = saving.split(joint, inputs, num_fwd_outputs=num_fwd_outputs, **more)
        if saving.takes_any_strides(backward, self._options):
            self._first_saved_output = num_fwd_outputs
        return forward, backward

    def forward(self, module: torch.fx.GraphModule, _: object) -> BoxedCall:
        if self._options.freeze:
            warnings.warn(
                "ortbridge: freeze=True is ignored, because this call records gradients. "
                "For inference, call the model under torch.no_grad().",
                stacklevel=1,
            )
        compiler = GraphCompiler(module, "forward", self._options)
        call = self._compile(compiler, first_saved_output=self._first_saved_output)
        self._saved_strides = compiler.saved_strides
        self.node_finder = None if self._replays else gradients.node_finder()
        return call

    def backward(self, module: torch.fx.GraphModule, _: object) -> BoxedCall:
        torch_internals.keep_saved_tensors()
        if self.node_finder:
            return idle_outputs.compile_backward(module, self._backward)
        return self._backward(module)

    def _backward(self, module: torch.fx.GraphModule) -> BoxedCall:
        compiler = GraphCompiler(module, "backward", self._options)
        return with_plain_gradients(
            self._compile(compiler, input_strides=self._saved_strides), module.graph
        )
