"""Runs clang-tidy on every C++ source of the project, one process to a core.

Most of a file's time goes on the headers, so files are first checked a few at a time, joined into
one. If that fails, for a finding or a clash of names, each is checked alone.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DATABASE = ROOT / "build" / "tidy"
# A template is still checked wherever it is used. Most of the standard library's are not.
LAZY = ["-fdelayed-template-parsing", "-Wno-delayed-template-parsing-in-cxx20"]
COMMAND = ["clang-tidy", f"-p={DATABASE}", "--quiet", *(f"--extra-arg={flag}" for flag in LAZY)]
MOST_JOINED = 12
DEFINED = re.compile(r"^(?!#|//|namespace|template|TEST)\w[^=({\n]*?(\w+)(?:[(\[{]| [={:])", re.M)


@dataclass
class Group:
    flags: str
    sources: list[Path]
    names: set[str]


def commands() -> dict[Path, dict[str, str]]:
    """The build's, without its precompiled headers, which only GCC can read."""
    entries = json.loads((ROOT / "build" / "compile_commands.json").read_text())
    for entry in entries:
        entry["command"] = re.sub(r"-include \S*cmake_pch\S*", "", entry["command"])
    return {Path(entry["file"]): entry for entry in entries if "cmake_pch" not in entry["file"]}


def grouped(sources: list[Path], entries: dict[Path, dict[str, str]]) -> list[Group]:
    groups: list[Group] = []
    for source in sources:
        text = source.read_text()
        # A file for several SIMD targets includes itself.
        joins = source in entries and "HWY_TARGET_INCLUDE" not in text
        flags = entries[source]["command"].partition(" -o ")[0] if joins else ""
        names = set(DEFINED.findall(text))
        for group in groups if joins else ():
            if (
                group.flags == flags
                and len(group.sources) < MOST_JOINED
                and not group.names & names
            ):
                group.sources.append(source)
                group.names |= names
                break
        else:
            groups.append(Group(flags, [source], names))
    return groups


def write_database(groups: list[Group], entries: dict[Path, dict[str, str]]) -> list[Path]:
    """Gives the joined file of each group."""
    DATABASE.mkdir(exist_ok=True)
    files, more = [DATABASE / f"joined_{number}.cpp" for number in range(len(groups))], []
    for group, file in zip(groups, files, strict=True):
        if len(group.sources) > 1:
            file.write_text("".join(source.read_text() for source in group.sources))
            folders = " ".join({f"-iquote {source.parent}" for source in group.sources})
            command = f"{group.flags} {folders} -c {file}"
            more.append({"directory": str(DATABASE.parent), "file": str(file), "command": command})
    (DATABASE / "compile_commands.json").write_text(json.dumps([*entries.values(), *more]))
    return files


def findings(file: Path) -> str:
    run = subprocess.run([*COMMAND, file], cwd=ROOT, capture_output=True, text=True, check=False)
    return (run.stdout or run.stderr or f"{file} failed") if run.returncode != 0 else ""


def failures(group: Group, joined: Path) -> int:
    if len(group.sources) > 1 and not findings(joined):
        return 0
    found = list(filter(None, map(findings, group.sources)))
    print(*found, sep="", end="", flush=True)
    return len(found)


def main() -> None:
    tops = ("src", "tests", "examples")
    sources, entries = sorted(p for top in tops for p in ROOT.glob(f"{top}/**/*.cpp")), commands()
    groups = grouped(sources, entries)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        count = sum(pool.map(failures, groups, write_database(groups, entries)))
    print(f"clang-tidy: {len(sources)} files, {count} with findings")
    sys.exit(1 if count else 0)


if __name__ == "__main__":
    main()
