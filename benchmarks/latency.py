"""Times a tiny network, where the cost of a call is all that counts."""

import functools

import contenders
import torch
from timing import take_turns

import ortbridge


def tiny_network(dynamic: bool | None) -> None:
    """Unless `dynamic` has its default, None, Dynamo changes its settings around each call."""
    torch.compiler.reset()
    layers = [part for _ in range(4) for part in (torch.nn.Linear(48, 48), torch.nn.ReLU())]
    model, x = torch.nn.Sequential(*layers[:-1]).eval(), torch.randn(1, 48)
    calls = {}
    for name in ("eager", "inductor", "frozen", "live"):
        run = contenders.compiled(model, name, name != "live", dynamic)
        calls[name] = functools.partial(run, x)
        with torch._inductor.config.patch(freezing=name == "inductor"):
            torch.testing.assert_close(calls[name](), model(x))
    if dynamic is None:
        calls["ORTModule"] = functools.partial(ortbridge.ORTModule(model, freeze=True), x)
    times = take_turns(calls, 21, 0.1)
    print(
        f"4 layers of width 48, one row, dynamic={dynamic}:",
        *(f"{name} {1e6 * seconds:.1f} us;" for name, seconds in times.items()),
    )


if __name__ == "__main__":
    with torch.no_grad():
        tiny_network(dynamic=None)
        tiny_network(dynamic=False)
