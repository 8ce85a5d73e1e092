"""Marks for a test's parameters."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(values, *quick):
    """Leaves all values but the quick ones to `make test-slow`."""
    return [value if value in quick else slow(value) for value in values]
