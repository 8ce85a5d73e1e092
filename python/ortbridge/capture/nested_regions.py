"""Makes each call of a `nested_compile_region` a part of the graph that holds it."""

from typing import Any

from torch.fx import GraphModule, Node, map_arg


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
    inputs = region.graph.find_nodes(op="placeholder")
    made: dict[Node, Any] = dict(zip(inputs, operands, strict=True))
    with graph.inserting_before(call):
        for node in region.graph.nodes:
            if node.op not in ("placeholder", "output"):
                made[node] = copy = graph.node_copy(node, made.__getitem__)
            if node.op in ("get_attr", "call_module"):
                copy.target = f"{attribute.target}_{node.target}"
                setattr(module, copy.target, getattr(region, node.target))
    results = map_arg(region.graph.output_node().args[0], made.__getitem__)
    for result in list(call.users):
        result.replace_all_uses_with(results[result.args[1]])
        graph.erase_node(result)
    graph.erase_node(call)
    if not attribute.users:
        graph.erase_node(attribute)
    if not graph.find_nodes(op="get_attr", target=attribute.target):
        delattr(module, attribute.target)
