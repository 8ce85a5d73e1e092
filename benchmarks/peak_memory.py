"""The peak memory of bert's training step at batch 40, each contender in a process of its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import contenders
import models
import torch

from ortbridge.tools.compare.meters import PeakMemory


def peak(name: str) -> float:
    """The kernel's high-water mark over three steps, compiling included, above the loaded model."""
    model, x = models.build("bert", batch=40)
    run = contenders.compiled(model.train(), name)
    slope = torch.randn(*x.shape, 384)
    memory = PeakMemory()
    for _ in range(3):
        contenders.step(run, x, slope)
    return memory.read("step")["step_peak_mb"]


def main() -> None:
    peaks = []
    for name in ("eager", "ortbridge"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peaks.append(process.submit(peak, name).result())
    eager, ours = peaks
    print(f"peak memory: eager {eager:.0f} MB; ortbridge {ours:.0f} MB; {ours / eager:.2f}x")


if __name__ == "__main__":
    main()
