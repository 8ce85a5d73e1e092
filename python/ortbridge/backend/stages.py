"""What AOTAutograd calls for one of Dynamo's graphs."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch

from ortbridge import _core, torch_internals
from ortbridge.backend.caching import graphs
from ortbridge.backend.graph_compiler import GraphCompiler
from ortbridge.backend.higher_gradients.recipes import Recipe
from ortbridge.backend.inner_outputs import InnerOutputs
from ortbridge.backend.quantizing import Quantizer
from ortbridge.backend.replay import Replays
from ortbridge.capture import idle_outputs, layers, saving
from ortbridge.options import Options
from ortbridge.torch_internals import BoxedCall, gradients, graph_pickles, saved_graphs


class Stages:
    """`rewrite` gets each graph as it was traced: that for inference, or both passes as one."""

    def __init__(
        self,
        captured: torch.fx.GraphModule,
        options: Options,
        replays: Replays | None,
        quantizer: Quantizer,
        rewrite: Callable[[torch.fx.GraphModule], None],
    ) -> None:
        self._captured: Any = captured
        self._rewrite = rewrite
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
        # Set if it can have higher derivatives too.
        self.recipe: Recipe | None = None
        # The name that the cache keeps the graph under.
        self.entry: str | None = None
        # Until the backend returns, what the cache needs for that.
        self._first: Any = None
        self._backward_module: torch.fx.GraphModule | None = None
        self._saved_places: dict[str, int] = {}

    def _compile(
        self, compiler: GraphCompiler, frozen: Collection[int] = (), **settings: Any
    ) -> BoxedCall:
        is_backward = compiler.kind == "backward"
        unwritten = () if is_backward else torch_internals.unwritten_static_inputs()
        call = compiler.compile(**settings, **self._quantizer.settings(compiler, frozen, unwritten))
        if not is_backward:
            self._quantizer.report(compiler.layers)
            self._first = compiler
        return self._replays.wrap(call, compiler) if self._replays else call

    def inference(self, module: torch.fx.GraphModule, _: object) -> BoxedCall:
        layers.inline(module)
        self._rewrite(module)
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
        self._rewrite(joint)
        forward, backward = saving.split(joint, inputs, num_fwd_outputs=num_fwd_outputs, **more)
        if saving.takes_any_strides(backward, self._options):
            self._first_saved_output = num_fwd_outputs
        self._backward_module = backward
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
        self._saved_strides, self._saved_places = compiler.saved_strides, compiler.saved_places
        self.node_finder = None if self._replays else gradients.node_finder()
        if self.node_finder and (compiler.device.type == "cpu" or compiler.on_gpu):
            self.recipe = Recipe.of(self._captured, module.graph, compiler.device)
        return call

    def backward(self, module: torch.fx.GraphModule, _: object) -> BoxedCall:
        torch_internals.keep_saved_tensors()
        return graphs.backward_call(
            lambda: module,
            idle_outputs.Shape.of(module.graph),
            self._backward,
            lambda: self.entry,
            self._options,
            takes_idle=self.node_finder is not None,
        )

    def _backward(self, module: torch.fx.GraphModule) -> tuple[BoxedCall, GraphCompiler]:
        compiler = GraphCompiler(module, "backward", self._options)
        return self._compile(compiler, input_strides=self._saved_strides), compiler

    def saved(
        self,
        guards: saved_graphs.SizeGuards,
        wrappers: saved_graphs.Wrappers | None,
        inner_outputs: InnerOutputs | None,
    ) -> graphs.SavedGraph:
        """Raises `Unprovable` for a graph that cannot be kept."""
        program, backward = graphs.whole_program(self._first), None
        if module := self._backward_module:
            backward = graphs.SavedBackward(
                graph_pickles.dumps(module),
                idle_outputs.Shape.of(module.graph),
                self._quantizer,
                self._saved_places,
                inner_outputs,
                self.recipe and self.recipe.pickled(),
            )
        return graphs.SavedGraph(guards, program, wrappers, backward)

    def forget_graphs(self) -> None:
        self._first = self._backward_module = self._captured = None
