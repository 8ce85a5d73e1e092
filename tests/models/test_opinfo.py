"""A seeded slice of the OpInfo suite. `make conformance` runs all of it."""

import json
import os
import pathlib
import signal
import subprocess
import sys

import pytest
import torch
from conformance import expectations
from conformance.closeness import Disagreement, require_agreement
from conformance.isolation import Death, run_isolated
from conformance.verdicts import Outcome

TESTS = pathlib.Path(__file__).parents[1]


def test_a_slice_of_opinfo_agrees_with_eager(tmp_path):
    # Importing the database changes PyTorch's global settings, so it gets a process of its own.
    run = subprocess.run(
        [sys.executable, "-m", "conformance", "--slice", "70", "--results", tmp_path / "all"],
        cwd=TESTS,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    outcomes = map(json.loads, (tmp_path / "all").read_text().splitlines())
    ran = {check for _, check, outcome in outcomes if outcome["verdict"] == "ort"}
    assert ran == {"forward", "gradient", "dtypes", "complex"}


def test_the_list_of_native_entries_is_that_of_the_manual():
    page = (TESTS.parent / "docs" / "operators.md").read_text()
    _, native = expectations.native_checks()
    assert f"| {sum('forward' in checks for checks in native.values())} (" in page


@pytest.mark.parametrize(
    ("outcome", "verdict"),
    [
        (Outcome("ort"), "ort"),
        (Outcome("fallback"), "lost"),
        (Outcome("ort", extremes="nan, not 0"), "wrong"),
    ],
)
def test_a_fallback_or_a_stray_nan_fails(outcome, verdict, monkeypatch):
    monkeypatch.setattr(expectations, "_release", lambda: expectations.native_checks()[0])
    assert expectations.held_to("sin", "forward", outcome, usual_samples=True).verdict == verdict


def double_or_die(number):
    if number == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return 2 * number


def test_a_crash_costs_one_job():
    results = [result for _, result in run_isolated(double_or_die, [(1,), (2,), (3,)])]
    assert results == [2, Death("SIGKILL"), 6]


@pytest.mark.parametrize(
    "wrong",
    [
        torch.ones(2, 3) + 1e-4,
        torch.ones(3, 2).T,
        torch.ones(2, 3).double(),
        torch.ones(1, 3),
        torch.full((2, 3), torch.nan),
    ],
)
def test_the_judge_notices_a_difference(wrong):
    with pytest.raises(Disagreement):
        require_agreement(wrong, torch.ones(2, 3), lambda: torch.ones(2, 3).double())
