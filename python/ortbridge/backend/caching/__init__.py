"""Keeps compiled graphs, and ORTModule's frames, for later processes.

A stale entry would be a wrong answer with no error. So what cannot be proved to hold again is not
stored, and neither is a compilation that warned or left anything to PyTorch.
"""
