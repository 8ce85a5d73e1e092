"""A long compilation says so: in one line on a terminal, and otherwise only through `logging`."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

# A compilation that is over sooner shows nothing.
QUIET_SECONDS = 1.0

log = logging.getLogger("ortbridge")
# Held by the compilation that has the line. Others are part of it, or wait for it.
_line = threading.Lock()


@contextlib.contextmanager
def shown(what: str) -> Iterator[None]:
    """Counts the seconds in a line that is wiped at the end."""
    terminal = sys.stderr
    if not _is_terminal(terminal) or not _line.acquire(blocking=False):
        yield
        return
    done = threading.Event()
    counter = threading.Thread(target=_count, args=(what, terminal, done), daemon=True)
    try:
        with contextlib.suppress(RuntimeError):  # The process may have no thread to spare.
            counter.start()
        yield
    finally:
        done.set()
        _line.release()
        if counter.is_alive():
            counter.join()


@contextlib.contextmanager
def compiling(what: str, reason: str = "") -> Iterator[None]:
    """`reason` is why the graphs so far cannot serve the call."""
    log.info("Compiling %s%s.", what, reason and f" again, because of {reason}")
    start = time.perf_counter()
    with shown(what):
        yield
    log.info("Compiled %s in %.1f s.", what, time.perf_counter() - start)


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # There is none, or it is closed.
        return False


def _count(what: str, terminal: TextIO, done: threading.Event) -> None:
    start, text = time.perf_counter(), ""
    with contextlib.suppress(OSError, ValueError):
        while not done.wait(QUIET_SECONDS):
            text = f"ortbridge: compiling {what[:48]}, {time.perf_counter() - start:.0f} s"
            # The cursor goes back, so that a warning starts at the margin.
            print(text, end="\r", file=terminal, flush=True)
        if text:
            print(" " * len(text), end="\r", file=terminal, flush=True)
