"""One traced call of a module, and its copies for modules that are like it."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._ordered_set import OrderedSet

from ortbridge.torch_internals.repeats import paths
from ortbridge.torch_internals.repeats.arguments import Arguments, Nodes, example_of, node_of
from ortbridge.torch_internals.repeats.likeness import Likeness, is_plain_tensor, layout_of

# Where this attribute is symbolic and only passed to operators, each copy gets its own number.
LAYER_INDEX = r".*\.layer_idx"
_BY_ADDRESS = {"ID_MATCH", "NN_MODULE", "DICT_VERSION", "WEAKREF_ALIVE", "FUNCTION_MATCH"}
_MEMBER = re.compile(r"\._modules\[(['\"])([^'\"\]]+)\1\]")

log = logging.getLogger("ortbridge.repeats")


class _Unlike(Exception):
    """The call has to be traced."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise _Unlike(reason)


class TracedCall:
    def __init__(
        self,
        module: Any,
        depth: int,
        arguments: Arguments,
        nodes: list[torch.fx.Node],
        read: Any,
        result: Any,
    ) -> None:
        self._module = module.value
        self._source = paths.bare(module.source)
        self._path = _MEMBER.sub(r".\2", module.get_nn_module_stack_source().name)
        # How many calls of modules lie around it.
        self._depth = depth
        self._arguments = arguments
        self._nodes = nodes
        self._read = read
        self._result = result
        self._results = Arguments(result)
        self._dependencies: _Dependencies | None = None

    @classmethod
    def record(
        cls, trace: Callable[[], Any], module: Any, tx: Any, arguments: Arguments
    ) -> tuple[Any, "TracedCall | None"]:
        """The result of `trace`, and what it takes to copy the call."""
        tracer = tx.output.current_tracer
        last = next(reversed(tracer.graph.nodes), None)
        outer, read = tracer.traced_sources, OrderedSet[Any]()
        tracer.traced_sources = read
        try:
            result = trace()
        finally:
            outer.update(read)
            tracer.traced_sources = outer
        new = itertools.takewhile(lambda node: node is not last, reversed(tracer.graph.nodes))
        nodes = [node for node in new if node.op != "placeholder"][::-1]
        if (last and last._erased) or not arguments.keep_their_layouts():
            return result, None
        return result, cls(module, len(tx.nn_module_stack), arguments, nodes, read, result)

    def copy_for(self, module: Any, tx: Any, arguments: Arguments) -> Any:
        """The result of the call for these arguments, or None if it has to be traced."""
        try:
            return self._copy_for(module, tx, arguments)
        except _Unlike as reason:
            log.debug("%s is traced, since beside %s %s.", module.source.name, self._path, reason)
            return None

    def _copy_for(self, module: Any, tx: Any, arguments: Arguments) -> Any:
        output = tx.output
        nodes = self._arguments.nodes_in(arguments)
        _require(nodes is not None, "its arguments differ")
        likeness = Likeness.of(self._module, module.value)
        _require(likeness, "its attributes differ")
        assert nodes is not None
        assert likeness
        self._check_nodes(nodes, output)
        if self._dependencies is None:
            self._dependencies = _Dependencies(self._module, self._source, self._read, tx)
        move = paths.Move(self._source, paths.bare(module.source))
        inputs = self._dependencies.take_over(module.value, likeness, move, tx)
        # Nothing below can fail.
        moved, number = inputs | nodes, len(output.graph.nodes)
        path = _MEMBER.sub(r".\2", module.get_nn_module_stack_source().name)
        for node in self._nodes:
            made = moved[node] = output.graph.node_copy(node, lambda x: moved.get(x, x))
            inner = [*node.meta.get("nn_module_stack", {}).items()][self._depth :]
            made.meta["nn_module_stack"] = tx.nn_module_stack | {
                f"{key}/{number}": (name.replace(self._path, path, 1), kind)
                for key, (name, kind) in inner
            }
        given = {node_of(leaf): leaf for leaf in arguments.leaves}
        return _rebuilt(self._result, functools.cache(lambda n: _tensor(n, moved, given, tx)))

    def _check_nodes(self, arguments: Nodes, output: Any) -> None:
        from torch._dynamo.variables import ConstantVariable, TupleVariable

        for node in self._nodes:
            _require(node.op in ("call_function", "call_method"), "it holds a graph or a constant")
            _require(not node.meta.get("unbacked_bindings"), "its sizes depend on the data")
        # The first call may have got to such a tensor in two ways, and the copy needs only one.
        replaced = {node for node, like in arguments.items() if node is not like}
        _require(all(node.op != "placeholder" for node in replaced), "an input is its argument")
        _require(replaced.isdisjoint(_stored_nodes(output)), "an object holds its argument")

        is_tuple = type(self._result) is TupleVariable
        returned = [x.realize() for x in (self._result.items if is_tuple else [self._result])]
        is_plain = all(node_of(x) or type(x) is ConstantVariable for x in returned)
        _require(is_plain and self._results.keep_their_layouts(), "its result is no plain tensor")
        fresh = [n for n in dict.fromkeys(map(node_of, returned)) if n and n not in arguments]
        own = set(self._nodes)
        _require(own.issuperset(fresh), "it returns a tensor that it did not make")
        outer = {x for node in self._nodes for x in node.all_input_nodes if x not in own}
        memory = [*{*_storages(outer)}, *_storages(fresh)]
        is_view = any(example_of(node)._base is not None for node in fresh)
        _require(len({*memory}) == len(memory) and not is_view, "its result is a view")


class _Dependencies:
    """All that a call has read of its module."""

    def __init__(self, module: torch.nn.Module, source: Any, read: Any, tx: Any) -> None:

        output = tx.output

        @functools.cache
        def is_own(path: Any) -> bool:
            return source.name in path.name and source in (path, *paths.steps_to(path))

        def other_side(guard: Any) -> Any:
            return getattr(guard.create_fn, "keywords", {}).get(
                "source_b", guard.originating_source
            )

        self._guards = [
            g for g in output.guards if is_own(g.originating_source) or is_own(other_side(g))
        ]
        self._ordered = list(filter(is_own, output.guard_on_key_order))
        self._inputs = {
            argument.source: node
            for node in output.graph.find_nodes(op="placeholder")
            if (argument := node.meta.get("grapharg"))
            and argument.source
            and is_own(argument.source)
        }
        self._indices = {
            x.source for x in output.tracked_fakes if is_own(x.source) and not _is_fixed(x.fake)
        }
        for index in self._indices:
            _require(re.fullmatch(LAYER_INDEX, index.name), "a size or a number of its own varies")
            _require(_is_only_passed_on(self._inputs.get(index), output), "it reads its index")
        # Each with whether only its type counts.
        kinds = [(g.originating_source, g.create_fn_name()) for g in self._guards]
        self._checks = [
            *dict.fromkeys(
                [*kinds, *((x, "TENSOR_MATCH") for x in self._inputs if x not in self._indices)]
            )
        ]
        _require(
            {source, *paths.steps_to(source)}.isdisjoint(map(paths.bare, read)),
            "it finds itself by a path",
        )
        outside = [x for x in read if not is_own(x)]
        around = [x for x in paths.steps_to(source) if x.name != source.name]
        try:
            self._values_in = paths.reader([x for x, _ in self._checks], source, tx)
            self._values = self._values_in(module)
            reached = paths.reader([*outside, *filter(is_own, read)], source, tx)(module)
            holders = paths.reader(around, source, tx)(module)
        except Exception as error:
            raise _Unlike(f"what it reads cannot be found: {error}") from error
        self._outside = {*map(id, _with_members(reached[: len(outside)], set()))}
        is_enclosed = {*map(id, holders)}.isdisjoint(map(id, filter(_holds_layers, reached)))
        _require(is_enclosed, "it reads a module that holds it")

    def take_over(
        self, module: Any, likeness: Likeness, move: paths.Move, tx: Any
    ) -> dict[Any, Any]:
        """Guards all that in `module`, and gives its inputs for those of the first."""
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.variables.builder import VariableBuilder

        effects = tx.output.side_effects
        for each in likeness.unshared():
            _require(id(each) not in self._outside, "it reads a layer from outside")
            _require(
                each not in effects or not effects.is_modified(effects[each]), "it has changed"
            )
        try:
            values = self._values_in(module)
        except Exception as error:
            raise _Unlike(f"it lacks something: {error}") from error
        inputs: dict[Any, Any] = {}
        for (source, kind), ours, theirs in zip(self._checks, self._values, values, strict=True):
            if kind == "TYPE_MATCH" and isinstance(ours, int | float | str):
                _require(type(ours) is type(theirs), f"{source.name} has another type")
            else:
                is_same = likeness.matches(ours, theirs) and (
                    ours is theirs or kind not in _BY_ADDRESS
                )
                _require(is_same, f"{source.name} differs")
            node = self._inputs.get(source)
            if source in self._indices:
                inputs[node] = theirs
                install_guard(move.source(source).make_guard(GuardBuilder.CONSTANT_MATCH))
            elif kind == "TENSOR_MATCH":
                like = node_of(VariableBuilder(tx, move.source(source))(theirs).realize())
                _require(like and _is_fixed(example_of(like)), f"{source.name} varies")
                inputs[node] = like
        _require(inputs.keys() >= {*self._inputs.values()}, "it has an input that is no tensor")
        tx.output.guard_on_key_order.update(map(move.source, self._ordered))
        install_guard(
            *(move.guard(g) for g in self._guards if g.create_fn_name() != "TENSOR_MATCH")
        )
        return inputs


def _holds_layers(value: object) -> bool:
    return isinstance(value, torch.nn.Module | list | tuple | dict)


def _with_members(values: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    """Dynamo notes that a container is read, but not each time that a member is."""
    for value in values:
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            if type(value) is dict or isinstance(value, list | tuple | set | frozenset):
                yield from _with_members([*value, *getattr(value, "values", tuple)()], seen)


def _is_fixed(fake: Any) -> bool:
    return is_plain_tensor(fake) and not fake._has_symbolic_sizes_strides


def _is_only_passed_on(node: torch.fx.Node | None, output: Any) -> bool:
    """Whether no branch, and no size, has depended on this integer."""
    if node is None or not isinstance(number := example_of(node), torch.SymInt):
        return False
    symbol, sizes = number.node.expr, output.shape_env
    if not symbol.is_Symbol or any(symbol in guard.expr.free_symbols for guard in sizes.guards):
        return False
    results = [example_of(user) for user in node.users if user.users]
    return all(
        is_plain_tensor(x) and str(symbol) not in re.findall(r"\w+", str(layout_of(x)))
        for x in results
    )


def _storages(nodes: Iterable[torch.fx.Node]) -> list[int]:
    return [x.untyped_storage()._cdata for x in map(example_of, nodes) if is_plain_tensor(x)]


def _stored_nodes(output: Any) -> set[torch.fx.Node | None]:
    """The tensors that the frame has put into objects from before it."""
    from torch._dynamo.variables.base import VariableTracker

    effects, found = output.side_effects, set[torch.fx.Node | None]()
    changed = [x for x in effects.id_to_variable.values() if x.source and effects.is_modified(x)]
    seen: dict[int, Any] = {}

    def visit(variable: Any) -> None:
        found.add(node_of(variable))
        VariableTracker.visit(visit, effects.store_attr_mutations.get(variable, {}), seen)

    VariableTracker.visit(visit, changed, seen)
    return found


def _rebuilt(result: Any, tensor: Callable[[torch.fx.Node], Any]) -> Any:
    from torch._dynamo.variables import ConstantVariable, TupleVariable

    result = result.realize()
    if type(result) is TupleVariable:
        return TupleVariable([_rebuilt(item, tensor) for item in result.items])
    return tensor(node) if (node := node_of(result)) else ConstantVariable.create(result.value)


def _tensor(node: torch.fx.Node, moved: Nodes, given: dict[Any, Any], tx: Any) -> Any:
    """A result has an example of its own, as the caller may write to it."""
    from torch._dynamo.variables.builder import construct_tensor_variable
    from torch._dynamo.variables.tensor import TensorVariable

    if moved[node] in given:
        return given[moved[node]]
    old = example_of(node)
    with tx.fake_mode:
        new = old.new_empty_strided(old.shape, old.stride())
        if old.requires_grad:
            new.copy_(old)
    proxy = torch.fx.Proxy(moved[node], tx.output.current_tracer)
    return construct_tensor_variable(TensorVariable, tx, proxy, new, None, {})
