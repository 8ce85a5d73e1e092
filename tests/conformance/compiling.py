"""Compiles a function as one graph that may leave nothing to PyTorch."""

import torch


def compiled(function, strict=True, fullgraph=True, dynamic=None, **options):
    options = {"strict": strict, **options}
    return torch.compile(
        function, backend="ortbridge", fullgraph=fullgraph, dynamic=dynamic, options=options
    )
