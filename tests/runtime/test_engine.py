"""The process-wide state: library, pool and arena, through forks, interrupts and exit."""

import importlib.machinery
import importlib.util
import os
import random
import subprocess
import sys

import pytest
import torch
from onnx_models import model
from process_memory import resident_bytes

from ortbridge import Session, _core
from ortbridge.runtime import engine

SQUARE = model("g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
FILLED = model(
    "g (int64[1] n, float v) => (float[k] y) { zeros = ConstantOfShape(n) y = Add(zeros, v) }"
)
ENDLESS = model(
    """g (float[1] x, bool go) => (float[1] y) {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
            d = Identity(c)
            w = Neg(v)
        }>
    }"""
)


def test_a_missing_or_old_onnxruntime_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install onnxruntime"):
        engine.library_path()
    spec = importlib.machinery.ModuleSpec("onnxruntime", None)
    spec.submodule_search_locations = [str(tmp_path)]
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: spec)
    (tmp_path / "capi").mkdir()
    (tmp_path / "capi" / "libonnxruntime.so.1.9.0").touch()
    with pytest.raises(ImportError, match=r"1\.24 or later.*1\.9\.0.*--upgrade"):
        engine.library_path()


def test_the_pool_is_fixed_at_first_use():
    size = engine.start()
    # A first run may start PyTorch's own threads, which it borrows.
    Session(SQUARE)(torch.empty(128, 128))
    threads = len(os.listdir("/proc/self/task"))
    with pytest.warns(UserWarning, match=f"fixed at {size}"):
        sessions = [Session(SQUARE, threads=size + 1) for _ in range(200)]
    sessions[-1](torch.empty(128, 128))
    assert len(os.listdir("/proc/self/task")) <= threads


def test_blocks_never_overlap_and_memory_levels_off():
    filled, draw, held = Session(FILLED), random.Random(0), {}
    start = _core.arena_bytes_in_use()

    def churn(steps):
        for step in range(steps):
            slot = draw.randrange(16)
            if slot in held:
                value, tensor = held.pop(slot)
                assert (tensor[::61] == value).all()
            (tensor,) = filled(
                torch.tensor([int(2 ** draw.uniform(0, 19))]), torch.tensor(step + 0.0)
            )
            assert tensor.data_ptr() % 64 == 0
            held[slot] = step, tensor

    churn(500)
    resident = resident_bytes()
    churn(3000)
    assert resident_bytes() - resident < 16 * 2**20
    held.clear()
    assert _core.arena_bytes_in_use() == start


def test_memory_goes_back_with_a_session():
    filled = Session(FILLED)
    filled(torch.tensor([2**24]), torch.tensor(1.0))
    resident = resident_bytes()
    del filled
    assert resident - resident_bytes() > 2**25


def test_a_forked_child_runs_makes_and_drops_sessions():
    inherited, x = Session(SQUARE), torch.full((256, 256), 2.0)
    inherited(x)
    if (child := os.fork()) == 0:
        try:
            corners = [session(x)[0][-1, -1].item() for session in (inherited, Session(SQUARE))]
            del inherited
            os._exit(corners != [1024, 1024])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_kernels_run_on_pytorchs_team_and_survive_a_fork():
    script = """
import os, torch
torch.set_num_threads(2)
x = torch.randn(600, 600)
expected = (x @ x).softmax(-1)
compiled = torch.compile(lambda x: (x @ x).softmax(-1), backend="ortbridge")
for threads in 2, 1, 2:
    torch.set_num_threads(threads)
    torch.testing.assert_close(compiled(x), expected, atol=1e-3, rtol=0)
if (child := os.fork()) == 0:
    os._exit(not compiled(x)[-1].allclose(expected[-1], atol=1e-3))
assert os.waitpid(child, 0)[1] == 0
"""
    environment = {name: text for name, text in os.environ.items() if name != "OMP_WAIT_POLICY"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=300)


def test_ctrl_c_ends_a_run_and_exit_is_clean_with_work_in_flight():
    script = f"""
import os, signal, threading, torch, ortbridge
signal.signal(signal.SIGINT, signal.default_int_handler)
endless, square = ortbridge.Session({ENDLESS!r}), ortbridge.Session({SQUARE!r})
threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    endless(torch.ones(1), torch.tensor(True))
except KeyboardInterrupt:
    print(endless(torch.ones(1), torch.tensor(False))[0].item())

# The threads free no tensor: PyTorch aborts if a daemon thread does so while Python exits.
def work():
    while True:
        kept.append(square(kept[0]))
        kept.append(square.run(None, {{"x": kept[0]}}))

kept = list(square(torch.ones(1000, 1000)))
for _ in range(2):
    threading.Thread(target=work, daemon=True).start()
threading.Event().wait(0.1)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "1.0\n", "")
