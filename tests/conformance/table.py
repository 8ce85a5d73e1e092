"""Rewrites the generated parts of docs/operators.md from the outcomes of a run."""

import collections
import re
import textwrap

import onnxruntime
import torch

from conformance import judge, verdicts

_TITLES = {
    "forward": "float32, forward",
    "gradient": "float32, with gradients",
    "dtypes": "the other dtypes, forward",
    "complex": "complex64, with gradients",
}


def _verdict(outcomes, check):
    return outcomes.get(check, {}).get("verdict", verdicts.ABSENT)


def _counts(results, check):
    return collections.Counter(_verdict(outcomes, check) for outcomes in results.values())


def _failures(counts):
    return sum(counts[verdict] for verdict in verdicts.FAILURES)


def shares(results, settings):
    rows = [
        "| check | entries that `aot_eager` passes | wholly in ONNX Runtime | right by fallback "
        "| wrong, error or crash |",
        "|---|--:|--:|--:|--:|",
    ]
    for check, title in _TITLES.items():
        counts = _counts(results, check)
        whole, rest, failed = counts[verdicts.ORT], counts[verdicts.FALLBACK], _failures(counts)
        if total := whole + rest + failed:
            rows.append(
                f"| {title} | {total} | {whole} ({whole / total:.1%}) | {rest} | {failed} |"
            )
    errors = _counts(results, "errors")
    note = (
        f"Of the {errors[verdicts.REFUSED] + _failures(errors)} entries with refused calls, "
        f"{errors[verdicts.REFUSED]} raise on each call tried. Measured with torch "
        f"{torch.__version__} and ONNX Runtime {onnxruntime.__version__} on a CPU, with seed "
        f"{settings.seed}: up to {settings.samples} samples an entry for each float32 check and "
        f"for errors, and {settings.samples_per_dtype} for each other dtype."
    )
    return "\n".join([*rows, "", textwrap.fill(note, 100)])


def _reason(outcome):
    """The cause in a few words, without the place in the test's own source."""
    text = outcome["detail"]
    if outcome["verdict"] != verdicts.FALLBACK:
        return f"**{outcome['verdict']}**"
    if text.startswith(judge.GRAPH_BREAK):
        return judge.GRAPH_BREAK
    if "for complex" in text:
        return "complex numbers"
    operator = re.search(r"\b(?:aten|prims|ortbridge|torch_nn)\.\w+", text)
    return f"`{operator[0]}`" if operator else "an operator from outside ATen"


def left_to_pytorch(results):
    groups = collections.defaultdict(list)
    for name, outcomes in sorted(results.items()):
        for check, title in _TITLES.items():
            if _verdict(outcomes, check) in (verdicts.FALLBACK, *verdicts.FAILURES):
                groups[list(_TITLES).index(check), _reason(outcomes[check]), title].append(name)
                break
    rows = ["| entries | first met in | cause |", "|---|---|---|"]
    for (_, reason, title), names in sorted(groups.items()):
        rows.append(f"| {', '.join(f'`{name}`' for name in names)} | {title} | {reason} |")
    return "\n".join(rows)


def wholly_in_onnx_runtime(results):
    families = collections.defaultdict(list)
    for name, outcomes in sorted(results.items()):
        if _verdict(outcomes, "forward") != verdicts.ORT:
            continue
        family = re.match(r"(nn\.functional|linalg|special|masked|signal\.windows)\.", name)
        prefix = family[0] if family else ""
        mark = "*" if _verdict(outcomes, "gradient") == verdicts.FALLBACK else ""
        families[f"torch.{prefix}"[:-1]].append(f"`{name.removeprefix(prefix)}`{mark}")
    return "\n\n".join(
        f"### {family}\n\n{textwrap.fill(', '.join(names), 100)}"
        for family, names in sorted(families.items())
    )


def rewrite(page, results, settings):
    """Replaces what lies between `<!-- NAME -->` and `<!-- /NAME -->` for each generated part."""
    parts = {
        "shares": shares(results, settings),
        "fallback": left_to_pytorch(results),
        "whole": wholly_in_onnx_runtime(results),
    }
    text = page.read_text()
    for name, part in parts.items():
        before, rest = text.split(f"<!-- {name} -->")
        after = rest.split(f"<!-- /{name} -->")[1]
        text = f"{before}<!-- {name} -->\n{part}\n<!-- /{name} -->{after}"
    page.write_text(text)
