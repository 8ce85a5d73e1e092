"""How one check of one OpInfo entry can go."""

import dataclasses

CHECKS = ("forward", "gradient", "dtypes", "complex", "errors")

# Verdicts.
ORT = "ort"  # Captured whole, accepted under strict=True, and right.
PYTORCH = "pytorch"  # The same, but a node of the graph calls PyTorch's kernel, as on a GPU.
FALLBACK = "fallback"  # Right, with some of the work left to PyTorch.
REFUSED = "refused"  # Raises where eager does.
EXCLUDED = "excluded"  # aot_eager fails too.
ABSENT = "absent"  # There is nothing to check.
# An entry is lost if it was native and is no longer.
FAILURES = WRONG, ERROR, CRASH, LOST = "wrong", "error", "crash", "lost"


@dataclasses.dataclass
class Outcome:
    verdict: str
    detail: str = ""
    # How the result differs from eager's when the data holds NaN, infinities or the like.
    extremes: str = ""
