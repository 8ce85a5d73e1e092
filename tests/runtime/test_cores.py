"""How many threads share a kernel's work, and that any caller gets the same answer."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ortbridge
from ortbridge.runtime.cores import usable_cores


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/app", {"pod/cpu.max": "50000 100000", "pod/app/cpu.max": "max 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_containers_quota_limits_the_cores(membership, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert usable_cores(tmp_path) == max(1, cores // 2)


def test_callers_that_come_and_go_get_one_answer(tmp_path):
    model, x = (
        torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4))),
        torch.randn(96, 128),
    )
    ortbridge.export(model, (x,), tmp_path / "model.onnx", ops="native")
    session = ortbridge.Session(tmp_path / "model.onnx")
    (first,) = session(x)
    torch.testing.assert_close(first, model(x))
    for callers in (1, 2, 5):
        with ThreadPoolExecutor(callers) as pool:
            assert all(pool.map(lambda _: torch.equal(session(x)[0], first), range(200)))
