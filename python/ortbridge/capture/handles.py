"""Finds the tensors that pass from PyTorch's attention to its gradient, and nowhere else.

A graph on a GPU carries them unread. Their real dtypes, shapes and even devices are not what
tracing says: dropout's state lies on the host, but on the device while a CUDA graph is recorded.
"""

import operator

from torch.fx import Graph, Node

from ortbridge import torch_internals

_PARAMETERS = {"logsumexp", "cum_seq_q", "cum_seq_k", "philox_seed", "philox_offset"}
_PARAMETERS |= {"rng_state", "unused"}
_KERNELS = ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
_FORWARD = {f"aten._scaled_dot_product_{kernel}.default" for kernel in _KERNELS}
_BACKWARD = {name.replace(".default", "_backward.default") for name in _FORWARD}

# A node, and the index of one of its results if it has several.
Place = tuple[Node, int | None]


def takes_handles(op: object) -> bool:
    return str(op) in _BACKWARD


def _only_hands_on(node: Node) -> bool:
    def takes_unread(user: Node) -> bool:
        if not takes_handles(user.target):
            return user.op == "output"
        names = (name for name, _ in torch_internals.parameters_of(user.target))
        given = dict(zip(names, user.args, strict=False)) | user.kwargs
        return all(name in _PARAMETERS for name, value in given.items() if value is node)

    return all(map(takes_unread, node.users))


def handles_in(graph: Graph) -> set[Place]:
    found: set[Place] = set()
    for node in graph.nodes:
        if str(node.target) in _FORWARD:
            read = {user.args[1] for user in node.users if not _only_hands_on(user)}
            found |= {(node, i) for i in range(1, len(node.meta["val"])) if i not in read}
        elif takes_handles(node.target):
            for given in filter(_only_hands_on, node.all_input_nodes):
                picked = given.target is operator.getitem
                found.add(given.args[:2] if picked else (given, None))
    return found
