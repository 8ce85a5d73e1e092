"""Times common operators, each as the whole of a graph, on tensors of a few megabytes.

The control is eager's own kernel under `torch.compile(backend="eager")`, and shows Dynamo's cost.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timing import take_turns

from ortbridge.tools import machine


def cases() -> dict[str, tuple[Any, ...]]:
    x, image = torch.randn(1024, 1024), torch.randn(8, 32, 64, 64)
    places, rows = torch.randint(1024, (1024, 1024)), torch.randint(1024, (1024,))
    grid, sound = torch.rand(8, 64, 64, 2) * 2 - 1, torch.randn(8, 512, 256)
    bags = torch.randint(50_000, (2048, 8)), torch.randn(50_000, 64)
    return {
        "add": (torch.add, x, x.clone()),
        "gelu": (F.gelu, x),
        "tanh in float64": (torch.tanh, x.double()),
        "sum of columns": (lambda x: x.sum(0), x),
        "cumsum": (lambda x: x.cumsum(1), x),
        "argmax": (lambda x: x.argmax(1), x),
        "softmax": (lambda x: x.softmax(1), x),
        "layer_norm": (lambda x: F.layer_norm(x, (1024,)), x),
        "group_norm": (lambda x, w: F.group_norm(x, 8, w, w), image, torch.randn(32)),
        "transposed copy": (lambda x: x.t().contiguous(), x),
        "cat": (lambda x: torch.cat([x, x], 1), x),
        "flip of rows": (lambda x: x.flip(0), x),
        "flip of columns": (lambda x: x.flip(1), x),
        "gather": (lambda x, i: x.gather(1, i), x, places),
        "gather across rows": (lambda x, i: x.gather(0, i), x, places),
        "index_select": (lambda x, i: x.index_select(0, i), x, rows),
        "scatter_add": (lambda x, i: x.scatter_add(1, i, x), x, places),
        "index_add": (lambda x, i: x.index_add(0, i, x), x, rows),
        "embedding_bag": (lambda i, w: F.embedding_bag(i, w, mode="sum"), *bags),
        "topk": (lambda x: x.topk(8), x),
        "sort": (lambda x: x.sort(), x),
        "reflection padding": (lambda x: F.pad(x, (2, 2, 2, 2), "reflect"), image),
        "max_pool2d": (lambda x: F.max_pool2d(x, 2), image),
        "avg_pool2d": (lambda x: F.avg_pool2d(x, 2), image),
        "bilinear resizing": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), image),
        "grid_sample": (lambda x, g: F.grid_sample(x, g, align_corners=False), image, grid),
        "depthwise conv1d": (
            lambda x, w: F.conv1d(x, w, groups=512),
            sound,
            torch.randn(512, 1, 4),
        ),
        "small bmm": (torch.bmm, *torch.randn(2, 4096, 8, 8)),
        "rfft": (torch.fft.rfft, x),
    }


def main() -> None:
    known = cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names to run")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(f"{machine.processor()}, {torch.get_num_threads()} threads, in microseconds\n")
    print("| operator | eager | control | ortbridge | over eager | over the control |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (function, *data) in known.items():
        if given.names and not any(part in name for part in given.names):
            continue
        torch.compiler.reset()
        ours: Callable[..., Any] = torch.compile(
            function, backend="ortbridge", dynamic=False, options={"strict": True}
        )
        torch.testing.assert_close(ours(*data), function(*data), rtol=1e-3, atol=1e-3)
        control = torch.compile(function, backend="eager", dynamic=False)
        calls = {"eager": function, "control": control, "ours": ours}
        bound = {key: functools.partial(call, *data) for key, call in calls.items()}
        eager, wrapped, compiled = take_turns(bound, given.rounds, 0.05).values()
        times = " | ".join(f"{1e6 * seconds:.0f}" for seconds in (eager, wrapped, compiled))
        print(f"| {name} | {times} | {eager / compiled:.2f}x | {wrapped / compiled:.2f}x |")


if __name__ == "__main__":
    main()
