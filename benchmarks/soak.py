"""Endurance checks that need minutes or gigabytes. Each prints a figure beside its bound.

python benchmarks/soak.py [NAME ...]
"""

import argparse
import gc
import multiprocessing
import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from timing import take_turns
from torch import nn

from ortbridge.tools import machine
from ortbridge.tools.compare.meters import PeakMemory, resident_mb, timed


class Figure(NamedTuple):
    what: str
    value: float
    most: float


def compiled(model: Any, dynamic: bool = False, freeze: bool = False) -> Any:
    options: dict[str, Any] = {"strict": True, "freeze": freeze}
    return torch.compile(model, backend="ortbridge", dynamic=dynamic, options=options)


def encoder(layers: int, width: int = 128) -> nn.Module:
    blocks = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True)
        for _ in range(layers)
    ]
    return nn.Sequential(*blocks)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).abs().max() / expected.abs().max())


def random_shapes() -> Iterator[Figure]:
    model, draw = encoder(2, width=64), random.Random(0)
    fast, optimizer = compiled(model, dynamic=True), torch.optim.SGD(model.parameters(), 1e-3)

    def train(steps: int) -> float:
        for _ in range(steps):
            optimizer.zero_grad()
            fast(torch.randn(draw.randint(2, 8), draw.randint(2, 128), 64))[
                :, 0, 0
            ].sum().backward()
            optimizer.step()
        gc.collect()
        return resident_mb()

    settled = train(1000)
    yield Figure("MB gained from step 1,000 to 10,000 of random shapes", train(9000) - settled, 20)


def dropped_models() -> Iterator[Figure]:
    def use_one() -> float:
        with torch.no_grad():
            compiled(nn.Sequential(nn.Linear(5000, 5000)), freeze=True)(torch.ones(8, 5000))
        gc.collect()
        return resident_mb()

    levels = [use_one() for _ in range(20)]
    yield Figure(
        "MB gained over 19 more frozen models of 100 MB, dropped", levels[-1] - levels[0], 20
    )


def _cost(layers: int, batch: int) -> tuple[float, float, float]:
    """Seconds to compile, seconds of a training step, and its peak memory."""
    model, x = encoder(layers), torch.randn(batch, 128, 128)
    fast = compiled(model)
    # Loads the compiler's code.
    compiled(nn.Linear(2, 2))(torch.ones(2)).sum().backward()

    def step() -> None:
        model.zero_grad()
        fast(x).sum().backward()

    memory = PeakMemory()
    compile_s = timed(step)[1]
    step_s = take_turns({"step": step}, rounds=3)["step"]
    return compile_s, step_s, memory.read("step")["step_peak_mb"]


def growth() -> Iterator[Figure]:
    usual, wide, deep = (_in_child(_cost, *size) for size in ((4, 8), (4, 80), (40, 8)))
    yield Figure("step time at 10 times the batch, as a multiple", wide[1] / usual[1], 13)
    yield Figure("peak memory at 10 times the batch", wide[2] / usual[2], 11)
    yield Figure("time to compile at 10 times the depth", deep[0] / usual[0], 15)
    yield Figure("step time at 10 times the depth", deep[1] / usual[1], 13)
    yield Figure("peak memory at 10 times the depth", deep[2] / usual[2], 11)


@torch.no_grad()
def large_weights() -> Iterator[Figure]:
    model, x = nn.Sequential(nn.Linear(24_000, 24_000), nn.Tanh()), torch.randn(16, 24_000)
    expected = model(x)
    for name, freeze, most_mb in (("live", False, 200), ("frozen", True, 2500)):
        memory = PeakMemory()
        error = relative_error(compiled(model, freeze=freeze)(x), expected)
        yield Figure(f"error with one weight of 2.3 GB, {name}", error, 1e-4)
        yield Figure(f"MB beyond that weight, {name}", memory.read("run")["run_peak_mb"], most_mb)


def large_tensors() -> Iterator[Figure]:
    rows, columns = 2**16 + 3, 2**15 + 1
    x = torch.zeros(rows, columns, dtype=torch.uint8)
    x[-1, -1], x[-2, 5], x[0, 0] = 9, 7, 3
    last = torch.tensor([rows - 1, rows - 2])
    checks: list[Callable[[torch.Tensor], torch.Tensor]] = [
        lambda x: x * 2 + 1,
        lambda x: x.t().contiguous(),
        lambda x: torch.cat([x[1:], x[:1]]),
        lambda x: x[last],
        lambda x: x.amax(0),
        lambda x: x.flatten().argmax(),
    ]
    wrong = sum(not torch.equal(compiled(check)(x), check(x)) for check in checks)
    yield Figure("wrong answers among 6 operators on 2^31 + 163,843 bytes", wrong, 0)


@torch.no_grad()
def large_product() -> Iterator[Figure]:
    """float32 takes the tuned kernels. The product has over 2^31 elements, and fills 8.6 GB."""

    def work(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.tanh(a @ b).amax(1)

    a, b = torch.randn(2**16 + 3, 4) / 8, torch.randn(4, 2**15 + 1)
    error = relative_error(
        compiled(work)(a, b), torch.cat([work(part, b) for part in a.split(2048)])
    )
    yield Figure("error through a float32 product of over 2^31 elements", error, 1e-5)


@torch.no_grad()
def alternation() -> Iterator[Figure]:
    for rows in (64, 512):
        ours, theirs = (nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(2))
        fast, x = compiled(ours, dynamic=True), torch.randn(rows, 512)
        times = take_turns(
            {
                "ours": lambda: fast(x),  # noqa: B023
                "theirs": lambda: theirs(x),  # noqa: B023
                "both": lambda: (fast(x), theirs(x)),  # noqa: B023
            },
            rounds=15,
            turn_s=0.1,
        )
        ratio = times["both"] / (times["ours"] + times["theirs"])
        yield Figure(
            f"taking turns with PyTorch, over the sum of the two ({rows} rows)", ratio, 1.3
        )


CHECKS = {
    check.__name__: check
    for check in (
        random_shapes,
        dropped_models,
        growth,
        large_weights,
        large_tensors,
        large_product,
        alternation,
    )
}


def _in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    """A fresh process, as a user's is. A forked one could not borrow PyTorch's threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _run(name: str) -> bool:
    passed = True
    for what, value, most in CHECKS[name]():
        verdict = "ok" if value <= most else "TOO HIGH"
        print(f"{what:<68}{value:>10.3g}   at most {most:<8g}{verdict}", flush=True)
        passed &= value <= most
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CHECKS))
    names = parser.parse_args().names or list(CHECKS)
    if unknown := set(names) - set(CHECKS):
        parser.error(f"there is no check {unknown.pop()}")
    print(
        f"{machine.processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}",
        flush=True,
    )
    verdicts = [_in_child(_run, name) for name in names]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
