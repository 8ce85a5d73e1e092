"""How many cores this process may keep busy."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def _quotas(root: Path) -> Iterator[float]:
    """In cores, of the process's control group and of each one above it."""
    memberships = []
    with contextlib.suppress(OSError):
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 names its controllers, and has the two numbers in two files.
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / x for x in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield quota / period


def allowed_cores() -> int:
    """macOS has no affinity."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores(root: Path = Path("/")) -> int:
    """By affinity and by a container's quota. The ranks that torchrun starts share them."""
    cores = min([allowed_cores(), *map(math.ceil, _quotas(root))])
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, cores // max(1, int(ranks) if ranks.isdigit() else 1))
