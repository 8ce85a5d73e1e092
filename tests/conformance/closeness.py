"""When a result counts as eager's."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

# (relative, absolute), as in torch.testing.assert_close.
TOLERANCES = {
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1.3e-6, 1e-5),
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.complex128: (1e-7, 1e-7),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex32: (1e-3, 1e-5),
}

# How much larger than eager's our distance from the float64 result may be.
ERROR_RATIO = 4

NORMWISE_TOLERANCE = 1e-5


class Disagreement(AssertionError):
    pass


def widened(tree):
    """`tree` with float64 and complex128 in place of the narrower types."""

    def widen(x):
        if isinstance(x, torch.dtype) and (x.is_floating_point or x.is_complex):
            return torch.complex128 if x.is_complex else torch.float64
        if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()):
            return _wide(x.detach()).requires_grad_(x.requires_grad)
        return x

    return tree_map(widen, tree)


def require_agreement(actual, expected, referee=None, *, values=True, strides=True, normwise=False):
    """Raises Disagreement unless two trees of results have the same types, layouts and values.

    Values agree if they are within TOLERANCES. Failing that, `referee()` gives the same tree
    computed in float64, and ours must be about as near to it as eager's is. After many operators
    an element's error follows the size of its neighbours and not its own: `normwise` allows for
    that, and for float32 steps on the way to a float64 result.
    """
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    if len(actual) != len(expected):
        raise Disagreement(f"{len(actual)} results, not {len(expected)}")
    exact = None
    for i, (ours, eagers) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(eagers, torch.Tensor):
            if isinstance(ours, torch.Tensor) or (ours != eagers and eagers == eagers):
                raise Disagreement(f"result {i} is {ours!r}, not {eagers!r}")
            continue
        _require_same_form(i, ours, eagers, strides)
        if not values:
            continue
        ours, eagers = _plain(ours), _plain(eagers)
        apart = _apart(ours, eagers)
        if normwise and apart.any() and eagers.dtype in (torch.float32, torch.float64):
            scale = eagers.abs().nan_to_num(0, 0, 0).max()
            apart &= ~((ours - eagers).abs() <= NORMWISE_TOLERANCE * (1 + scale))
        if not apart.any():
            continue
        if referee is not None and eagers.dtype in TOLERANCES:
            exact = exact or tree_leaves(referee())
            if len(exact) == len(expected) and _as_accurate(ours, eagers, _plain(exact[i]), apart):
                continue
        at = tuple(apart.nonzero()[0].tolist())
        raise Disagreement(
            f"result {i} ({eagers.dtype}) differs in {int(apart.sum())} of {apart.numel()} places: "
            f"{ours[at].item()} at {list(at)}, not {eagers[at].item()}"
        )


def _require_same_form(i, ours, eagers, strides):
    if not isinstance(ours, torch.Tensor):
        raise Disagreement(f"result {i} is {ours!r}, not a tensor")
    for field in ("dtype", "shape", "layout", "device"):
        if getattr(ours, field) != getattr(eagers, field):
            raise Disagreement(
                f"result {i} has {field} {getattr(ours, field)}, not {getattr(eagers, field)}"
            )
    if strides and eagers.layout == torch.strided and eagers.numel() > 0:
        # The stride of an axis of one element has no effect.
        steps = zip(eagers.shape, ours.stride(), eagers.stride(), strict=True)
        if any(size > 1 and a != b for size, a, b in steps):
            raise Disagreement(f"result {i} has strides {ours.stride()}, not {eagers.stride()}")


def _plain(tensor):
    tensor = tensor.detach()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _apart(ours, eagers):
    if eagers.dtype not in TOLERANCES:
        return ours != eagers
    return ~torch.isclose(_wide(ours), _wide(eagers), *TOLERANCES[eagers.dtype], equal_nan=True)


def _as_accurate(ours, eagers, exact, apart):
    if exact.shape != eagers.shape:
        return False
    relative, absolute = TOLERANCES[eagers.dtype]
    # Where eager overflows on the way and we do not, the rounded exact value is right too.
    apart = apart & _apart(ours, exact.to(ours.dtype))
    ours, eagers, exact = _wide(ours), _wide(eagers), _wide(exact)
    eager_error = (eagers - exact).abs().nan_to_num(0, 0, 0).max()
    allowed = ERROR_RATIO * eager_error + absolute + relative * exact.abs().nan_to_num(0, 0, 0)
    return bool(((ours - exact).abs() <= allowed)[apart].all())
