"""MiniLM on cores that it has to share: with a busy process, with a copy, and among threads."""

import argparse
import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import contenders
import pretrained_models
import torch
import transformers
from timing import take_turns

import ortbridge
from ortbridge.tools import machine

NAMES = ("eager", "onnxruntime", "ortbridge")
_TURN_S = 0.7


def calls_of(file: str, length: int) -> dict[str, Callable[[], Any]]:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model, x = pretrained_models.CASES["minilm-16x96"]()
    x = x[:1, :length].contiguous()
    if not Path(file).exists():
        torch.onnx.export(model, (x,), file, input_names=["x"], verbose=False, external_data=False)
    session, ours = contenders.stock_session(file), ortbridge.ORTModule(model, freeze=True)
    calls = {
        "eager": torch.no_grad()(lambda: model(x)),
        "onnxruntime": lambda: session.run(None, {"x": x.numpy()}),
        "ortbridge": torch.no_grad()(lambda: ours(x)),
    }
    for call in calls.values():
        call()
    return calls


def mean_seconds(call: Callable[[], Any]) -> float:
    """A mean, since a wait for a core is rare and long."""
    start, count = time.perf_counter(), 0
    while (taken := time.perf_counter() - start) < _TURN_S:
        call()
        count += 1
    return taken / count


def copy(file: str, length: int, orders: Any) -> None:
    calls = calls_of(file, length)
    orders.send(None)
    while name := orders.recv():
        orders.send(mean_seconds(calls[name]))


def show(label: str, rounds: int, measure: Callable[[str], float]) -> None:
    times: dict[str, list[float]] = {name: [] for name in NAMES}
    for _ in range(rounds):
        for name in NAMES:
            time.sleep(0.15)
            times[name].append(measure(name))
    *peers, ours = (1e3 * statistics.median(times[name]) for name in NAMES)
    cells = " | ".join(f"{ms:.2f}" for ms in (*peers, ours))
    print(f"| {label} | {cells} | {min(peers) / ours:.2f}x |", flush=True)


def compare(file: str, length: int, rounds: int) -> None:
    calls = calls_of(file, length)
    show("alone", rounds, lambda name: mean_seconds(calls[name]))

    with (
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(busy.kill)
        show("beside a busy process", rounds, lambda name: mean_seconds(calls[name]))

    orders, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(
        target=copy, args=(file, length, theirs), daemon=True
    ).start()
    orders.recv()

    def as_one_of_two(name: str) -> float:
        orders.send(name)
        return statistics.harmonic_mean([mean_seconds(calls[name]), orders.recv()])

    show("as one of two copies", rounds, as_one_of_two)
    orders.send(None)

    for count in (1, 2, 8):
        with ThreadPoolExecutor(count) as pool:

            def together(name: str, count: int = count, pool: Any = pool) -> float:
                return 1 / sum(1 / each for each in pool.map(mean_seconds, [calls[name]] * count))

            show(f"worker threads: {count}", rounds, together)


def beside_a_session(rounds: int, file: Path) -> None:
    model, x = pretrained_models.CASES["minilm-1x14"]()
    ortbridge.export(model, (x,), file, ops="native")
    session = ortbridge.Session(file)
    fixed, free = (ortbridge.ORTModule(model, freeze=True, dynamic=kind) for kind in (None, True))
    calls = {
        "Session": lambda: session(x),
        "ORTModule": lambda: fixed(x),
        "dynamic=True": lambda: free(x),
    }
    with torch.no_grad():
        times = take_turns(calls, 5 * rounds, 0.1)
    print("\n1 x 14, ms:", *(f"{name} {1e3 * seconds:.2f};" for name, seconds in times.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(f"{machine.processor()}, {torch.get_num_threads()} threads\n")
    print(
        f"| ms a call, 1 x {given.length} | {' | '.join(NAMES)} | over the better |\n{'|---' * 5}|"
    )
    with tempfile.TemporaryDirectory() as folder:
        compare(str(Path(folder, "plain.onnx")), given.length, given.rounds)
        beside_a_session(given.rounds, Path(folder, "native.onnx"))


if __name__ == "__main__":
    main()
