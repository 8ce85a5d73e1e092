"""Makes each call of a `nested_compile_region` a part of the graph that holds it."""

from typing import Any

from torch.fx import GraphModule, Node

from ortbridge.capture.splicing import splice


def _is_region(node: Node) -> bool:
    is_higher = getattr(node.target, "namespace", None) == "higher_order"
    return is_higher and node.target.name() == "invoke_subgraph"  # type: ignore[union-attr]


def inline(module: GraphModule) -> None:
    for child in module.children():
        if isinstance(child, GraphModule):
            inline(child)
    calls = list(filter(_is_region, module.graph.nodes))
    for call in calls:
        _replace(module, call)
    if calls:
        module.recompile()


def _replace(module: GraphModule, call: Node) -> None:
    graph = module.graph
    attribute, _, *operands = list[Any](call.args)
    region = getattr(module, attribute.target)

    def adopt(copy: Node) -> None:
        if copy.op in ("get_attr", "call_module"):
            held = getattr(region, str(copy.target))
            copy.target = f"{attribute.target}_{copy.target}"
            setattr(module, copy.target, held)

    splice(call, region.graph, operands, adopt)
    if not attribute.users:
        graph.erase_node(attribute)
    if not graph.find_nodes(op="get_attr", target=attribute.target):
        delattr(module, attribute.target)
