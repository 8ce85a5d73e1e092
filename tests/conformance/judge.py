"""Runs one check of one OpInfo entry and says how it went."""

import dataclasses
import random
import types

import torch
from torch.utils._pytree import tree_leaves

from conformance import cases as database
from conformance.cases import Case
from conformance.closeness import Disagreement, require_agreement, widened
from conformance.verdicts import (
    ABSENT,
    ERROR,
    EXCLUDED,
    FAILURES,
    FALLBACK,
    ORT,
    PYTORCH,
    REFUSED,
    WRONG,
    Outcome,
)
from ortbridge import observers

GRAPH_BREAK = "Dynamo breaks the graph"

_UNINITIALIZED = ("empty", "new_empty", "resize_")
# PyTorch's tracing predicts other strides for these than eager gives, and the graph that follows
# them is built on the prediction. docs/operators.md lists them.
_TRACED_WITH_OTHER_STRIDES = ("unsafe_chunk", "unsafe_split")


@dataclasses.dataclass(frozen=True)
class Settings:
    samples: int = 4
    seed: int = 0
    dtypes: tuple = database.OTHER_DTYPES
    dynamic: bool = False
    device: str = "cpu"

    @property
    def samples_per_dtype(self):
        return max(1, self.samples // len(self.dtypes))


def judge(name, check, settings):
    if settings.device == "cpu":
        return _judge(name, check, settings)
    torch.backends.cudnn.allow_tf32 = False
    torch.cuda.init()
    try:
        return _judge(name, check, settings)
    finally:
        # After a fault on the device, this ends the process, in which nothing more would work.
        torch.cuda.synchronize()


def _judge(name, check, settings):
    entry = database.ENTRIES[name]
    count, seed, device = settings.samples, settings.seed, settings.device
    if check == "errors":
        return _judge_errors(entry, database.draw_errors(entry, count, seed))
    gradient = check == "gradient"
    if check == "complex":
        gradient = torch.complex64 in entry.supported_backward_dtypes(device)
        cases = database.draw(entry, torch.complex64, (count + 1) // 2, seed, device, gradient)
    elif check == "dtypes":
        each = settings.samples_per_dtype
        cases = [c for t in settings.dtypes for c in database.draw(entry, t, each, seed, device)]
    elif check == "gradient" and not entry.supports_autograd:
        cases = []
    else:
        cases = database.draw(entry, torch.float32, count, seed, device, check == "gradient")
    trial = Trial(entry, gradient, settings.dynamic)
    expectations = [e for e in map(trial.expect, cases) if e is not None]
    return trial.judge(expectations) if expectations else Outcome(ABSENT)


def _program(op, calls):
    return [op(*args, **kwargs) for args, kwargs in calls]


def _single_program(op, calls):
    # Dynamo gives up on a whole function if the graph breaks inside a loop.
    args, kwargs = calls[0]
    return [op(*args, **kwargs)]


def _compiled(count, backend="ortbridge", whole=False, dynamic=False):
    """A function that makes `count` calls in one graph, which costs far less than a graph each."""
    if not whole:
        torch._dynamo.reset_code_caches()
    source = _single_program if count == 1 else _program
    # Dynamo keeps its graphs on the code object.
    fresh = types.FunctionType(source.__code__.replace(), source.__globals__)
    options = {"strict": True} if whole and backend == "ortbridge" else None
    return torch.compile(fresh, backend=backend, fullgraph=whole, dynamic=dynamic, options=options)


def _random_state():
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


def _summary(error):
    error = getattr(error, "inner_exception", error)
    lines = str(error).strip().splitlines() or [""]
    return lines[0] if isinstance(error, Disagreement) else f"{type(error).__name__}: {lines[0]}"


def _calls_pytorch(graph):
    return graph.leftovers or any(part.pytorch_kernels for part in graph.partitions)


def _is_strict_refusal(error):
    return "strict=True" in str(error)


@dataclasses.dataclass
class Expectation:
    case: Case
    results: tuple
    repeatable: bool


@dataclasses.dataclass
class Trial:
    entry: object
    gradient: bool
    dynamic: bool

    def run(self, program, cases):
        """For each case: its results, its arguments afterwards, and their gradients."""
        cases = [case.copy() for case in cases]
        results = program(self.entry.op, [(case.args, case.kwargs) for case in cases])
        gradients = _gradients(cases, results) if self.gradient else [[] for _ in cases]
        return list(zip(results, [case.tensors() for case in cases], gradients, strict=True))

    def expect(self, case):
        """What eager gives, or None if it raises."""
        state = _random_state()
        try:
            (results,) = self.run(_program, [case])
        except Exception:
            return None
        drew = not torch.equal(state, _random_state())
        return Expectation(case, results, not (drew or self.entry.name.startswith(_UNINITIALIZED)))

    def verify(self, program, expectations):
        ours = self.run(program, [e.case for e in expectations])
        for actual, expectation in zip(ours, expectations, strict=True):
            try:
                self._compare(actual, expectation)
            except Disagreement as error:
                raise Disagreement(f"{error} <- ({expectation.case})") from None

    def _compare(self, actual, expectation):
        case = expectation.case

        def referee():
            # Integers give results of the default dtype.
            torch.set_default_dtype(torch.float64)
            try:
                wide = self.expect(Case(*widened((case.args, case.kwargs)), case.differentiable))
            finally:
                torch.set_default_dtype(torch.float32)
            return wide.results if wide else []

        strides = self.entry.name not in _TRACED_WITH_OTHER_STRIDES
        require_agreement(actual[0], expectation.results[0], values=False, strides=strides)
        require_agreement(
            actual, expectation.results, referee, values=expectation.repeatable, strides=False
        )

    def attempt(self, expectations, **how):
        """The compiled program, and what went wrong with it if anything did."""
        program = _compiled(len(expectations), dynamic=self.dynamic, **how)
        try:
            self.verify(program, expectations)
        except Exception as error:
            return program, error
        return program, None

    def judge(self, expectations):
        with observers.observe() as observer:
            program, error = self.attempt(expectations, whole=True)
        if error is None:
            verdict = PYTORCH if any(map(_calls_pytorch, observer.graphs)) else ORT
            return Outcome(verdict, extremes=self._extremes(program, expectations))
        reason = _summary(error)
        uncaptured = isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError)
        single = len(expectations) == 1
        if _is_strict_refusal(error) or (uncaptured and single):
            reason = f"{GRAPH_BREAK}: {reason}" if uncaptured else reason
            error = self.attempt(expectations)[1]
        if error is not None and not single:
            return self._judge_in_halves(expectations, error)
        if self.attempt(expectations, backend="aot_eager")[1]:
            return Outcome(EXCLUDED, _summary(error) if error else reason)
        if error is not None and self.attempt(expectations, backend="aot_eager", whole=True)[1]:
            # Capture itself fails with fullgraph=True. Without it the graph breaks.
            reason, error = f"{GRAPH_BREAK}: {reason}", self.attempt(expectations)[1]
        return Outcome(FALLBACK, reason) if error is None else _failure(error, expectations)

    def _judge_in_halves(self, expectations, error):
        middle = len(expectations) // 2
        outcomes = []
        for half in (expectations[:middle], expectations[middle:]):
            outcomes.append(self.judge(half))
            if outcomes[-1].verdict in FAILURES:
                return outcomes[-1]
        for verdict in (EXCLUDED, FALLBACK, PYTORCH):
            for outcome in outcomes:
                if outcome.verdict == verdict:
                    return outcome
        if self.attempt(expectations, backend="aot_eager", whole=True)[1]:
            return outcomes[0]
        return _failure(error, expectations)

    def _extremes(self, program, expectations):
        """Runs the graph that is already compiled once more, on awkward data."""
        if self.gradient or any(x.is_complex() for e in expectations for x in e.case.tensors()):
            return ""
        rng = random.Random(0)
        awkward = [
            self.expect(database.with_extremes(self.entry, e.case, rng)) or e for e in expectations
        ]
        try:
            self.verify(program, awkward)
        except Exception as error:
            return _summary(error)
        return ""


def _failure(error, expectations):
    if isinstance(error, Disagreement):
        return Outcome(WRONG, str(error))
    return Outcome(ERROR, f"{_summary(error)} <- ({expectations[0].case})")


def _gradients(cases, results):
    outputs, cotangents = [], []
    for case, result in zip(cases, results, strict=True):
        for output in tree_leaves(case.differentiable(result)):
            if isinstance(output, torch.Tensor) and output.requires_grad:
                # These are exact in every dtype, so the referee gets the same ones.
                generator = torch.Generator().manual_seed(output.numel())
                weights = torch.randint(-16, 17, output.shape, generator=generator) / 8
                weights = weights * (1 - 0.5j) if output.is_complex() else weights
                outputs.append(output if output.layout == torch.strided else output.to_dense())
                cotangents.append(weights.to(output.device, output.dtype))
    torch.autograd.backward(outputs, cotangents)
    return [
        [torch.zeros_like(x) if x.grad is None else x.grad for x in c.tensors() if x.requires_grad]
        for c in cases
    ]


def _raises(program, entry, case):
    try:
        # Not a copy: some of these errors are about arguments that share memory.
        program(entry.op, [(case.args, case.kwargs)])
    except Exception:
        return True
    return False


def _judge_errors(entry, cases):
    cases = [case for case in cases if _raises(_program, entry, case)]
    for case in cases:
        accepted = not _raises(_compiled(1), entry, case)
        if accepted and _raises(_compiled(1, "aot_eager"), entry, case):
            return Outcome(WRONG, f"no error <- ({case})")
    return Outcome(REFUSED if cases else ABSENT)
