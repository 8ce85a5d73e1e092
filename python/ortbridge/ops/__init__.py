"""Operators as tracing sees them: our own, and decompositions of PyTorch's.

The modules imported here register operators of ours, and the overrides that call them.
"""

from ortbridge.ops import attention, fft, linalg, loss, random, recurrent, resize, seeds  # noqa: F401
