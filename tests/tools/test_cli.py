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
        ("explain --options freeze", "JSON object"),
        ('explain --options {"fast":true}', "unknown option 'fast'"),
        ("explain --device abacus", "cannot use the device abacus"),
        (f"verify --model {MODELS}:absent", "no function named absent"),
        (f"verify --model {MODELS}:shapeless", "must return (model, args)"),
        (f"verify --model {MODELS}:broken", "cannot be multiplied"),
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


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    for words in ("torch", "onnxruntime", "CPUExecutionProvider", "SIMD", "threads", "agree"):
        assert words in text


def test_doctor_reports_a_broken_setting(capsys, monkeypatch):
    monkeypatch.setenv("ORTBRIDGE_OPTIONS", "{")
    assert main(["doctor"]) == 1
    assert "ORTBRIDGE_OPTIONS must be" in capsys.readouterr().out


def test_explain(capsys):
    options = ["--options", '{"torch_ops": ["aten.tanh"]}']
    assert main(["explain", "--train", "--profile", "--model", f"{MODELS}:small", *options]) == 0
    text = capsys.readouterr().out
    for words in ("(backward)", "aten.tanh is listed in torch_ops", "Time by operator"):
        assert words in text


def test_verify_exits_with_its_verdict(capsys):
    assert main(["verify", "--model", f"{MODELS}:untidy"]) == 0
    assert main(["verify", "--model", f"{MODELS}:deceitful"]) == 1
    assert "The first operator that differs is add" in capsys.readouterr().out
