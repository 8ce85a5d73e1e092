"""What only a GPU can show. `make test-gpu` runs these."""

import copy
import gc
import threading

import pytest
import small_models
import torch
import torch.distributed as dist
from agreement import check
from torch import nn
from torch.distributed import _functional_collectives as collectives

import ortbridge

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="ortbridge", options={"strict": True} | options)


def randn(*shape):
    return torch.randn(shape, device="cuda")


@pytest.mark.parametrize("name", small_models.NAMES)
def test_outputs_and_gradients_at_changing_sizes(name):
    model, x = (part.cuda() for part in small_models.build(name))
    check(
        model, x, grad=True, dynamic=True, then=[(x.repeat_interleave(2, 0),)], rtol=1e-3, atol=1e-3
    )


def test_batch_norm_updates_its_statistics():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)).cuda()
    check(
        model, randn(4, 3, 10, 10), grad=True, then=[(randn(4, 3, 10, 10),)], rtol=1e-4, atol=1e-4
    )


def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask():
    run, x = compiled(lambda x: nn.functional.dropout(x, 0.25)), torch.ones(9999, device="cuda")
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(run(x.requires_grad_()))
        torch.testing.assert_close(torch.autograd.grad(results[-1].sum(), x)[0], results[-1])
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert results[0].eq(0).float().mean().item() == pytest.approx(0.25, abs=0.02)


def test_inputs_of_any_layout_are_read_and_written():
    def function(x, y):
        x[1:].mul_(2)
        return x.t() + y

    check(function, randn(6, 10)[1:, ::2], randn(5, 1).expand(5, 5))


def test_empty_tensors():
    check(lambda x, y: (x + 1, x.sum(0), torch.cat([x, y]), x.t() @ x), randn(0, 3), randn(2, 3))


def test_sizes_that_depend_on_the_data():
    def function(x):
        return x[x > 0] * 2, x.nonzero(), x[: x.gt(0).sum().item()].sum()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(function, randn(20), then=[(randn(20),), (torch.zeros(20, device="cuda"),)])


def test_a_number_on_the_host_joins_a_graph_on_the_device():
    check(lambda x, scale: x * scale + scale.exp(), randn(5), torch.tensor(1.5))


def test_a_python_float_that_changes():
    check(lambda x, scale: x * scale, randn(5), 0.5, then=[(randn(5), 0.7), (randn(5), 0.9)])


def test_tensors_move_between_the_host_and_the_device():
    check(
        lambda x, y: ((x.cuda() + y).cpu() * 2, y + torch.arange(5).cuda()),
        torch.randn(5),
        randn(5),
        strict=False,
    )


def test_indices_may_be_on_the_host():
    check(lambda x, i: x[i] + x[[0, 2]], randn(4, 3), torch.tensor([3, 1]), grad=True)


def test_a_compiled_optimizer_counts_its_steps_on_the_host():
    weights = [randn(8, 8).requires_grad_()]
    weights.append(weights[0].detach().clone().requires_grad_())
    eager, ours = (torch.optim.AdamW([weight], lr=0.1) for weight in weights)
    step = compiled(ours.step)
    for _ in range(3):
        weights[0].grad = weights[1].grad = randn(8, 8)
        eager.step()
        step()
    torch.testing.assert_close(*weights)


def test_an_optimizer_trains_a_wrapped_module():
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 3)).cuda()
    wrapped = ortbridge.ORTModule(copy.deepcopy(model), strict=True)
    x, labels = randn(32, 8), torch.randint(3, (32,), device="cuda")
    for run in (model, wrapped):
        optimizer = torch.optim.SGD(run.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.cross_entropy(run(x), labels).backward()
            optimizer.step()
    torch.testing.assert_close(list(wrapped.parameters()), list(model.parameters()))


def test_threads_share_a_graph():
    model, x, results = nn.Linear(256, 256).cuda(), randn(4, 64, 256), {}
    run = torch.no_grad()(compiled(model))
    run(x[0])

    def work(i):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[i] = torch.stack([run(x[i]) for _ in range(50)]).cpu()

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i in range(4):
        torch.testing.assert_close(results[i], model(x[i]).cpu().expand(50, -1, -1))


def test_an_index_out_of_range_leaves_the_device_usable():
    run, x = compiled(lambda x, index: x[index] * 2), randn(4, 3)
    with pytest.raises((RuntimeError, IndexError)):
        run(x, torch.tensor([7], device="cuda"))
    torch.testing.assert_close(run(x, torch.tensor([1], device="cuda")), x[1:2] * 2)


def test_the_tools_see_the_device():
    model, x = (part.cuda() for part in small_models.build("bert"))
    assert ortbridge.verify(model, x).ok
    assert "MatMul" in str(ortbridge.explain(model, x))


def test_nothing_is_copied_to_the_host():
    run, x = compiled(torch.nn.Linear(64, 64).cuda()), torch.randn(8, 64, device="cuda")
    run(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        assert run(x).is_cuda
    assert not [event.name for event in profile.events() if "DtoH" in event.name]


def test_work_waits_for_the_current_stream():
    run = compiled(lambda x: x * 2 + 1)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            x = torch.zeros(1 << 20, device="cuda")
            torch.cuda._sleep(10**8)
            assert run(x.add_(3)).eq(7).all()


def test_a_session_keeps_tensors_on_the_device(tmp_path):
    model, x = (part.cuda() for part in small_models.build("bert"))
    ortbridge.export(model, (x,), tmp_path / "model.onnx", ops="contrib")
    (output,) = ortbridge.Session(tmp_path / "model.onnx")(x)
    gc.collect()  # The output outlives its session.
    torch.testing.assert_close(output, model(x), rtol=1e-3, atol=1e-3)


def test_a_collective_over_nccl(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        run = compiled(
            lambda x: collectives.all_reduce(x * 2, "sum", dist.group.WORLD) + 1, strict=False
        )
        assert run(torch.ones(4, device="cuda")).tolist() == [3] * 4
    finally:
        dist.destroy_process_group()
