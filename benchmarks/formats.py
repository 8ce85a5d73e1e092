"""The weight formats: against the memory's bandwidth and the int8 roof, and in a language model."""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import contenders
import models
import numpy as np
import onnx
import peft
import pretrained_models
import torch
import torch.nn.functional as F
import transformers
from timing import take_turns

from ortbridge import _core, observers
from ortbridge.formats import FORMATS
from ortbridge.tools import machine

BITS = {None: 32, "bfloat16": 16, "int8": 8.25, "int4": 4.25}
ROUNDS = 5


def compiled(model: torch.nn.Module, quantize: str | None, freeze: bool = True) -> Any:
    options: Any = {"strict": True, "freeze": freeze, "quantize": quantize}
    return torch.compile(model, backend="ortbridge", dynamic=False, options=options)


def stored_bits(model: torch.nn.Module, call: Callable[[], Any]) -> float:
    """Of all the model's parameters, as the first `call` leaves them."""
    with observers.observe() as observer:
        call()
    layers = observer.graphs[0].layers
    saved = sum(x.elements * (32 - BITS[x.format]) for x in layers)
    return sum(8 * p.nbytes for p in model.parameters()) - saved


@torch.no_grad()
def few_rows() -> None:
    """Even in int4 the weights are several times as large as an L3 cache."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(64)))
    memory = torch.ones(1 << 27)
    print("\n| rows | " + " | ".join(("float32", *FORMATS)) + " | GB/s |\n" + "|---" * 6 + "|")
    for rows in (1, 2, 4, 8):
        torch.compiler.reset()
        x = torch.randn(rows, 2048)
        calls = {str(f): functools.partial(compiled(model, f), x) for f in (None, *FORMATS)}
        sizes = {name: stored_bits(model, call) / 8 for name, call in calls.items()}
        seconds = take_turns(calls | {"sum": memory.sum}, ROUNDS)
        rates = [size / seconds[name] for name, size in sizes.items()]
        # The fastest reader of the run sets it, be that PyTorch's sum or a kernel of ours.
        bandwidth = max(memory.nbytes / seconds["sum"], *rates)
        cells = " | ".join(f"{rate / bandwidth:.0%}" for rate in rates)
        print(f"| {rows} | {cells} | {bandwidth / 1e9:.1f} |", flush=True)


def integer_gemm(size: int) -> Callable[[], Any]:
    """ONNX Runtime's product of operands that are quantized already."""
    graph = onnx.parser.parse_graph(
        f"g (uint8[{size}, {size}] a) => (int32[{size}, {size}] y) {{ y = MatMulInteger(a, b) }}"
    )
    graph.initializer.append(onnx.numpy_helper.from_array(np.ones((size, size), np.int8), "b"))
    model = onnx.helper.make_model(
        graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)]
    )
    session = contenders.stock_session(model.SerializeToString())
    return functools.partial(session.run, None, {"a": np.ones((size, size), np.uint8)})


@torch.no_grad()
def many_rows() -> None:
    """The roof is the best rate of the run on a large product, by ONNX Runtime or by us."""
    large = 2048
    calls, operations = {"peer": integer_gemm(large)}, {"peer": 2 * large**3}
    for rows, width in ((large, large), (128, 384), (128, 768), (128, 2048), (1536, 384)):
        layers = 1 if rows == large else 8
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
        name = f"{rows} x {width} x {width}"
        calls[name] = functools.partial(compiled(model, "int8"), torch.randn(rows, width))
        operations[name] = 2 * rows * width**2 * layers
    rates = {n: operations[n] / s / 1e9 for n, s in take_turns(calls, ROUNDS).items()}
    print("\n| int8 product | GOP/s | share of the roof |\n|---|---|---|")
    for name, rate in rates.items():
        title = f"ONNX Runtime's, {large} cubed" if name == "peer" else name
        print(f"| {title} | {rate:.0f} | {rate / max(rates.values()):.0%} |", flush=True)


@torch.no_grad()
def divergence() -> None:
    model, x = pretrained_models.language_model()
    expected = model(x)[0].log_softmax(-1)
    count = sum(p.numel() for p in model.parameters())
    print(f"\n| {x.numel()} tokens | mean KL divergence | bits a weight |\n|---|---|---|")
    for kind in FORMATS:
        call = functools.partial(compiled(model, kind), x)
        bits = stored_bits(model, call) / count
        kl = F.kl_div(call()[0].log_softmax(-1), expected, log_target=True, reduction="batchmean")
        print(f"| {kind} | {kl:.4f} | {bits:.2f} |", flush=True)


@torch.no_grad()
def checkpoints() -> None:
    print("\n| speed over float32's | bfloat16 | float16 |\n|---|---|---|")
    for name, shape in (
        ("llama", (1, 1)),
        ("llama", (2, 128)),
        ("bert", (1, 14)),
        ("bert", (4, 128)),
    ):
        for freeze in (True, False):
            torch.compiler.reset()
            model, x = models.build(name)[0].eval(), torch.randint(8192, shape)
            calls = {
                str(dtype): functools.partial(
                    compiled(copy.deepcopy(model).to(dtype), None, freeze), x
                )
                for dtype in (torch.float32, torch.bfloat16, torch.float16)
            }
            wide, *narrow = take_turns(calls, ROUNDS).values()
            title = f"{name}, {shape[0]} x {shape[1]}, {'frozen' if freeze else 'live'}"
            print(f"| {title} | {' | '.join(f'{wide / s:.2f}x' for s in narrow)} |", flush=True)


def lora() -> None:
    """The forward and backward passes, with adapters of rank 8 on all linear layers."""
    base, x = pretrained_models.language_model()
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=r".*_proj")).train()
    x = x[:, :256].view(2, 128)

    def step(run: Any) -> None:
        model.zero_grad()
        F.cross_entropy(run(x)[:, :-1].flatten(0, 1), x[:, 1:].flatten()).backward()

    calls = {
        str(f): functools.partial(step, compiled(model, f, False)) for f in (None, "int8", "int4")
    }
    wide, *quantized = take_turns(calls, ROUNDS, 1.0).values()
    gains = " and ".join(f"{wide / seconds:.2f}x" for seconds in quantized)
    print(f"\nA LoRA step takes {1e3 * wide:.0f} ms in float32. int8 and int4 are {gains} as fast.")


PARTS = {part.__name__: part for part in (few_rows, many_rows, divergence, checkpoints, lora)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    transformers.logging.disable_progress_bar()
    print(f"{machine.processor()}, {torch.get_num_threads()} threads, {_core.simd_target()}")
    for name in parser.parse_args().only:
        torch.compiler.reset()
        torch.manual_seed(0)
        PARTS[name]()


if __name__ == "__main__":
    main()
