"""The graphs that the backend compiles. A hit skips AOTAutograd and our compiler."""

import contextlib
import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import Any

import torch

from ortbridge import _core, disk_cache, torch_internals
from ortbridge.backend import progress
from ortbridge.backend.caching import keys
from ortbridge.backend.caching.attempts import Warnings, attempt
from ortbridge.backend.graph_compiler import GraphCompiler
from ortbridge.backend.higher_gradients import differentiable
from ortbridge.backend.higher_gradients.recipes import Recipe
from ortbridge.backend.inner_outputs import InnerOutputs
from ortbridge.backend.programs import WholeProgram
from ortbridge.backend.quantizing import Quantizer
from ortbridge.backend.unusual_tensors import with_plain_gradients
from ortbridge.capture import idle_outputs, names
from ortbridge.capture.fx_import import location_of
from ortbridge.options import Options
from ortbridge.torch_internals import BoxedCall, gradients, graph_pickles, saved_graphs
from ortbridge.torch_internals.fingerprints import Unprovable


@dataclasses.dataclass(frozen=True)
class SavedBackward:
    """The loss decides which backward program is needed, so each is an entry of its own."""

    # For a program that no process has compiled yet.
    module: bytes
    shape: idle_outputs.Shape
    quantizer: Quantizer
    # By the name of each saved activation whose strides the forward program chose, its place.
    saved_places: dict[str, int]
    # Set if the outputs that the loss ignores can be left out.
    inner_outputs: InnerOutputs | None
    recipe: Recipe | None


@dataclasses.dataclass(frozen=True)
class SavedGraph:
    guards: saved_graphs.SizeGuards
    program: WholeProgram
    # None if the program's call is all there is to do.
    wrappers: saved_graphs.Wrappers | None
    backward: SavedBackward | None


def key_of(module: torch.fx.GraphModule, options: Options) -> str | None:
    def in_messages(node: torch.fx.Node) -> object:
        return location_of(node).partition(",")[0], options.quantize and names.module_of(node)

    if keys.is_on(options):
        with attempt("A graph is not cached"), torch_internals.real_tensors():
            return keys.key(options, "graph", saved_graphs.describe(module, in_messages))
    return None


def find(key: str, options: Options) -> tuple[str, Callable[..., Any]] | None:
    """The name and the call of an entry that holds for the graph that Dynamo has just captured."""
    for name in disk_cache.variants(key):
        with attempt("A cached graph cannot be used"):
            if (saved := read(name)) and saved.guards.install():
                return name, load(name, saved, options)
    return None


def read(name: str) -> SavedGraph | None:
    content = disk_cache.read(name)
    with torch_internals.real_tensors():
        return pickle.loads(content) if content else None


def store(key: str, saved: SavedGraph) -> str:
    with torch_internals.real_tensors():
        content = pickle.dumps(saved)
    # A backward program fits only the forward program that it was compiled for.
    strides = saved.backward and saved.backward.module
    name = f"{key}-{disk_cache.digest(saved.guards, saved.program, strides)}.graph"
    disk_cache.write(name, content)
    return name


def load(name: str, saved: SavedGraph, options: Options) -> Callable[..., Any]:
    forward = saved.program.open(options)
    disk_cache.mark_used(name)
    if saved.wrappers is None:
        return lambda *arguments: forward(list(arguments))
    if saved.backward is None:
        return saved.wrappers.around(forward, None, None)
    stored = saved.backward
    module = functools.cache(lambda: graph_pickles.loads(stored.module))

    def compile_backward(graph: torch.fx.GraphModule) -> tuple[BoxedCall, GraphCompiler]:
        executable = _core.Executable.from_bytes(saved.program.executable)
        strides: Any = {n: executable.saved_strides(i) for n, i in stored.saved_places.items()}
        compiler = GraphCompiler(graph, "backward", options)
        settings = stored.quantizer.settings(compiler, (), ())
        return compiler.compile(input_strides=strides, **settings), compiler

    backward = backward_call(
        module, stored.shape, compile_backward, lambda: name, options, bool(stored.inner_outputs)
    )
    call = saved.wrappers.around(forward, backward, module)
    finder = stored.inner_outputs and gradients.node_finder(saved.wrappers.metadata)
    if finder and stored.inner_outputs:
        call = gradients.passing_missing_gradients(call, finder, stored.inner_outputs.watch)
        return differentiable(call, stored.recipe, finder, options)
    return call


def backward_call(
    module: Callable[[], torch.fx.GraphModule],
    shape: idle_outputs.Shape,
    compile_graph: Callable[[torch.fx.GraphModule], tuple[BoxedCall, GraphCompiler]],
    forward_name: Callable[[], str | None],
    options: Options,
    takes_idle: bool,
) -> BoxedCall:
    """Takes each program from the cache, if the forward graph is there, or else compiles it."""

    def program(idle: tuple[int, ...]) -> BoxedCall:
        owner = forward_name() if keys.is_on(options) else None
        name = f"{disk_cache.digest(owner)}-{disk_cache.digest(idle)}.backward"
        with attempt("A cached backward graph cannot be used"):
            if content := owner and disk_cache.read(name):
                call = pickle.loads(content).open(options)
                disk_cache.mark_used(name)
                return call
        listener = Warnings()
        with (
            progress.compiling("a backward graph"),
            listener if owner else contextlib.nullcontext(),
        ):
            call, compiler = compile_graph(idle_outputs.without(module(), idle))
        if owner:
            with attempt("A backward graph is not cached"):
                listener.require_none()
                disk_cache.write(name, pickle.dumps(whole_program(compiler)))
        return call

    def checked(idle: tuple[int, ...]) -> BoxedCall:
        left = [p - sum(gone < p for gone in idle) for p in shape.places if p not in idle]
        return with_plain_gradients(program(idle), left)

    return idle_outputs.backward(shape, checked) if takes_idle else checked(())


def whole_program(compiler: GraphCompiler) -> WholeProgram:
    if (program := compiler.whole_program()) is None:
        raise Unprovable("PyTorch runs part of it")
    return program
