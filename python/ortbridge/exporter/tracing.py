"""From a model to one functional graph of the operators that the compiler takes."""

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import types
import warnings
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from ortbridge import _core, torch_internals
from ortbridge.capture import complex_numbers, flex_attention, nested_regions
from ortbridge.capture.decompositions import decompositions
from ortbridge.capture.weights import Weight
from ortbridge.exporter import names, size_conditions, subclasses
from ortbridge.exporter.adapting import adapted
from ortbridge.exporter.watching import Watcher
from ortbridge.ops import recurrent
from ortbridge.ops.overrides import overrides_installed
from ortbridge.options import Options
from ortbridge.torch_internals import exporting, pytree
from ortbridge.torch_internals.export_scope import export_scope, quiet_guards
from ortbridge.torch_internals.recurrent_modules import without_warning_of_flat_weights


@dataclasses.dataclass
class Traced:
    module: torch.fx.GraphModule
    device: torch.device
    # One for each placeholder. Those in `weights` are stored, and the others are the file's inputs.
    input_names: list[str]
    weights: dict[str, torch.Tensor]
    output_names: list[str]
    # By PyTorch's name for the symbol.
    size_names: dict[str, str]
    # What the option `quantize` needs to know of `weights`.
    descriptions: dict[str, Weight]
    conditions: list[size_conditions.Condition] = dataclasses.field(default_factory=list)


class _Function(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward = function
        # torch.export records the lines of only those functions that are called "forward".
        if inspect.isfunction(function):
            code = function.__code__.replace(co_name="forward")
            parts = function.__globals__, None, function.__defaults__, function.__closure__
            renamed = types.FunctionType(code, *parts)
            renamed.__kwdefaults__ = function.__kwdefaults__
            self.forward = functools.update_wrapper(renamed, function)
        # A function written in C has no signature to name the inputs by.
        if inspect.isbuiltin(function):
            self.forward = lambda *input, **named: function(*input, **named)


def trace(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any, target: _core.Target
) -> Traced:
    watcher = Watcher()
    with export_scope():
        if isinstance(model, torch.export.ExportedProgram):
            if shapes is not None:
                raise ValueError("ortbridge: give dynamic_shapes to torch.export.export instead.")
            program, given = model, list[dict[int, str]]()
        else:
            program, given = _captured(model, args, kwargs, shapes, watcher)
        placeholders = program.graph.find_nodes(op="placeholder")
        specs = zip(placeholders, program.graph_signature.input_specs, strict=True)
        inputs = [node for node, spec in specs if spec.kind == InputKind.USER_INPUT]
        size_names = _size_names(inputs, given)
        traced = _retraced(program, target)
        conditions = size_conditions.branches(program, size_names, watcher.lines)
        size_conditions.warn_of(conditions)
    traced.size_names, traced.conditions = size_names, conditions
    if given:
        taken = {*traced.weights, *traced.output_names}
        spelt = names.spelling(torch_internals.uncompiled(model), kwargs)
        traced.input_names = [n if {n, spelt(n)} & taken else spelt(n) for n in traced.input_names]
    return traced


def _captured(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any, watcher: Watcher
) -> tuple[torch.export.ExportedProgram, list[dict[int, str]]]:
    """Also gives, for each input, the names that `shapes` has for its axes."""
    if not callable(model):
        raise TypeError(f"ortbridge: export takes a module, not a {type(model).__name__}.")
    model = torch_internals.uncompiled(model)
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    seen: set[int] = set()

    def separate(tensor: torch.Tensor) -> torch.Tensor:
        # The file's inputs are dense and distinct, whatever the examples are.
        usable = tensor.layout != torch.strided or (
            tensor.is_contiguous() and id(tensor) not in seen
        )
        seen.add(id(tensor))
        # An export that fails leaves its marks on the tensors that it was given.
        return tensor.detach() if usable else tensor.clone(memory_format=torch.contiguous_format)

    if isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        shapes = shapes.dynamic_shapes(module, args, kwargs)
    args, kwargs = pytree.tree_map_only(torch.Tensor, separate, (args, kwargs))
    shapes = names.with_axes_from_the_start(module, args, kwargs, shapes)
    with adapted(module), recurrent.traced_whole(), without_warning_of_flat_weights():
        program = _exported(module, args, kwargs, shapes, watcher)
    found = names.of_dimensions(module, args, kwargs, shapes)
    leaves = pytree.tree_leaves((args, kwargs))
    return program, [{a: n for (key, a), n in found.items() if key == id(x)} for x in leaves]


def _exported(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    shapes: Any,
    watcher: Watcher,
) -> torch.export.ExportedProgram:
    def attempt(loosened: bool, by_dynamo: bool = False) -> torch.export.ExportedProgram:
        sizes = names.without_names(shapes, also_dims=loosened)
        with exporting.leaving_no_hooks(), contextlib.nullcontext() if by_dynamo else watcher:
            return torch.export.export(module, args, kwargs, dynamic_shapes=sizes, strict=by_dynamo)

    # A Dim with no bounds claims every size, and few models take all, such as any length.
    for loosened in (False, True):
        try:
            program = attempt(loosened)
            break
        except Exception as error:
            if not exporting.is_about_dynamic_sizes(error):
                raise
            failure = error
    else:
        program = None
    if program is None or size_conditions.fixes_a_number(program):
        # Python's len(), int() and float() must give a plain number. Dynamo sees them first.
        with contextlib.suppress(Exception), quiet_guards():
            program = attempt(loosened, by_dynamo=True)
    if program is None:
        raise failure
    return program


def _size_names(inputs: list[torch.fx.Node], given: list[dict[int, str]]) -> dict[str, str]:
    chosen: dict[str, str] = {}
    fallback: dict[str, str] = {}
    for place, node in enumerate(inputs):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                fallback.setdefault(str(size), f"{node.name}_dim{axis}")
                if given and given[place].get(axis):
                    chosen.setdefault(str(size), given[place][axis])
    # ONNX Runtime takes sizes of one name to be equal, as the user said that they are.
    return fallback | chosen


def _retraced(program: torch.export.ExportedProgram, target: _core.Target) -> Traced:
    """`run_decompositions` would do much the same, in five times as long."""
    state = program.state_dict | program.constants
    examples: list[Any] = []
    wanted: list[str] = []
    # By the place of an example.
    stored: dict[int, torch.Tensor] = {}
    owners: dict[int, torch.Tensor] = {}
    # The first placeholder of each distinct tensor stands for all: tied weights are stored once.
    firsts: dict[int, int] = {}
    starts: dict[torch.fx.Node, int] = {}
    known_as: dict[int, list[str]] = collections.defaultdict(list)
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        example = node.meta.get("val")
        if spec.kind == InputKind.USER_INPUT:
            if isinstance(example, torch.Tensor | torch.SymInt):
                starts[node] = len(examples)
                examples.append(example)
                wanted.append(node.name)
            continue
        tensor = state.get(spec.target)
        known_as[id(tensor)].append(spec.target)
        if not node.users:
            continue
        starts[node] = firsts.setdefault(id(tensor), len(examples))
        if starts[node] == len(examples):
            for path, part in subclasses.parts_of(tensor, spec.target).items():
                stored[len(wanted)], owners[len(wanted)] = part, tensor
                wanted.append(path)
            examples += subclasses.parts_of(example, "").values()
    inputs = [name for place, name in enumerate(wanted) if place not in stored]
    distinct = iter(names.distinct([wanted[place] for place in stored], inputs))
    labels = [next(distinct) if place in stored else name for place, name in enumerate(wanted)]

    def arguments_for(values: list[Any]) -> list[Any]:
        return [
            subclasses.assembled(node.meta.get("val"), iter(values[starts[node] :]))
            if node in starts
            else node.meta.get("val")
            for node in placeholders
        ]

    table, exported = decompositions(Options(), target), program.graph_module
    if flex_attention.calls_in(exported.graph):
        exported = torch.fx.GraphModule(exported, copy.deepcopy(exported.graph))
        flex_attention.rewrite(exported)
    with overrides_installed():
        module, written = exporting.trace_functional(exported, arguments_for, examples, table)
    nested_regions.inline(module)
    for place, is_written in enumerate(written):
        if is_written:
            _report_write(labels[place], place in stored)
    output_names = _keep_outputs(module.graph, program)
    _drop_linalg_checks(module.graph)
    complex_numbers.split(module, table, real_ports=True)
    stored = {
        place: torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x
        for place, x in stored.items()
    }
    devices = [x.device for x in examples if isinstance(x, torch.Tensor)]
    return Traced(
        module,
        devices[0] if devices else torch.device("cpu"),
        labels,
        {labels[place]: tensor for place, tensor in stored.items()},
        names.distinct(output_names, labels),
        {},
        {labels[place]: Weight.of(x, known_as[id(x)]) for place, x in owners.items()},
    )


def _report_write(name: str, is_state: bool) -> None:
    if is_state:
        raise ValueError(
            f"ortbridge: the model changes {name} when it runs, and an ONNX file keeps no state. "
            f"Call model.eval() first, or make that state an input and an output."
        )
    warnings.warn(
        f"ortbridge: the model writes to its input {name}. The exported file will not.",
        stacklevel=5,
    )


def _keep_outputs(graph: torch.fx.Graph, program: torch.export.ExportedProgram) -> list[str]:
    """Leaves only the outputs that are tensors or that vary, and gives their names."""
    output = graph.output_node()
    results: Any = output.args[0]
    labels = names.of_outputs(program.call_spec.out_spec)
    pairs = zip(labels, results[len(results) - len(labels) :], strict=True)
    kept = [(name, node) for name, node in pairs if isinstance(node, torch.fx.Node)]
    if not kept:
        raise ValueError("ortbridge: the model returns no tensor, so there is nothing to export.")
    output.args = (tuple(node for _, node in kept),)
    return [name for name, _ in kept]


def _drop_linalg_checks(graph: torch.fx.Graph) -> None:
    """ONNX cannot raise, so `linalg.inv` and its like act as their `_ex` forms do.

    The token that ordered those checks goes too.
    """
    for node in reversed(graph.nodes):
        is_check = torch.ops.aten._linalg_check_errors.default in (node.target, *node.args[:2])
        is_unused = not node.users and (
            node.op == "get_attr"
            or node.target == "tangents_token"
            or (node.op == "call_function" and not node.is_impure())
        )
        if (is_check and not node.users) or is_unused:
            graph.erase_node(node)
