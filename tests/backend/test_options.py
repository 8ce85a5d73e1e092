import subprocess
import sys
import warnings

import onnx
import pytest
import torch
import torch.nn.functional as F
from agreement import check

import ortbridge
from ortbridge import observers
from ortbridge.options import Options


def sine(x):
    return (x * 2).sin()


@pytest.mark.parametrize("name", ["ortbridge", "onnxrt"])
@pytest.mark.parametrize("mode", [None, "max-autotune"])
def test_backend_is_found_by_name_and_takes_a_mode(name, mode):
    x = torch.randn(3)
    with observers.observe() as observer:
        torch.testing.assert_close(torch.compile(sine, backend=name, mode=mode)(x), sine(x))
    assert len(observer.graphs) == 1


def test_unknown_option_lists_the_known_ones():
    compiled = torch.compile(sine, backend="ortbridge", options={"frozen": True})
    with pytest.raises(RuntimeError, match=r"unknown option 'frozen'.*strict, freeze, providers"):
        compiled(torch.ones(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strict": "yes"}, "strict must be True or False"),
        ({"threads": 0}, "threads must be from 1"),
        ({"threads": 1.5}, "threads must be a whole number"),
        ({"torch_ops": "aten.topk"}, "torch_ops must be a list"),
        ({"torch_ops": ["aten.top_k"]}, "'aten.top_k', which is no operator"),
        ({"providers": "CPUExecutionProvider"}, "providers must be a list"),
        ({"dump_dir": 3}, "dump_dir must be the path of a folder"),
        ({"dump_dir": __file__}, "is a file"),
        ({"session_options": ["a"]}, "session_options must be a dict"),
    ],
)
def test_wrong_value_names_the_option(options, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        Options.parse(options)


def test_environment_sets_defaults(monkeypatch):
    monkeypatch.setenv("ORTBRIDGE_OPTIONS", '{"strict": true, "freeze": true}')
    assert Options.parse({"freeze": False}) == Options(strict=True)


@pytest.mark.parametrize("text", ["strict", "[1]", '{"fast": 1}'])
def test_wrong_environment_is_named(monkeypatch, text):
    monkeypatch.setenv("ORTBRIDGE_OPTIONS", text)
    with pytest.raises(ValueError, match="ORTBRIDGE_OPTIONS"):
        Options.parse(None)


@pytest.mark.parametrize("name", ["aten.sin", "aten::sin", "aten.sin.default", torch.ops.aten.sin])
def test_torch_ops_run_in_pytorch_with_no_warning(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        record = check(sine, torch.randn(3), torch_ops=[name])
    assert [left.op for left in record.graphs[0].leftovers] == ["aten.sin"]


def test_torch_ops_keeps_an_operator_whole():
    record = check(lambda x: torch.nan_to_num(x) + 1, torch.randn(3), torch_ops=["aten.nan_to_num"])
    assert [left.op for left in record.graphs[0].leftovers] == ["aten.nan_to_num"]


def test_dumped_graphs_load_and_run(tmp_path):
    x = torch.randn(3, 4)
    check(sine, x, grad=True, dump_dir=tmp_path / "new")
    check(sine, x, dump_dir=str(tmp_path / "new"))
    paths = sorted((tmp_path / "new").iterdir())
    assert [path.stem for path in paths] == ["backward_0", "forward_0", "inference_0"]
    for path in paths:
        onnx.checker.check_model(path)
    torch.testing.assert_close(ortbridge.Session(paths[2])(x)[0], sine(x))


def test_session_options_reach_onnx_runtime():
    with pytest.raises(RuntimeError, match="ORT model verification"):
        check(sine, torch.ones(2), session_options={"session.load_model_format": "ORT"})


def test_dynamo_keeps_its_profiler_marks_for_other_backends():
    def marks(backend):
        function = torch.compile(sine, backend=backend)
        function(torch.ones(3))
        with torch.profiler.profile() as profile:
            function(torch.ones(3))
        return {event.name for event in profile.events()}

    ours = marks("ortbridge")
    assert "ortbridge::inference" in ours
    assert "Pregraph bytecode" not in ours
    assert "Pregraph bytecode" in marks("eager")


def test_another_thread_count_warns():
    check(sine, torch.ones(2))
    with pytest.warns(UserWarning, match="threads=77 is ignored"):
        check(sine, torch.ones(2), threads=77)


def layers(x, w):
    hidden = F.layer_norm(F.linear(x, w, w[0]), [4]).softmax(-1)
    hidden = F.scaled_dot_product_attention(hidden, hidden, hidden) @ w
    return hidden.clone().add_(x).sin()


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("name", "piece"),
    [
        ("aten.linear", "aten.addmm"),
        ("aten.matmul", "aten.mm"),
        ("aten.layer_norm", "aten.native_layer_norm"),
        ("aten.softmax.int", "aten._softmax"),
        ("aten.scaled_dot_product_attention", "aten._scaled_dot_product_flash_attention_for_cpu"),
        ("aten.add_", "aten.add"),
    ],
)
def test_torch_ops_may_name_what_pytorch_rewrites(name, piece, grad):
    arguments = torch.randn(2, 2, 3, 4), torch.randn(4, 4)
    record = check(layers, *arguments, grad=grad, torch_ops=[name], rtol=1e-4, atol=1e-5)
    left = [leftover.op for leftover in record.graphs[0].leftovers]
    assert left.count(piece) == 1
    assert "aten.sin" not in left


def test_the_public_names_need_no_other_import():
    script = "import ortbridge; [getattr(ortbridge, name) for name in dir(ortbridge)]"
    subprocess.run([sys.executable, "-c", f"{script}; ortbridge.contrib_ops.register"], check=True)
