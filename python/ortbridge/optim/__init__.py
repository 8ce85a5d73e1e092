"""Optimizers that update all parameters in one pass over memory."""

from ortbridge.optim.adamw import AdamW
from ortbridge.optim.fused_adam import AdamWMode, FusedAdam

__all__ = ["AdamW", "AdamWMode", "FusedAdam"]
