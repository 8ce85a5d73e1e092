"""Time by operator, from ONNX Runtime's profiler."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ortbridge.observers import CompiledPartition


@dataclass
class OperatorTime:
    """Of one type of node, in one call of the model."""

    op: str
    runs: float = 0
    milliseconds: float = 0


def operator_times(
    partitions: Iterable[CompiledPartition], calls: int, timed_calls: int
) -> list[OperatorTime]:
    """Ends the profiles. Of the model's `calls`, only the last `timed_calls` count."""
    times: dict[str, OperatorTime] = {}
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
                entry = times.setdefault(op, OperatorTime(op))
                entry.runs += 1 / timed_calls
                entry.milliseconds += event["dur"] / 1e3 / timed_calls
    return sorted(times.values(), key=lambda entry: -entry.milliseconds)
