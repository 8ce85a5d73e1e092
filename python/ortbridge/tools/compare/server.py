"""A process that imports PyTorch once and forks a child for each measurement.

It never runs an operator, so it has no thread pool and no GPU context for a child to inherit.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import pkgutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from ortbridge.tools.messages import one_line

Outcome = tuple[str, Any]  # ("ok", value), ("failed", reason) or ("late", None)

_OUT_OF_MEMORY = (
    "bad_alloc",
    "can't allocate",
    "failed to allocate",
    "out of memory",
    "memoryerror",
)


def _reason(error: BaseException) -> str:
    line = one_line(error)
    exhausted = any(sign in line.lower() for sign in _OUT_OF_MEMORY)
    return f"out of memory ({line})" if exhausted else line


def _death(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code == -signal.SIGKILL:
        return "killed, most likely out of memory"
    if code < 0:
        return f"crashed: {signal.strsignal(-code)}"
    return f"its process exited with code {code}"


def _work(job: str, arguments: dict[str, Any], log: str, answer: Connection) -> None:
    os.setpgid(0, 0)
    # When memory runs out, the kernel should pick this process and not the user's others.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.enable()
    try:
        outcome = "ok", pkgutil.resolve_name(job)(**arguments)
    except BaseException as error:
        outcome = "failed", _reason(error)
        with contextlib.suppress(OSError):
            traceback.print_exc()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    answer.send(outcome)


def _run(
    client: Connection, job: str, arguments: dict[str, Any], log: str, limit: float
) -> Outcome:
    reader, writer = Pipe(duplex=False)
    child = os.fork()
    if child == 0:
        try:
            client.close()
            _work(job, arguments, log, writer)
        finally:
            os._exit(1)
    writer.close()
    with contextlib.suppress(OSError):
        os.setpgid(child, child)
    outcome: Outcome | None = "late", None
    # The client sends nothing during a job: it is ready only when it has gone.
    if reader in wait([reader, client], limit):
        try:
            outcome = reader.recv()
        except EOFError:
            outcome = None
    # The group holds whatever the job started, such as a compiler.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    _, status = os.waitpid(child, 0)
    reader.close()
    return outcome or ("failed", _death(status))


def serve(client: Connection) -> None:
    for module in client.recv():
        # A job that needs the module will meet the same error, and report it.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    gc.freeze()
    while True:
        client.send(_run(client, *client.recv()))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, OSError):
        serve(Connection(int(sys.argv[1])))
    os._exit(0)
