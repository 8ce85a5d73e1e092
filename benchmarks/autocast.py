"""Times bfloat16 autocast beside float32 and eager's autocast."""

import functools
from typing import Any

import contenders
import models
import torch
from timing import take_turns


def run(model: Any, x: torch.Tensor, train: bool, mixed: bool) -> torch.Tensor:
    with torch.set_grad_enabled(train), torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        y = model(x)
    if train:
        model.zero_grad()
        y.backward(y.detach())
    return y


def main() -> None:
    for name in models.SUITE:
        for train in (False, True):
            torch.compiler.reset()
            model, x = models.build(name)
            ours = contenders.compiled(model.train(train), "ortbridge", freeze=not train)
            calls = {
                "eager autocast": functools.partial(run, model, x, train, True),
                "ortbridge float32": functools.partial(run, ours, x, train, False),
                "ortbridge autocast": functools.partial(run, ours, x, train, True),
            }
            if not train:
                exact = calls["ortbridge float32"]()
                eager_error = (calls["eager autocast"]() - exact).norm()
                assert (calls["ortbridge autocast"]() - exact).norm() < 2 * eager_error
            times = take_turns(calls, 9)
            print(
                f"{name}, {'training' if train else 'frozen'}:",
                *(f"{label} {1e3 * seconds:.1f} ms;" for label, seconds in times.items()),
            )


if __name__ == "__main__":
    main()
