"""Runs jobs in other processes, so that a crash or a hang costs one job and not the run."""

import collections
import dataclasses
import gc
import logging
import multiprocessing
import multiprocessing.connection
import signal
import warnings

import torch

PROCESSOR_SECONDS = 120  # Ends a job that spins, however busy the machine is.
WALL_SECONDS = 900  # Ends a job that waits for ever.
JOBS_PER_PROCESS = 250  # Dynamo never frees all that it has compiled.


@dataclasses.dataclass
class Death:
    cause: str


def _serve(function, connection):
    # Renews PyTorch's pool after the fork. Autograd's threads would race to do it, and may abort.
    _be_quiet_on_one_thread()
    while (job := connection.recv()) is not None:
        signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS)
        signal.setitimer(signal.ITIMER_REAL, WALL_SECONDS)
        connection.send(function(*job))


class _Worker:
    def __init__(self, function, start_method):
        context = multiprocessing.get_context(start_method)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(function, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.job = None
        self.served = 0

    def start(self, job):
        self.job = job
        self.served += 1
        self.connection.send(job)

    def result(self):
        try:
            return self.connection.recv()
        except EOFError:
            self.process.join()
        code = self.process.exitcode
        if -code in (signal.SIGPROF, signal.SIGALRM):
            return Death("it did not finish")
        return Death(signal.Signals(-code).name if code < 0 else f"exit status {code}")

    def stop(self):
        if self.process.is_alive():
            self.connection.send(None)
        self.process.join()


def _be_quiet_on_one_thread():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    gc.set_threshold(50_000)


def warm_up():
    """Pays for PyTorch's lazy imports once, before forking. ONNX Runtime is not started here."""
    _be_quiet_on_one_thread()
    # No gradient: once autograd has run, a CUDA build of PyTorch refuses it in a forked child.
    torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2))


def run_isolated(function, jobs, processes=1, start_method="fork"):
    """Yields (job, function(*job)) for each job, with a Death for a result if its process died."""
    # Otherwise each collection in a child walks, and so copies, all of the parent's objects.
    gc.freeze()
    waiting = collections.deque(jobs)
    idle, busy = [], {}
    while waiting or busy:
        while waiting and len(busy) < processes:
            worker = idle.pop() if idle else _Worker(function, start_method)
            worker.start(waiting.popleft())
            busy[worker.connection] = worker
        for connection in multiprocessing.connection.wait(list(busy)):
            worker = busy.pop(connection)
            result = worker.result()
            if isinstance(result, Death) or worker.served == JOBS_PER_PROCESS:
                worker.stop()
            else:
                idle.append(worker)
            yield worker.job, result
    for worker in idle:
        worker.stop()
