"""Times the forward and backward passes of the models in other_models.py."""

import argparse
import copy
import functools
import statistics
from typing import Any

import other_models
import torch
from timing import take_turns

import ortbridge
from ortbridge.tools import machine

PEERS = ("eager", "inductor")


def wrapped(model: torch.nn.Module, name: str) -> Any:
    model = copy.deepcopy(model)
    if name == "ortbridge":
        return ortbridge.ORTModule(model, strict=True)
    return torch.compile(model, dynamic=False) if name == "inductor" else model


def step(job: other_models.Job, model: Any) -> None:
    model.zero_grad()
    job.loss(model, *job.data).backward()


def gradient_of(job: other_models.Job, model: Any) -> torch.Tensor:
    step(job, model)
    return torch.cat([p.grad.to_dense().flatten() for p in model.parameters()])


def measure(name: str, peers: list[str], rounds: int) -> dict[str, float]:
    torch.compiler.reset()
    torch.manual_seed(0)
    job = other_models.JOBS[name]()
    expected = gradient_of(job, copy.deepcopy(job.model))
    calls = {}
    for contender in (*peers, "ortbridge"):
        model = wrapped(job.model, contender)
        try:
            error = float((gradient_of(job, model) - expected).norm() / expected.norm())
        except RuntimeError:
            if contender == "inductor":  # It has no double backward.
                continue
            raise
        if not error <= 1e-2:
            raise AssertionError(f"{contender} differs from eager by {error:.1e} on {name}")
        calls[contender] = functools.partial(step, job, model)
    return take_turns(calls, rounds)


def main() -> None:
    known = list(other_models.JOBS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=known, default=known)
    parser.add_argument("--no-inductor", action="store_true", help="it takes minutes to compile")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    peers = list(PEERS[: 1 if given.no_inductor else 2])

    print(f"{machine.processor()}, {torch.get_num_threads()} threads, in ms\n")
    print(f"| model | {' | '.join(peers)} | ortbridge | over eager | over best peer |")
    print("|---" * (len(peers) + 4) + "|")
    gains = []
    for name in given.models:
        times = measure(name, peers, given.rounds)
        best = min(times[peer] for peer in peers if peer in times)
        gains.append((times["eager"] / times["ortbridge"], best / times["ortbridge"]))
        cells = [f"{1e3 * times[x]:.1f}" if x in times else "fails" for x in (*peers, "ortbridge")]
        cells += [f"{gain:.2f}x" for gain in gains[-1]]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    means = [statistics.geometric_mean(column) for column in zip(*gains, strict=True)]
    print(f"\nGeometric means: {means[0]:.2f}x eager, {means[1]:.2f}x the best peer")


if __name__ == "__main__":
    main()
