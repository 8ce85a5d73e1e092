"""What a run must find, so that a loss of coverage fails as a wrong value does."""

import fnmatch
import pathlib

import torch

from conformance import verdicts

NATIVE = pathlib.Path(__file__).with_name("native.txt")

# Entries that may differ from eager on NaN or infinities, in the ways that docs/operators.md lists.
EXTREMES = (
    # The mean of elements among which is an infinity.
    *("var_mean", "std_mean", "native_group_norm", "native_layer_norm"),
    *("nn.functional.multi_margin_loss", "nn.functional.multilabel_margin_loss"),
    # Factorizations, where LAPACK skips some of the products with 0.
    *("cholesky_inverse", "geqrf", "qr", "linalg.qr", "linalg.cholesky_ex"),
    *("linalg.householder_product", "ormqr"),
    # Which results an infinity turns into NaN depends on the order of the butterflies.
    *("fft.*", "stft"),
    # Eager has no definite order for slices that hold NaN.
    *("unique", "mode"),
    # Eager overflows on the way.
    *("ldexp", "special.zeta", "special.*_polynomial_*"),
)


def native_checks():
    """The release of PyTorch that the list is for, and each entry's checks that need no PyTorch."""
    heading, *lines = NATIVE.read_text().splitlines()
    return heading.split()[-1], {name: checks for name, *checks in map(str.split, lines)}


def write_native_checks(results):
    lines = [f"# Wholly in ONNX Runtime. `make conformance` wrote this on torch {_release()}"]
    for name, outcomes in sorted(results.items()):
        if checks := [
            c for c in verdicts.CHECKS if outcomes.get(c, {}).get("verdict") == verdicts.ORT
        ]:
            lines.append(" ".join([name, *checks]))
    NATIVE.write_text("\n".join(lines) + "\n")


def _release():
    return ".".join(torch.__version__.split(".")[:2])


def held_to(name, check, outcome, usual_samples):
    """`outcome`, or a failure if it falls short. Other samples may meet other operators."""
    if outcome.extremes and not any(fnmatch.fnmatchcase(name, known) for known in EXTREMES):
        return verdicts.Outcome(verdicts.WRONG, f"on extreme values, {outcome.extremes}")
    release, native = native_checks()
    is_listed = usual_samples and release == _release() and check in native.get(name, ())
    if is_listed and outcome.verdict not in (verdicts.ORT, *verdicts.FAILURES):
        return verdicts.Outcome(verdicts.LOST, f"it is now {outcome.verdict}. {outcome.detail}")
    return outcome
