"""`torch.optim.AdamW`, with clipping, on our kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from ortbridge import _core
from ortbridge.optim import kernels
from ortbridge.optim.fused_adam import AdamWMode
from ortbridge.torch_internals import is_traced, optimizers


class AdamW(torch.optim.AdamW):
    """Has the arguments, the numbers and the state dict of `torch.optim.AdamW`.

    With `max_grad_norm`, a step is what it would be after `clip_grad_norm_` on all groups together.
    The gradients themselves stay as they are, and `grad_norm` is their norm at the last step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(
                f"ortbridge: max_grad_norm must be above 0, not {max_grad_norm}. "
                "Give None for no clipping."
            )
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm, "grad_norm": None}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        optimizers.check_graph_capture(self)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            # GradScaler sets these for a fused optimizer, and leaves the gradients scaled.
            scaling = {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}
            needs_pytorch = is_traced() or any(x is not None for x in scaling.values())
            groups = [(group, optimizers.adam_rows(self, group)) for group in self.param_groups]
            gradients = [row[1] for _, rows in groups for row in rows]
            needs_pytorch = needs_pytorch or self.defaults["differentiable"]
            factor = self._clipping_factor(gradients, scaling["grad_scale"], needs_pytorch)
            for group, rows in groups:
                is_ours = not (needs_pytorch or group["capturable"] or group["differentiable"])
                # Reading the factor or the rate would make a GPU wait.
                if is_ours and any(row[2].is_cpu for row in rows):
                    left = kernels.update(_settings(group, factor), rows)
                else:
                    left = rows
                if left:
                    _step_in_pytorch(group, left, factor, scaling)
        return loss

    def _clipping_factor(
        self, gradients: list[Tensor], scale: Tensor | None, needs_pytorch: bool
    ) -> Tensor | None:
        if self.max_grad_norm is None:
            return None
        norm = (_norm_in_pytorch if needs_pytorch else kernels.total_norm)(gradients)
        self.grad_norm = norm = norm if scale is None else norm / scale.to(norm.device)
        return (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)


def _norm_in_pytorch(gradients: list[Tensor]) -> Tensor:
    if not torch.is_grad_enabled() or not gradients:
        return torch.nn.utils.get_total_norm(gradients)
    # That function records no gradient, and a differentiable step needs one.
    norms = [torch.linalg.vector_norm(x).to(gradients[0].device) for x in gradients]
    return torch.linalg.vector_norm(torch.stack(norms))


def _settings(group: dict[str, Any], factor: Tensor | None) -> _core.AdamSettings:
    scale = 1.0 if factor is None else float(factor)
    return _core.AdamSettings(
        rule=AdamWMode.ADAMW_TORCH,
        learning_rate=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        epsilon=float(group["eps"]),
        weight_decay=float(group["weight_decay"]),
        corrects_bias=True,
        gradient_scale=-scale if group["maximize"] else scale,
    )


def _step_in_pytorch(
    group: dict[str, Any], rows: list[kernels.Row], factor: Tensor | None, scaling: dict[str, Any]
) -> None:
    steps, gradients, parameters, means, squares = ([row[i] for row in rows] for i in range(5))
    if factor is not None:
        gradients = [x * factor.to(x.device) for x in gradients]
    passed_on = ("amsgrad", "lr", "weight_decay", "eps", "maximize")
    passed_on_too = ("foreach", "capturable", "differentiable", "fused")
    adam(
        parameters,
        gradients,
        means,
        squares,
        [row[5] for row in rows] if group["amsgrad"] else [],
        steps,
        has_complex=any(x.is_complex() for x in parameters),
        decoupled_weight_decay=True,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **{name: group[name] for name in (*passed_on, *passed_on_too)},
        **scaling,
    )
