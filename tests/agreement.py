"""Compiles a function and holds it to eager PyTorch's answers."""

import copy
import dataclasses
from collections import Counter

import torch
from torch.utils import _pytree as pytree

from ortbridge import observers


@dataclasses.dataclass
class Record:
    """What was compiled. Nodes are counted by type, such as "Gemm", with no domain."""

    graphs: list
    outputs: object

    def _count(self, kinds, field):
        counts = Counter()
        for graph in self.graphs:
            for partition in graph.partitions if graph.kind in kinds else ():
                for op, count in getattr(partition, field).items():
                    counts[op.rpartition(".")[2]] += count
        return counts

    @property
    def nodes(self):
        return self._count(("inference", "forward"), "node_counts")

    @property
    def backward_nodes(self):
        return self._count(("backward",), "node_counts")

    @property
    def prologue_nodes(self):
        return self._count(("inference", "forward"), "prologue_counts")


def twin(value, requires_grad=False):
    """A copy with the same strides and storage offset."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_neg() or value.is_conj():
        return value
    result = value.new_empty(0).set_(
        value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride()
    )
    return result.requires_grad_(
        requires_grad and (value.is_floating_point() or value.is_complex())
    )


def tensors_in(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def assert_same(actual, expected, what, strides=False, **tolerance):
    pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True)
    for index, (got, wanted) in enumerate(pairs):
        name = f"{what} {index}"
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted, name
            continue
        torch.testing.assert_close(
            got, wanted, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}", **tolerance
        )
        if strides and wanted.numel() and wanted.layout == torch.strided:
            assert _steps(got) == _steps(wanted), f"{name} has other strides"


def _steps(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _random_like(root, generator):
    dtype = torch.complex64 if root.is_complex() else None
    return torch.randn(root.shape, generator=generator, dtype=dtype).to(root)


def _run(function, owner, args, grad):
    """Gives the outputs, the arguments and buffers afterwards, and the gradients."""
    args = pytree.tree_map(lambda value: twin(value, grad), args)
    is_module = isinstance(owner, torch.nn.Module)
    with torch.set_grad_enabled(grad):
        outputs = function(*args)
    state = [tensors_in(args), list(owner.buffers()) if is_module else []]
    if not grad:
        return outputs, state, []
    leaves = tensors_in(args) + (list(owner.parameters()) if is_module else [])
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    roots = [output for output in tensors_in(outputs) if output.requires_grad]
    generator = torch.Generator().manual_seed(0)
    weights = [_random_like(root, generator) for root in roots]
    return outputs, state, torch.autograd.grad(roots, leaves, weights, materialize_grads=True)


def check(
    function,
    *args,
    grad=False,
    dynamic=None,
    then=(),
    rtol=None,
    atol=None,
    strides=True,
    optimize=True,
    **options,
):
    """Compares values, dtypes, shapes, strides, mutation and, with `grad`, gradients.

    `then` holds more tuples of arguments for the same compiled function. `options` go to the
    backend, and `strict` is on unless they say otherwise.
    """
    torch.compiler.reset()
    reference = copy.deepcopy(function) if isinstance(function, torch.nn.Module) else function
    options = {"strict": True} | options
    compiled = torch.compile(
        function, backend="ortbridge", dynamic=dynamic, fullgraph=options["strict"], options=options
    )
    tolerance = {} if rtol is None and atol is None else {"rtol": rtol or 0, "atol": atol or 0}
    with observers.observe(optimize=optimize) as observer:
        for arguments in (args, *then):
            expected = _run(reference, reference, arguments, grad)
            actual = _run(compiled, function, arguments, grad)
            assert_same(actual[0], expected[0], "output", strides, **tolerance)
            assert_same(actual[1], expected[1], "argument or buffer", **tolerance)
            assert_same(actual[2], expected[2], "gradient", **tolerance)
    assert observer.graphs, "nothing was compiled"
    return Record(observer.graphs, actual[0])
