"""Each kind of parallel training must reach the weights of one eager process."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from ortbridge import ORTModule


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(), nn.Linear(8, 3))


def with_backend(module):
    module.compile(backend="ortbridge", options={"strict": True})
    return module


def with_ortmodule(module):
    return ORTModule(module, strict=True)


def trained(model, rows=slice(None)):
    """The weights after three steps, and the names of the operators in the last."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        (model(x[rows]) - x[rows, :3]).square().mean().backward()
        optimizer.step()

    batches = torch.randn(3, 12, 8, generator=torch.Generator().manual_seed(1))
    step(batches[0])
    step(batches[1])
    with torch.profiler.profile() as profile:
        step(batches[2])
    weights = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return weights, {event.name for event in profile.events()}


def expect_eagers_weights(model, rows=slice(None)):
    weights, operators = trained(model, rows)
    assert_close(weights, trained(make_model())[0])
    assert not operators & {"aten::mm", "aten::addmm", "aten::native_layer_norm"}
    return operators


def wrapped_whole(door, model):
    if door is with_ortmodule:
        return door(model)
    return torch.compile(model, backend="ortbridge", options={"strict": True})


def data_parallel(rank, count, door):
    model = DistributedDataParallel(wrapped_whole(door, make_model()))
    expect_eagers_weights(model, slice(rank, None, count))


def communication_overlaps_the_backward_pass(rank, count, door):
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)))
    model = DistributedDataParallel(wrapped_whole(door, copy.deepcopy(plain)), bucket_cap_mb=1)
    for rows in 2, 3, 4:
        x = torch.randn(count, rows, 512)
        with torch.profiler.profile() as profile:
            model(x[rank]).square().mean().backward()
        plain(x).square().mean().backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    names = [event.name for event in sorted(profile.events(), key=lambda e: e.time_range.start)]
    assert "CompiledFunctionBackward" in names[names.index("c10d::allreduce_") :]


def fully_sharded(rank, count, door):
    model, mesh = make_model(), init_device_mesh("cpu", (count,))
    for part in model:
        fully_shard(part, mesh=mesh)
    fully_shard(model, mesh=mesh)
    if door is with_ortmodule:
        model = door(model)
    else:
        for part in model:
            part.forward = torch.compile(
                part.forward, backend="ortbridge", options={"strict": True}
            )
    expect_eagers_weights(model, slice(rank, None, count))


def sharded_block_by_block(rank, count, door):
    model, mesh = make_model(), init_device_mesh("cpu", (count,))
    model[0] = fully_shard(door(model[0]), mesh=mesh)
    model[1] = door(fully_shard(model[1], mesh=mesh))
    model[2] = with_ortmodule(model[2])
    expect_eagers_weights(fully_shard(model, mesh=mesh), slice(rank, None, count))
    model[1].set_requires_gradient_sync(True)


def tensor_parallel(rank, count, door):
    model, mesh = make_model(), init_device_mesh("cpu", (count,))
    for block in model[:2]:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    operators = expect_eagers_weights(wrapped_whole(door, model))
    assert "_c10d_functional::all_reduce" not in operators


@pytest.mark.parametrize(
    "door", [pytest.param(with_backend, marks=pytest.mark.slow), with_ortmodule]
)
@pytest.mark.parametrize(
    "kind",
    [
        data_parallel,
        communication_overlaps_the_backward_pass,
        fully_sharded,
        sharded_block_by_block,
        tensor_parallel,
    ],
)
def test_training(ranks, kind, door):
    ranks.run(kind, door)


def tiny_buckets(rank, count):
    model = DistributedDataParallel(with_ortmodule(make_model()), bucket_cap_mb=0.001)
    expect_eagers_weights(model, slice(rank, None, count))


@pytest.mark.slow
def test_ortmodule_takes_buckets_that_dynamo_refuses(ranks):
    ranks.run(tiny_buckets)


def resharding(rank, count):
    mesh, whole = init_device_mesh("cpu", (count,)), torch.arange(35.0).view(5, 7)
    targets = [Replicate(), Shard(0), Shard(1)]
    sources = [distribute_tensor(whole, mesh, [placement]) for placement in targets]
    sources.append(DTensor.from_local(whole / count, mesh, [Partial()]))
    sources.append(distribute_tensor(whole.long() % 3 == 0, mesh, [Shard(0)]))

    def reshard(sources):
        return [x.redistribute(mesh, [to]) for x, to in itertools.product(sources, targets)]

    ours = torch.compile(reshard, backend="ortbridge", fullgraph=True, options={"strict": True})
    for actual, expected in zip(ours(sources), reshard(sources), strict=True):
        assert actual.placements == expected.placements
        assert_close(actual.to_local(), expected.to_local())


def test_resharding_between_all_placements(ranks):
    ranks.run(resharding)
