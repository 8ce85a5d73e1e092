"""Shows where one model's time goes, by the operators that ONNX Runtime ran."""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import contenders
import models
import torch

from ortbridge import observers


def microseconds_by_node(profile: str, shapes: bool) -> list[tuple[str, float]]:
    """Each node's kind and median time."""
    times = defaultdict(list)
    for event in json.loads(Path(profile).read_text()):
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            facts = event["args"]
            kind = facts["op_name"]
            if shapes:
                kind += " " + " ".join(
                    "x".join(map(str, *tensor.values())) for tensor in facts["output_type_shape"]
                )
            times[event["name"], kind].append(event["dur"])
    return [(kind, statistics.median(values)) for (_, kind), values in times.items()]


def show(title: str, nodes: list[tuple[str, float]], rows: int) -> None:
    kinds = defaultdict(list)
    for kind, microseconds in nodes:
        kinds[kind].append(microseconds)
    print(f"{title}: {len(nodes)} nodes, {sum(t for _, t in nodes) / 1e3:.2f} ms")
    for kind, times in sorted(kinds.items(), key=lambda item: -sum(item[1]))[:rows]:
        print(f"  {sum(times) / 1e3:8.2f} ms {len(times):4} x {kind}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(models.SUITE | models.OTHERS))
    parser.add_argument("mode", choices=["frozen", "live", "train"])
    parser.add_argument("--shapes", action="store_true", help="split by the outputs' shapes")
    parser.add_argument("--autocast", action="store_true", help="in bfloat16")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--calls", type=int, default=7)
    given = parser.parse_args()

    model, x = models.build(given.model)
    train = given.mode == "train"
    run = contenders.compiled(model.train(train), "ortbridge", given.mode == "frozen")
    run.forward = torch.autocast("cpu", torch.bfloat16, enabled=given.autocast)(run.forward)
    with (
        tempfile.TemporaryDirectory() as folder,
        observers.observe(profile_prefix=f"{folder}/profile") as observer,
        torch.set_grad_enabled(train),
    ):
        slope = torch.randn_like(run(x))
        seconds = []
        for _ in range(given.calls):
            start = time.perf_counter()
            contenders.step(run, x, slope) if train else run(x)
            seconds.append(time.perf_counter() - start)
        for graph in observer.graphs:
            for partition in graph.partitions:
                if profile := partition.runner.end_profiling():
                    show(graph.kind, microseconds_by_node(profile, given.shapes), given.rows)
    print(f"whole call, while profiled: {statistics.median(seconds) * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
