"""Graphs that a release wrote, with every operator of its domain, still give what they gave then.

Run as a script with a release installed, this stores that release's graphs and their results.
Inputs are made up from each port's shape, so a gradient's kernel needs no forward pass.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import ortbridge

FOLDER = Path(__file__).with_name("stored") / "operators_1"


def wave(*shape):
    return (
        torch.arange(1, torch.Size(shape).numel() + 1).double().square().sin().float().view(shape)
    )


def results_of(path):
    session = ortbridge.Session(path)
    inputs = [
        (wave(*port.shape) + 1.5).to(port.dtype)
        if port.dtype.is_floating_point
        else torch.ones(port.shape, dtype=port.dtype)
        for port in session.inputs
    ]
    return {f"{path.stem} {i}": x.double().numpy() for i, x in enumerate(session(*inputs))}


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_stored_graphs_give_their_stored_results():
    stored = np.load(FOLDER / "results.npz")
    found = {k: x for path in FOLDER.glob("*.onnx") for k, x in results_of(path).items()}
    assert found.keys() == set(stored)
    for name, result in found.items():
        scale = np.abs(stored[name]).max(initial=0)
        np.testing.assert_allclose(result, stored[name], 1e-4, 1e-4 * scale, err_msg=name)


def test_the_stored_graphs_use_every_operator_of_the_first_release():
    nodes = [node for path in FOLDER.glob("*.onnx") for node in onnx.load(path).graph.node]
    assert len({node.op_type for node in nodes if node.domain == "ortbridge"}) == 62


def images(x, w, depthwise, grid):
    y = F.conv2d(F.conv2d(x, w, padding=1).relu(), depthwise, groups=16)
    y = F.batch_norm(y, None, None, training=True)
    return (
        F.max_pool2d(y, 2),
        F.adaptive_max_pool2d(y, 3),
        F.interpolate(y, scale_factor=1.5, mode="bilinear"),
        F.grid_sample(y, grid, align_corners=False),
    )


def rows(x, w, gain, classes):
    y = F.rms_norm(F.layer_norm(x @ w, [16], gain, gain), [16], gain)
    heads = y.view(1, 2, 2, 16)
    return (
        F.scaled_dot_product_attention(heads, heads * 2, heads + 1, is_causal=True),
        y.softmax(-1),
        y.log_softmax(-1),
        F.cross_entropy(y, classes),
        y.cumsum(-1),
        torch.cdist(y, y * 0.5, 3.0),
    )


def indices(x, at, state, other):
    state[at] = x[:2]
    other.scatter_(0, at[:, None], x)
    return (
        x[at],
        x.gather(0, at[:, None]),
        x.index_add(0, at, x[:2]),
        x.scatter(0, at[:, None], 3.0),
        x.sort().values,
        x.topk(2).values,
        torch.searchsorted(x.cumsum(-1), x * 2),
        torch.cat([x, x[:1]]),
        x.digamma(),
    )


def matrices(x, experts, ends, state):
    from torch import linalg

    a = x @ x.T + 4 * torch.eye(4)
    state.copy_(a)
    return (
        linalg.inv(a),
        linalg.solve(a, x),
        linalg.det(a),
        linalg.cholesky(a),
        linalg.qr(a),
        linalg.svdvals(a),
        linalg.eigvalsh(a),
        linalg.matrix_exp(a / 20),
        torch._grouped_mm(x.repeat(1, 2).bfloat16(), experts.bfloat16(), ends).float() > 0,
    )


# The compiler writes these only on some processors, for several ranks, or on request.
BY_HAND = """<ir_version: 10, opset_import: ["": 21, "ortbridge": 1]>
g (float[3, 6] x, bfloat16[3, 6] a, bfloat16[6, 20] b) => (
    float[3, 20] product, int32[2, n] path, float[3, 6] sum, float[3, 6] all, float[3, 6] part,
    float[3, 6] swapped, float[3, 6] sent
) <int64[1] one = {-1}, int64[2] two = {-1, -1}, bfloat16[2, 3, 32] packed> {
    packed = ortbridge.PackWeight(one, b)
    product = ortbridge.Gemm<packed_columns = 20>(two, a, packed)
    path = ortbridge.DynamicTimeWarping(one, x)
    sum = ortbridge.AllReduce<reduce_op = "sum">(one, x)
    all = ortbridge.AllGather<group_size = 1>(one, x)
    part = ortbridge.ReduceScatter<group_size = 1>(one, x)
    swapped = ortbridge.AllToAll<group_size = 1>(one, x)
    sent = ortbridge.Broadcast<root = 0>(one, x)
}"""


def store_graphs():
    def dump(name, function, *arguments, train=False, **options):
        with tempfile.TemporaryDirectory() as folder, torch.set_grad_enabled(train):
            options |= {"strict": True, "dump_dir": folder}
            leaves = [x.requires_grad_(train and x.is_floating_point()) for x in arguments]
            results = torch.compile(function, backend="ortbridge", options=options)(*leaves)
            if train:
                sum(result.square().sum() for result in results).backward()
            for path in Path(folder).iterdir():
                (FOLDER / f"{name}_{path.name}").write_bytes(path.read_bytes())

    FOLDER.mkdir()
    at = torch.tensor([0, 2])
    filters = wave(16, 3, 3, 3), wave(16, 1, 3, 3)
    dump("images", images, wave(1, 3, 6, 6), *filters, wave(1, 2, 2, 2), train=True)
    dump("rows", rows, wave(4, 8), wave(8, 16), wave(16), torch.arange(4), train=True)
    dump("indices", indices, wave(4, 4), at, wave(4, 4), wave(4, 4))
    dump("matrices", matrices, wave(4, 4), wave(2, 8, 8), (at + 2).int(), wave(4, 4))
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(16, 20)
    dump("frozen", torch.nn.Sequential(*layers), wave(1, 3, 4, 4), freeze=True)
    onnx.save(onnx.parser.parse_model(BY_HAND), FOLDER / "by_hand.onnx")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    results = {k: x for path in FOLDER.glob("*.onnx") for k, x in results_of(path).items()}
    np.savez_compressed(FOLDER / "results.npz", **{k: np.float32(x) for k, x in results.items()})


if __name__ == "__main__":
    store_graphs()
