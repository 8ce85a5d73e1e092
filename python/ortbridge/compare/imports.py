"""Imported by the fork server, so that no contender's time includes the loading of its code."""

import contextlib
import importlib

import ortbridge
from ortbridge.torch_internals import import_compilers

import_compilers()
with contextlib.suppress(ImportError, AttributeError):
    importlib.import_module("ortbridge.backend")
    _ = ortbridge.export
