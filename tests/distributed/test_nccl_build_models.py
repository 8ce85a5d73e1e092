"""Models written for ONNX Runtime's NCCL build, run by Session on real ranks."""

import os

import pytest
import torch
import torch.distributed as dist
from onnx_models import ELEMENT_TYPES, model, parse
from torch.testing import assert_close

from ortbridge import Session


def collective(node, element_type="float"):
    graph = f"g ({element_type}[] x) => ({element_type}[] y) {{ y = com.microsoft.{node}(x) }}"
    return Session(model(graph, opset=17))


def everyones(count, shape, dtype=torch.float32, seed=0):
    """The tensor of each rank. All ranks can make them all, and so know the right answer."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(0, 2 if dtype == torch.bool else 9, (count, *shape), generator=generator)
    return list(values.to(dtype))


def exchanged(inputs, rank):
    return torch.cat([x.flatten().chunk(len(inputs))[rank] for x in inputs]).view_as(inputs[0])


def data_moves_in_every_dtype(rank, count):
    for name, dtype in ELEMENT_TYPES.items():
        inputs = everyones(count, (6, 2, 3), dtype)
        cases = {f"AllToAll<group_size={count}>": exchanged(inputs, rank)}
        cases["Broadcast<root=1>"] = inputs[1]
        for axis in 0, 1, -1:
            cases[f"AllGather<group_size={count}, axis={axis}>"] = torch.cat(inputs, axis)
        for node, expected in cases.items():
            (actual,) = collective(node, name)(inputs[rank])
            assert (actual.dtype, actual.shape) == (dtype, expected.shape)
            assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)), (name, node)


def reductions_are_right(rank, count):
    for name in "float", "double", "float16", "bfloat16", "int64", "int16", "uint32", "bool":
        inputs = everyones(count, (6, 2), ELEMENT_TYPES[name])
        total = torch.stack(inputs).double().sum(0).to(ELEMENT_TYPES[name])
        before = inputs[rank].clone()
        (actual,) = collective("AllReduce", name)(inputs[rank])
        assert torch.equal(actual.view(torch.uint8), total.view(torch.uint8))
        assert_close(collective("ReduceScatter", name)(inputs[rank])[0], total.chunk(count)[rank])
        assert_close(inputs[rank], before)


def one_node_reduces_several_tensors(rank, count):
    graph = """g (float[2] x, float[3] y) => (float[2] a, float[3] c) {
        a, b = com.microsoft.AllReduce(x, y)
        c = Neg(b)
    }"""
    xs, ys = everyones(count, (2,)), everyones(count, (3,), seed=1)
    assert_close(Session(model(graph, opset=17))(xs[rank], ys[rank]), (sum(xs), -sum(ys)))


def empty_and_scalar_tensors_pass(rank, count):
    assert collective("AllGather<axis=1>")(torch.ones(0, 2))[0].shape == (0, 2 * count)
    for node in "AllReduce", "AllToAll", "ReduceScatter", "Broadcast":
        assert collective(node)(torch.ones(0, 2))[0].shape == (0, 2)
    assert collective("AllGather")(torch.tensor(float(rank)))[0].tolist() == list(range(count))
    assert collective("AllReduce")(torch.tensor(1.0))[0].item() == count


def bools_between_casts_are_exact(rank, count):
    body = f"""
        moved = com.microsoft.AllToAll<group_size={count}>(flags)
        joined = com.microsoft.AllGather<group_size={count}, axis=0>(flags)
    """
    direct = Session(
        model(f"g (bool[n] flags) => (bool[n] moved, bool[m] joined) {{ {body} }}", 17)
    )
    cast = Session(
        model(
            f"""g (int64[n] x) => (int64[n] y, int64[m] z) {{
                flags = Cast<to=9>(x) {body}
                y = Cast<to=7>(moved)
                z = Cast<to=7>(joined)
            }}""",
            opset=17,
        )
    )
    for seed in range(200):
        inputs = everyones(count, (count * (1 + seed % 11),), torch.bool, seed)
        expected = exchanged(inputs, rank), torch.cat(inputs)
        assert all(map(torch.equal, direct(inputs[rank]), expected))
        assert all(map(torch.equal, cast(inputs[rank] * (seed + 1)), (e.long() for e in expected)))


def a_sharded_layer_runs(rank, count):
    """Each rank's model holds its own constant, and ONNX Runtime's fusions are still on."""
    session = Session(
        model(
            f"""g (float[2, 1] x) => (float[2, {count}] y) <float[1, 1] w = {{{rank + 1}}}> {{
                whole = com.microsoft.AllGather<group_size={count}, axis=1>(w)
                partial = MatMul(x, whole)
                total = com.microsoft.AllReduce(partial)
                y = com.microsoft.Gelu(total)
            }}""",
            opset=17,
        )
    )
    inputs = everyones(count, (2, 1))
    expected = torch.nn.functional.gelu(sum(inputs) * torch.arange(1, count + 1))
    assert_close(session(inputs[rank])[0], expected)


def a_model_need_not_state_the_domain(rank, count):
    proto = parse(
        """g (float[2, 2] x) => (float[2, 2] y) {
            total = com.microsoft.AllReduce(x)
            product = Gemm(total, x)
            y = Relu(product)
        }"""
    )
    del proto.opset_import[1:]
    assert_close(Session(proto.SerializeToString())(torch.eye(2))[0], torch.eye(2) * count)


def mistakes_are_explained(rank, count):
    for node, message in {
        "AllGather<group_size=7>": f"AllGather: group_size is 7.*{count} ranks",
        "AllToAll<group_size=1>": f"AllToAll: group_size is 1.*{count} ranks",
        "AllToAll": rf"5 elements.*divisible.*{count} ranks",
        "ReduceScatter": rf"\[5\].*divisible.*{count} ranks",
        "AllGather<axis=1>": "axis 1 is out of range",
        "Broadcast<root=9>": "root must be one of.*not 9",
        'AllReduce<reduce_op="mode">': "reduce_op must be one of",
        'AllReduce<group="nobody">': "nobody",
    }.items():
        with pytest.raises(RuntimeError, match=message):
            collective(node)(torch.ones(5))
    assert collective("AllReduce")(torch.ones(1))[0].item() == count


@pytest.mark.parametrize(
    "check",
    [
        data_moves_in_every_dtype,
        reductions_are_right,
        one_node_reduces_several_tensors,
        empty_and_scalar_tensors_pass,
        bools_between_casts_are_exact,
        a_sharded_layer_runs,
        a_model_need_not_state_the_domain,
        mistakes_are_explained,
    ],
)
def test_on_ranks(ranks, check):
    ranks.run(check)


def test_a_missing_process_group_is_explained():
    with pytest.raises(RuntimeError, match=r"no process group.*init_process_group"):
        collective("AllReduce")(torch.ones(1))


def the_last_rank_dies(rank, count):
    session = collective("AllReduce")
    dist.barrier()
    if rank == count - 1:
        os._exit(1)
    with pytest.raises(RuntimeError, match="AllReduce"):
        session(torch.ones(1000))


def test_the_others_raise_when_a_rank_dies(ranks):
    ranks.run(the_last_rank_dies, dying=[ranks.count - 1])
