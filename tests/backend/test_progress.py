"""What a compilation shows and logs."""

import io
import logging
import re
import sys
import threading

import pytest
import torch

import ortbridge
from ortbridge import _core
from ortbridge.backend import progress


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.written.set()


def by_module(model):
    return ortbridge.ORTModule(model, strict=True)


def by_backend(model):
    return torch.compile(model, backend="ortbridge", options={"strict": True})


@pytest.mark.parametrize("wrap", [by_module, by_backend])
def test_a_terminal_gets_one_line_which_is_wiped(monkeypatch, wrap):
    terminal, compile_program = Terminal(), _core.compile

    def long(*arguments):
        assert terminal.written.wait(60)
        return compile_program(*arguments)

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(_core, "compile", long)
    monkeypatch.setattr(sys, "stderr", terminal)
    threads = threading.active_count()
    wrap(torch.nn.ReLU())(torch.ones(2))
    assert re.fullmatch(r"(ortbridge: compiling \w+, \d+ s\r)+ +\r", terminal.getvalue())
    assert threading.active_count() == threads


def test_a_pipe_gets_nothing(monkeypatch, capfd):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.001)
    by_module(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("wrap", [by_module, by_backend])
def test_the_log_says_why_it_compiles_again(caplog, wrap):
    caplog.set_level(logging.INFO, "ortbridge")
    compiled = wrap(torch.nn.ReLU())
    for size in (2, 3, 4):
        compiled(torch.ones(size))
    first, second = (line for line in caplog.messages if line.startswith("Compiling"))
    assert "again" not in first
    assert re.search("again, because of .*size mismatch.* expected 2, actual 3", second)
