"""A compiled model among threads, forks, signals and the end of the process."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from ortbridge.backend import backend
from ortbridge.backend.graph_compiler import GraphCompiler
from ortbridge.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def network():
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 8))


def compiled(model, **options):
    return torch.compile(model, backend=backend, dynamic=True, options={"strict": True} | options)


@pytest.mark.parametrize("mode", ["live", "frozen", "training"])
def test_eight_threads_share_a_model_from_its_first_call(mode):
    model = network()
    fast = compiled(model, freeze=mode == "frozen")
    start = threading.Barrier(8)

    def answer(function, x):
        y = function(x)
        return y, torch.autograd.grad(y.sum(), [*model.parameters()]) if y.requires_grad else ()

    def work(index):
        x = torch.randn(3 + 20 * index, 64)
        with torch.set_grad_enabled(mode == "training"):
            expected = answer(model, x)
            start.wait()
            for _ in range(20):
                torch.testing.assert_close(answer(fast, x), expected, atol=2e-4, rtol=1e-4)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_200_graphs_start_no_thread():
    x = torch.ones(300, 300)

    def program(scale):
        module = torch.fx.experimental.proxy_tensor.make_fx(lambda x: [x * scale])(x)
        call = GraphCompiler(module, "inference", Options(strict=True)).compile()
        assert call([x])[0][-1, -1] == scale
        return call

    compiled(lambda x: x + 1)(x)
    threads = len(os.listdir("/proc/self/task"))
    programs = [program(scale) for scale in range(2, 202)]
    assert len(os.listdir("/proc/self/task")) <= threads
    assert programs[0]([x])[0][0, 0] == 2


def test_a_forked_child_runs_and_compiles_while_the_parent_is_busy():
    model, x = network().requires_grad_(False), torch.randn(200, 64)
    graphs = []

    def keeping_backend(module, inputs):
        run = backend(module, inputs, options={"strict": True, "freeze": True})
        graphs.append(lambda: run(*inputs))
        return run

    fast, expected = torch.compile(model, backend=keeping_backend), model(x)
    fast(x)
    done = threading.Event()

    # It goes round Dynamo, whose guards hold a lock that a child would inherit.
    def keep_busy():
        while not done.is_set():
            graphs[0]()

    def child():
        # PyTorch's own threads do not survive a fork either; DataLoader does the same.
        torch.set_num_threads(1)
        torch.testing.assert_close(fast(x), expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(compiled(lambda x: x.sin() * 2)(x), x.sin() * 2)
        torch.compiler.reset()

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        done.set()
        busy.result()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def test_dataloader_workers_run_a_compiled_transform_while_the_parent_trains():
    def standardized(x):
        return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)

    data, transform, model = torch.randn(6, 600, 64), compiled(standardized), compiled(network())
    transform(data[0].clone())
    loader = DataLoader(
        [row.clone() for row in data],
        batch_size=None,
        collate_fn=transform,
        num_workers=2,
        timeout=120,
        multiprocessing_context="fork",
    )
    for batch, row in zip(loader, data, strict=True):
        torch.testing.assert_close(batch, standardized(row))
        model(batch).sum().backward()


def test_ctrl_c_in_a_step_and_exit_of_parent_and_child_with_all_of_it_alive():
    script = """
import os, signal, threading, torch, traceback, warnings

def press(delay):
    threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()

# With any backend, Dynamo takes an exception in a guard for a failed guard, and drops it.
def interrupt(number, frame):
    files = [caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)]
    if not any(file.endswith("_dynamo/guards.py") for file in files):
        raise KeyboardInterrupt
    press(0.01)

signal.signal(signal.SIGINT, interrupt)
model, x = torch.nn.Linear(256, 256), torch.ones(256, 256)
fast = torch.compile(model, backend="ortbridge", options={"strict": True})

def train():
    while True:
        fast(x).sum().backward()

fast(x).sum().backward()
for delay in (0.01, 0.02, 0.03):
    try:
        press(delay)
        train()
    except KeyboardInterrupt:
        pass
with_saved_activations = fast(x)
print(torch.allclose(with_saved_activations, model(x), atol=1e-5), flush=True)
warnings.simplefilter("ignore")
if os.fork() == 0:
    signal.alarm(100)
else:
    print(os.wait()[1])
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n0\n", "")
