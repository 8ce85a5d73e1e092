"""Decides whether our answer is eager's. Where the two differ, float64 says who is off."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ortbridge.tools.diagnosis.trial import GRADIENT, Answer, Trial, autocast_dtypes
from ortbridge.tools.outputs import absolute_errors
from ortbridge.torch_internals import TorchDispatchMode, in_backward_pass, pytree, written_arguments

aten = torch.ops.aten

# How much further from the float64 answer than eager we may be.
_ERROR_RATIO = 4
# A few roundings, as a share of a value's size.
_ROUNDING = {torch.float64: 1e-10, torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# These may add in any order, so each implementation rounds them in its own way.
_SUMS = {aten.convolution, aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.dot}
_SUMS |= {aten.sum, aten.mean, aten.cumsum}
_JITTERED_RUNS = 3


@dataclass(frozen=True)
class Difference:
    name: str
    description: str

    def __str__(self) -> str:
        return f"{self.name}: {self.description}"


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


class _InFloat64(TorchDispatchMode):
    """Runs every operator in float64. With a generator, it shakes the terms of each long sum."""

    def __init__(self, generator: torch.Generator | None) -> None:
        super().__init__()
        self._generator = generator

    def _jittered(self, value: Any) -> Any:
        # Whole numbers add up exactly in any order.
        if not torch.is_tensor(value) or not value.is_floating_point() or not value.frac().any():
            return value
        noise = torch.randn(value.shape, generator=self._generator, dtype=torch.float32)
        return value.addcmul(value, noise.to(value.device), value=_ROUNDING[torch.float32])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autograd insists that a weight's gradient has the weight's dtype.
        if func.is_view or (func is aten._to_copy.default and in_backward_pass()):
            return func(*args, **kwargs)
        wide_args, wide_kwargs = pytree.tree_map(_widened, (args, kwargs))
        if self._generator is not None and func.overloadpacket in _SUMS:
            wide_args = pytree.tree_map(self._jittered, wide_args)
        result = func(*wide_args, **wide_kwargs)
        targets = written_arguments(func, args, kwargs)
        for target, wide in zip(
            targets, written_arguments(func, wide_args, wide_kwargs), strict=True
        ):
            if wide is not target:
                target.copy_(wide)
                result = target if result is wide else result
        return result


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.to_dense().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()


def _largest_finite(values: torch.Tensor) -> float:
    return values.abs().nan_to_num(0, 0).max().item() if values.numel() else 0.0


class Referee:
    """Compares a compiled function with a trial's model, and runs in float64 only if it must."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._exact = functools.cache(self._in_float64)
        with torch.compiler.set_stance("force_eager"):
            self.expected = trial.run(trial.model)
        self.random = trial.drew_random_numbers
        # A gradient that should be zero comes out as noise in proportion to the others.
        gradients = [t for name, t in self.expected.items() if name.startswith(GRADIENT)]
        self._gradient_scale = 0.1 * max((_largest_finite(_plain(t)) for t in gradients), default=0)

    def differences(self, compiled: Callable[..., Any]) -> list[Difference]:
        actual = self._trial.run(compiled)
        found = []
        for name in self.expected | actual:
            ours, eagers = actual.get(name), self.expected.get(name)
            if ours is None or eagers is None:
                given = eagers if ours is None else ours
                # A compiled graph may give zeros where eager gives no gradient.
                if not name.startswith(GRADIENT) or (given is not None and given.any()):
                    found.append(
                        Difference(name, "is missing" if ours is None else "eager has none")
                    )
            elif (ours.shape, ours.dtype) != (eagers.shape, eagers.dtype):
                forms = (f"{tensor.dtype}{list(tensor.shape)}" for tensor in (ours, eagers))
                found.append(Difference(name, "is {} and not {}".format(*forms)))
            elif description := self._judge(name, _plain(ours), _plain(eagers)):
                found.append(Difference(name, description))
        return found

    def _in_float64(self, jitter: int) -> Answer:
        generator = torch.Generator().manual_seed(jitter) if jitter else None
        try:
            with torch.compiler.set_stance("force_eager"):
                return self._trial.run(self._trial.model, _InFloat64(generator), widen=True)
        # Some operators have no float64 form, and `cond` asserts that it meets no mode of ours.
        except (RuntimeError, TypeError, AssertionError):
            return {}

    def _reference(self, name: str, jitter: int) -> torch.Tensor | None:
        exact = self._exact(jitter).get(name)
        usable = exact is not None and exact.shape == self.expected[name].shape
        return _plain(exact) if exact is not None and usable else None

    def _judge(self, name: str, ours: torch.Tensor, eagers: torch.Tensor) -> str:
        if not ours.is_floating_point():
            return self._judge_integers(name, ours, eagers)
        if ours.numel() == 0:
            return ""
        sizes = eagers.double().abs().nan_to_num_(0, 0)
        floor = self._gradient_scale if name.startswith(GRADIENT) else 0
        rounding = _ROUNDING.get(ours.dtype, 0) * (sizes + max(sizes.median().item(), floor))
        apart = absolute_errors(ours, eagers) > rounding
        if not apart.any():
            return ""
        exact = self._reference(name, 0)
        if exact is None:
            coarsest = max((_ROUNDING[dtype] for dtype in autocast_dtypes().values()), default=0)
            apart = absolute_errors(ours, eagers) > 50 * rounding + coarsest * sizes.max()
            return self._describe(name, apart, ours, eagers, None) if apart.any() else ""
        errors = absolute_errors(ours, exact)
        apart &= errors > rounding + _ERROR_RATIO * _largest_finite(absolute_errors(eagers, exact))
        # Eager may have been lucky: one rounding can flip a ReLU, or be all that a sum has left.
        for jitter in range(1, _JITTERED_RUNS + 1):
            if not apart.any() or ours.dtype == torch.float64:
                break
            if (shaken := self._reference(name, jitter)) is not None:
                apart &= errors > rounding + _ERROR_RATIO * _largest_finite(
                    absolute_errors(shaken, exact)
                )
        return self._describe(name, apart, ours, eagers, exact) if apart.any() else ""

    def _judge_integers(self, name: str, ours: torch.Tensor, eagers: torch.Tensor) -> str:
        """An index or a comparison may go either way where rounding decides it."""
        apart = ours != eagers
        for jitter in range(_JITTERED_RUNS + 1):
            if apart.any() and (exact := self._reference(name, jitter)) is not None:
                apart &= ours != exact
        return self._describe(name, apart, ours, eagers, None) if apart.any() else ""

    def _describe(
        self,
        name: str,
        apart: torch.Tensor,
        ours: torch.Tensor,
        eagers: torch.Tensor,
        exact: torch.Tensor | None,
    ) -> str:
        worst = torch.where(apart, absolute_errors(ours, eagers), -1).argmax()
        expected = self.expected[name]
        place = torch.unravel_index(worst // (2 if expected.is_complex() else 1), expected.shape)
        values = [t[worst].item() for t in (ours, eagers, exact) if t is not None]
        ours_text, *others = (f"{v:.7g}" if isinstance(v, float) else str(v) for v in values)
        return (
            f"{int(apart.sum())} of {apart.numel()} values differ; at {[int(i) for i in place]} "
            f"ortbridge has {ours_text}, eager {' and float64 '.join(others)}"
        )
