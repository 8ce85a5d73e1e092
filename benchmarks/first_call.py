"""Times the first call by depth, and the first training step beside capture alone (`aot_eager`)."""

import time

import models
import no_cache  # noqa: F401
import torch

import ortbridge


def first_step(backend: str, layers: int) -> float:
    torch.compiler.reset()
    model = torch.compile(models.FirstOutput(models.bert(layers)).train(), backend=backend)
    x = torch.randint(8192, (4, 128))
    start = time.perf_counter()
    model(x).sum().backward()
    return time.perf_counter() - start


def first_call(layers: int) -> float:
    model = ortbridge.ORTModule(models.FirstOutput(models.bert(layers)).eval(), freeze=True)
    start = time.perf_counter()
    with torch.no_grad():
        model(torch.randint(8192, (4, 128)))
    return time.perf_counter() - start


def main() -> None:
    backends = ("aot_eager", "ortbridge")
    # Imports and PyTorch's caches would count against whichever came first.
    for backend in backends:
        first_step(backend, 1)
    few, many = (min(first_call(layers) for _ in range(2)) for layers in (3, 24))
    print(f"first call of bert: 3 layers {few:.2f} s; 24 layers {many:.2f} s; {many / few:.2f}x")
    for layers in (3, 24):
        theirs, ours = (min(first_step(name, layers) for _ in range(2)) for name in backends)
        print(
            f"first step of bert, {layers:2} layers: aot_eager {theirs:.2f} s; "
            f"ortbridge {ours:.2f} s; {ours / theirs:.2f}x"
        )


if __name__ == "__main__":
    main()
