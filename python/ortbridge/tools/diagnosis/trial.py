"""Calls a model again and again from one state, and leaves the user's tensors as they were."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ortbridge.backend import backend
from ortbridge.capture.weights import check_kept_names
from ortbridge.compiler import FallbackWarning
from ortbridge.module import ORTModule
from ortbridge.options import Options
from ortbridge.tools import model_state
from ortbridge.tools.outputs import cotangents, differentiable, named_tensors
from ortbridge.torch_internals import has_been_compiled, pytree

GRADIENT = "gradient of "

Answer = dict[str, torch.Tensor]


def module_of(model: Any) -> nn.Module | None:
    """The module that `model` is, or that it is a method of."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, nn.Module) else None


@contextlib.contextmanager
def compiled_afresh(model: Any, options: dict[str, Any] | None) -> Iterator[Callable[..., Any]]:
    """The model on our backend, with Dynamo's caches empty before and after.

    What is cached would compile unseen, and what we left would use up the user's budget of graphs.
    """
    owner = module_of(model)
    if has_been_compiled(model) or has_been_compiled(owner) or isinstance(owner, ORTModule):
        if options is not None:
            raise ValueError(
                "ortbridge: this model is compiled already, and keeps its own options."
            )
        compiled = model
    else:
        parsed = Options.parse(options)
        if owner is not None:
            check_kept_names(parsed, owner)
        compiled = torch.compile(model, backend=backend, options=options)
    torch.compiler.reset()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            yield compiled
    finally:
        torch.compiler.reset()


def _leaves_behind(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that a backward pass would reach, those in closures too."""
    leaves = {id(tensor): tensor for tensor in outputs if tensor.is_leaf}
    pending: list[Any] = [tensor.grad_fn for tensor in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves[id(leaf)] = leaf
        pending += [before for before, _ in node.next_functions]
    return list(leaves.values())


def copy_of(arguments: Any) -> Any:
    """A copy with the same strides and sharing, cut off from autograd's history. Weights stay."""
    memo: dict[int, Any] = {}
    for value in pytree.tree_leaves(arguments):
        if isinstance(value, nn.Module | nn.Parameter) or not isinstance(value, torch.Tensor):
            if callable(value) or isinstance(value, nn.Parameter):
                memo[id(value)] = value
        elif id(value) not in memo:
            leaf = copy.deepcopy(value.detach(), memo).requires_grad_(value.requires_grad)
            # Autograd lets a model write to an intermediate value, and not to a leaf.
            memo[id(value)] = leaf if value.is_leaf else leaf.clone()

    def copied(value: Any) -> Any:
        try:
            return copy.deepcopy(value, memo)
        except (TypeError, RuntimeError):  # Such as a lock or an open file.
            return value

    return pytree.tree_map(copied, arguments)


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def autocast_dtypes() -> dict[str, torch.dtype]:
    """By device type, where autocast is on."""
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in devices}


class Trial:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not callable(model):
            raise TypeError(f"ortbridge: the model must be callable, not {type(model).__name__}")
        self.model = model
        self.arguments = args, kwargs
        self.gradients = True
        self.drew_random_numbers = False
        module = self._module = module_of(model)
        if module is not None and any(
            map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))
        ):
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                self.run(model)  # A lazy module takes its sizes from its first call.
        weights = module.named_parameters() if module is not None else ()
        # Holding each tensor keeps its id from being used again.
        self._names: dict[int, tuple[str, torch.Tensor]] = {
            id(tensor): (name, tensor) for name, tensor in weights
        }

    def run(self, function: Callable[..., Any], mode: Any = None, widen: bool = False) -> Answer:
        """All that a call gives: outputs, the inputs and buffers after it, and gradients.

        `widen` passes the 16-bit inputs as float64.
        """
        args, kwargs = copy_of(self.arguments)
        if widen:
            args, kwargs = pytree.tree_map_only(_is_half, torch.Tensor.double, (args, kwargs))
        inputs = named_tensors(args, "input") | named_tensors(kwargs, "input")
        names = {
            id(leaf): name
            for name, tensor in inputs.items()
            for leaf in _leaves_behind([tensor] if tensor.requires_grad else [])
        }
        with self.restoring(), mode or contextlib.nullcontext():
            result = function(*args, **kwargs)
            buffers = dict(self._module.named_buffers()) if self._module is not None else {}
            state = {n: t for n, t in (inputs | buffers).items() if not isinstance(t, nn.Parameter)}
            answer = named_tensors(result) | {f"{n} after the call": t for n, t in state.items()}
            answer = {name: tensor.detach().clone() for name, tensor in answer.items()}
            if self.gradients and torch.is_grad_enabled() and (outputs := differentiable(result)):
                leaves = _leaves_behind(outputs)
                found = torch.autograd.grad(outputs, leaves, cotangents(outputs), allow_unused=True)
                gradients = {
                    GRADIENT + (names.get(id(leaf)) or self._name(leaf)): gradient
                    for leaf, gradient in zip(leaves, found, strict=True)
                    if gradient is not None
                }
                answer |= sorted(gradients.items())
        return answer

    def _name(self, leaf: torch.Tensor) -> str:
        label = f"tensor {len(self._names)} of shape {list(leaf.shape)}"
        return self._names.setdefault(id(leaf), (label, leaf))[0]

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        weights = self._module.parameters() if self._module is not None else ()
        passed = (x for x in pytree.tree_leaves(self.arguments) if isinstance(x, nn.Parameter))
        restore = model_state.snapshot(self._module, [*weights, *passed])
        devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []

        def generators() -> torch.Tensor:
            return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)])

        with torch.random.fork_rng(devices):
            torch.manual_seed(0)
            before = generators()
            try:
                yield
            finally:
                # It holds casts of the weights, whose history the backward pass has used up.
                torch.clear_autocast_cache()
                self.drew_random_numbers = not torch.equal(before, generators())
                restore()
