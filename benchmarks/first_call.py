"""Times the first training step, which compiles, beside PyTorch's capture alone (`aot_eager`)."""

import time

import models
import torch


def first_step(backend: str, layers: int) -> float:
    torch.compiler.reset()
    model = torch.compile(models.FirstOutput(models.bert(layers)).train(), backend=backend)
    x = torch.randint(8192, (4, 128))
    start = time.perf_counter()
    model(x).sum().backward()
    return time.perf_counter() - start


def main() -> None:
    backends = ("aot_eager", "ortbridge")
    # Imports and PyTorch's caches would count against whichever came first.
    for backend in backends:
        first_step(backend, 1)
    for layers in (3, 6, 12, 24):
        theirs, ours = (min(first_step(name, layers) for _ in range(2)) for name in backends)
        print(
            f"first step of bert, {layers:2} layers: aot_eager {theirs:.2f} s; "
            f"ortbridge {ours:.2f} s; {ours / theirs:.2f}x"
        )


if __name__ == "__main__":
    main()
