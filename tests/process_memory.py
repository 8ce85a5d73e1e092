import os


def resident_bytes() -> int:
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_growth(work) -> int:
    """How far the resident memory rises above its present level while `work` runs."""
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = resident_bytes()
    work()
    with open("/proc/self/status") as status:
        (line,) = (line for line in status if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 - before
