"""Tells the user's own lines from those of PyTorch and of ortbridge."""

import os
import sys
import traceback

from ortbridge.torch_internals import TORCH_FOLDER

LIBRARIES = (TORCH_FOLDER, os.path.dirname(__file__) + os.sep)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def is_users(path: str) -> bool:
    """Generated code and the standard library's modules stand between the two libraries."""
    is_generated = path.startswith("<") and path not in ("<string>", "<stdin>")
    is_standard = os.path.dirname(path) == _STANDARD_LIBRARY
    return not (is_generated or is_standard or path.startswith(LIBRARIES))


def calling_line() -> str:
    """The innermost line of the user's that has led here, or "" on one of autograd's threads."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if is_users(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{line}"
    return ""
