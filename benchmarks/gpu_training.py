"""Times a training step under bfloat16 autocast on a GPU: the loss and its gradients.

Each model has a process of its own. They compile side by side, and are then timed one at a time.
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gpu_models
import torch

_ROUNDS, _STEPS = 7, 5
_COMPILERS: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "inductor": {},
    "ortbridge": {"backend": "ortbridge", "options": {"strict": True}},
    "replayed": {"backend": "ortbridge", "mode": "reduce-overhead"},
}
Step = Callable[[], torch.Tensor]


def _step(model: torch.nn.Module, batch: list[torch.Tensor], contender: str) -> Step:
    settings = _COMPILERS[contender]
    run = model if settings is None else torch.compile(model, **settings)

    def step() -> torch.Tensor:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = run(*batch)
        loss.backward()
        return loss.detach()

    return step


def _milliseconds(step: Step) -> float:
    step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_STEPS):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / _STEPS * 1e3


def _facts(model: torch.nn.Module, step: Step) -> dict[str, Any]:
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        loss = step().item()
    kernels = [event for event in profile.key_averages() if event.device_time_total]
    kernels.sort(key=lambda event: -event.device_time_total)
    return {
        "loss": loss,
        "peak_gb": torch.cuda.max_memory_allocated() / 1e9,
        "launches": sum(event.count for event in kernels if "DtoH" not in event.key),
        "kernels": [[event.device_time_total, event.count, event.key[:120]] for event in kernels],
    }


def _gradient_errors(model: torch.nn.Module, steps: dict[str, Step]) -> dict[str, float]:
    """The distance from a step of eager's, relative to that. Dropout gives eager one too."""
    steps["eager"]()
    wanted = [p.grad for p in model.parameters() if p.grad is not None]
    size = torch.nn.utils.get_total_norm(wanted)
    errors = {}
    for contender, step in steps.items():
        step()
        found = (p.grad for p in model.parameters() if p.grad is not None)
        distances = [torch.dist(a, b) for a, b in zip(found, wanted, strict=True)]
        errors[contender] = (torch.stack(distances).norm() / size).item()
    return errors


def _measure(name: str, arguments: argparse.Namespace, ready: Any, alone: Any) -> dict[str, Any]:
    try:
        model, batch = gpu_models.build(name, arguments.batch)
        steps = {contender: _step(model, batch, contender) for contender in arguments.contenders}
        results: dict[str, Any] = {}
        for contender, step in steps.items():
            # Eager's steps of all models would not fit the card at once.
            with alone if contender == "eager" else contextlib.nullcontext():
                start = time.perf_counter()
                step().item()
                results[contender] = {"first_call_s": time.perf_counter() - start}
                model.zero_grad()
                torch.cuda.empty_cache()
    finally:
        ready.wait()
    with alone:
        for contender, error in _gradient_errors(model, steps).items():
            results[contender]["gradient_error"] = error
        times = [{c: _milliseconds(step) for c, step in steps.items()} for _ in range(_ROUNDS)]
        for contender, step in steps.items():
            results[contender] |= _facts(model, step)
            results[contender]["ms"] = statistics.median(turn[contender] for turn in times)
        model.zero_grad()
        torch.cuda.empty_cache()
    return results | {"card": torch.cuda.get_device_name()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(gpu_models.MODELS)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    others = list(_COMPILERS)[1:]
    parser.add_argument("--against", nargs="+", choices=others, default=others[:2])
    parser.add_argument("--batch", type=int, help="in place of each model's own")
    parser.add_argument("--json", type=Path, help="gets the figures, and the time of each kernel")
    arguments = parser.parse_args()
    arguments.contenders = ["eager", *arguments.against]

    spawn, count, report = multiprocessing.get_context("spawn"), len(arguments.models), {}
    with spawn.Manager() as manager, ProcessPoolExecutor(count, spawn) as pool:
        shared = manager.Barrier(count), manager.Lock()
        jobs = {name: pool.submit(_measure, name, arguments, *shared) for name in arguments.models}
        print("| model | | ms | against eager | peak GB | launches | loss | gradient error |")
        print("|---|---|--:|--:|--:|--:|--:|--:|")
        for name, job in jobs.items():
            if error := job.exception():
                print(f"| {name} | failed: {error!r} |")
                continue
            found = report[name] = job.result()
            for contender in arguments.contenders:
                row = found[contender]
                print(
                    f"| {name} | {contender} | {row['ms']:.1f} "
                    f"| {found['eager']['ms'] / row['ms']:.2f}x | {row['peak_gb']:.1f} "
                    f"| {row['launches']} | {row['loss']:.3f} | {row['gradient_error']:.3f} |"
                )
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1))
    for job in jobs.values():
        job.result()


if __name__ == "__main__":
    main()
