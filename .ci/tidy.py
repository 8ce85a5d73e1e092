"""Runs clang-tidy on every C++ source of the project, one process to a core."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DATABASE = ROOT / "build" / "tidy"
# A template is still checked wherever it is used. Most of the standard library's are not.
LAZY = ["-fdelayed-template-parsing", "-Wno-delayed-template-parsing-in-cxx20"]
COMMAND = ["clang-tidy", f"-p={DATABASE}", "--quiet", *(f"--extra-arg={flag}" for flag in LAZY)]


def write_database() -> None:
    """The build's commands without its precompiled headers, which only GCC can read."""
    entries = json.loads((ROOT / "build" / "compile_commands.json").read_text())
    for entry in entries:
        entry["command"] = re.sub(r"-include \S*cmake_pch\S*", "", entry["command"])
    DATABASE.mkdir(exist_ok=True)
    kept = [entry for entry in entries if "cmake_pch" not in entry["file"]]
    (DATABASE / "compile_commands.json").write_text(json.dumps(kept))


def passes(source: Path) -> bool:
    run = subprocess.run([*COMMAND, source], cwd=ROOT, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        print(run.stdout or run.stderr, flush=True)
    return run.returncode == 0


def main() -> None:
    write_database()
    tops = ("src", "tests", "examples")
    sources = [path for top in tops for path in ROOT.glob(f"{top}/**/*.cpp")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, sorted(sources))).count(False)
    print(f"clang-tidy: {len(sources)} files, {failures} with findings")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
