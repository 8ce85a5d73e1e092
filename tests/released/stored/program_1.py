"""Uses each public name, argument and flag of the first release.

Do not edit it: it must go on running. It writes into the current folder.
"""

import contextlib
import copy
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import onnxruntime
import torch
from torch import nn
from torch.testing import assert_close

import ortbridge
from ortbridge import contrib_ops
from ortbridge.compiler import FallbackWarning

MODEL_FILE = """
import torch
def build():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU()), (torch.randn(2, 4),)
"""
OPTIONS = {
    "strict": True,
    "freeze": True,
    "providers": [("CPUExecutionProvider", {})],
    "threads": torch.get_num_threads(),
    "torch_ops": ["aten.topk"],
    "dump_dir": "graphs",
    "session_options": {"session.disable_prepacking": "1"},
}
model, x = nn.Sequential(nn.Linear(4, 8), nn.GELU()).eval(), torch.randn(2, 4)


@torch.no_grad()
def compiling():
    os.environ["ORTBRIDGE_OPTIONS"] = '{"strict": true}'
    for name in "ortbridge", "onnxrt":
        assert_close(torch.compile(model, backend=name, options=OPTIONS)(x), model(x))
    del os.environ["ORTBRIDGE_OPTIONS"]
    assert_close(torch.compile(model, backend="ortbridge", mode="max-autotune")(x), model(x))
    assert list(Path("graphs").glob("inference_*.onnx"))
    assert issubclass(FallbackWarning, UserWarning)
    wrapped = ortbridge.ORTModule(module=model, **OPTIONS)
    assert wrapped.module is model
    assert isinstance(wrapped, nn.Sequential)
    for twin in wrapped, copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped)):
        assert_close(twin(x), model(x))


def exporting():
    for ops in "standard", "contrib", "native":
        shapes = {"input": {0: "batch"}}
        ortbridge.export(
            model=model, args=(), path="m.onnx", kwargs={"input": x}, dynamic_shapes=shapes, ops=ops
        )
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(ortbridge.ops_library_path())
    assert onnxruntime.InferenceSession("m.onnx", options).run(None, {"input": x.numpy()})

    settings = {name: OPTIONS[name] for name in ("providers", "threads", "session_options")}
    session = ortbridge.Session(path_or_bytes=Path("m.onnx").read_bytes(), **settings)
    for results in (
        session(x),
        session(input=x),
        session.run(names=["output"], feeds={"input": x}),
        session.run(output_names=None, input_feed={"input": x}, run_options=None),
    ):
        assert_close(results[0], model(x))
    (port,) = session.inputs
    assert (port.name, port.dtype, port.shape) == ("input", torch.float32, ("batch", 4))
    assert port.description == "a tensor of float32"
    assert (session.get_inputs(), session.get_outputs()) == ([port], list(session.outputs))

    contrib_ops.register()
    torch.onnx.export(model, (x,), "contrib.onnx", dynamo=False)
    contrib_ops.unregister()
    assert b"com.microsoft" in Path("contrib.onnx").read_bytes()
    assert contrib_ops.translation_table()
    assert torch.ops.onnxruntime.UnfoldTensor(x, 1, 2, 2).shape == (2, 2, 2)
    assert torch.ops.onnxruntime.DynamicTimeWarping(x).shape[0] == 2


def diagnosing():
    report = ortbridge.explain(model, x, ortbridge_options={"strict": True}, ortbridge_profile=True)
    assert (report.graph_breaks, report.skipped_frames) == ([], [])
    graph = report.graphs[0]
    assert graph.partitions
    assert graph.times
    assert not graph.left_to_pytorch
    assert str(report)
    verdict = ortbridge.verify(
        model, x, ortbridge_options={"strict": True}, ortbridge_repro="repro"
    )
    assert verdict.ok
    assert not any([verdict.operator, verdict.location, verdict.differences, verdict.script])


def command(line):
    run = subprocess.run([sys.executable, "-m", "ortbridge", *line.split()], capture_output=True)
    assert run.returncode == 0, (line, run.stdout, run.stderr)


def flags():
    from ortbridge.cli import main

    Path("m.py").write_text(MODEL_FILE)
    own = "--model m.py:build --device cpu"
    timing = "-r 2 -w 0 -t 200 --threads 1 --tolerance 0.01"
    command(f"compare exporters {own} {timing} -o exporters --only eager ortbridge --profile")
    command(f"compare backends {own} {timing} -o backends --only eager --precision float32 --train")
    # Arguments are checked in order, so the help comes only if all before it are good.
    long = "--out o --repeats 1 --warmups 1 --timeout 1"
    contenders = "torch.export script dynamo dynamo-optimized ortbridge-contrib ortbridge-native"
    for line in (
        f"compare exporters --size middle {long} --only {contenders}",
        f"compare backends -s large {long} --backend aot_eager --freeze --precision mixed",
        "compare backends --layers 1 2",
        'explain --model hf:name --device cpu --train --options {"freeze":true} --profile',
        "verify -s small --device cpu --train --options {} -o o --out o",
        "doctor",
    ):
        with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
            main([*line.split(), "--help"])
        assert all(word in shown.getvalue() for word in line.split() if word[0] == "-"), line
        assert "usage" in shown.getvalue(), line


assert {"ORTModule", "Session", "contrib_ops", "explain", "export", "verify"} < set(dir(ortbridge))
compiling()
exporting()
diagnosing()
flags()
