"""A mistake on the command line gets one sentence."""

from pathlib import Path

import pytest

from ortbridge.cli import main

MODELS = Path(__file__).with_name("sample_models.py")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "required"),
        ("compile", "invalid choice"),
        ("compare", "exporters,backends"),
        ("compare exporters -s huge", "'small', 'middle', 'large'"),
        ("compare exporters -r 0", "above 0"),
        ("compare exporters -w -1", "whole number"),
        ("compare exporters -t nan", "seconds"),
        ("compare exporters --only tracing", "invalid choice"),
        ("compare exporters --model absent.py:build", "there is no file absent.py"),
        (f"compare exporters --model {MODELS}", "file.py:function"),
        (f"compare exporters --out {MODELS}/results", "cannot write"),
        (f"compare backends --model {MODELS}:small -s small", "not allowed with"),
        ("compare backends --train --freeze", "not allowed with"),
        pytest.param("compare backends --backend none", "no backend none", marks=pytest.mark.slow),
        pytest.param(
            f"compare backends --model {MODELS}:broken", "fails in eager", marks=pytest.mark.slow
        ),
    ],
)
def test_a_mistake_gets_one_sentence(arguments, words, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("ortbridge: ")
    assert words.replace("'", "") in line.replace("'", "")
    assert not list(tmp_path.iterdir())
