"""The user's own names for the modules and weights of a traced graph."""

import re

import torch

# Dynamo writes how it reached a module, from a local or a global on.
_ROOT = re.compile(r"^[LG]\['[^']*'\](\[[^\]]*\])*(\.__self__)?")
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")


def dotted(source: str) -> str:
    """As `named_modules` or `named_parameters` would have it. The model itself is ""."""
    return _ROOT.sub("", _MEMBER.sub(r".\1", source)).removeprefix(".")


def module_of(node: torch.fx.Node) -> str:
    """The innermost module that a node came from, in the forward pass."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return dotted([*stack.values()][-1][0]) if stack else ""
