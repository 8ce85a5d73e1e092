"""What `make test-arm` has built, under QEMU."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

import ortbridge

pytestmark = pytest.mark.arm

BUILD = Path(__file__).parents[2] / "build" / "arm"
# NEON alone; with dot products; with SVE of 512 bits; with i8mm, bfloat16 and SVE of 256 bits.
PROCESSORS = ["cortex-a53", "neoverse-n1", "a64fx", "max,sve256=on,pauth=off"]


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    """ONNX Runtime crashes on an x86 machine's /proc/cpuinfo, so QEMU shows it one of Arm's."""
    root = tmp_path_factory.mktemp("root")
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    (root / "proc").mkdir()
    facts = {
        "implementer": "0x41",
        "architecture": 8,
        "variant": "0x0",
        "part": "0xd08",
        "revision": 0,
    }
    core = "Features\t: fp asimd\n" + "".join(f"CPU {k}\t: {x}\n" for k, x in facts.items())
    cores = (f"processor\t: {i}\n{core}\n" for i in range(os.cpu_count()))
    (root / "proc" / "cpuinfo").write_text("".join(cores))

    def output_of(processor, *command, **more):
        qemu = ["qemu-aarch64", "-L", root, "-cpu", processor]
        run = subprocess.run([*qemu, *command], capture_output=True, text=True, check=False, **more)
        assert run.returncode == 0, run.stdout[-4000:] + run.stderr
        return run.stdout

    return output_of


@pytest.mark.parametrize("processor", PROCESSORS)
def test_kernels(emulate, processor):
    """The processors differ only in their matrix products."""
    chosen = "-*Fuzz*" if processor == "neoverse-n1" else "Formats.*:Gemm.*:Tile.*"
    report = emulate(processor, BUILD / "ortbridge_kernel_tests", f"--gtest_filter={chosen}")
    assert int(re.search(r"PASSED  \] (\d+)", report)[1]) > 5


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential(
            torch.nn.Conv2d(3, 32, 3, padding=1),
            torch.nn.BatchNorm2d(32),
            torch.nn.ReLU(),
            torch.nn.Conv2d(32, 32, 3, padding=1),
            torch.nn.Conv2d(32, 128, 3, stride=3, groups=32),
        )
        self.layer = torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
        self.head = torch.nn.Linear(128, 70)

    def forward(self, x):
        return self.head(self.layer(self.stem(x).flatten(2).mT))


@pytest.fixture(
    scope="module", params=[(None, 1e-5), ("bfloat16", 0.01), ("int8", 0.04), ("int4", 0.2)]
)
def exported(request, tmp_path_factory):
    quantize, tolerance = request.param
    torch.manual_seed(0)
    model, x = Classifier().eval(), torch.randn(1, 3, 21, 21)
    path = tmp_path_factory.mktemp("arm") / "model.onnx"
    ortbridge.export(model, (x,), path, ops="native", quantize=quantize)
    return path, x, model(x).detach().flatten(), tolerance


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_file_from_this_machine_runs_in_arms_onnx_runtime(emulate, exported, processor):
    path, x, expected, tolerance = exported
    program = BUILD / "example" / "run_exported"
    command = [program, path, BUILD / "libortbridge_ops.so", *map(str, x.shape)]
    printed = emulate(processor, *command, input=" ".join(map(str, x.flatten().tolist())))
    found = torch.tensor(list(map(float, printed.split())))
    assert (found - expected).norm() <= tolerance * expected.norm()
