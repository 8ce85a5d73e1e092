"""Collectives inside a graph beside the direct calls, and a DDP step beside eager's.

torchrun --nproc-per-node 2 benchmarks/collectives.py
"""

import copy
import functools
import random
import statistics
import time
from collections.abc import Callable

import no_cache  # noqa: F401
import onnx.parser
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ortbridge

Work = Callable[[], object]
MEGABYTES = [1, 4, 16]


def milliseconds(contenders: list[Work], rounds: int, calls: int = 1) -> list[float]:
    """Turns come in a new order each round, the same on all ranks: each affects the next."""
    samples: list[list[float]] = [[] for _ in contenders]
    for number in range(rounds + 2):
        for place in random.Random(number).sample(range(len(contenders)), len(contenders)):
            dist.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                contenders[place]()
            samples[place].append((time.perf_counter() - start) * 1e3 / calls)
    return [statistics.median(times[2:]) for times in samples]


def report(name: str, peer: float, *ours: float) -> None:
    if dist.get_rank() == 0:
        print(f"{name:<28}{peer:>8.2f}" + "".join(f"{t:>9.2f} ({t / peer:.2f}x)" for t in ours))


def session_of(operator: str) -> ortbridge.Session:
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    graph = f"g (float[n] x) => (float[m] y) {{ y = com.microsoft.{operator}(x) }}"
    return ortbridge.Session(onnx.parser.parse_model(f"{header} {graph}").SerializeToString())


def time_collective(name: str, start: Callable[[torch.Tensor], torch.Tensor]) -> None:
    def direct(x: torch.Tensor) -> torch.Tensor:
        return funcol.wait_tensor(start(x))

    session = session_of(name)
    for megabytes in MEGABYTES:
        torch.compiler.reset()
        ours = torch.compile(direct, backend="ortbridge", options={"strict": True})
        x = torch.randn(megabytes * 2**18 // dist.get_world_size() * dist.get_world_size())
        torch.testing.assert_close((ours(x), *session(x)), (direct(x),) * 2)
        control = torch.compile(direct, backend="eager")
        calls: list[Work] = [functools.partial(f, x) for f in (direct, session, ours, control)]
        report(f"{name}, {megabytes} MB", *milliseconds(calls, 50, 16 // megabytes))


def time_ddp() -> None:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
    model, x = nn.Sequential(*(copy.deepcopy(layer) for _ in range(6))), torch.randn(4, 128, 384)

    def stepper(module: nn.Module) -> Work:
        parallel = DistributedDataParallel(module)
        optimizer = torch.optim.AdamW(parallel.parameters(), fused=True)

        def step() -> None:
            parallel(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    ours = ortbridge.ORTModule(copy.deepcopy(model), strict=True)
    report("DDP step, 6 encoder layers", *milliseconds([stepper(model), stepper(ours)], 5))


def main() -> None:
    dist.init_process_group("gloo")
    world = dist.group.WORLD
    assert world is not None
    operators, name, count = torch.ops._c10d_functional, world.group_name, world.size()
    if dist.get_rank() == 0:
        print("Milliseconds a call. The control is the direct call under torch.compile alone.")
        print(f"{f'{count} ranks':<28}{'PyTorch':>8}{'Session':>17}{'compiled':>17}{'control':>17}")
    time_collective("AllReduce", lambda x: operators.all_reduce(x, "sum", name))
    time_collective("AllGather", lambda x: operators.all_gather_into_tensor(x, count, name))
    time_collective(
        "ReduceScatter", lambda x: operators.reduce_scatter_tensor(x, "sum", count, name)
    )
    time_collective("AllToAll", lambda x: funcol.all_to_all_single(x, None, None, world))
    time_collective("Broadcast", lambda x: operators.broadcast(x, 0, name))
    time_ddp()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
