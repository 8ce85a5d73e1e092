"""Compiles one ATen graph into programs, and leaves the rest to PyTorch."""

import itertools
import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from ortbridge import _core, observers, torch_internals
from ortbridge.backend import fallback, programs, stitching
from ortbridge.capture import transfers
from ortbridge.capture.fx_import import FxImport, has_lowering, location_of, name_of
from ortbridge.capture.left_whole import is_asked_of_pytorch
from ortbridge.capture.weights import Weight, layers_of
from ortbridge.ops import seeds
from ortbridge.options import Options
from ortbridge.runtime import providers
from ortbridge.torch_internals import BoxedCall

_profile_numbers = itertools.count()


class GraphCompiler:
    def __init__(
        self, module: torch.fx.GraphModule, kind: observers.GraphKind, options: Options
    ) -> None:
        self.module = module
        self.kind = kind
        self._options = options
        self._observers = list(observers.active)
        self.device = _device_of(module.graph)
        self._refusal = fallback.size_refusal(len(module.graph.nodes)) or providers.refusal(
            self.device, options.providers
        )
        place = torch.device("cpu") if self._refusal else self.device
        self._providers = providers.choose(options.providers, place)
        self._target = providers.target_on(place, self._providers)
        self.on_gpu = self._target.has_cuda_kernels
        self._partitions: list[observers.CompiledPartition] = []
        self._quantization = _core.Quantization()
        self._outcomes: list[_core.LayerOutcome] = []
        self.layers: list[observers.Layer] = []
        self.is_one_program = False
        # By the name of the node, the strides that `compile` chose for saved activations.
        self.saved_strides: dict[str, list[_core.Size]] = {}
        # The place of each of those among the outputs.
        self.saved_places: dict[str, int] = {}
        self._executable: _core.Executable | None = None
        self._orders: dict[int, list[int]] = {}

    def compile(
        self,
        *,
        frozen: Collection[int] = (),
        first_saved_output: int | None = None,
        input_strides: Mapping[str, list[_core.Size]] | None = None,
        weights: Mapping[str, Weight] | None = None,
        quantization: _core.Quantization | None = None,
    ) -> BoxedCall:
        """`input_strides` tells of inputs that will come with other strides than were traced.

        `weights` are the inputs that `quantization` names.
        """
        self._quantization = quantization or self._quantization
        module, draw_seeds = seeds.as_input(self.module)
        if not self._refusal:
            module = transfers.with_operands_sent(module, self.device, has_lowering)
        imported = self._import(module, frozen, input_strides or {})
        if first_saved_output is not None:
            imported.graph.first_saved_output = first_saved_output
        plan = _core.partition(imported.graph, self._target)
        if imported.restrided and not plan.whole:
            imported = self._import(module, frozen, {})
            plan = _core.partition(imported.graph, self._target)
        leftovers = self._report(imported, plan)

        self.is_one_program = plan.whole
        if plan.whole:
            call = self._program(imported, plan.steps[0], first_saved_output)
        else:
            call = stitching.stitch(imported, plan, lambda part: self._program(imported, part))
        stray = (input_strides or {}).keys() - imported.restrided
        self._orders = stitching.traced_orders(module.graph, stray)
        call = stitching.with_orders(call, self._orders)
        self.layers = layers_of(self._outcomes, weights or {})
        for observer in self._observers:
            observer.graphs.append(
                observers.CompiledGraph(
                    self.kind, self.module, self._partitions, leftovers, self._options, self.layers
                )
            )
        return torch_internals.boxed(draw_seeds(call))

    def whole_program(self) -> programs.WholeProgram | None:
        """What `compile` has made, if another process can run it with no graph at hand."""
        if not (self.is_one_program and self._executable and self.device.type == "cpu"):
            return None
        return programs.WholeProgram(
            self._executable.to_bytes(),
            self.kind,
            _has_float64(self.module.graph),
            len(seeds.seed_nodes(self.module.graph)),
            self._orders,
        )

    def _import(
        self,
        module: torch.fx.GraphModule,
        frozen: Collection[int],
        input_strides: Mapping[str, list[_core.Size]],
    ) -> FxImport:
        return FxImport(
            module,
            device=self.device,
            frozen=frozen,
            input_strides=input_strides,
            refuse=self._refuse,
            calls_torch=self.on_gpu,
        )

    def _refuse(self, node: torch.fx.Node) -> str:
        if self._refusal:
            return f"stays in PyTorch because {self._refusal}"
        if is_asked_of_pytorch(node, self._options):
            return "is listed in torch_ops"
        return ""

    def _report(self, imported: FxImport, plan: _core.Plan) -> list[observers.Leftover]:
        leftovers, unasked = [], []
        for refusal in plan.refusals:
            node = imported.nodes[refusal.node]
            leftovers.append(observers.Leftover(name_of(node), refusal.reason, location_of(node)))
            if refusal.is_fallback and not is_asked_of_pytorch(node, self._options):
                unasked.append(leftovers[-1])
        if unasked:
            total = sum(torch_internals.is_operator(node.target) for node in imported.nodes)
            fallback.report(
                unasked,
                max(total, len(unasked)),
                self.kind == "backward",
                self._options.strict,
                most=1 if self._refusal else 10,
            )
        return leftovers

    def _program(
        self, imported: FxImport, part: Any, first_saved_output: int | None = None
    ) -> BoxedCall:
        optimize = all(observer.optimize for observer in self._observers)
        unchecked = not self._target.has_our_kernels and providers.uses_cuda(self._providers)
        executable = _core.compile(
            imported.graph, part, self._target, optimize, unchecked, self._quantization
        )
        if os.environ.get("ORTBRIDGE_VERIFY") == "1":
            executable = _core.Executable.from_bytes(executable.to_bytes())
        self._outcomes += executable.layers
        if first_saved_output is not None:
            for index in range(first_saved_output, len(imported.outputs)):
                output, strides = imported.outputs[index], executable.saved_strides(index)
                if strides is not None and isinstance(output, torch.fx.Node):
                    self.saved_strides[output.name] = strides
                    self.saved_places[output.name] = index
        if self._options.dump_dir is not None:
            _dump(self._options.dump_dir, self.kind, executable)

        if prefix := max((o.profile_prefix for o in self._observers), default=""):
            # Older releases of ONNX Runtime tell the files apart only by the second.
            prefix = f"{prefix}{next(_profile_numbers)}"
        has_float64 = _has_float64(imported.module.graph)
        runner, call = programs.open_session(
            executable, self.kind, self._options, self.device, has_float64, prefix
        )
        self._executable = executable
        self._partitions.append(
            observers.CompiledPartition(
                runner,
                [imported.nodes[index] for index in part.nodes],
                Counter(executable.main.node_counts),
                sum((Counter(recipe.node_counts) for recipe in executable.prologue), Counter()),
                executable.main.programs,
                {
                    number: imported.nodes[place]
                    for number, place in executable.main.origins
                    if place < len(imported.nodes)
                },
            )
        )
        return call


def _has_float64(graph: torch.fx.Graph) -> bool:
    values = (node.meta.get("val") for node in graph.nodes)
    return any(x.dtype == torch.float64 for x in values if isinstance(x, torch.Tensor))


def _device_of(graph: torch.fx.Graph) -> torch.device:
    values = (node.meta.get("val") for node in graph.nodes)
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))


def _dump(folder: Path, kind: str, executable: _core.Executable) -> None:
    """Takes the first free number, so that several processes may share the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    recipes = dict.fromkeys(("prologue", recipe.bytes) for recipe in executable.prologue)
    for name, model in ((kind, executable.main.bytes), *recipes):
        for number in itertools.count() if model else ():
            try:
                with open(folder / f"{name}_{number}.onnx", "xb") as file:
                    file.write(model)
                break
            except FileExistsError:
                continue
