"""PyTorch's functional collectives inside compiled graphs, on real ranks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from agreement import check
from conformance.compiling import compiled
from torch.testing import assert_close

from ortbridge.runtime import providers

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def waited(*tensors):
    return [funcol.wait_tensor(tensor) for tensor in tensors]


def values_and_gradients_are_eagers(rank, count):
    world = dist.group.WORLD
    sent, received = [rank + peer for peer in range(count)], [peer + rank for peer in range(count)]

    def function(x, rows):
        return waited(
            funcol.all_reduce(x.sin(), "sum", world),
            funcol.all_gather_tensor(x * 2, 0, world),
            funcol.all_gather_tensor(x * 3, 1, world),
            funcol.reduce_scatter_tensor(x.cos(), "sum", 1, world),
            funcol.all_to_all_single(x + 1, None, None, world),
            funcol.all_to_all_single(rows * 2, received, sent, world),
            *funcol.all_reduce_coalesced([x * 4, rows[:1] * 5], "sum", world),
        )

    torch.manual_seed(rank)
    record = check(function, torch.randn(6, 6), torch.randn(sum(sent), 2), grad=True)
    assert record.nodes["AllToAll"] == record.backward_nodes["AllToAll"] == 2


def other_reductions_and_groups(rank, count):
    pair = dist.new_group([0, count - 1])
    if rank not in (0, count - 1):
        return

    def function(x):
        names = "avg", "min", "max", "product"
        return waited(*(funcol.all_reduce(x, n, pair) for n in names), funcol.broadcast(x, 1, pair))

    torch.manual_seed(rank)
    check(function, torch.randn(3, 4))


def every_dtype_moves(rank, count):
    def function(tensors):
        world = dist.group.WORLD
        return [
            waited(
                funcol.all_gather_tensor(x, 0, world),
                funcol.all_to_all_single(x, None, None, world),
                funcol.broadcast(x, 1, world),
            )
            for x in tensors
        ]

    def of(peer, dtype):
        return (torch.arange(12).view(6, 2) * (peer + 1) % 5).to(dtype)

    results = compiled(function)([of(rank, dtype) for dtype in DTYPES])
    for dtype, actual in zip(DTYPES, results, strict=True):
        inputs = [of(peer, dtype) for peer in range(count)]
        mine = torch.cat([x.chunk(count)[rank] for x in inputs])
        assert_close(actual, [torch.cat(inputs), mine, inputs[1]])


def order_is_the_programs(rank, count):
    """The ranks compile different graphs, whose collectives match only in program order."""

    def function(a, b, c):
        world = dist.group.WORLD
        first = funcol.all_reduce(a.exp().log() if rank else a, "sum", world)
        second = funcol.all_reduce(b, "sum", world)
        third = funcol.all_reduce(c, "sum", world)
        same = funcol.all_reduce(c, "sum", world)
        return waited(third, second, first, same) if rank else waited(first, second, third, same)

    a, b, c = (torch.full((4,), value) for value in (1.0, 2.0, 3.0))
    expected = [c, b, a, c] if rank else [a, b, c, c]
    assert_close(compiled(function)(a, b, c), [x * count for x in expected])


def a_rank_may_receive_nothing(rank, count):
    sent = [2] + [0] * (count - 1)
    received = [2 if rank == 0 else 0] * count

    def function(x):
        return funcol.wait_tensor(funcol.all_to_all_single(x, received, sent, dist.group.WORLD))

    expected = torch.arange(count).repeat_interleave(2)[: sum(received)]
    assert_close(compiled(function)(torch.tensor([rank, rank])), expected)


def sizes_may_vary(rank, count):
    def function(x):
        world = dist.group.WORLD
        return funcol.wait_tensor(funcol.all_to_all_single(x, None, None, world)) + 1

    ours = compiled(function)
    for rows in 2, 3, 5:
        x = torch.randn(rows * count, 3)
        assert_close(ours(x), function(x))


def in_place_calls_reach_the_caller(rank, count):
    def function(x):
        dist.all_reduce(x)
        return x * 2

    x = torch.ones(5)
    assert_close((compiled(function)(x), x), (torch.full((5,), 2.0 * count), torch.ones(5) * count))


def pytorchs_collectives_are_waited_for(rank, count):
    def function(x):
        total = funcol.wait_tensor(funcol.all_reduce(x * 2, "sum", dist.group.WORLD))
        return funcol.wait_tensor(funcol.all_gather_tensor(total + 1, 0, dist.group.WORLD))

    options = {"torch_ops": ["_c10d_functional.all_reduce"]}
    ours = torch.compile(function, backend="ortbridge", options=options)
    for step in range(20):
        x = torch.full((2**16,), float(step))
        assert torch.equal(ours(x), (x * 2 * count + 1).repeat(count))
    started = torch.ops._c10d_functional.all_reduce(x, "sum", dist.group.WORLD.group_name)
    assert torch.equal(compiled(lambda x: funcol.wait_tensor(x) + 1)(started), x * count + 1)

    def coalesced(x):
        return waited(*funcol.all_reduce_coalesced([x * 2, x * 3], "sum", dist.group.WORLD))

    options = {"torch_ops": ["_c10d_functional.all_reduce_coalesced"]}
    totals = torch.compile(coalesced, backend="ortbridge", options=options)(x)
    torch.testing.assert_close(totals, [x * 2 * count, x * 3 * count])


def shards_move_between_axes(rank, count):
    def function(x):
        reshard = torch.ops._dtensor.shard_dim_alltoall
        return reshard(x, 0, 2, dist.group.WORLD.group_name)

    whole = torch.arange(108.0).view(6, 3, 6)
    assert_close(compiled(function)(whole.chunk(count)[rank]), whole.chunk(count, 2)[rank])


def the_graphs_for_cuda_are_right_on_the_cpu(rank, count):
    with mock.patch.object(providers, "operator_set", return_value="contrib"):
        for scenario in values_and_gradients_are_eagers, order_is_the_programs, every_dtype_moves:
            torch.compiler.reset()
            scenario(rank, count)


@pytest.mark.parametrize(
    "scenario",
    [
        values_and_gradients_are_eagers,
        other_reductions_and_groups,
        every_dtype_moves,
        order_is_the_programs,
        a_rank_may_receive_nothing,
        sizes_may_vary,
        in_place_calls_reach_the_caller,
        pytorchs_collectives_are_waited_for,
        shards_move_between_axes,
        pytest.param(the_graphs_for_cuda_are_right_on_the_cpu, marks=pytest.mark.slow),
    ],
)
def test_on_ranks(ranks, scenario):
    ranks.run(scenario)
