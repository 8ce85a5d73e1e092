"""Runs each measurement in a process of its own, under its contender's time limit."""

import os
import subprocess
import sys
import time
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any


class JobFailed(Exception):
    """Its message is the reason that the contender's row shows."""


class Processes:
    """The client of the fork server, which first imports `modules`."""

    def __init__(self, modules: list[str]) -> None:
        self._connection, theirs = Pipe()
        # In its own session, so that Ctrl-C reaches only the command, which then winds down.
        self._server = subprocess.Popen(
            [sys.executable, "-m", "ortbridge.tools.compare.server", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            # Otherwise importing onnxruntime starts a thread, whose locks a child could inherit.
            # With the cache on, a first call would not time a compilation.
            env={"ORT_DISABLE_TELEMETRY": "1", **os.environ, "ORTBRIDGE_CACHE_DIR": "off"},
        )
        theirs.close()
        self._connection.send(modules)

    def close(self) -> None:
        self._connection.close()
        try:
            self._server.wait(5)
        except subprocess.TimeoutExpired:
            self._server.kill()
            self._server.wait()

    def run(self, job: str, arguments: dict[str, Any], log: Path | None, seconds: float) -> Any:
        """Calls `job`, a `module:function` of this package. Raises TimeoutError or JobFailed."""
        request = f"ortbridge.tools.compare.{job}", arguments, str(log or os.devnull), seconds
        try:
            self._connection.send(request)
            state, value = self._connection.recv()
        except (EOFError, OSError):
            raise JobFailed("the fork server has died") from None
        if state == "late":
            raise TimeoutError
        if state == "failed":
            raise JobFailed(value)
        return value


class Turn:
    """One contender's jobs, which share a log and a time limit."""

    def __init__(self, processes: Processes, log: Path, seconds: float) -> None:
        self._processes = processes
        self._log = log
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        log.parent.mkdir(exist_ok=True)
        log.write_text("")

    def run(self, job: str, **arguments: Any) -> dict[str, Any]:
        """The job's figures. A failure gives only a `status` that is not "ok"."""
        left = self._deadline - time.monotonic()
        try:
            if left <= 0:
                raise TimeoutError
            return {"status": "ok"} | self._processes.run(job, arguments, self._log, left)
        except TimeoutError:
            return {"status": f"timed out after {self._seconds:g} s"}
        except JobFailed as failure:
            return {"status": str(failure)}
