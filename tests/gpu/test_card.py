"""What only a GPU can show. `make test-gpu` runs these."""

import copy
import gc
import subprocess
import sys
import threading

import pytest
import small_models
import torch
import torch.distributed as dist
from agreement import check
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel

import ortbridge

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="ortbridge", options={"strict": True} | options)


def randn(*shape):
    return torch.randn(shape, device="cuda")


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


def test_a_gradient_penalty_has_the_forward_passes_dropout():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.LayerNorm(16), nn.Linear(16, 1)).cuda()
    x, found = randn(6, 8).requires_grad_(), []
    for run in (model, compiled(model)):
        (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), model[0].weight))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    y = compiled(lambda x: nn.functional.dropout(x * x))(x).sum()
    recorded, plain = (torch.autograd.grad(y, x, create_graph=on) for on in (True, False))
    torch.testing.assert_close(recorded, plain)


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


def test_the_tools_see_the_device():
    model, x = (part.cuda() for part in small_models.build("bert"))
    assert ortbridge.verify(model, x).ok
    assert "aten::linear" in str(ortbridge.explain(model, x))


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


def test_an_index_out_of_range_fails_on_the_device_as_in_eager():
    program = """if True:
        import torch
        run = torch.compile(lambda x, i: x[i] * 2, backend="ortbridge", options={"strict": True})
        print(run(torch.ones(4, 3, device="cuda"), torch.tensor([7], device="cuda")))
    """
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "index out of bounds" in ended.stderr
    assert "device-side assert triggered" in ended.stderr
    assert "tensor(" not in ended.stdout


@pytest.mark.parametrize("name", small_models.NAMES)
def test_a_training_step_neither_waits_nor_copies_to_the_host(name):
    model, x = (part.cuda() for part in small_models.build(name))
    run = compiled(model.train())

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            y = run(x)
        y.sum().backward()
        return y.argmax(-1)

    step()
    step()
    torch.cuda._sleep(4 * 10**9)
    slept = torch.cuda.current_stream().record_event()
    step()
    assert not slept.query()


def test_cpu_tensors_on_the_cuda_provider():
    x, i, options = (
        torch.randn(4, 3),
        torch.tensor([1, -4]),
        {"providers": ["CUDAExecutionProvider"]},
    )
    then = [(torch.randn(7, 3), i)]
    check(lambda x, i: x[i + 1].sin(), x, i, grad=True, dynamic=True, then=then, **options)
    with pytest.raises(RuntimeError, match="index 8 is out of bounds"):
        compiled(lambda x, i: x[i + 7], **options)(x, i)


def test_searches_and_draws_do_not_wait():
    def function(x):
        pooled = nn.functional.max_pool2d(x[None], 3, 2, ceil_mode=True)
        return x.argmax(-1), x.max(0), x.long().max(), x.softmax(1).multinomial(1), pooled

    run, x = compiled(function), randn(6, 50)
    run(x)
    torch.cuda._sleep(2 * 10**9)
    slept = torch.cuda.current_stream().record_event()
    run(x)
    assert not slept.query()


def test_graphs_share_pytorchs_memory():
    x, kept, reserved = randn(4096, 4096), [], []
    for i in range(4):
        function = eval(f"lambda x: ((x + {i}) @ x.cos()).sum()")
        kept.append(torch.compile(function, backend="ortbridge", options={"strict": True}))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        kept[-1](x)
        assert torch.cuda.max_memory_allocated() - before >= 3 * x.nbytes
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < x.nbytes


def test_too_little_memory_raises_pytorchs_error_and_loses_nothing():
    run, x = compiled(lambda x: x[:, None] * x), randn(1 << 20)
    with pytest.raises(torch.OutOfMemoryError):
        run(x)
    torch.testing.assert_close(run(x[:9]), x[:9, None] * x[:9])


def test_more_elements_than_32_bits_count():
    x = torch.ones((1 << 31) + 24, dtype=torch.int8, device="cuda")
    x[-3] = 5
    doubled, total, place = compiled(lambda x: (x * 2, x.sum(), x.argmax()))(x)
    assert doubled[-4:].tolist() == [2, 10, 2, 2]
    assert (total.item(), place.item()) == (len(x) + 4, len(x) - 3)


def test_products_follow_the_tf32_switch(monkeypatch):
    x, results = randn(256, 256), []
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        results.append(check(lambda x: x @ x, x, rtol=0, atol=0).outputs)
    assert not torch.equal(*results)


@pytest.mark.parametrize(
    "kernel",
    [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION],
)
def test_attention_with_dropout_is_eagers_to_the_bit(kernel):
    def function(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True)

    operands = [randn(2, 70, 4, 32).bfloat16().requires_grad_().transpose(1, 2) for _ in range(3)]
    results = []
    with sdpa_kernel(kernel):
        for run in (function, compiled(function)):
            torch.manual_seed(1)
            y = run(*operands)
            results.append((y, torch.autograd.grad(y, operands, torch.ones_like(y))))
    assert torch.equal(results[0][0], results[1][0])
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_with_a_mask_of_an_odd_length(dtype):
    def function(x, bias, keys):
        attend = nn.functional.scaled_dot_product_attention
        return attend(attend(x, x, x, bias), x, x, keys)

    x, bias = randn(2, 4, 13, 16).to(dtype), randn(1, 4, 13, 13).to(dtype)
    keys = torch.arange(13, device="cuda").expand(2, 1, 1, 13) < 9
    check(function, x, bias, keys, grad=True, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_recurrent_cells(kind):
    check(kind(8, 16).cuda(), randn(4, 8), grad=True, rtol=1e-4, atol=1e-4)


def test_the_sampler_that_cudnn_takes():
    def function(x, theta):
        grid = nn.functional.affine_grid(theta, x.shape, align_corners=True)
        return nn.functional.grid_sample(x, grid, align_corners=True)

    check(function, randn(2, 3, 5, 5), randn(2, 2, 3), grad=True, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_reduce_overhead_replays_a_training_step(name, monkeypatch):
    monkeypatch.setenv("ORTBRIDGE_OPTIONS", '{"strict": true}')
    model, x = (part.cuda() for part in small_models.build(name))
    models = [model.train(name == "resnet"), copy.deepcopy(model)]
    runs = [models[0], torch.compile(models[1], backend="ortbridge", mode="reduce-overhead")]
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.01) for one in models]
    for step in range(5):
        for run, optimizer in zip(runs, optimizers, strict=True):
            optimizer.zero_grad()
            with torch.profiler.profile() as profile:
                run(x.roll(step, -1)).sin().mean().backward()
            optimizer.step()
    assert [event.name for event in profile.events()].count("cudaGraphLaunch") == 2
    torch.testing.assert_close(*(one.state_dict() for one in models), rtol=1e-3, atol=1e-3)


def test_a_replay_draws_new_numbers():
    def function(x):
        return nn.functional.scaled_dot_product_attention(
            x, x, nn.functional.dropout(x), dropout_p=0.5
        )

    run = torch.compile(function, backend="ortbridge", mode="reduce-overhead")
    x, totals = randn(2, 2, 16, 16).requires_grad_(), set()
    for _ in range(5):
        x.grad = None
        run(x).sum().backward()
        totals.add(x.grad.sum().item())
    assert len(totals) == 5


def test_a_graph_that_cannot_be_replayed_says_so():
    run = torch.compile(lambda x, y: x * y.cuda(), backend="ortbridge", mode="reduce-overhead")
    with pytest.warns(UserWarning, match="cannot replay this inference graph"):
        assert run(torch.ones(2, device="cuda"), torch.full([2], 3.0)).tolist() == [3, 3]


@pytest.fixture
def nccl(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_collective_over_nccl(nccl):
    run = compiled(lambda x: collectives.all_reduce(x * 2, "sum", dist.group.WORLD) + 1)
    assert run(torch.ones(4, device="cuda")).tolist() == [3] * 4


def blocks():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(4))
    ).cuda()


def test_ddp_reduces_a_bucket_before_the_backward_pass_ends(nccl):
    model, x = blocks(), randn(8, 1024)
    reference = copy.deepcopy(model)
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4)
    run = compiled(parallel)
    for _ in range(3):
        model.zero_grad()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run(x).sum().backward()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = [event.name for event in events]
    assert "ortbridge::backward" in names[names.index("nccl:all_reduce") :]
    reference(x).sum().backward()
    torch.testing.assert_close(*([p.grad for p in one.parameters()] for one in (model, reference)))


def test_fsdp2_trains_compiled_blocks(nccl):
    model, x = blocks(), randn(8, 1024)
    reference = copy.deepcopy(model)
    for block in model:
        block.compile(backend="ortbridge", options={"strict": True})
        fully_shard(block)
    fully_shard(model)
    for one in (model, reference):
        optimizer = torch.optim.SGD(one.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CPU]
            ) as profile:
                one(x).mean().backward()
            optimizer.step()
        assert ("ortbridge::backward" in [e.name for e in profile.events()]) == (one is model)
    torch.testing.assert_close(
        [p.full_tensor() for p in model.parameters()], list(reference.parameters())
    )
