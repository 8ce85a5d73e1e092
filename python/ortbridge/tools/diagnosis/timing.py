"""Time by operator and by module, from ONNX Runtime's profiler."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ortbridge.capture.names import module_of
from ortbridge.observers import CompiledPartition


@dataclass
class OperatorTime:
    """Of one type of node, in one call of the model."""

    op: str
    runs: float = 0
    milliseconds: float = 0


@dataclass
class ModuleTime:
    """Of the nodes that came from a module itself, and not from those inside it, in one call.

    Layers that differ only in their number count together, as in "layers.*.mlp". A fused node
    counts for one of the modules that it came from.
    """

    module: str
    runs: float = 0
    milliseconds: float = 0


def profile(
    partitions: Iterable[CompiledPartition], calls: int, timed_calls: int
) -> tuple[list[OperatorTime], list[ModuleTime]]:
    """Ends the profiles. Of the model's `calls`, only the last `timed_calls` count."""
    times: dict[str, OperatorTime] = {}
    modules: dict[str, ModuleTime] = {}
    for partition in partitions:
        if not (path := partition.runner.end_profiling()):
            continue
        events = json.loads(Path(path).read_text())
        starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
        # A graph that ran only in the first call was replaced by one for varying sizes.
        if not (timed := len(starts) * timed_calls // calls):
            continue
        for event in events:
            if event["name"].endswith("_kernel_time") and event["ts"] >= starts[-timed]:
                op = event["args"]["op_name"]
                module = _module_for(event["name"], partition)
                for entry in (
                    times.setdefault(op, OperatorTime(op)),
                    modules.setdefault(module, ModuleTime(module)),
                ):
                    entry.runs += 1 / timed_calls
                    entry.milliseconds += event["dur"] / 1e3 / timed_calls
    return (
        sorted(times.values(), key=lambda entry: -entry.milliseconds),
        sorted(modules.values(), key=lambda entry: -entry.milliseconds),
    )


def _module_for(event: str, partition: CompiledPartition) -> str:
    number = re.match(r"[A-Za-z]+_(\d+)", event)
    node = partition.origins.get(int(number[1])) if number else None
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", module_of(node) if node else "") or "(the model)"
