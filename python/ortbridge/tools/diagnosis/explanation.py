"""`explain`: what runs where, and why."""

import os
import re
import tempfile
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ortbridge.capture.fx_import import name_of
from ortbridge.observers import CompiledGraph, CompiledPartition, Layer, Leftover, observe
from ortbridge.tools.diagnosis.timing import ModuleTime, OperatorTime, profile
from ortbridge.tools.diagnosis.trial import Trial, compiled_afresh
from ortbridge.torch_internals import TORCH_FOLDER, is_operator
from ortbridge.torch_internals.graph_breaks import GraphBreak, watch_dynamo

_TIMED_CALLS = 3
_MODULES_SHOWN = 15
# A space at which a line is not broken.
_GLUE = "\N{NO-BREAK SPACE}"
_NOT_STEPS = ("input", "constant", "output", "total", "partial", "padded", "over", "")


@dataclass(frozen=True)
class Interruption:
    """A graph break, or a function that Dynamo gave up on."""

    location: str
    reason: str

    def __str__(self) -> str:
        return f"{self.location}: {self.reason}"


@dataclass
class Partition:
    """What one ONNX Runtime session runs. Each field counts by name."""

    operators: Counter[str]
    nodes: Counter[str]
    fusions: Counter[str]
    nodes_run_once: Counter[str]
    # On a GPU: the nodes that call PyTorch's own kernels. They are not among `nodes`.
    pytorch_kernels: Counter[str] = field(default_factory=Counter)


@dataclass
class Graph:
    kind: str
    partitions: list[Partition]
    left_to_pytorch: list[Leftover]
    times: list[OperatorTime] = field(default_factory=list)
    module_times: list[ModuleTime] = field(default_factory=list)
    # What the option `quantize` did with each weight.
    layers: list[Layer] = field(default_factory=list)


@dataclass(repr=False)
class Explanation:
    graphs: list[Graph]
    graph_breaks: list[Interruption]
    skipped_frames: list[Interruption]

    def __repr__(self) -> str:
        lines = [self._summary()]
        for title, entries in (
            ("Graph breaks", self.graph_breaks),
            ("Functions that Dynamo skipped, which run in PyTorch", self.skipped_frames),
        ):
            if entries:
                lines += ["", title, *(_wrapped(str(entry), 2) for entry in entries)]
        for number, graph in enumerate(self.graphs, start=1):
            lines += ["", f"Graph {number} ({graph.kind})", *_graph_lines(graph)]
        return "\n".join(lines)

    def _summary(self) -> str:
        partitions = [partition for graph in self.graphs for partition in graph.partitions]
        calls = sum(partition.pytorch_kernels.total() for partition in partitions)
        ours = max(0, sum(partition.operators.total() for partition in partitions) - calls)
        left = calls + sum(len(graph.left_to_pytorch) for graph in self.graphs)
        breaks = f"{_counted(len(self.graph_breaks), 'graph break')} and "
        breaks += _counted(len(self.skipped_frames), "skipped function")
        if not self.graphs:
            return f"No graph reached ortbridge, so ONNX Runtime runs nothing: {breaks}."
        return (
            f"{_counted(len(self.graphs), 'graph')} in {_counted(len(partitions), 'partition')}, "
            f"with {breaks}.\n"
            f"ONNX Runtime runs {_counted(ours, 'operator')}, and PyTorch {left}."
        )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _wrapped(text: str, indent: int) -> str:
    lines = textwrap.wrap(text, 98 - indent, break_long_words=False, break_on_hyphens=False)
    return textwrap.indent("\n  ".join(lines).replace(_GLUE, " "), " " * indent)


def _times(text: object, count: int) -> str:
    return f"{text}{_GLUE}x{count}" if count > 1 else str(text)


def _tally(counts: Counter[str]) -> str:
    return ", ".join(_times(name, count) for name, count in counts.most_common())


def _layer_lines(layers: list[Layer]) -> list[str]:
    groups: dict[tuple[str | None, str], list[Layer]] = {}
    for layer in layers:
        groups.setdefault((layer.format, layer.reason), []).append(layer)
    lines = ["  Weights"] if groups else []
    for (kind, reason), group in sorted(groups.items(), key=lambda entry: entry[0][1]):
        text = f"{kind or 'as they were'}: {_counted(len(group), 'layer')} "
        text += f"of {sum(layer.elements for layer in group):,} weights"
        if reason:
            text += f", each because {reason}: {', '.join(layer.name for layer in group)}"
        lines.append(_wrapped(text, 4))
    return lines


def _graph_lines(graph: Graph) -> list[str]:
    lines = []
    for number, partition in enumerate(graph.partitions, start=1):
        operators = _counted(partition.operators.total(), "operator")
        nodes = _counted(partition.nodes.total() + partition.pytorch_kernels.total(), "node")
        lines.append(f"  Partition {number}: {operators} as {nodes}")
        for title, counts in (
            ("operators", partition.operators),
            ("nodes", partition.nodes),
            ("PyTorch's kernels", partition.pytorch_kernels),
            ("run once", partition.nodes_run_once),
        ):
            if counts:
                lines.append(_wrapped(f"{title}: {_tally(counts)}", 4))
        lines += [
            _wrapped(f"fused: {_times(*fusion)}", 4) for fusion in partition.fusions.most_common()
        ]
    if graph.left_to_pytorch:
        lines.append("  Left to PyTorch")
        lines += [_wrapped(_times(*entry), 4) for entry in Counter(graph.left_to_pytorch).items()]
    lines += _layer_lines(graph.layers)
    if total := sum(entry.milliseconds for entry in graph.times):
        lines.append(f"  {'Time by operator':<28}{'runs':>6}{'ms':>10}{'share':>7}")
        lines += [
            f"    {t.op:<26}{t.runs:>6.0f}{t.milliseconds:>10.3f}{t.milliseconds / total:>7.0%}"
            for t in graph.times
        ]
        shown = graph.module_times[:_MODULES_SHOWN]
        width = max(26, *(len(t.module) for t in shown))
        lines.append(f"  {'Time by module':<{width + 2}}{'runs':>6}{'ms':>10}{'share':>7}")
        lines += [
            f"    {t.module:<{width}}{t.runs:>6.0f}{t.milliseconds:>10.3f}"
            f"{t.milliseconds / total:>7.0%}"
            for t in shown
        ]
    return lines


def _fusions(programs: list[tuple[str, str]]) -> Counter[str]:
    fusions: Counter[str] = Counter()
    for op, program in programs:
        words = [statement.strip().partition(" ")[0] for statement in program.split(";")]
        steps = [word for word in words if word not in _NOT_STEPS]
        if len(steps) > (1 if op == "ortbridge.Pointwise" else 0):
            fusions[f"{op.removeprefix('ortbridge.')}({', '.join(steps)})"] += 1
    return fusions


def _partition(compiled: CompiledPartition) -> Partition:
    operators = [name_of(node) for node in compiled.nodes if is_operator(node.target)]
    return Partition(
        Counter(operators),
        compiled.node_counts - compiled.pytorch_kernels,
        _fusions(compiled.programs),
        compiled.prologue_counts,
        compiled.pytorch_kernels,
    )


def _graph(compiled: CompiledGraph, calls: int) -> Graph:
    times = profile(compiled.partitions, calls, calls - 1) if calls > 1 else ([], [])
    partitions = [*map(_partition, compiled.partitions)]
    return Graph(compiled.kind, partitions, compiled.leftovers, *times, compiled.layers)


def _gist(reason: str) -> str:
    """Dynamo's title and explanation, without its hints and links."""
    if reason.startswith("generic_jump"):
        return "A branch on a tensor's value."
    title = reason.strip().partition("\n")[0].rstrip(".")
    explanation = re.search(r"Explanation: (.*)", reason)
    return f"{title}. {explanation[1].strip()}" if explanation else f"{title}."


def _interruption(graph_break: GraphBreak) -> Interruption:
    frames = [
        f for f in graph_break.stack if not f.filename.startswith(TORCH_FOLDER)
    ] or graph_break.stack
    places = [(frame.filename, frame.lineno, frame.name) for frame in frames[-1:]]
    if (code := graph_break.skipped) is not None:
        places.insert(0, (code.co_filename, code.co_firstlineno, code.co_name))
    resumed = re.compile(r"torch_dynamo_resume_in_(.*)_at_\d+")
    texts = [
        "{}:{}, in {}".format(os.path.basename(f), n, resumed.sub(r"\1", name))
        for f, n, name in places
    ]
    return Interruption(", because of ".join(texts) or "an unknown line", _gist(graph_break.reason))


def explain(
    model: Any,
    /,
    *args: Any,
    ortbridge_options: dict[str, Any] | None = None,
    ortbridge_profile: bool = False,
    **kwargs: Any,
) -> Explanation:
    """Compiles and runs `model(*args, **kwargs)`, and reports what ran where. Print the result.

    `model` is any callable, compiled or not. If its outputs need gradients, the backward pass is
    covered too. `ortbridge_options` go to the backend; `ortbridge_profile` adds time by operator
    and by module. The model is left as it was. Like `torch.compiler.reset`, this clears what has
    been compiled.
    """
    trial = Trial(model, args, kwargs)
    calls = 1 + (_TIMED_CALLS if ortbridge_profile else 0)
    with (
        tempfile.TemporaryDirectory() as folder,
        compiled_afresh(model, ortbridge_options) as compiled,
        observe(profile_prefix=f"{folder}/profile" if ortbridge_profile else "") as observer,
        watch_dynamo() as watched,
    ):
        for _ in range(calls):
            trial.run(compiled)
        graphs = [_graph(graph, calls) for graph in observer.graphs]
    # Dynamo meets a break once for each function that it lies in.
    met = [_interruption(found) for found in watched if not found.skipped]
    breaks = {entry.location: entry for entry in met}.values()
    skips = dict.fromkeys(_interruption(found) for found in watched if found.skipped)
    return Explanation(graphs, list(breaks), list(skips))
