"""Checks the backend against PyTorch's OpInfo database. From tests/: python -m conformance -h."""

import argparse
import collections
import dataclasses
import fnmatch
import functools
import json
import pathlib
import random
import sys

import torch
from gpu import stand_in

from conformance import cases, expectations, judge, table, verdicts
from conformance.isolation import Death, run_isolated, warm_up
from ortbridge.runtime import providers

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "operators.md"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="OpInfo entries, such as sum or '*conv*'")
    add("--slice", type=int, metavar="COUNT", help="only so many entries, picked by the seed")
    add("--checks", default=",".join(verdicts.CHECKS), help="which of %(default)s to run")
    add("--dtypes", help="narrows the check of dtypes, as in int64,bfloat16")
    add("--samples", type=int, default=judge.Settings.samples, help="at most so many a check")
    add("--seed", type=int, default=0, help="picks the samples")
    add("--dynamic", action="store_true", help="compile with symbolic sizes")
    add(
        "--target",
        choices=["standard", "contrib", "cuda"],
        help="other providers' graphs, on the CPU",
    )
    add("--device", choices=["cpu", "cuda"], default="cpu", help="of the samples and of eager")
    add("--processes", type=int, default=1, help="so many checks run at a time")
    add("--results", type=pathlib.Path, help="file that gets each outcome as a line of JSON")
    add("--again", metavar="VERDICTS", help="run only what --results has as, say, wrong,error")
    add("--resume", action="store_true", help="skip what --results already has")
    add("--table", type=pathlib.Path, help="page to rewrite; docs/operators.md after a full run")
    arguments = parser.parse_args()
    narrowed = ("names", "slice", "checks", "dtypes", "dynamic", "target", "device", "again")
    if all(getattr(arguments, name) in (parser.get_default(name), []) for name in narrowed):
        arguments.table = arguments.table or PAGE
    if arguments.device == "cuda":
        # There, many of eager's errors are faults on the device, which end the process.
        arguments.checks = ",".join(c for c in arguments.checks.split(",") if c != "errors")
    return arguments


def select_jobs(arguments, results):
    names = [n for n in cases.ENTRIES if any(fnmatch.fnmatchcase(n, p) for p in arguments.names)]
    if not names:
        sys.exit(f"No OpInfo entry matches {' '.join(arguments.names)}.")
    if arguments.slice:
        names = random.Random(arguments.seed).sample(names, min(arguments.slice, len(names)))
    jobs = [(name, check) for name in names for check in arguments.checks.split(",")]
    if arguments.resume:
        return [(name, check) for name, check in jobs if check not in results[name]]
    if arguments.again is None:
        return jobs

    def wanted(name, check):
        outcome = results[name].get(check)
        verdicts = arguments.again.split(",")
        if outcome is None:
            return False
        return outcome["verdict"] in verdicts or (outcome["extremes"] and "extremes" in verdicts)

    return [job for job in jobs if wanted(*job)]


def main():
    arguments = parse_arguments()
    settings = judge.Settings(
        arguments.samples, arguments.seed, dynamic=arguments.dynamic, device=arguments.device
    )
    if arguments.target == "cuda":
        stand_in.install()
    elif arguments.target:
        providers.operator_set = lambda chosen: arguments.target
    if arguments.dtypes:
        dtypes = tuple(getattr(torch, name) for name in arguments.dtypes.split(","))
        settings = dataclasses.replace(settings, dtypes=dtypes)
    results = collections.defaultdict(dict)
    if arguments.results and arguments.results.exists():
        for name, check, outcome in map(json.loads, arguments.results.read_text().splitlines()):
            results[name][check] = outcome
    jobs = select_jobs(arguments, results)
    warm_up()
    counts = collections.Counter()
    one_job = functools.partial(judge.judge, settings=settings)
    # CUDA does not survive a fork.
    start_method = "fork" if arguments.device == "cpu" else "spawn"
    for (name, check), outcome in run_isolated(one_job, jobs, arguments.processes, start_method):
        if isinstance(outcome, Death):
            outcome = verdicts.Outcome(verdicts.CRASH, outcome.cause)
        usual = settings == judge.Settings() and not arguments.target
        outcome = expectations.held_to(name, check, outcome, usual)
        results[name][check] = dataclasses.asdict(outcome)
        counts[outcome.verdict] += 1
        if outcome.detail:
            print(f"{outcome.verdict} {name} {check}: {outcome.detail}", flush=True)
        if outcome.extremes:
            print(f"extremes {name} {check}: {outcome.extremes}", flush=True)
        if arguments.results:
            with arguments.results.open("a") as file:
                print(json.dumps([name, check, results[name][check]]), file=file)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    if arguments.table:
        table.rewrite(arguments.table, results, settings)
    failed = any(counts[verdict] for verdict in verdicts.FAILURES)
    if arguments.table == PAGE and settings == judge.Settings() and not failed:
        expectations.write_native_checks(results)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
