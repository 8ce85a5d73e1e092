"""Lets tools and tests see each graph that the backend compiles. None of this is public."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Literal

import torch

from ortbridge import _core
from ortbridge.options import Options

GraphKind = Literal["inference", "forward", "backward"]


@dataclasses.dataclass(frozen=True)
class Leftover:
    """An operator that PyTorch runs."""

    op: str
    reason: str
    location: str

    def __str__(self) -> str:
        return f"{self.op} {self.reason}" + (f" ({self.location})" if self.location else "")


@dataclasses.dataclass(frozen=True)
class Layer:
    """What the option `quantize` did with one weight."""

    name: str
    elements: int
    # None if it stays as it is.
    format: str | None
    # Why that is not the format that was asked for.
    reason: str
    # The `id` of the tensor that the graph was first compiled for.
    identity: int = dataclasses.field(default=0, repr=False)


@dataclasses.dataclass(frozen=True)
class CompiledPartition:
    runner: _core.Runner
    # The ATen nodes that it holds, and how many ONNX nodes of each type they became.
    nodes: list[torch.fx.Node]
    node_counts: Counter[str]
    # The same for what runs only once.
    prologue_counts: Counter[str]
    # The type and the text of each node that runs a pointwise program.
    programs: list[tuple[str, str]]
    # By the number in an ONNX node's name, the ATen node that it stands for.
    origins: dict[int, torch.fx.Node]

    @property
    def pytorch_kernels(self) -> Counter[str]:
        """Those of `node_counts` that call PyTorch from a graph on a GPU, such as "aten::mm"."""
        return Counter({op: count for op, count in self.node_counts.items() if "::" in op})


@dataclasses.dataclass(frozen=True)
class CompiledGraph:
    kind: GraphKind
    module: torch.fx.GraphModule
    partitions: list[CompiledPartition]
    leftovers: list[Leftover]
    options: Options
    layers: list[Layer]


@dataclasses.dataclass(eq=False)
class Observer:
    # False turns off all passes that only make a graph faster.
    optimize: bool = True
    # If set, ONNX Runtime profiles each session: see Runner.end_profiling.
    profile_prefix: str = ""
    # False turns off the option of that name.
    quantize: bool = True
    graphs: list[CompiledGraph] = dataclasses.field(default_factory=list)


# Not a context variable, as a backward graph may be compiled on one of autograd's threads.
active: list[Observer] = []


@contextlib.contextmanager
def observe(
    *, optimize: bool = True, profile_prefix: str = "", quantize: bool = True
) -> Iterator[Observer]:
    observer = Observer(optimize, profile_prefix, quantize)
    active.append(observer)
    try:
        yield observer
    finally:
        active.remove(observer)
