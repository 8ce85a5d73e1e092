"""Each pass, from text to text. A file of `text/` holds a graph before and after its pass."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from agreement import check

from ortbridge import _core


@pytest.mark.parametrize("name", sorted(set(_core.pass_names())))
def test_a_pass_rewrites_its_example(name):
    before, after = (Path(__file__).with_name("text") / f"{name}.ir").read_text().split("----\n")
    assert before != after
    assert _core.run_pass(name, before) == after


def test_without_optimizing_only_the_needed_passes_run(monkeypatch, capfd):
    def layer(x, w):
        return F.dropout(F.layer_norm((x @ w).tanh() + x, [8]), 1.0 - 1e-9).T.T

    monkeypatch.setenv("ORTBRIDGE_DEBUG", "1")
    record = check(layer, torch.randn(4, 8), torch.randn(8, 8), optimize=False)
    lines = capfd.readouterr().err.splitlines()
    headings = {line.removeprefix("--- ") for line in lines if line.startswith("--- ")}
    assert headings & set(_core.pass_names()) == {"fuse_pointwise", "inline_random"}
    assert record.nodes["Pointwise"] == 2
