"""Times the start of a service and of a training run, each in a new process.

The unit is one capture: the first call of `torch.compile(backend="aot_eager")` on the same model.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import ortbridge

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
REQUESTS = [(1, 9), (1, 23), (4, 40), (7, 12), (1, 1), (16, 64)]
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
# Each with what wraps the model, its requests, and whether it trains.
JOBS: dict[str, tuple[Callable[[Any], Any], list[tuple[int, int]], bool]] = {
    "capture": (lambda m: torch.compile(m, backend="aot_eager"), REQUESTS[:1], False),
    "six requests": (lambda m: ortbridge.ORTModule(m, freeze=True), REQUESTS, False),
    "six requests, dynamic=True": (
        lambda m: ortbridge.ORTModule(m, freeze=True, dynamic=True),
        REQUESTS,
        False,
    ),
    "first call of torch.compile": (
        lambda m: torch.compile(m, backend="ortbridge", options={"freeze": True}),
        REQUESTS[:1],
        False,
    ),
    "training capture": (lambda m: torch.compile(m, backend="aot_eager"), [(4, 40)], True),
    "first training step": (ortbridge.ORTModule, [(4, 40)], True),
}


FIRST_TOKEN = "the first token"


def seconds_to_a_token(clock: Callable[[], float]) -> float:
    """Then it goes on, so that the next process finds the graph for later tokens too."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        LANGUAGE_MODEL, dtype=torch.float32
    )
    tokens, start = torch.randint(1000, (1, 16)), clock()
    model = ortbridge.ORTModule(model, freeze=True)
    model.generate(tokens, max_new_tokens=1)
    first = clock()
    model.generate(tokens, max_new_tokens=2)
    print(f"(the second token: {clock() - first:.2f} s more)", file=sys.stderr)
    return first - start


def seconds_here(job: str, clock: Callable[[], float]) -> float:
    if job == FIRST_TOKEN:
        return seconds_to_a_token(clock)
    wrap, requests, trains = JOBS[job]
    model = wrap(transformers.AutoModel.from_pretrained(MODEL).train(trains))
    start = clock()
    with torch.set_grad_enabled(trains):
        for shape in requests:
            mask = torch.ones(shape, dtype=torch.int64)
            mask[1:, shape[1] // 2 :] = 0
            output = model(input_ids=torch.randint(1000, shape), attention_mask=mask)[0]
            if trains:
                output.square().mean().backward()
    return clock() - start


def seconds(job: str, clock: str, cache: str) -> float:
    command = [sys.executable, __file__, "--job", job, "--clock", clock]
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "ORTBRIDGE_CACHE_DIR": cache}
    return float(subprocess.check_output(command, env=os.environ | quiet).split()[-1])


def main() -> None:
    rows = [*JOBS, FIRST_TOKEN]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    parser.add_argument("--only", nargs="+", choices=rows, default=rows, metavar="ROW")
    parser.add_argument("--job", choices=rows, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(seconds_here(arguments.job, CLOCKS[arguments.clock]))
        return
    units: dict[str, float] = {}
    for job in (job for job in arguments.only if not job.endswith("capture")):
        capture = "training capture" if "training" in job else "capture"
        if capture not in units:
            units[capture] = seconds(capture, arguments.clock, "off")
            print(f"one {capture}: {units[capture]:.2f} s", flush=True)
        with tempfile.TemporaryDirectory() as cache:
            for state in ("empty cache", "next process"):
                taken = seconds(job, arguments.clock, cache)
                share = taken / units[capture]
                print(f"{job}, {state}: {taken:.2f} s, {share:.2f} captures", flush=True)


if __name__ == "__main__":
    main()
