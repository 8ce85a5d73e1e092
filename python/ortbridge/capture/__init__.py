"""Gets ATen graphs out of PyTorch and across to the compiler.

The modules imported here register operators of ours, and the substitutes that call them.
"""

from ortbridge.capture import attention, linalg, loss, random, resize, seeds  # noqa: F401
