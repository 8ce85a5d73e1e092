"""What was written against a release, or stored by one, still works. `stored` is never edited."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ortbridge

STORED = Path(__file__).with_name("stored")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("program")
    run = subprocess.run([sys.executable, STORED / "program_1.py"], cwd=made, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    return made


def fields(value, place=()):
    """The place of each value in a JSON document. Packages and providers vary with the machine."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, place)}
    if isinstance(value, dict) and place[-1:] not in (("machine",), ("versions",)):
        return {field for key, item in value.items() for field in fields(item, (*place, key))}
    return {place}


@pytest.mark.parametrize("command", ["exporters", "backends"])
def test_the_first_program_runs_and_its_results_keep_their_format(folder, command):
    stored = json.loads((STORED / f"results_1_{command}.json").read_text())
    today = json.loads((folder / command / "results.json").read_text())
    assert today["format_version"] == stored["format_version"] == 1
    assert fields(stored) <= fields(today)


@torch.no_grad()
def test_a_pickled_wrapper_opens_with_its_options():
    wrapped, x = torch.load(STORED / "module_1.pt", weights_only=False), torch.randn(2, 4)
    assert isinstance(wrapped, ortbridge.ORTModule)
    assert wrapped.state_dict()["0.weight"].flatten().tolist() == list(range(12))
    report = ortbridge.explain(wrapped, x)
    assert len(report.graphs[0].left_to_pytorch) == 1
    torch.testing.assert_close(wrapped(x), wrapped.module(x))
