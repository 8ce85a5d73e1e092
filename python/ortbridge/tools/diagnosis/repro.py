"""Writes a script that shows one difference, and needs nothing of the user's model."""

import re
import textwrap
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ortbridge.tools import whole_files
from ortbridge.tools.diagnosis.excerpt import GraphCall

_SCRIPT = """\
{comment}
import operator
import sys
from math import inf, nan
from pathlib import Path

import torch
from torch import device

import ortbridge

{imports}
class Excerpt(torch.nn.Module):
{methods}

inputs, constants = torch.load(Path(__file__).with_name("inputs.pt"))
model = Excerpt()
for name, value in constants.items():
    setattr(model, name, value)
with {contexts}:
    report = ortbridge.verify(
        model, *inputs, ortbridge_options={options!r}, ortbridge_repro=False
    )
print(report)
sys.exit(0 if report.ok else 1)
"""


def _methods(graph: fx.GraphModule, name: str) -> list[str]:
    """The graph's code, and that of the bodies of its higher-order operators."""
    code = re.sub(r";  [\w =]+ = None$", "", graph.code.strip(), flags=re.MULTILINE)
    methods = [textwrap.indent(code.replace("def forward(", f"def {name}(", 1), "    ")]
    for child_name, child in graph.named_children():
        if isinstance(child, fx.GraphModule):
            methods += _methods(child, child_name)
    return methods


def _imports(graph: fx.GraphModule) -> str:
    """The modules that the code names, besides torch."""
    calls = [node.target for node in graph.graph.nodes if node.op == "call_function"]
    modules = {str(getattr(target, "__module__", None)).partition(".")[0] for target in calls}
    lines = [f"import {name}\n" for name in sorted(modules) if f" {name}." in graph.code]
    lines = [line for line in lines if line not in ("import torch\n", "import operator\n")]
    namespaces = set(re.findall(r"torch\.ops\.(\w+)", graph.code)) - {"aten", "higher_order"}
    return "".join(lines + [f"# Import here what defines torch.ops.{n}.\n" for n in namespaces])


def write_repro(call: GraphCall, comment: str, options: dict[str, Any], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    constants = dict(call.graph.named_buffers()) | dict(call.graph.named_parameters())
    with whole_files.replacing(folder / "inputs.pt") as draft, draft.open("wb") as file:
        torch.save((call.inputs, constants), file)
    contexts = ["torch.enable_grad()" if call.grad_enabled else "torch.no_grad()"]
    contexts += [f"torch.autocast({device!r}, {dtype})" for device, dtype in call.autocast.items()]
    script = folder / "repro.py"
    whole_files.write_text(
        script,
        _SCRIPT.format(
            comment=textwrap.fill(comment, 100, initial_indent="# ", subsequent_indent="# "),
            imports=_imports(call.graph),
            methods="\n\n".join(_methods(call.graph, "forward")) + "\n",
            contexts=", ".join(contexts),
            options=options,
        ),
    )
    return script
