"""An exported file is right at other sizes, or it was announced and fails there."""

import concurrent.futures
import random
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F

import ortbridge

STEPS = [
    lambda x: torch.cat([part.softmax(0) for part in x.split(4)]),
    lambda x: torch.cat([part.softmax(0) for part in x.tensor_split(3)]),
    lambda x: torch.cat(x.chunk(3)[::-1]),
    lambda x: x.unsafe_split(5)[-1].repeat(4, 1),
    lambda x: x.narrow(0, 1, x.shape[0] - 2),
    lambda x: x[1::2].repeat(2, 1),
    lambda x: x[-9:],
    lambda x: x.diff(dim=0),
    lambda x: x.roll(3, 0),
    lambda x: x.unfold(0, 2, 1).sum(-1),
    lambda x: x.t().reshape(-1, 3),
    lambda x: x * 2 if x.shape[0] % 2 else x,
    lambda x: F.pad(x.t(), (2, 1), "reflect").t(),
    lambda x: F.avg_pool1d(x.t(), 3, 2, ceil_mode=True).t().repeat(2, 1),
]


def exported(function, path, ops="standard"):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ortbridge.export(function, (torch.randn(10, 3),), path, dynamic_shapes=({0: "n"},), ops=ops)
    return ortbridge.Session(path), [w for w in said if "right only where" in str(w.message)]


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_at_other_sizes(seed, tmp_path):
    rng = random.Random(seed)
    first, second = STEPS[seed % len(STEPS)], rng.choice(STEPS)
    ops = rng.choice(["standard", "contrib", "native"])
    session, told = exported(lambda x: second(first(x)), tmp_path / "m.onnx", ops)
    refused = {}
    for rows in range(6, 22):
        x = torch.randn(rows, 3)
        try:
            wanted = second(first(x))
        except RuntimeError:
            continue
        try:
            torch.testing.assert_close(session(x)[0], wanted)
        except RuntimeError as error:
            refused[rows] = str(error)
    assert 10 not in refused
    assert told or not refused


def test_the_warning_and_the_file_name_the_condition_and_the_line(tmp_path):
    session, (warning,) = exported(STEPS[0], tmp_path / "m.onnx")
    place = f"test_export_conditions.py:{STEPS[0].__code__.co_firstlineno}"
    assert "(n + 3)//4" in str(warning.message)
    assert place in str(warning.message)
    with pytest.raises(RuntimeError, match=rf"right only where .*n \+ 3.*\({place}\)"):
        session(torch.randn(17, 3))


@pytest.mark.parametrize("of_buffer", [False, True])
def test_an_assignment_to_data_is_refused(of_buffer, tmp_path):
    class Streaming(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("past", torch.zeros(3))

        def forward(self, x):
            target = self.past if of_buffer else x * 2
            target.data = x + self.past
            return target + 1

    with pytest.raises(ValueError, match=r"\.data \(.*test_export_conditions.py"):
        ortbridge.export(Streaming(), torch.randn(3), tmp_path / "m.onnx")


def test_threads_take_turns_to_export(tmp_path):
    models, x = [torch.nn.Linear(8, 8) for _ in range(4)], torch.randn(2, 8)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda i: ortbridge.export(models[i], x, tmp_path / f"{i}.onnx"), range(4)))
    assert not torch.compiler.is_compiling()
    for i, model in enumerate(models):
        torch.testing.assert_close(ortbridge.Session(tmp_path / f"{i}.onnx")(x)[0], model(x))


@pytest.mark.parametrize("work", ["compile", "export"])
def test_a_wrapped_module_stays_compiled_while_another_thread_traces(work, tmp_path):
    model, x = ortbridge.ORTModule(torch.nn.Linear(8, 8), strict=True), torch.randn(2, 8)
    inside, leave = threading.Event(), threading.Event()

    def linger(given, *_):
        inside.set()
        leave.wait(1)
        return given

    def trace():
        if work == "compile":
            torch.compile(lambda x: x + 1, backend=linger)(x)
        else:
            ortbridge.export(lambda x: linger(x) + 1, x, tmp_path / "m.onnx")

    before = model(x).grad_fn.__class__
    other = threading.Thread(target=trace)
    other.start()
    assert inside.wait(60)
    during = model(x).grad_fn.__class__
    leave.set()
    other.join()
    assert during == before
