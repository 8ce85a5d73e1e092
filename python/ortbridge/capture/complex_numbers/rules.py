"""What each operator does to the parts of complex tensors.

A rule gets the call, with a Pair for each complex tensor. It may return NotImplemented.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ortbridge.capture.complex_numbers import pairs
from ortbridge.capture.complex_numbers.pairs import Pair
from ortbridge.torch_internals import pytree, user_operators

aten = torch.ops.aten


@dataclasses.dataclass
class Call:
    op: Any
    # All of them, by their names in the schema.
    arguments: dict[str, Any]
    # What tracing found that it returns.
    result: Any

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    def pair(self, name: str) -> Pair:
        """In the result's precision."""
        return Pair.of(self[name], pytree.tree_leaves(self.result)[0])

    def again(self, /, **changed: Any) -> Any:
        """The same operator, on real tensors."""
        given = {name: _real_dtype(x) for name, x in (self.arguments | changed).items()}
        # A part's strides are not those of the whole.
        op = aten.reshape.default if self.op in _RESHAPES else self.op
        return user_operators.call_by_names(op, list(given.values()))


Rule = Callable[[Call], Any]
RULES: dict[Any, Rule] = {}
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def rule_for(op: Any) -> Rule | None:
    return RULES.get(op)


def rule(names: str) -> Callable[[Rule], Rule]:
    """A name with no overload stands for all. One that this release lacks is passed over."""

    def register(function: Rule) -> Rule:
        for name in names.split():
            RULES.update(dict.fromkeys(user_operators.overloads_of(f"aten.{name}"), function))
        return function

    return register


def _real_dtype(x: Any) -> Any:
    return x.to_real() if isinstance(x, torch.dtype) else x


# The parameters, of the operators below, that hold elements.
_ELEMENTS = {
    *("self", "other", "src", "source", "values", "tensors", "weight", "input"),
    *("grad", "grad_in", "grad_output", "value", "fill_value", "s"),
}


@rule(
    """view.default _unsafe_view view_copy.default permute permute_copy transpose transpose_copy t
    t_copy expand expand_copy slice slice_copy select select_copy squeeze squeeze_copy unsqueeze
    unsqueeze_copy alias alias_copy detach diagonal diagonal_copy unfold unfold_copy split
    split_copy split_with_sizes split_with_sizes_copy unbind unbind_copy unsafe_split clone
    lift_fresh_copy resolve_conj resolve_neg flip roll repeat cat stack sum mean cumsum trace tril
    triu diag_embed index index_select gather take embedding embedding_dense_backward index_put
    _unsafe_index _unsafe_index_put index_add index_copy index_fill put scatter_add scatter.src
    scatter.value slice_scatter select_scatter diagonal_scatter masked_fill masked_scatter
    slice_backward select_backward diagonal_backward unfold_backward constant_pad_nd im2col col2im
    where.self reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d full full_like new_full fill scalar_tensor zeros zeros_like
    new_zeros empty empty_like new_empty empty_strided new_empty_strided pixel_shuffle
    pixel_unshuffle empty_permuted reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward
    replication_pad3d_backward masked_scatter_backward"""
)
def _each_part(call: Call) -> Any:
    """For operators that only move or sum elements."""
    like = pytree.tree_leaves(call.result)[0]
    if isinstance(call["alpha"], complex):
        return NotImplemented
    if not like.is_complex():
        return call.again(self=call["self"].re) if "sum" not in str(call.op) else NotImplemented

    def part(x: Any, name: str) -> Any:
        if isinstance(x, list | tuple):
            return [part(item, name) for item in x]
        if isinstance(x, Pair | Tensor):
            return getattr(Pair.of(x, like), name)
        return getattr(x, "real", x) if name == "re" else getattr(x, "imag", 0)

    elements = {k: x for k, x in call.arguments.items() if k in _ELEMENTS and x is not None}
    re, im = (call.again(**{k: part(x, n) for k, x in elements.items()}) for n in ("re", "im"))
    return Pair(re, im) if isinstance(re, Tensor) else list(map(Pair, re, im))


@rule("ones ones_like new_ones eye")
def _real_filling(call: Call) -> Any:
    found = call.again(**({"self": call["self"].re} if isinstance(call["self"], Pair) else {}))
    return Pair(found) if call.result.is_complex() else found


@rule("_to_copy copy")
def _conversion(call: Call) -> Any:
    name = "self" if call["src"] is None else "src"
    if call.result.is_complex():
        return call.pair(name)
    source = call[name] if isinstance(call[name], Pair) else Pair(call[name])
    return source.is_nonzero() if call.result.dtype == torch.bool else source.re


for _name, _function in pairs.FUNCTIONS.items():
    rule(_name)(lambda call, function=_function: function(call["self"]))  # type: ignore[misc]

rule("complex")(lambda call: Pair(*torch.broadcast_tensors(call["real"], call["imag"])))
rule("polar")(lambda call: pairs.polar(call["abs"], call["angle"]))
rule("view_as_complex view_as_complex_copy")(lambda call: Pair(*call["self"].unbind(-1)))
rule("view_as_real view_as_real_copy")(
    lambda call: torch.stack([call["self"].re, call["self"].im], -1)
)
rule("mul")(lambda call: call.pair("self") * call.pair("other"))
rule("div.Tensor div.Scalar")(lambda call: call.pair("self") / call.pair("other"))


def _times(z: Pair, factor: Any) -> Pair:
    return z if isinstance(factor, int | float) and factor == 1 else z * factor


rule("add")(lambda call: call.pair("self") + _times(call.pair("other"), call["alpha"]))
rule("sub")(lambda call: call.pair("self") - _times(call.pair("other"), call["alpha"]))
rule("rsub")(lambda call: call.pair("other") - _times(call.pair("self"), call["alpha"]))


rule("ldexp")(lambda call: call.pair("self") * pairs.exp(call.pair("other") * math.log(2)))


@rule("pow")
def _power(call: Call) -> Pair:
    base, exponent = call.pair("self"), call["exponent"]
    if isinstance(exponent, int | float) and exponent in (-2, -1, 0, 1, 2, 3):
        one = Pair(torch.ones_like(base.re))
        whole = functools.reduce(Pair.__mul__, [base] * abs(int(exponent)), one)
        return pairs.reciprocal(whole) if exponent < 0 else whole
    return pairs.power(base, call.pair("exponent"))


@rule("eq ne")
def _comparison(call: Call) -> Tensor:
    def parts(x: Any) -> tuple[Any, Any]:
        if isinstance(x, Pair):
            return x.re, x.im
        return (x.real, x.imag) if isinstance(x, complex) else (x, 0)

    (a, b), (c, d) = parts(call["self"]), parts(call["other"])
    equal = (a == c) & (b == d)
    return equal if call.op.overloadpacket is aten.eq else ~equal


@rule("any all count_nonzero nonzero_static logical_not logical_and logical_or logical_xor")
def _on_truth(call: Call) -> Any:
    complexes = {name: x for name, x in call.arguments.items() if isinstance(x, Pair)}
    return call.again(**{name: x.is_nonzero() for name, x in complexes.items()})


@rule("mm bmm mv dot vdot addmm addmv baddbmm addbmm")
def _product(call: Call) -> Pair:
    *addend, a, b = (x for x in call.arguments.values() if isinstance(x, Pair))
    product = (a.conj() if call.op is aten.vdot.default else a).times(b, torch.matmul)
    if call.op is aten.addbmm.default:
        product = product.map(lambda part: part.sum(0))
    if not addend:
        return product
    product = _times(product, call["alpha"])
    return product if call["beta"] == 0 else product + _times(addend[0], call["beta"])


rule("linalg_vector_norm")(lambda call: call.again(self=call["self"].abs()))
rule("var.correction")(
    lambda call: call.again(self=call["self"].re) + call.again(self=call["self"].im)
)


@rule("var_mean.correction")
def _variance_and_mean(call: Call) -> tuple[Tensor, Pair]:
    re, im = call.again(self=call["self"].re), call.again(self=call["self"].im)
    return re[0] + im[0], Pair(re[1], im[1])


@rule("prod cumprod")
def _chain_of_factors(call: Call) -> Any:
    if not call.result.is_complex():
        return NotImplemented
    z = call.pair("self").map(Tensor.double)
    if call.op.overloadpacket is aten.cumprod:
        angle = z.angle().cumsum(call["dim"])
    else:
        angle = z.angle().sum(call["dim"], bool(call["keepdim"]))
    return pairs.polar(call.again(self=z.abs(), dtype=None), angle)


@rule("rand.default rand_like.default uniform randn.default randn_like.default")
def _random(call: Call) -> Any:
    """A complex normal number has variance 1 in all."""
    like = {"self": call["self"].re} if isinstance(call["self"], Pair) else {}
    if not call.result.is_complex():
        return call.again(**like)
    z = Pair(call.again(**like), call.again(**like))
    return z * math.sqrt(0.5) if "randn" in str(call.op) else z


@rule("normal_functional")
def _normal(call: Call) -> Pair:
    """Each part has the mean, and half the variance."""
    parts = (call.again(self=call["self"].re, std=call["std"] * math.sqrt(0.5)) for _ in range(2))
    return Pair(*parts)


def _along(z: Pair, axes: list[int], inverse: bool) -> Pair:
    for axis in reversed(axes):
        parts = torch.ops.ortbridge.fft(z.re.movedim(axis, -1), z.im.movedim(axis, -1), inverse)
        z = Pair(*(part.movedim(-1, axis) for part in parts))
    return z


def _normalized(call: Call, z: Pair, signal: Tensor) -> Pair:
    """`normalization` is 1 to divide by the root of the signal's size, and 2 by the size."""
    if not call["normalization"]:
        return z
    count = math.prod(signal.shape[axis] for axis in call["dim"])
    size = torch.scalar_tensor(count, dtype=torch.float64, device=signal.device)
    return z * (size.rsqrt() if call["normalization"] == 1 else size.reciprocal())


@rule("_fft_c2c")
def _complex_transform(call: Call) -> Pair:
    z = _along(call["self"], call["dim"], inverse=not call["forward"])
    return _normalized(call, z, z.re)


@rule("_fft_r2c")
def _from_real(call: Call) -> Pair:
    x, axes = call["self"], call["dim"]
    if not call["onesided"]:
        return _normalized(call, _along(Pair(x), axes, inverse=False), x)
    parts = torch.ops.ortbridge.rfft(x.movedim(axes[-1], -1))
    half = Pair(*(part.movedim(-1, axes[-1]) for part in parts))
    return _normalized(call, _along(half, axes[:-1], inverse=False), x)


@rule("_fft_c2r")
def _to_real(call: Call) -> Tensor:
    *others, last = call["dim"]
    z = _along(call["self"], others, inverse=True).map(lambda part: part.movedim(last, -1))
    x = torch.ops.ortbridge.irfft(z.re, z.im, call["last_dim_size"]).movedim(-1, last)
    return _normalized(call, Pair(x), x).re
