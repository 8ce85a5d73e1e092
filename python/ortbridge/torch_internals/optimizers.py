"""The parts of `torch.optim.Adam` that a subclass with a step of its own needs."""

from typing import Any


def adam_rows(optimizer: Any, group: dict[str, Any]) -> list[tuple[Any, ...]]:
    """For each parameter with a gradient: its step, gradient, itself, and its two or three moments.

    Makes the state at the first step.
    """
    lists: list[list[Any]] = [[], [], [], [], [], []]
    optimizer._init_group(group, *lists)
    parameters, gradients, means, squares, largest, steps = lists
    columns = [steps, gradients, parameters, means, squares]
    return list(zip(*columns, *([largest] if group["amsgrad"] else []), strict=True))


def check_graph_capture(optimizer: Any) -> None:
    """Raises if a CUDA graph is being recorded, and the optimizer is not `capturable`."""
    check = getattr(optimizer, "_accelerator_graph_capture_health_check", None)
    (check or optimizer._cuda_graph_capture_health_check)()
