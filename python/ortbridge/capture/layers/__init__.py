"""Takes layers that are alike through AOTAutograd once, in a graph that records no gradients.

Each such layer is one operator while the rest is traced. Then the operators that the first one
became are put in the place of each, so the compiler sees the graph that it would have seen.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ortbridge import torch_internals
from ortbridge.capture.layers.runs import Run, alike, described
from ortbridge.capture.splicing import splice
from ortbridge.ops.key_value_cache import APPEND
from ortbridge.torch_internals import inner_graphs
from ortbridge.torch_internals.repeats.arguments import example_of

_library = torch.library.Library("ortbridge", "FRAGMENT")
_library.define("layer(int number, Tensor[] tensors, SymInt[] integers) -> Tensor[]")
_LAYER = torch.ops.ortbridge.layer.default


@dataclasses.dataclass(frozen=True)
class _Body:
    # As Dynamo has it, and in ATen operators. Both take tensors and then integers.
    captured: GraphModule
    traced: GraphModule
    path: str
    # What must be as it was for `traced` to hold.
    circumstances: object


# Of the graph that is being traced. Dynamo's lock makes that one at a time.
_layers: list[tuple[_Body, Run]] = []


def _results(number: int, tensors: list[torch.Tensor], integers: list[int]) -> list[torch.Tensor]:
    examples = (node.meta["val"] for node in _layers[number][0].traced.graph.output_node().args[0])  # type: ignore[union-attr]
    return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in examples]


torch.library.register_fake("ortbridge::layer", _results, lib=_library)


def _circumstances(inputs: list[Any]) -> object:
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    return (
        [inner_graphs.layout_under_tracing(x) for x in inputs],
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch_internals.are_plain_tensors(*tensors),
    )


def _call_layer(number: int, tensors: list[Any], integers: list[Any]) -> Any:
    body, run = _layers[number]
    if _circumstances([*tensors, *integers]) == body.circumstances:
        return _LAYER(number, tensors, integers)
    _give_slots(body.captured.graph.nodes, run)
    return torch.fx.Interpreter(body.captured).run(*tensors, *integers)


def _give_slots(nodes: Any, run: Run) -> None:
    for node, slot in zip((x for x in nodes if x.target is APPEND), run.slots, strict=True):
        node.update_arg(1, slot)


def _inputs_of(run: Run, symbols: list[Node]) -> tuple[list[Node], list[Node]]:
    """A size may be made of symbols that no input of the layer has alone."""
    tensors = [x for x in run.inputs if isinstance(example_of(x), torch.Tensor)]
    integers = [x for x in run.inputs if x not in tensors and x not in symbols]
    return tensors, [*symbols, *integers]


def _body_of(run: Run, symbols: list[Node], decompositions: Mapping[Any, Any]) -> _Body | None:
    graph, inputs = Graph(), [x for part in _inputs_of(run, symbols) for x in part]
    made = {node: graph.placeholder(f"input_{place}") for place, node in enumerate(inputs)}
    for node in run.nodes:
        made[node] = graph.node_copy(node, made.__getitem__)
    graph.output(tuple(made[node] for node in run.outputs))
    captured = torch_internals.lazy_graph_module(torch.nn.Module(), graph)
    examples = [inner_graphs.example_like(example_of(node)) for node in inputs]
    traced = inner_graphs.traced_if_pure(captured, examples, decompositions)
    if not traced or len(traced.graph.find_nodes(op="call_function", target=APPEND)) != len(
        run.slots
    ):
        return None
    return _Body(captured, traced, run.path, _circumstances(examples))


def outline(module: GraphModule, decompositions: Mapping[Any, Callable[..., Any]]) -> None:
    """Makes each layer of Dynamo's graph that has likes a single node."""
    graph = module.graph
    _layers.clear()
    if not inner_graphs.never_records_gradients(graph):
        return
    inputs = graph.find_nodes(op="placeholder")
    numbers = [x for x in inputs if isinstance(example_of(x), torch.SymInt)]
    symbols = [x for x in numbers if not described(example_of(x)).is_number]  # type: ignore[attr-defined]
    for runs in list(alike(list(graph.nodes))):
        body = None
        for run in runs:
            # What comes before it may have been replaced by now.
            run = Run(run.path, run.nodes)
            if not (body := body or _body_of(run, symbols, decompositions)):
                break
            _replace(graph, run, len(_layers), symbols)
            _layers.append((body, run))
    if _layers:
        module.recompile()


def _replace(graph: Graph, run: Run, number: int, symbols: list[Node]) -> None:
    with graph.inserting_before(run.nodes[0]):
        call = graph.call_function(_call_layer, (number, *_inputs_of(run, symbols)))
        for place, node in enumerate(run.outputs):
            result = graph.call_function(operator.getitem, (call, place))
            node.replace_all_uses_with(result, propagate_meta=True)
    for node in reversed(run.nodes):
        graph.erase_node(node)


def inline(module: GraphModule) -> None:
    """Undoes `outline`, in the graph that AOTAutograd has made."""
    graph = module.graph
    for call in graph.find_nodes(op="call_function", target=_LAYER):
        number, tensors, integers = call.args
        body, run = _layers[number]
        inner = body.traced.graph
        made = splice(
            call, inner, [*tensors, *integers], functools.partial(_adopt, module, body, run)
        )
        _give_slots(
            [made[node] for node in inner.find_nodes(op="call_function", target=APPEND)], run
        )
    if _layers:
        _layers.clear()
        graph.eliminate_dead_code()
        module.recompile()


def _adopt(module: GraphModule, body: _Body, run: Run, copy: Node) -> None:
    if copy.op == "get_attr":
        held = operator.attrgetter(str(copy.target))(body.traced)
        copy.target = f"constant_{copy.name}"
        setattr(module, copy.target, held)
    copy.meta["nn_module_stack"] = {
        call: (path.replace(body.path, run.path, 1), kind)
        for call, (path, kind) in copy.meta.get("nn_module_stack", {}).items()
    }
