"""Checks that includes and imports point one way: each part may use only those after its colon."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# A part may also use whatever those may use.
CXX = """
schema:
ir: schema
onnx: ir
ops: ir
passes: ops
plan: passes onnx
kernels/core: schema
kernels: kernels/core
ort_ops/core: kernels
ort_ops/collectives: ort_ops/core
ort_ops/cuda: ort_ops/core
ort_ops: ort_ops/collectives ort_ops/cuda
runtime: plan ort_ops
bindings/handoff: runtime
bindings: bindings/handoff
"""
PYTHON = """
_core:
compiler:
formats:
disk_cache:
torch_internals:
user_code: torch_internals
contrib_ops: torch_internals
runtime: _core torch_internals
optim: runtime
options: runtime formats
observers: options
session: options
ops: _core torch_internals
capture: ops observers user_code
backend: capture observers compiler disk_cache
generation: backend
module: generation
exporter: capture observers session
tools: module exporter
cli: tools
__main__: cli
__init__: tools contrib_ops optim
"""


def allowed_by(table: str) -> dict[str, set[str]]:
    allowed: dict[str, set[str]] = {}
    for part, used in (line.split(":") for line in table.strip().splitlines()):
        allowed[part] = {part}.union(*(allowed[other] for other in used.split()))
    return allowed


def faults(folder: Path, table: str, uses: dict[Path, list[str]]) -> Iterator[str]:
    allowed = allowed_by(table)

    def part_of(name: str) -> str:
        return max((p for p in allowed if f"{name}/".startswith(f"{p}/")), key=len, default="")

    for path, names in uses.items():
        own = part_of(path.relative_to(folder).with_suffix("").as_posix())
        if not own:
            yield f"{path.relative_to(ROOT)} is in no part of .ci/layers.py"
            continue
        for name in names:
            if part_of(name) not in allowed[own] | {""}:
                yield f"{path.relative_to(ROOT)}: {own} must not use {name}"


def imports_of(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (start + alias.name for alias in node.names)
            yield from (n[10:].replace(".", "/") for n in names if n.startswith("ortbridge."))


def main() -> None:
    source, package = ROOT / "src", ROOT / "python" / "ortbridge"
    texts = {path: path.read_text() for path in source.rglob("*.*")}
    includes = {path: re.findall(r'#include "(.*)"', text) for path, text in texts.items()}
    found = [
        *faults(source, CXX, includes),
        *faults(package, PYTHON, {path: list(imports_of(path)) for path in package.rglob("*.py")}),
        *(
            f"{path.relative_to(ROOT)}: only bindings may know of Python"
            for path, text in texts.items()
            if re.search(r"Python\.h|nanobind/", text) and source / "bindings" not in path.parents
        ),
    ]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
