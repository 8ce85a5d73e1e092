"""Times contenders against each other on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping

import no_cache  # noqa: F401

# Long enough for the last contender's threads to stop spinning.
_PAUSE_S = 0.12


def take_turns(
    contenders: Mapping[str, Callable[[], object]], rounds: int, turn_s: float = 0.25
) -> dict[str, float]:
    """The median seconds of a call. Each turn starts with a pause and a call that is not timed."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(_PAUSE_S)
            call()
            end = time.perf_counter() + turn_s
            while (start := time.perf_counter()) < end:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}
