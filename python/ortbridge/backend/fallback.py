"""Tells the user of work that stays in PyTorch: where it is, why, and how much."""

import warnings
from collections.abc import Sequence

from ortbridge.compiler import FallbackWarning
from ortbridge.observers import Leftover
from ortbridge.user_code import calling_line

# A graph of this size takes minutes to trace, and some passes grow faster than it does.
MOST_NODES = 100_000


def size_refusal(nodes: int) -> str | None:
    if nodes <= MOST_NODES:
        return None
    return (
        f"its graph has more than {MOST_NODES:,} nodes. "
        "Compile the body of a long loop, and not the loop"
    )


def report(
    left: Sequence[Leftover], total: int, is_backward: bool, strict: bool, most: int = 10
) -> None:
    """`left` are among the `total` operators of a graph. At most `most` kinds are named."""
    kinds = list({(x.op, x.reason): x for x in reversed(left)}.values())[::-1]
    more = f"; and {len(kinds) - most} more" if len(kinds) > most else ""
    where = "in the backward pass, " if is_backward else ""
    facts = f"ortbridge: {where}{'; '.join(map(str, kinds[:most]))}{more}."
    them = "it" if len(kinds) == 1 else "them"
    if strict:
        raise NotImplementedError(f"{facts}\nDrop strict=True to let PyTorch run {them}.")
    call = f" in the call at {line}" if (line := calling_line()) else ""
    warnings.warn(
        f"{facts} PyTorch runs {them}: {len(left):,} of {total:,} operators{call}.",
        FallbackWarning,
        stacklevel=1,
    )
