"""Whole models in each exported form, at sizes other than the example's."""

import subprocess
from pathlib import Path

import language_models
import models
import pretrained
import pytest
import small_models
import torch
import transformers as tf
from exported import FORMS, check_export, nodes_of
from torch import nn

import ortbridge
from ortbridge.runtime import engine

slow = pytest.mark.slow


def check_at_other_sizes(model, x, ops):
    if x.ndim == 2:
        sizes = {0: "batch", 1: "length"}
        others = [x[:1, :1], x[:1].repeat(3, 2)[:, :-1].contiguous()]
    else:
        sizes, others = {0: "batch"}, [x[:1], torch.cat([x, x[:1]])]
    then = [(other,) for other in others]
    return check_export(model.eval(), x, ops=ops, dynamic=(sizes,), then=then, rtol=1e-3, atol=3e-4)


@pytest.mark.parametrize(
    ("name", "ops", "wanted"),
    [
        ("bert", "contrib", {"MultiHeadAttention": 1, "Gelu": 1, "Transpose": 0, "ReduceMax": 0}),
        ("gpt2", "standard", {"Gelu": 1, "Tanh": 0, "LayerNormalization": 3}),
        ("llama", "native", {"Attention": 1, "PackWeight": 0, "MatMul": 0}),
        ("resnet", "contrib", {"Transpose": 0, "Where": 0, "Mul": 0, "MaxPool": 1}),
    ],
)
def test_small_models_and_their_nodes(name, ops, wanted):
    nodes = nodes_of(check_at_other_sizes(*small_models.build(name), ops))
    assert {op: nodes[op] for op in wanted} == wanted


def test_pooling_after_relu_keeps_nan_and_infinity():
    x = torch.randn(1, 16, 9, 9)
    x[0, :3, 4, 3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    check_export(nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1)), x, ops="standard")


@slow
@pytest.mark.parametrize("ops", FORMS)
@pytest.mark.parametrize("name", models.SUITE)
def test_benchmark_models(name, ops):
    check_at_other_sizes(*models.build(name, batch=2), ops)


@slow
@pytest.mark.parametrize("ops", FORMS)
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("microsoft/resnet-50", "AutoModelForImageClassification"),
    ],
)
def test_pretrained_models(name, kind, ops):
    model = pretrained.load(getattr(tf, kind), name)
    model.config.use_cache = False
    x = torch.randn(2, 3, 64, 64) if "Image" in kind else torch.randint(1000, (2, 12))
    check_at_other_sizes(models.FirstOutput(model), x, ops)


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options)


def build_example(program, folder):
    # The package's library has a longer name than the one that programs ask the loader for.
    library = folder / "libonnxruntime.so.1"
    library.symlink_to(engine.library_path())
    example = Path(__file__).parents[2] / "examples" / "run_exported"
    prefix = Path(ortbridge.ops_library_path()).parents[1]
    call(
        "cmake",
        "-S",
        example,
        "-B",
        folder,
        f"-DONNXRUNTIME_LIBRARY={library}",
        f"-DCMAKE_PREFIX_PATH={prefix}",
    )
    call("cmake", "--build", folder, "--target", program)


@pytest.mark.slow
def test_the_cpp_example_decodes(tmp_path):
    build_example("decode", tmp_path)
    model, tokens = language_models.build("llama"), torch.tensor([[5, 9, 4]])
    ortbridge.export(model, (tokens,), tmp_path / "model.onnx", ops="native")
    printed = call(tmp_path / "decode", tmp_path / "model.onnx", "6", input="5 9 4", env={}).stdout
    assert [*map(int, printed.split())] == model.generate(tokens, max_new_tokens=6)[0, 3:].tolist()


@pytest.mark.slow
def test_the_cpp_example_runs_a_native_file(tmp_path):
    build_example("run_exported", tmp_path)
    net = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    path, x = tmp_path / "model.onnx", torch.randn(3, 5, 16)
    shapes = ({0: "batch"},)
    ortbridge.export(net, (torch.randn(2, 5, 16),), path, dynamic_shapes=shapes, ops="native")
    arguments = path, ortbridge.ops_library_path(), *map(str, x.shape)
    text = " ".join(map(str, x.flatten().tolist()))
    printed = call(tmp_path / "run_exported", *arguments, input=text, env={}).stdout
    torch.testing.assert_close(torch.tensor([*map(float, printed.split())]), net(x).flatten())
    needed = call("ldd", ortbridge.ops_library_path()).stdout
    assert not [name for name in ("libpython", "libtorch", "libonnxruntime") if name in needed]
