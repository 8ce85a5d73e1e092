"""Imported by the fork server, so that no contender's time includes the loading of its code."""

import torch

import ortbridge
from ortbridge.torch_internals import import_compilers

import_compilers()
torch.compiler.list_backends()
_ = ortbridge.export, ortbridge.ORTModule
