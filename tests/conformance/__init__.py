"""Checks of the backend against eager PyTorch: OpInfo, random programs and whole models."""
