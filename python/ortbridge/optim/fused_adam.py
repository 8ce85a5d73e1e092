"""The optimizer of onnxruntime-training, for scripts and checkpoints that were made with it."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ortbridge import _core
from ortbridge.optim import kernels
from ortbridge.torch_internals import is_traced


class AdamWMode(enum.IntEnum):
    """Where the weight decay comes in: with the gradient, after the update, or before it."""

    ADAM_L2_REGULARIZATION = 0
    ADAMW_TRANSFORMERS = 1
    ADAMW_TORCH = 2


class FusedAdam(torch.optim.Optimizer):
    """Has the arguments, the defaults and the state dict of onnxruntime-training's `FusedAdam`.

    So steps are counted for each group, and not for each parameter.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        adam_w_mode: AdamWMode | int = AdamWMode.ADAMW_TRANSFORMERS,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise ValueError(f"ortbridge: {name} must be 0 or more, not {value}.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"ortbridge: betas must be two numbers in [0, 1), not {betas}.")
        self._mode = AdamWMode(adam_w_mode)
        self._set_grad_none = set_grad_none
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_mode": self._mode, "_set_grad_none": self._set_grad_none}

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Gradients are kept, as zeros, only if neither this nor `set_grad_none` drops them."""
        super().zero_grad(set_to_none or self._set_grad_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                step = group.get("step", 0) + 1
                rows = [self._row(step, x) for x in group["params"] if x.grad is not None]
                group["step"] = step
                if not is_traced():
                    rows = kernels.update(self._settings(group), rows)
                for row in rows:
                    self._step_in_pytorch(group, row)
        return loss

    def _row(self, step: int, parameter: Any) -> kernels.Row:
        if parameter.grad.is_sparse or parameter.is_complex():
            raise RuntimeError(
                "ortbridge: FusedAdam takes neither sparse gradients nor complex parameters. "
                "Give those to torch.optim.SparseAdam and to ortbridge.optim.AdamW."
            )
        state = self.state[parameter]
        if not state:
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        return step, parameter.grad, parameter, state["exp_avg"], state["exp_avg_sq"]

    def _settings(self, group: dict[str, Any]) -> _core.AdamSettings:
        return _core.AdamSettings(
            rule=self._mode,
            learning_rate=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            epsilon=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            corrects_bias=bool(group["bias_correction"]),
            gradient_scale=1.0,
        )

    def _step_in_pytorch(self, group: dict[str, Any], row: kernels.Row) -> None:
        """16-bit tensors are widened, and rounded once at the end."""
        step, *stored = row
        wide = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in stored]
        gradient, parameter, mean, square = wide
        rate, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
        first, second = (1 - x**step if group["bias_correction"] else 1 for x in (beta1, beta2))
        if self._mode == AdamWMode.ADAM_L2_REGULARIZATION and decay != 0:
            gradient = gradient.add(parameter, alpha=decay)
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        if self._mode == AdamWMode.ADAMW_TORCH:
            spread = square.sqrt().div_(second**0.5).add_(group["eps"])
            parameter.mul_(1 - rate * decay).addcdiv_(mean, spread, value=-rate / first)
        else:
            spread = square.sqrt().add_(group["eps"])
            parameter.addcdiv_(mean, spread, value=-rate * second**0.5 / first)
        if self._mode == AdamWMode.ADAMW_TRANSFORMERS:
            parameter.mul_(1 - rate * decay)
        for target, result in zip(stored[1:], wide[1:], strict=True):
            if result is not target:
                target.copy_(result)
