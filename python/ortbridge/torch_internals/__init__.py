"""The only package that may import PyTorch's private APIs: look here first when PyTorch changes."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: F401

from ortbridge.torch_internals.releases import rely_on

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def compiled_graph_count() -> int:
    """How many graphs Dynamo has given to backends in this process."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def import_compilers() -> None:
    """Loads what torch.compile, torch.export and the exporters load at their first use."""
    import torch._dynamo
    import torch._inductor.compile_fx
    import torch.export._trace
    import torch.onnx._internal.exporter._compat  # noqa: F401


def tracing_lock() -> contextlib.AbstractContextManager[Any]:
    """Dynamo holds this while it compiles. Tracing changes much of PyTorch for all threads."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def is_our_backend(backend: Any) -> bool:
    """Looks through the wrappers of `torch.compile`, of Dynamo and of its DDP optimizer."""
    while backend is not None:
        inner = (
            getattr(backend, "_torchdynamo_orig_backend", None)
            or getattr(backend, "compiler_fn", None)
            or getattr(getattr(backend, "__self__", None), "backend_compile_fn", None)
        )
        if inner is None:
            break
        backend = inner
    return str(getattr(backend, "__module__", "")).startswith("ortbridge.backend")


def is_traced() -> bool:
    """Whether this thread traces the caller. `torch.compiler.is_compiling` tells of any thread."""
    if torch.compiler.is_dynamo_compiling() or torch._C._is_tracing():
        return True
    if is_fx_symbolic_tracing():
        frames = traceback.walk_stack(sys._getframe())
        return any(frame.f_code is torch.fx.Tracer.trace.__code__ for frame, _ in frames)
    fake = torch._C._TorchDispatchModeKey.FAKE
    return torch.compiler.is_compiling() and torch._C._get_dispatch_mode(fake) is not None


def wait_for_other_tracers() -> None:
    """While another thread exports or traces, Dynamo would run a model eagerly, or raise."""
    if torch.compiler.is_exporting() or is_fx_symbolic_tracing():
        with tracing_lock():
            pass


def is_error_of_traced_operator(error: Exception) -> bool:
    """Dynamo's report that an operator refused its arguments."""
    from torch._dynamo.exc import TorchRuntimeError

    return isinstance(error, TorchRuntimeError)


def is_error_of_tracing(error: Exception) -> bool:
    """Dynamo's own failure, as against one of the model's operators or of the backend."""
    from torch._dynamo.exc import InternalTorchDynamoError

    return isinstance(error, InternalTorchDynamoError)


def global_module_hooks() -> str:
    """Differs for each set of the hooks that all modules run."""
    hooks = torch.nn.modules.module
    if not (
        hooks._global_forward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_backward_pre_hooks
        or hooks._global_backward_hooks
    ):
        return "()"
    forward = (*hooks._global_forward_pre_hooks, *hooks._global_forward_hooks)
    return str((*forward, *hooks._global_backward_pre_hooks, *hooks._global_backward_hooks))


def drop_profiler_marks() -> None:
    """Keeps two calls that only torch.profiler needs out of the frame that Dynamo is converting.

    They time the gathering of a graph's arguments, and take a tenth of a tiny model's call.
    """
    from torch._dynamo import config, symbolic_convert

    rely_on(symbolic_convert, "tls")
    if translator := getattr(symbolic_convert.tls, "current_tx", None):
        rely_on(config, "record_runtime_overhead")
        rely_on(translator.output, "add_cleanup_hook")
        scope = contextlib.ExitStack()
        scope.enter_context(config.patch(record_runtime_overhead=False))
        translator.output.add_cleanup_hook(scope.close)


def empty_on_host() -> Callable[..., torch.Tensor]:
    """`torch.empty_strided(sizes, strides, dtype)` with no dispatch, in half the time."""
    return torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def ignored_logger_methods() -> set[Callable[..., Any]]:
    from torch._dynamo import config

    return config.ignore_logger_methods


def extension_path() -> str:
    """PyTorch's extension module, which links to its other libraries."""
    return torch._C.__file__


def handle_converters() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """From a tensor to a capsule with a new handle of PyTorch's C interface, and back for a list.

    The form for one capsule would never free the handle.
    """
    aoti: Any = torch._C._aoti
    return aoti.unsafe_alloc_void_ptr_from_tensor, aoti.alloc_tensors_by_stealing_from_void_ptrs


def autocast_disabled() -> contextlib.AbstractContextManager[None]:
    return torch._C._DisableAutocast()


def process_group_named(name: str) -> Any:
    from torch.distributed.distributed_c10d import _resolve_process_group

    return _resolve_process_group(name)  # type: ignore[arg-type]


def gather_flat(group: Any, target: torch.Tensor, source: torch.Tensor) -> None:
    group._allgather_base(target, source).wait()


def reduce_scatter_flat(
    group: Any, target: torch.Tensor, source: torch.Tensor, options: Any
) -> None:
    group._reduce_scatter_base(target, source, options).wait()


def is_compiled_module(module: torch.nn.Module) -> bool:
    from torch._dynamo.eval_frame import OptimizedModule

    return isinstance(module, OptimizedModule)


def make_parametrizable(module: torch.nn.Module) -> None:
    """Gives the module the class of its own that holds its parametrized tensors."""
    torch.nn.utils.parametrize._inject_new_class(module)


def uncompiled(model: Any) -> Any:
    """The module inside a compiled one."""
    return model._orig_mod if is_compiled_module(model) else model


# AOTAutograd and the graphs that it makes.


def aot_autograd(**settings: Any) -> Callable[..., Callable[..., Any]]:
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(**settings)


def min_cut_partition(joint: torch.fx.GraphModule, inputs: object, **settings: Any) -> Any:
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return min_cut_rematerialization_partition(joint, inputs, **settings)


def core_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import _core_aten_decompositions_post_autograd

    return dict(_core_aten_decompositions_post_autograd())


def decomposition_of(op: Any) -> Callable[..., Any]:
    from torch._decomp import decomposition_table

    return decomposition_table[op]


def forward_metadata() -> Any:
    context = torch._guards.TracingContext.try_get()
    return context and context.fw_metadata


def unwritten_static_inputs() -> set[int]:
    """The places of the parameters and buffers that the graph being compiled does not write."""
    metadata = forward_metadata()
    if not metadata:
        return set()
    written = {i for i, info in enumerate(metadata.input_info) if info.mutates_data}
    return set(metadata.static_input_indices) - written


def source_of(placeholder: torch.fx.Node) -> str:
    """How Dynamo reached an input of its graph, as Python text, or ""."""
    name = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "name", "")
    return str(name() if callable(name) else name)


def captured_place(placeholder: torch.fx.Node) -> int | None:
    """For an input of an AOTAutograd graph: which of Dynamo's inputs it is, or is part of."""
    described = placeholder.meta.get("desc")
    while type(described).__name__ == "SubclassGetAttrAOTInput":
        described = getattr(described, "base", None)
    is_plain = type(described).__name__ == "PlainAOTInput"
    return getattr(described, "idx", None) if is_plain else None


def is_pure() -> bool:
    """Whether the inference graph being compiled has no effect, and only results of their own."""
    metadata = forward_metadata()
    return (
        bool(metadata)
        and not metadata.tokens
        and metadata.grad_enabled_mutation is None
        and not any(info.mutates_data or info.mutates_metadata for info in metadata.input_info)
        and all(
            info.output_type.name in ("non_alias", "unsafe_view_alias")
            for info in metadata.output_info
        )
    )


def leaves_no_work_to_wrappers() -> bool:
    """They also mark the free sizes of results, for the sake of the graph after a break."""
    from torch._dynamo import symbolic_convert

    translator = getattr(symbolic_convert.tls, "current_tx", None)
    is_last = translator and not translator.output.compile_subgraph_reason.graph_break
    return is_pure() and (
        is_last or not any(x.dynamic_dims for x in forward_metadata().output_info)
    )


def same_plain_signature(captured: torch.fx.GraphModule, traced: torch.fx.GraphModule) -> bool:
    """Whether AOTAutograd took Dynamo's inputs and outputs over one for one."""
    from torch._subclasses import FakeTensor

    plain = (FakeTensor, torch.SymInt)

    def signature(module: Any) -> tuple[list[Any], list[Any]]:
        return module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]

    return all(
        len(before) == len(after)
        and all(type(getattr(n, "meta", {}).get("example_value")) in plain for n in before)
        for before, after in zip(signature(captured), signature(traced), strict=True)
    )


def keep_saved_tensors() -> None:
    """Says that the backward graph overwrites nothing, without which `retain_graph` raises."""
    if metadata := forward_metadata():
        rely_on(metadata, "bw_donated_idxs")
        metadata.bw_donated_idxs = []


# Takes a list of arguments, which it may empty, and gives a list of results.
BoxedCall = Callable[[list[Any]], Any]


def boxed(call: Any) -> Any:
    """Marks a callable as taking one list of arguments."""
    call._boxed_call = True
    return call


def lazy_graph_module(root: torch.nn.Module, graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """A module whose Python code is written only if it is called."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    return _LazyGraphModule(root, graph)


def is_composite(op: Any) -> bool:
    """Whether the dispatcher takes `op` apart into other operators."""
    if not is_aten_like(op) or not torch._C._dispatch_has_kernel(op.name()):
        return False
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def composite_overridden(
    op: Any, function: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Has the Python dispatcher, which only tracing uses, try `function` for a composite `op`."""

    def kernel(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return original(*args, **kwargs) if result is NotImplemented else result

    return _composite_through(op, kernel)


def composite_surrounded(
    op: Any, context: Callable[[], contextlib.AbstractContextManager[Any]]
) -> contextlib.AbstractContextManager[None]:
    """Has the Python dispatcher take a composite `op` apart inside `context`."""

    def kernel(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    return _composite_through(op, kernel)


@contextlib.contextmanager
def _composite_through(op: Any, kernel: Callable[..., Any]) -> Iterator[None]:
    """The table is the process's, so the change holds under the lock, and for this thread alone."""
    rely_on(op, "py_kernels", "_dispatch_cache", "_op_dk")
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    owner = threading.get_ident()

    def through(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != owner:
            return original(*args, **kwargs)
        return kernel(original, *args, **kwargs)

    with tracing_lock():
        before = dict(op.py_kernels)
        for key in {composite} | (before.keys() & {torch._C.DispatchKey.Autograd}):
            original = before.get(key) or functools.partial(op._op_dk, composite)
            op.py_kernels[key] = functools.partial(through, original)
        op._dispatch_cache.clear()
        try:
            yield
        finally:
            for key in op.py_kernels.keys() - before.keys():
                del op.py_kernels[key]
            op.py_kernels.update(before)
            op._dispatch_cache.clear()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Lets a decomposition call operators on fake tensors and leave nothing in the graph."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    mode = torch._guards.detect_fake_mode()
    quiet: Any = contextlib.nullcontext()
    if mode is not None and mode.shape_env is not None:
        quiet = mode.shape_env.ignore_fresh_unbacked_symbols()
    with disable_proxy_modes_tracing(), quiet:
        yield


def real_tensors() -> contextlib.AbstractContextManager[Any]:
    """Steps out of all tracing."""
    return torch.utils._python_dispatch._disable_current_modes()


def is_operator(target: object) -> bool:
    """An ATen, library or higher-order operator."""
    return isinstance(target, torch._ops.OperatorBase)


def is_aten_like(target: object) -> bool:
    """An operator with a schema."""
    return isinstance(target, torch._ops.OpOverload)


def is_symbolic(node: torch.fx.Node) -> bool:
    """Whether the node reads a size, or does arithmetic on Python numbers."""
    return not is_operator(node.target) or str(node.target).startswith(
        ("aten.sym_size", "aten.sym_stride", "aten.sym_numel", "aten.sym_storage_offset")
    )


@functools.cache
def parameters_of(op: Any) -> list[tuple[str, Any]]:
    """The name and the default of each parameter."""
    return [(parameter.name, parameter.default_value) for parameter in op._schema.arguments]


@functools.cache
def schema_of(op: Any) -> tuple[list[str], list[str]]:
    """The type of each parameter and of each result, such as "Optional[Tensor]"."""
    parameters, results = op._schema.arguments, op._schema.returns
    return [str(x.real_type) for x in parameters], [str(x.real_type) for x in results]


def may_be_written(traced: torch.Tensor, assigned: list[torch.Tensor]) -> bool:
    """Whether Dynamo's graph may write to a tensor of its own. It does not count assignments."""
    return (
        traced.is_inference()
        or traced._version != 0
        or any(torch._C._is_alias_of(traced, x) for x in assigned)  # type: ignore[attr-defined]
    )


def may_return_view(target: Any) -> bool:
    if not is_aten_like(target) or target.namespace not in ("aten", "prims"):
        return False
    return target.is_view or target is torch.ops.aten._unsafe_view.default


def has_effect(node: torch.fx.Node) -> bool:
    """Whether the node writes memory or has another effect that gives it a place in the order."""
    if is_aten_like(node.target):
        op: Any = node.target
        return bool(op._schema.is_mutable) or op.namespace in ("_c10d_functional", "_dtensor")
    return node.is_impure(impure_random=False)


def traced_dim_order(traced: torch.Tensor) -> list[int]:
    """The dimensions of a fake tensor, from the largest stride to the smallest."""
    hints = [s if isinstance(s, int) else s.node.hint or 0 for s in traced.stride()]
    return sorted(range(traced.ndim), key=lambda d: -hints[d])


def heeding_modes(call: BoxedCall, name: str, in_dual_level: Callable[[Any], None]) -> BoxedCall:
    """`call`, shown by name in torch.profiler. Under forward-mode AD, `in_dual_level` comes first.

    Both take a single frame, and `record_function` would cost even when the profiler is off.
    """
    profiler, forward_ad = torch.autograd.profiler, torch.autograd.forward_ad

    def heeding(arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            in_dual_level(arguments)
        if not profiler._is_profiler_enabled:
            return call(arguments)
        with profiler.record_function(name):
            return call(arguments)

    return heeding


def is_batched(tensor: torch.Tensor) -> bool:
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def is_implicit_zero(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def is_ragged(number: object) -> bool:
    """The size of a nested tensor's jagged axis, which is no number."""
    return isinstance(number, torch.SymInt) and number.node.is_nested_int()


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call of an operator writes to."""
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [value for value in pytree.tree_leaves(written) if isinstance(value, torch.Tensor)]


def has_been_compiled(model: Any) -> bool:
    """Whether `model` came from torch.compile, or is a module after `module.compile()`."""
    wrapper = hasattr(model, "_torchdynamo_orig_callable") or is_compiled_module(model)
    return wrapper or getattr(model, "_compiled_call_impl", None) is not None


def assert_all(condition: torch.Tensor, message: str) -> None:
    """Makes the traced graph raise `message` when it runs, unless all of `condition` holds."""
    torch._assert_async(condition.all(), message)


def memory_format_of(tensor: torch.Tensor) -> torch.memory_format:
    """The format that PyTorch gives the result of an operator that keeps its input's."""
    return torch._prims_common.suggest_memory_format(tensor)


def composite(op: Any) -> Callable[..., Any]:
    """PyTorch's own definition of a composite operator, whatever overrides it."""
    return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def are_plain_tensors(*tensors: torch.Tensor | None) -> bool:
    """False under a subclass, vmap or forward-mode AD, which know only PyTorch's operators."""
    return (
        not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not any(
            x.is_nested or torch.utils._python_dispatch.is_traceable_wrapper_subclass(x)
            for x in tensors
            if x is not None
        )
    )
