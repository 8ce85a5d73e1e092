"""PyTorch's attention for CUDA, by its real schemas, with kernels for the CPU in their place."""

import ctypes

import pytest
import torch
from agreement import check

from gpu import stand_in

aten, aoti = torch.ops.aten, torch._C._aoti
# Nothing like what tracing foresees, as with the real kernels.
STATE = torch.tensor([7, 8, 9], dtype=torch.uint64)
DROPOUT, SCALE = 0.25, 0.5


def weights_of(q, k, mask):
    return (q @ k.mT * SCALE + (0 if mask is None else mask)).softmax(-1)


def forward(q, k, v, mask, dropout, causal, scale):
    assert (dropout, causal, scale) == (DROPOUT, True, SCALE)
    return weights_of(q, k, mask) @ v, STATE, None, None, q.shape[2], k.shape[2], STATE, STATE, None


def backward(incoming, q, k, v, mask, *states):
    assert all(torch.equal(state, STATE) for state in states)
    weights, slopes = weights_of(q, k, mask), incoming @ v.mT
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdim=True)) * SCALE
    return slopes @ k, slopes.mT @ q, weights.mT @ incoming


# Each has a call, and the forward and the backward kernel.
KERNELS = {
    "flash": (
        lambda op, q, k, v, mask: op(q, k, v, DROPOUT, True, scale=SCALE),
        lambda q, k, v, *settings, scale: forward(q, k, v, None, *settings, scale),
        lambda *x, scale: backward(*x[:4], None, x[5], x[12], x[13]),
    ),
    "cudnn": (
        lambda op, *x: op(*x, True, DROPOUT, True, scale=SCALE),
        lambda *x, scale: forward(*x[:4], *x[5:7], scale),
        lambda *x, scale: backward(*x[:4], x[8], *x[5:8]),
    ),
    "efficient": (
        lambda op, *x: op(*x, True, DROPOUT, True, scale=SCALE),
        lambda *x, scale: (forward(*x[:4], *x[5:7], scale)[0], STATE, STATE, STATE),
        lambda *x, scale: (*backward(*x[:5], *x[6:9]), None),
    ),
}


def python_function(name, result, *parameters):
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


ADDRESS, ADDRESSES = ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
as_capsule = python_function("PyCapsule_New", ctypes.py_object, ADDRESS, ADDRESS, ADDRESS)
in_capsule = python_function("PyCapsule_GetPointer", ADDRESS, ctypes.py_object, ADDRESS)


def borrowed(handle):
    own = ADDRESS()
    stand_in.driver().aoti_torch_new_tensor_handle(ADDRESS(handle), ctypes.byref(own))
    return aoti.alloc_tensors_by_stealing_from_void_ptrs([as_capsule(own, None, None)])[0]


@ctypes.CFUNCTYPE(ctypes.c_int, ADDRESSES, ctypes.POINTER(ctypes.c_double), ADDRESSES)
def attention_in_c(tensors, settings, results):
    operands = [handle and borrowed(handle) for handle in tensors[:4]]
    made = forward(*operands, settings[0], bool(settings[1]), settings[3])
    for place, value in zip(results[:9], made, strict=True):
        if value is None:
            stand_in.driver().aoti_torch_new_uninitialized_tensor(ADDRESS(place))
        elif isinstance(value, int):
            ctypes.c_int64.from_address(place).value = value
        else:
            handle = aoti.unsafe_alloc_void_ptr_from_tensor(value)
            ADDRESS.from_address(place).value = in_capsule(handle, None)
    return 0


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kernel", KERNELS)
def test_what_attention_saves_reaches_its_gradient_unread(kernel, dynamic, monkeypatch):
    stand_in.install(monkeypatch.setattr)
    ADDRESS.in_dll(stand_in.driver(), "attention").value = ctypes.cast(
        attention_in_c, ADDRESS
    ).value
    call, *kernels = KERNELS[kernel]
    name = f"_scaled_dot_product_{kernel}_attention"
    op = getattr(aten, name).default

    def function(x):
        q, k, v = x.unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mask = x[:, None, None, :, 0].detach().sin().expand(-1, 2, x.shape[1], -1)
        return call(op, q * 2, k, v, mask)[0].transpose(1, 2).flatten(2).sin()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernels[0], "CPU")
        library.impl(f"{name}_backward", kernels[1], "CPU")
        x, then = torch.randn(2, 5, 48), [(torch.randn(3, 7, 48),)] if dynamic else []
        record = check(function, x, grad=True, dynamic=dynamic, then=then, atol=1e-4)
    assert record.nodes[f"aten::{name}"] == record.backward_nodes[f"aten::{name}_backward"] == 1
