"""What it takes to go round AOTAutograd in a later process, for a graph that Dynamo has captured.

PyTorch's AOTAutogradCache keeps the same, but in Inductor's folder, under a key that takes the
compiler for Inductor, and with one backward graph, which must have been compiled already.
"""

import contextlib
import dataclasses
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ortbridge.torch_internals import TORCH_FOLDER, BoxedCall, tracing_lock
from ortbridge.torch_internals.fingerprints import Fingerprints, Unprovable

# These mean only what their arguments and their bodies say.
_PLAIN_HIGHER_ORDER = (
    *("autograd_function_apply", "tag_activation_checkpoint"),
    *("cond", "flex_attention", "map_impl", "scan", "while_loop"),
)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def describe(module: torch.fx.GraphModule, more: Callable[[torch.fx.Node], object]) -> list[object]:
    """Dynamo's graph, its inputs and what is known of their sizes, with `more` for each node."""
    sizes = _shape_env()
    storages: dict[int, int] = {}
    inputs = [_input(node, storages) for node in module.graph.find_nodes(op="placeholder")]
    guards = [str(guard.expr) for guard in sizes.guards]
    prints = Fingerprints()
    nodes = _nodes(module, more, prints)
    for code in prints.codes:  # One of PyTorch's functions may wrap or take another's.
        if not code.co_filename.startswith(TORCH_FOLDER):
            raise Unprovable(f"it calls {code.co_name}, which may change")
    return [nodes, inputs, guards, _knowledge(sizes)]


def _shape_env() -> Any:
    context = torch._guards.TracingContext.try_get()
    if context is None or context.fake_mode is None or context.fake_mode.shape_env is None:
        raise Unprovable("Dynamo did not capture it")
    return context.fake_mode.shape_env


def _knowledge(sizes: Any) -> list[str]:
    known = (*sizes.var_to_range.items(), *sizes.replacements.items())
    return sorted(map(str, (*known, *sizes.divisible)))


def _input(node: torch.fx.Node, storages: dict[int, int]) -> str:
    value = node.meta.get("example_value")
    if isinstance(value, _SYMBOLIC):
        return f"{type(value).__name__} {value}"
    given = getattr(node.meta.get("grapharg"), "example", None)
    if type(value) is not torch._subclasses.FakeTensor or (
        isinstance(given, torch.Tensor) and type(given) not in (torch.Tensor, torch.nn.Parameter)
    ):
        raise Unprovable(f"its input {node.name} is no plain tensor")
    if value.layout != torch.strided or value.is_nested or value.device.type != "cpu":
        raise Unprovable(f"its input {node.name} is no dense tensor on the CPU")
    storage = storages.setdefault(value.untyped_storage()._cdata, len(storages))
    return str(
        (
            (type(given), value.dtype, value.shape, value.stride(), value.storage_offset()),
            (value.requires_grad, value.is_leaf, value.is_inference(), value._is_view()),
            (value.is_conj(), value.is_neg(), storage, node.meta.get("tensor_dict")),
        )
    )


def _nodes(module: Any, more: Callable[[torch.fx.Node], object], prints: Fingerprints) -> list[Any]:
    if "_checkpoint_context_fn" in module.meta:
        raise Unprovable("a checkpoint has a policy")
    described = []
    for node in module.graph.nodes:
        target: object = node.target
        if node.op == "call_function":
            target = _function(node.target, prints)
        elif node.op == "call_method":
            target = _function(getattr(torch.Tensor, node.target, None), prints)
        elif node.op in ("get_attr", "call_module"):
            body = getattr(module, node.target, None)
            if not isinstance(body, torch.fx.GraphModule):
                raise Unprovable(f"it holds the object {node.target}")
            target = _nodes(body, more, prints)
        arguments = torch.fx.map_arg((node.args, node.kwargs), _reference)
        marks = node.meta.get("custom")
        described.append((node.op, node.name, target, prints.of((arguments, marks)), more(node)))
    return described


def _reference(node: torch.fx.Node) -> Any:
    """A set, as no argument is one."""
    return {node.name}


def _function(target: Any, prints: Fingerprints) -> str:
    """Others than PyTorch's own would bring code into the trace that no key covers."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        is_known = target.name() in _PLAIN_HIGHER_ORDER
    elif isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        is_known = str(target).startswith(("aten.", "prims.", "ortbridge."))
    elif isinstance(target, types.FunctionType):
        path = target.__code__.co_filename
        is_known = path.startswith(TORCH_FOLDER) and not target.__module__.startswith(
            ("torch._dynamo", "torch._higher_order_ops", "torch._library", "torch.distributed")
        )
    else:
        home = getattr(getattr(target, "__objclass__", target), "__module__", None) or ""
        is_known = home.partition(".")[0] in ("torch", "_operator", "math", "builtins")
    if not is_known:
        raise Unprovable(f"it calls {getattr(target, '__name__', target)}, which may change")
    return prints.of(target)


@dataclasses.dataclass(frozen=True)
class SizeGuards:
    """What tracing assumed of the sizes, beyond what Dynamo had."""

    conditions: list[Any]
    knowledge: list[str]

    @staticmethod
    def count() -> int:
        return len(_shape_env().guards)

    @classmethod
    def since(cls, count: int) -> "SizeGuards":
        sizes = _shape_env()
        return cls([guard.expr for guard in sizes.guards[count:]], _knowledge(sizes))

    def install(self) -> bool:
        """Has Dynamo guard them, if they hold for this call."""
        import sympy

        sizes = _shape_env()
        if any(
            c.xreplace(sizes.backed_var_to_val) not in (True, sympy.true) for c in self.conditions
        ):
            return False
        for condition in self.conditions:
            sizes.evaluate_expr(condition)
        return _knowledge(sizes) == self.knowledge


@dataclasses.dataclass
class Wrappers:
    """What AOTAutograd puts round compiled graphs: autograd's node, writes to inputs, aliases."""

    config: Any = None
    metadata: Any = None
    outer: Any = None
    detached: Any = ()
    saved_count: int | None = None
    saved_sizes: int = 0

    def require_plain(self) -> None:
        if self.metadata is None or self.metadata.tokens:
            raise Unprovable("it has effects, or subclasses of tensors")
        if torch._guards.TracingContext.get().guards_context.aotautograd_guards:
            raise Unprovable("it writes to inputs that share memory")

    def around(
        self,
        forward: BoxedCall,
        backward: BoxedCall | None,
        backward_module: Callable[[], torch.fx.GraphModule] | None,
    ) -> Callable[..., Any]:
        from torch._functorch._aot_autograd.aot_autograd_result import GenericAOTAutogradResult

        if backward:
            self.metadata.bw_donated_idxs = []  # See `keep_saved_tensors`.
            backward = torch.compiler.disable(backward)
        result: Any = types.SimpleNamespace(
            runtime_metadata=self.metadata,
            dispatch_wrappers=self.outer,
            maybe_subclass_meta=None,
            num_fw_outs_saved_for_bw=self.saved_count,
            indices_of_inps_to_detach=list(self.detached),
            compiled_bw=types.SimpleNamespace(
                num_symints_saved_for_bw_=self.saved_sizes, backward_state_indices=[]
            ),
            serialized_bw_module=types.SimpleNamespace(deserialize=backward_module),
        )
        call = GenericAOTAutogradResult._apply_runtime_wrappers(
            result, forward, backward, backward is not None, self.config
        )
        return lambda *arguments: call(list(arguments))


@contextlib.contextmanager
def noting_wrappers() -> Iterator[Wrappers]:
    """Listens where AOTAutograd would fill its own cache."""
    from torch._functorch._aot_autograd import graph_compile

    noted, owner = Wrappers(), threading.get_ident()

    def listening(original: Callable[..., Any]) -> Callable[..., Any]:
        def listen(*args: Sequence[Any], **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            if threading.get_ident() == owner and given["maybe_subclass_meta"] is None:
                noted.config = given["aot_config"].to_cacheable()
                noted.metadata, noted.outer = given["fw_metadata"], given["wrappers"]
                noted.detached = given.get("_indices_of_inps_to_detach", ())
                noted.saved_count = given.get("num_fw_outs_saved_for_bw")
                noted.saved_sizes = given.get("num_symints_saved_for_bw", 0)
            return original(*args, **kwargs)

        return listen

    with tracing_lock(), contextlib.ExitStack() as undo:
        for name in ("_cache_inference_info", "_cache_autograd_info"):
            undo.callback(setattr, graph_compile, name, getattr(graph_compile, name))
            setattr(graph_compile, name, listening(getattr(graph_compile, name)))
        yield noted
