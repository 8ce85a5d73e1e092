"""Real ranks on gloo over loopback, started once and shared among tests."""

import contextlib
import datetime
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait

TIMEOUT = datetime.timedelta(seconds=120)


class Ranks:
    def __init__(self, count):
        self.count = count
        self.launcher = None

    def _start(self):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, ends = zip(*(Pipe() for _ in range(self.count)), strict=True)
        numbers = [end.fileno() for end in ends]
        settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        self.launcher = subprocess.Popen(
            [sys.executable, __file__, self.folder.name, *map(str, numbers)],
            pass_fds=numbers,
            env={**os.environ, **settings, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        for end in ends:
            end.close()

    def run(self, function, *arguments, dying=()):
        """Calls `function(rank, count, *arguments)` in each rank, and raises the first failure."""
        if self.launcher is None:
            self._start()
        try:
            for pipe in self.pipes:
                pipe.send((function, arguments))
            waiting = [pipe for rank, pipe in enumerate(self.pipes) if rank not in dying]
            while waiting:
                ready = wait(waiting, 5 * TIMEOUT.seconds)
                assert ready, "the ranks hang"
                waiting.remove(ready[0])
                failure = ready[0].recv()
                assert not failure, failure
        except BaseException:
            self.stop()
            raise
        if dying:
            self.stop()

    def stop(self):
        if self.launcher is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.launcher.pid, signal.SIGKILL)
            self.launcher.wait()
            self.folder.cleanup()
            self.launcher = None


def _serve(rank, count, folder, pipe):
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/store", TIMEOUT, world_size=count, rank=rank)
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            try:
                function(rank, count, *arguments)
                pipe.send(None)
            except BaseException:
                pipe.send(f"rank {rank}: {traceback.format_exc()}")


def _launch(folder, numbers):
    # The ranks share the seconds that these imports take.
    import pytest  # noqa: F401
    import torch.distributed.fsdp  # noqa: F401

    import ortbridge.backend  # noqa: F401

    for rank, number in enumerate(numbers):
        if os.fork() == 0:
            for other in set(numbers) - {number}:
                os.close(other)
            _serve(rank, len(numbers), folder, Connection(number))
            os._exit(0)


if __name__ == "__main__":
    _launch(sys.argv[1], [int(number) for number in sys.argv[2:]])
