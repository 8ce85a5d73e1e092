"""Programs filter this warning by its module's name, so it stays here."""


class FallbackWarning(UserWarning):
    """Part of a graph runs in PyTorch."""
