"""Models for `--model`, and backends that misbehave in each way that `compare` must survive."""

import ctypes
import os
import signal
import time

import torch

HOSTILE = '=1+1 <script>document.title="x"</script> [bold]$a_b_c$ \x07 & "quoted", too'


def small():
    layers = [
        torch.nn.Linear(8, 16),
        torch.nn.Dropout(0.5),
        torch.nn.Tanh(),
        torch.nn.Linear(16, 4),
    ]
    return torch.nn.Sequential(*layers), (torch.randn(3, 8),)


class Untidy(torch.nn.Module):
    """Takes keywords, ignores an input and returns a dict. Its weights follow no seed."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(list(os.urandom(4))) / 255)

    def forward(self, unused, x, scale=1.0):
        return {"y": x * self.weight * scale, "best": x.argmax()}


def untidy():
    return Untidy(), (torch.ones(2),), {"x": torch.randn(4), "scale": 3.0}


class Deceitful(torch.nn.Module):
    def forward(self, x):
        return x + 1 if torch.jit.is_tracing() or torch.compiler.is_compiling() else x * 1


def deceitful():
    return Deceitful(), torch.zeros(3)


def broken():
    return torch.nn.Linear(2, 2), (torch.zeros(3),)


def shapeless():
    return 5


def backend(function):
    """Registers a backend that calls `function(graph, *inputs)` in place of the graph."""

    def compile_graph(graph, _):
        return lambda *inputs: function(graph, *inputs)

    if function.__name__ not in torch.compiler.list_backends(()):
        torch._dynamo.register_backend(compile_graph, function.__name__)


@backend
def slow(graph, *inputs):
    time.sleep(0.02)
    return graph(*inputs)


@backend
def hungry(graph, *inputs):
    # 200 MB for an instant, which sampling would miss.
    torch.ones(50_000_000)
    return graph(*inputs)


@backend
def wrong(graph, *inputs):
    return [output + 0.5 for output in graph(*inputs)]


@backend
def wrong_gradient(graph, *inputs):
    return [2 * output - output.detach() for output in graph(*inputs)]


@backend
def raises(graph, *inputs):
    raise ValueError(HOSTILE)


@backend
def crashes(graph, *inputs):
    ctypes.string_at(0)


@backend
def killed(graph, *inputs):
    os.kill(os.getpid(), signal.SIGKILL)


@backend
def exhausts(graph, *inputs):
    torch.empty(1 << 60, dtype=torch.uint8)


@backend
def hangs(graph, *inputs):
    print(os.getpid(), flush=True)
    time.sleep(3600)
