"""Times inference and training beside the peers and the roof, as docs/performance.md tells."""

import argparse
import json
import logging
import statistics
import warnings
from pathlib import Path

import contenders
import models
import torch
from timing import take_turns

from ortbridge import _core
from ortbridge.tools import machine

Times = dict[str, float]


def gemm_calls(peers: list[str], size: int = 1024) -> dict[str, contenders.Call]:
    """A large product by each library. The fastest sets the roof."""
    layer, x = torch.nn.Linear(size, size, bias=False), torch.randn(size, size)
    return contenders.inference(layer, x, [peer for peer in peers if peer != "inductor"])


def measure(name: str, train: bool, peers: list[str], rounds: int) -> Times:
    torch.compiler.reset()
    gemms = {f"gemm {library}": call for library, call in gemm_calls(peers).items()}
    model, x = models.build(name)
    calls = (contenders.training if train else contenders.inference)(model, x, peers)
    seconds = take_turns(calls, rounds)
    rate = 2 * 1024**3 / min(take_turns(gemms, 2, 0.1).values())
    seconds["roof"] = contenders.matrix_flops(model, x, train) / rate
    return {key: round(1e3 * value, 2) for key, value in seconds.items()}


def speedup(times: Times) -> float:
    best_peer = min(times[peer] for peer in contenders.PEERS if peer in times)
    return best_peer / times.get("frozen", times.get("ortbridge", 0))


def print_row(name: str, times: Times, columns: list[str]) -> None:
    ours = times.get("frozen", times.get("ortbridge", 0))
    cells = [f"{times[column]:.1f}" if column in times else "fails" for column in columns]
    print(f"| {name} | {' | '.join(cells)} | {speedup(times):.2f}x | {times['roof'] / ours:.0%} |")


def run(names: list[str], train: bool, peers: list[str], rounds: int) -> dict[str, Times]:
    print("\nTraining step" if train else "\nInference", "in ms\n", flush=True)
    results: dict[str, Times] = {}
    if train:
        columns = [*(peer for peer in peers if peer != "onnxruntime"), "ortbridge", "roof"]
    else:
        columns = [*peers, "frozen", "live", "roof"]
    print(f"| model | {' | '.join(columns)} | over best peer | share of roof |")
    print("|---" * (len(columns) + 3) + "|")
    for name in names:
        results[name] = measure(name, train, peers, rounds)
        print_row(name, results[name], columns)
    mean = statistics.geometric_mean(map(speedup, results.values()))
    print(f"\nGeometric mean: {mean:.2f}x the best peer", flush=True)
    return results


def main() -> None:
    known = list(models.SUITE | models.OTHERS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=known, default=list(models.SUITE))
    parser.add_argument("--peers", nargs="+", choices=contenders.PEERS, default=contenders.PEERS)
    parser.add_argument("--only", choices=["inference", "training"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="where to write the times, for chart.py")
    given = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)

    versions = machine.versions()
    print(f"{machine.processor()}, {torch.get_num_threads()} threads, {_core.simd_target()}")
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    results = {
        mode: run(given.models, mode == "training", list(given.peers), given.rounds)
        for mode in ([given.only] if given.only else ["inference", "training"])
    }
    if given.json:
        given.json.write_text(json.dumps({"processor": machine.processor(), **results}, indent=1))


if __name__ == "__main__":
    main()
