"""What the stand-in can tell of a graph for a GPU: its launches, its memory, and its source."""

import ctypes
import importlib.util
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpu_models
import models
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from conformance.compiling import compiled
from marks import slow
from torch._subclasses import FakeTensorMode

from gpu import stand_in
from ortbridge import observers
from ortbridge.ops.loss import _cross_entropy_loss
from ortbridge.runtime import gpu

# Estimates, from eager's profile on an H200. A product that splits its sum may launch one more.
LAUNCHES_OF_PYTORCH = {
    "aten::mm": 1,
    "aten::linear": 1,
    "aten::_scaled_dot_product_flash_attention_for_cpu": 2,
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": 4,
    "aten::embedding_dense_backward": 20,
}


def bert():
    # The CPU has no attention kernel with dropout. On a card, that is inside the kernel.
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = tf.BertConfig(vocab_size=301, attention_probs_dropout_prob=0, **sizes)
    return tf.BertForMaskedLM(config), torch.randint(301, (8, 512))


def llama():
    return tf.LlamaForCausalLM(models.llama_config()), torch.randint(8192, (2, 128))


@pytest.mark.slow
@pytest.mark.parametrize(("make", "most"), [slow(bert, 700), (llama, 300)])
def test_launches_in_a_bfloat16_training_step(counting, make, most):
    model, x = make()
    before = stand_in.launches()
    with observers.observe() as observer:
        with torch.autocast("cpu", torch.bfloat16):
            loss = compiled(gpu_models.Loss(model).train())(x, x.clone())
        torch.autograd.grad(loss, list(model.parameters()))
    assert [(len(graph.partitions), graph.leftovers) for graph in observer.graphs] == [(1, [])] * 2
    calls = [graph.partitions[0].pytorch_kernels for graph in observer.graphs]
    theirs = sum(LAUNCHES_OF_PYTORCH[op] for op in (calls[0] + calls[1]).elements())
    ours = stand_in.launches() - before
    print(f"{ours} launches of ours and {theirs} of PyTorch's")
    assert ours + theirs <= most


def peak_bytes(call):
    """Of PyTorch's allocator during the call, and what is still held after it."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    return changes.cumsum(0).max().item(), changes.sum().item()


def test_four_graphs_take_the_scratch_memory_of_the_largest(counting):
    x = torch.randn(512, 512)
    runs = [compiled(eval(f"lambda x: ((x + {i}) @ x.cos()).sum()")) for i in range(4)]
    for run in runs:
        run(x)
    peak, held = peak_bytes(lambda: [run(x).item() for run in runs])
    assert 3 * x.nbytes <= peak < 3.1 * x.nbytes
    assert held == 0


def test_a_backward_pass_frees_saved_activations_as_it_goes(counting):
    def function(x, weight):
        for _ in range(4):
            x = (x @ weight).sin()
        return x.sum()

    def pack(tensor):
        if tensor.shape == x.shape and tensor is not x:
            saved.append(
                weakref.ref(
                    tensor.untyped_storage(), lambda _: freed_at.append(stand_in.launches())
                )
            )
        return tensor

    x, weight, saved, freed_at = (
        torch.ones(1 << 20, 4),
        torch.ones(4, 4, requires_grad=True),
        [],
        [],
    )
    run = compiled(function)
    run(x, weight).backward()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = run(x, weight)
    loss.backward()
    assert len(freed_at) == len(saved) >= 4
    assert len(set(freed_at)) >= 4


def test_other_sizes_need_no_new_kernel(counting):
    run = compiled(lambda x, y: (x * y).softmax(-1).sum(0), dynamic=True)
    counts = []
    for rows in (100, 104, 121):
        run(torch.ones(rows, 64), torch.ones(64))
        counts.append(len(list(counting.glob("*.cu"))))
    assert counts[0] == counts[-1] > 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: F.embedding(i - 8, x),
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: F.cross_entropy(x[:1], i),
    ],
)
def test_an_index_out_of_range_fails_in_the_kernel(function, monkeypatch):
    stand_in.install(monkeypatch.setattr)
    with pytest.raises(RuntimeError, match="device-side assert triggered: index out of bounds"):
        compiled(function)(torch.ones(4, 3), torch.tensor([7]))


def test_the_loss_has_the_dtype_that_autocast_gives_it_on_a_gpu():
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            logits = torch.empty(4, 3, dtype=torch.bfloat16, device="cuda")
            target = torch.empty(4, dtype=torch.int64, device="cuda")
            eagers = F.cross_entropy(logits, target)
            ours = _cross_entropy_loss(logits, target)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert ours.dtype == eagers.dtype == torch.float32


def test_a_missing_library_is_named_with_the_cure(monkeypatch, tmp_path):
    provider = tmp_path / "provider.so"
    provider.write_bytes(b"\0libcublas.so.99\0")
    monkeypatch.setattr(gpu, "provider_library", lambda: provider)
    monkeypatch.setattr(gpu, "provider_cuda_version", lambda: "99.0")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    wanted = r"needs libcublas.so.99.*built for CUDA 99.0, and PyTorch for CUDA 12.8"
    with pytest.raises(RuntimeError, match=wanted):
        gpu.load_provider_libraries.__wrapped__()


def nvrtc():
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations if package else []
    found = [path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.*")]
    if not found:
        pytest.skip("NVRTC is not installed")
    ctypes.CDLL(next(found[0].parent.glob("libnvrtc-builtins.so.*")))
    return ctypes.CDLL(found[0])


def complaint(library, source, options):
    """Gives nothing if the source compiles."""
    program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
    assert library.nvrtcCreateProgram(ctypes.byref(program), source, b"a.cu", 0, None, None) == 0
    given = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    failed = library.nvrtcCompileProgram(program, len(options), given)
    library.nvrtcGetProgramLog(program, log)
    library.nvrtcDestroyProgram(ctypes.byref(program))
    return log.value.decode() if failed else None


def test_nvrtc_compiles_each_kind_of_kernel_for_a100_and_h100(counting):
    def function(x, weights, i):
        y = F.layer_norm(F.dropout(F.gelu(x)), (128,), weights[0][0]) @ weights[0] @ weights[1]
        torch._assert_async(y.isfinite().all(), 'it is "100%" broken\\')
        numbers = (i // 3 % 5) ** i << 1, i.short().amax(), x.double().std(0), x.half().argmax(1)
        numbers += (F.max_pool2d(x.detach().view(8, 8, 64, 128).half(), 2),)
        return F.cross_entropy(y, i), x.detach()[i].erf().prod(), numbers

    library = nvrtc()
    weights = [torch.randn(128, 128, requires_grad=True) for _ in range(2)]
    x, i = torch.randn(4096, 128, requires_grad=True), torch.randint(128, (4096,))
    with torch.autocast("cpu", torch.bfloat16):
        loss = compiled(function)(x, weights, i)[0]
    loss.backward()
    sources = [path.read_bytes() for path in counting.glob("*.cu")]
    for kind in ("elements", "rows", "columns", "finish", "cast_all", "max_pool"):
        assert any(f" ortbridge_{kind}".encode() in source for source in sources), kind
    options = stand_in.nvrtc_options()[1:]
    jobs = [(source, [f"-arch=sm_{card}", *options]) for source in sources for card in (80, 90)]
    with ThreadPoolExecutor(2) as pool:
        assert list(filter(None, pool.map(lambda job: complaint(library, *job), jobs))) == []
