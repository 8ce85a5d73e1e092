"""What only a GPU can show. `make test-gpu` runs these."""

import copy

import pytest
import small_models
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives

import ortbridge

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="ortbridge", options={"strict": True} | options)


@pytest.mark.parametrize("name", small_models.NAMES)
def test_outputs_and_gradients_match_eager(name):
    model, x = (part.cuda() for part in small_models.build(name))
    twin = copy.deepcopy(model)
    results = []
    for run, owner in ((model, model), (compiled(twin), twin)):
        output = run(x)
        output.square().sum().backward()
        results.append([output, [weight.grad for weight in owner.parameters()]])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)
    with torch.no_grad():
        torch.testing.assert_close(compiled(twin, freeze=True)(x), model(x), rtol=1e-2, atol=1e-2)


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
