"""What a new installation must be able to do, with nothing but its own requirements."""

import tempfile
from pathlib import Path

import torch

model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.LayerNorm(32))
x = torch.randn(4, 16)


def output_and_gradients(run):
    y = run(x)
    return y, torch.autograd.grad(y.sin().sum(), list(model.parameters()))


# Before any import of ortbridge, so that the entry point has to find it.
compiled = torch.compile(model, backend="ortbridge", options={"strict": True})
expected = output_and_gradients(model)
torch.testing.assert_close(output_and_gradients(compiled), expected, rtol=1e-4, atol=1e-4)

import ortbridge  # noqa: E402

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "model.onnx")
    ortbridge.export(model, (x,), path, ops="native")
    torch.testing.assert_close(ortbridge.Session(path)(x)[0], expected[0])
