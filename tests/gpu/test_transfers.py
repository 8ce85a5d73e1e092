"""Host tensors in a graph for a device. Fake tensors need no GPU; test_gpu.py runs such graphs."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from ortbridge import _core
from ortbridge.capture import transfers
from ortbridge.capture.fx_import import FxImport, has_lowering, name_of

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten


def left_to_pytorch(function, *host_tensors):
    """The operators outside every partition, and those of them that count as a fallback."""
    with FakeTensorMode() as mode:
        arguments = [torch.empty(4, 3, device=CUDA), *map(mode.from_tensor, host_tensors)]
        module = make_fx(lambda *given: [function(*given)], tracing_mode="fake")(*arguments)
    imported = FxImport(transfers.with_operands_sent(module, CUDA, has_lowering), device=CUDA)
    plan = _core.partition(
        imported.graph, _core.Target(_core.Device.cpu, _core.OperatorSet.contrib)
    )
    steps = [name_of(imported.nodes[step]) for step in plan.steps if isinstance(step, int)]
    return steps, [name_of(imported.nodes[refusal.node]) for refusal in plan.refusals]


def test_a_number_is_worked_out_on_the_host_and_sent_once():
    def function(x, step):
        rate = step.exp()
        return x * rate + rate

    assert left_to_pytorch(function, torch.tensor(2.0)) == (["aten.exp", "aten._to_copy"], [])


def test_indices_are_sent():
    steps = left_to_pytorch(lambda x, i: aten.index(x, [i]).sin(), torch.tensor([1, 0]))
    assert steps == (["aten._to_copy"], [])


@pytest.mark.parametrize(("name", "refused"), [("clone", ["aten.clone"]), (None, [])])
def test_only_work_on_a_whole_host_tensor_is_a_fallback(name, refused):
    def function(x, y):
        return x + aten._to_copy(getattr(y, name)() if name else y, device=CUDA)

    assert left_to_pytorch(function, torch.ones(3))[1] == refused
