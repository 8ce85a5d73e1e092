"""Times the suite's whole training step: both passes, clipping, AdamW and `zero_grad`."""

import argparse
import statistics

import contenders
import models
import torch
from timing import take_turns

import ortbridge
from ortbridge.tools import machine


def stepper(model: torch.nn.Module, x: torch.Tensor, name: str) -> contenders.Call:
    """Each has its fastest optimizer, which for PyTorch is the fused one."""
    with torch.no_grad():
        slope = torch.randn_like(model(x))
    model = contenders.compiled(model, name)
    weights = list(model.parameters())
    optimizer = (
        ortbridge.optim.AdamW(weights, 1e-5, max_grad_norm=1.0)
        if name == "ortbridge"
        else torch.optim.AdamW(weights, 1e-5, fused=True)
    )

    def step() -> None:
        model(x).backward(slope)
        if name != "ortbridge":
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = list(models.SUITE | models.OTHERS)
    parser.add_argument("--models", nargs="+", choices=known, default=list(models.SUITE))
    parser.add_argument("--no-inductor", action="store_true", help="it takes minutes to compile")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    names = ["eager", *([] if given.no_inductor else ["inductor"]), "ortbridge"]

    print(f"{machine.processor()}, {torch.get_num_threads()} threads, in ms\n")
    print(f"| model | {' | '.join(names)} | over best peer |\n" + "|---" * (len(names) + 2) + "|")
    gains = []
    for title in given.models:
        torch.compiler.reset()
        model, x = models.build(title)
        calls = {name: stepper(model.train(), x, name) for name in names}
        times = list(take_turns(calls, given.rounds).values())
        gains.append(min(times[:-1]) / times[-1])
        cells = " | ".join(f"{1e3 * seconds:.1f}" for seconds in times)
        print(f"| {title} | {cells} | {gains[-1]:.2f}x |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(gains):.2f}x the best peer")


if __name__ == "__main__":
    main()
