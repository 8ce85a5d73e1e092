"""Tracing outside Dynamo and AOTAutograd."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ortbridge.torch_internals import pytree, tracing_lock


@contextlib.contextmanager
def faking(mode: Any) -> Iterator[None]:
    from torch._dispatch.python import enable_python_dispatcher

    with mode, enable_python_dispatcher(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def traced(
    function: Callable[..., Any],
    examples: Sequence[Any],
    mode: Any,
    decompositions: Mapping[Any, Any],
) -> GraphModule:
    """`examples` are values of a graph that was traced in the fake `mode`."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with faking(mode):
        distinct = [x.detach() if isinstance(x, torch.Tensor) else x for x in examples]
        return make_fx(lambda *given: function(*given), dict(decompositions))(*distinct)


def traced_with_autograd(
    function: Callable[..., Any],
    examples: Sequence[torch.Tensor],
    decompositions: Mapping[Any, Any],
) -> GraphModule:
    """At the sizes of real `examples`. The function may write, and may call `autograd.grad`."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._functorch._aot_autograd import functional_utils
    from torch._subclasses.functional_tensor import FunctionalTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def functional(*given: Any) -> Any:
        with FunctionalTensorMode():
            results = function(*map(functional_utils.to_fun, given))
            return pytree.tree_map(functional_utils.from_fun, results)

    mode = torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with tracing_lock(), torch.fx.traceback.preserve_node_meta(), enable_python_dispatcher():
        fakes = [mode.from_tensor(x.detach(), static_shapes=True) for x in examples]
        with mode, torch.autograd.set_multithreading_enabled(False):
            module = make_fx(functional, dict(decompositions))(*fakes)
    module.graph.eliminate_dead_code()
    return module


def indexing_by_scalar_tensors() -> contextlib.AbstractContextManager[Any]:
    """Under vmap, `table[index]` would ask an index of rank 0 for its number."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()
