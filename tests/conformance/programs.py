"""A seeded generator of small programs. Single operators do not test the passes; these do.

A program grows a line at a time, and each line is tried in eager PyTorch, which rejects those that
make no sense. From tests/, `python -m conformance.programs 0 500` checks the seeds up to 500.
"""

import argparse
import dataclasses
import random
import re
import sys
import traceback

import torch

from conformance.closeness import require_agreement, widened
from conformance.isolation import Death, run_isolated, warm_up
from ortbridge import observers

# {x}, {y} and {z} are any tensors, {d} and {e} axes of {x}, {s} a number and {t} a dtype.
_VIEWS = """
{x}.transpose({d}, {e}); {x}.permute({order}); {x}.unsqueeze({d}); {x}.flatten({d})
{x}.reshape(-1, {x}.shape[-1]); {x}.unflatten({d}, (2, -1)); {x}.select({d}, -1); {x}[1:]
{x}[..., ::2]; {x}[:, :-1]; {x}.narrow({d}, 1, 2); {x}.chunk(2, {d})[1]; {x}.unbind({d})[0]
{x}.expand(2, *{x}.shape); {x}.expand_as({y}); {x}.view_as({y}); {x}.diagonal(); {x}.mT
{x}.contiguous(); {x}.clone(); {x}.detach(); {x}.unfold({d}, 2, 1)
"""
_ARITHMETIC = """
{x} + {y}; {x} - {y}; {x} * {y}; {x} * {y} + {z}; {x} / ({y}.abs() + 1); {x} * {s}; {s} - {x}
{x} + {s}; {x} / {s}; {x}.add({y}, alpha=2); -{x}; {x}.abs(); {x} ** 2; {x}.relu(); {x}.tanh()
{x}.sigmoid(); {x}.sin(); ({x} * {x} + 1).rsqrt(); ({x}.abs() + 1).log(); F.gelu({x}); F.silu({x})
F.gelu({x}, approximate="tanh"); torch.maximum({x}, {y}); {x}.clamp(-1, 2); {x}.to({t})
{x} * {x}.shape[{d}]; {x} + torch.arange({x}.shape[-1]); {x} + torch.ones_like({y})
{x} * {y}.mean(); {x} + {x}.flip({d})
"""
# These jump, so they take only {a} and {b}: values with no rounding error in them.
_EXACT = """
{a} > {b}; {a} == {s}; {a} // 2; {a} % 3; {a}.long(); {a}.bool(); ~{a}; {a} & {b}; {a}.sign()
torch.where({a} > 0, {x}, {y}); {x}.masked_fill({a} < {b}, {s}); {a}.argmax(-1); {a}.any(0)
{x}[{a}.long() % {x}.shape[0]]; {x}.gather(-1, {a}.long() % {x}.shape[-1])
{a}.sort(dim=-1, stable=True)[0]; {x}.scatter_add(0, {a}.long() % {x}.shape[0], {y})
"""
_STRUCTURE = """
{x}.sum({d}); {x}.sum({d}, keepdim=True); {x}.mean({d}, keepdim=True); {x}.sum(); {x}.amax({d})
{x}.var({d}, correction=0); {x}.cumsum({d}); {x}.softmax({d}); {x}.log_softmax({d})
{x} - {x}.mean({d}, keepdim=True); torch.cat([{x}, {y}], {d}); torch.stack([{x}, {y}], {d})
torch.cat([-{x}[..., 2:], {x}[..., :2]], -1); {x}.roll(1, {d}); {x}.tril(); F.pad({x}, (1, 2))
{x}.repeat_interleave(2, {d}); F.layer_norm({x}, {x}.shape[-1:], eps=0.1)
{x} * ({x}.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt()
"""
_PRODUCTS = """
{x} @ {y}; {x} @ {y}.mT; {x}.mT @ {y} * {s}; F.linear({x}, {y}); F.linear({x}, {y}, {y}[:, 0])
F.gelu(F.linear({x}, {y})); {x} @ {y} + {z}; ({x} @ {y}.mT / 2).softmax(-1) @ {y}
F.scaled_dot_product_attention({x}, {y}, {y}); F.conv1d({x}, {y}[..., :2], padding=1)
F.conv2d({x}, {y}[..., :2, :2]).relu(); F.avg_pool2d({x}, 2)
"""
_MUTATIONS = """
{x}.add_({y}.clone()); {x}.mul_({s}); {x}.copy_({y}.clone()); {x}.relu_(); {x}[0].zero_()
{x}[..., 1:].sub_(1); {x}.mT.add_({y}.clone()); {x}.masked_fill_({a} > 0, 1)
{x}.index_copy_({d}, torch.arange(1), {y}.narrow({d}, 0, 1).clone())
"""
_FAMILIES = {_VIEWS: 6, _ARITHMETIC: 7, _EXACT: 2, _STRUCTURE: 4, _PRODUCTS: 3, _MUTATIONS: 2}
_INPUT_DTYPES = [torch.float32] * 8 + [torch.float64, torch.int64, torch.int32, torch.bool]
_LINES = 14
_SIZES = (4, 6, 2)
_OTHER_SIZES = (8, 10, 2)


@dataclasses.dataclass
class _Input:
    axes: list  # Positions in the tuple of sizes, or None for a size of 1.
    dtype: torch.dtype
    layout: str
    requires_grad: bool

    def make(self, sizes, generator):
        shape = [1 if axis is None else sizes[axis] for axis in self.axes]

        def draw(shape):
            # Quarters are exact in every float type. They also tie, as real data does.
            quarters = torch.randint(-8, 9, shape, generator=generator)
            return (quarters / 4 if self.dtype.is_floating_point else quarters // 2).to(self.dtype)

        if self.layout == "reversed":
            tensor = draw(shape[::-1]).permute(*reversed(range(len(shape))))
        elif self.layout == "sliced":
            tensor = draw([*shape[:-1], 2 * shape[-1] + 1])[..., 1::2]
        else:
            tensor = draw(shape)
        return tensor.requires_grad_(self.requires_grad)


class Program:
    def __init__(self, seed):
        self.seed = seed
        rng = self._rng = random.Random(seed)
        self.training = rng.random() < 0.4
        self.dynamic = rng.random() < 0.25
        axes = [rng.randrange(len(_SIZES)) for _ in range(rng.randint(2, 4))]
        self._inputs = [self._draw_input(axes) for _ in range(4)]
        self._lines = []
        while len(self._lines) < _LINES:
            family = rng.choices(list(_FAMILIES), list(_FAMILIES.values()))[0]
            self._grow(rng.choice(re.split(r"; |\n", family.strip())))
        used = set(re.findall(r"v\d+", " ".join(self._lines)))
        names = [f"v{i}" for i in range(len(self._inputs), len(self._inputs) + _LINES)]
        self._results = [name for name in names if name not in used or rng.random() < 0.1]

    def _draw_input(self, axes):
        rng = self._rng
        kept = axes[rng.choice([0, 0, rng.randrange(len(axes))]) :]
        dtype = rng.choice(_INPUT_DTYPES)
        return _Input(
            [None if rng.random() < 0.1 else axis for axis in kept],
            dtype,
            rng.choice(["dense", "dense", "reversed", "sliced"]),
            self.training and dtype.is_floating_point and rng.random() < 0.7,
        )

    def inputs(self, sizes):
        generator = torch.Generator().manual_seed(self.seed)
        return [spec.make(sizes, generator) for spec in self._inputs]

    def _source(self, lines, results):
        first = len(self._inputs)
        body = [f"    v{first + i} = {line}" for i, line in enumerate(lines)]
        names = ", ".join(f"v{i}" for i in range(first))
        return "\n".join([f"def program({names}):", *body, f"    return [{', '.join(results)}]"])

    def __str__(self):
        return self._source(self._lines, self._results)

    def _trace(self, lines, sizes=_SIZES):
        """Every value of the program, inputs first."""
        names = [f"v{i}" for i in range(len(self._inputs) + len(lines))]
        return _define(self._source(lines, names))(*self.inputs(sizes))

    def _grow(self, template):
        rng = self._rng
        values = self._trace(self._lines)
        count = len(values)
        exact = [i for i, v in enumerate(values) if torch.equal((v * 64.0).round(), v * 64.0)]
        for _ in range(6 if exact else 0):
            # Recent values make long chains, which is what the passes work on.
            x, y, z = (max(rng.randrange(count) for _ in range(draws)) for draws in (4, 1, 1))
            rank = max(values[x].dim(), 1)
            line = template.format(
                **{key: f"v{i}" for key, i in zip("xyz", (x, y, z), strict=True)},
                **{key: f"v{rng.choice(exact)}" for key in "ab"},
                **{key: rng.randrange(-rank, rank) for key in "de"},
                order=rng.sample(range(rank), rank),
                s=rng.choice([2, -1, 0.5, 1, 3.0]),
                t=rng.choice(["torch.float32", "torch.float64"]),
            )
            if self._is_sound([*self._lines, line]):
                self._lines.append(line)
                return

    def _is_sound(self, lines):
        try:
            for sizes in self.sizes():
                values = self._trace(lines, sizes)
                if values[-1].numel() > 50_000 or not (values[-1].double().abs() < 1e3).all():
                    return False
                _gradients(values[: len(self._inputs)], values[len(self._inputs) :])
        except (RuntimeError, IndexError, ValueError, TypeError):
            return False
        return True

    def sizes(self):
        return [_SIZES, _OTHER_SIZES] if self.dynamic else [_SIZES]

    def function(self, wide=False):
        return _define(str(self).replace("float32", "float64") if wide else str(self))


def _define(source):
    scope = {"torch": torch, "F": torch.nn.functional}
    exec(source, scope)
    return scope["program"]


def _gradients(inputs, results):
    leaves = [x for x in inputs if x.requires_grad and x.is_leaf]
    losses = [(r * _ramp(r)).sum() for r in results if r.requires_grad]
    return torch.autograd.grad(losses, leaves, materialize_grads=True) if losses else ()


def _ramp(like):
    return (torch.arange(like.numel()) % 7 / 4 - 0.5).view(like.shape)


def _observe(function, inputs):
    results = function(*inputs)
    return results, inputs, _gradients(inputs, results)


def _verify(program, backend, options=None):
    compiled = torch.compile(
        program.function(),
        backend=backend,
        fullgraph=True,
        dynamic=program.dynamic,
        options=options,
    )
    for sizes in program.sizes():
        ours, eagers = (_observe(f, program.inputs(sizes)) for f in (compiled, program.function()))
        require_agreement(ours[0], eagers[0], values=False)
        require_agreement(
            ours,
            eagers,
            lambda sizes=sizes: _observe(program.function(True), widened(program.inputs(sizes))),
            strides=False,
            normwise=True,
        )


def fault(seed):
    """What is wrong with the program of this seed, with the passes on or off. Empty if nothing."""
    program = Program(seed)
    for enabled in (True, False):
        try:
            with observers.observe(optimize=enabled):
                _verify(program, "ortbridge", {"strict": True})
        except Exception:
            failure = traceback.format_exc(limit=0)
            try:
                _verify(program, "aot_eager")
            except Exception:
                return ""
            return (
                f"seed {seed}, passes {'on' if enabled else 'off'}, training={program.training}, "
                f"dynamic={program.dynamic}\n{program}\n{failure}"
            )
    return ""


def main():
    parser = argparse.ArgumentParser(prog="python -m conformance.programs", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    arguments = parser.parse_args()
    warm_up()
    seeds = range(arguments.first, arguments.end)
    failures = 0
    for (seed,), found in run_isolated(fault, [(seed,) for seed in seeds]):
        if found:
            failures += 1
            print(f"seed {seed}: {found.cause}" if isinstance(found, Death) else found, flush=True)
    print(f"{failures} of {len(seeds)} programs failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
