"""Trains one model across ranks, then checks the weights against one eager process.

torchrun --nproc-per-node 2 examples/train_distributed.py [ddp | fsdp | tensor ...]
"""

import argparse
import datetime
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import ortbridge

KINDS = ["ddp", "fsdp", "tensor"]
WIDTH = 32


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def make_model(mesh: DeviceMesh) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(Block(32 * mesh.size()), Block(32 * mesh.size())).to(mesh.device_type)


def distribute(model: nn.Sequential, kind: str, mesh: DeviceMesh) -> nn.Module:
    if kind == "ddp":
        return DistributedDataParallel(ortbridge.ORTModule(model, strict=True))
    for block in model:
        if kind == "fsdp":
            fully_shard(block, mesh=mesh)
        else:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if kind == "fsdp":
        fully_shard(model, mesh=mesh)
    return ortbridge.ORTModule(model, strict=True)


def train(model: nn.Module, batches: torch.Tensor) -> list[torch.Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for x in batches:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x.sin()).backward()
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, help="any of " + ", ".join(KINDS))
    kinds = parser.parse_args().kinds
    if not set(kinds) <= set(KINDS) or "RANK" not in os.environ:
        parser.error(f"start this with torchrun, and choose among {', '.join(KINDS)}")

    on_gpus = torch.cuda.is_available()
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=datetime.timedelta(minutes=5))
    rank, count = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cuda" if on_gpus else "cpu", (count,))

    torch.manual_seed(1)
    batches = torch.randn(10, 8 * count, WIDTH).to(mesh.device_type)
    expected = train(make_model(mesh), batches)
    for kind in kinds:
        # Tensor parallelism splits the weights; the other two split the batch.
        mine = batches if kind == "tensor" else batches[:, rank::count]
        weights = train(distribute(make_model(mesh), kind, mesh), mine)
        torch.testing.assert_close(weights, expected)
        gap = max((a - b).abs().max().item() for a, b in zip(weights, expected, strict=True))
        if rank == 0:
            print(f"{kind} on {count} ranks: the weights are within {gap:.1e} of one process's")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
