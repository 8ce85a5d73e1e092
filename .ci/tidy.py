"""Runs clang-tidy on every C++ source of the project, one process to a core."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# A kernel's file includes itself once for each SIMD target, and is the same each time.
COMMAND = ["clang-tidy", "-p", "build", "--quiet", "--extra-arg=-DHWY_COMPILE_ONLY_STATIC"]


def passes(source: Path) -> bool:
    run = subprocess.run([*COMMAND, source], cwd=ROOT, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        print(run.stdout or run.stderr, flush=True)
    return run.returncode == 0


def main() -> None:
    sources = [
        path for top in ("src", "tests", "examples") for path in ROOT.glob(f"{top}/**/*.cpp")
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, sorted(sources))).count(False)
    print(f"clang-tidy: {len(sources)} files, {failures} with findings")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
