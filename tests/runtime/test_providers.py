"""What can be shown of other providers with the CPU alone. The rest is in providers/."""

import pytest
import small_models
import torch
from agreement import check

from ortbridge import backend
from ortbridge.options import Options
from ortbridge.runtime import providers

without_cuda = pytest.mark.skipif(providers.CUDA in providers.available(), reason="CUDA is here")


@pytest.mark.parametrize(
    ("name", "operator_set"),
    [
        ("llama", "contrib"),
        *(
            pytest.param(name, operator_set, marks=pytest.mark.slow)
            for name in small_models.NAMES
            for operator_set in ("standard", "contrib")
            if (name, operator_set) != ("llama", "contrib")
        ),
    ],
)
def test_graphs_for_other_providers_are_right(name, operator_set, monkeypatch):
    monkeypatch.setattr(providers, "operator_set", lambda chosen: operator_set)
    record = check(*small_models.build(name), grad=True, rtol=1e-4, atol=1e-4)
    ops = {op for graph in record.graphs for part in graph.partitions for op in part.node_counts}
    assert not [op for op in ops if op.startswith("ortbridge.")]


@without_cuda
@pytest.mark.parametrize("entry", [providers.CUDA, (providers.CUDA, {"device_id": 0})])
def test_an_absent_provider_is_an_error_that_lists_those_present(entry):
    with pytest.raises(Exception, match=r"no CUDA.*It has .*CPUExecutionProvider.*onnxruntime-gpu"):
        check(torch.neg, torch.ones(2), providers=[entry, providers.CPU])


@pytest.mark.parametrize("wrong", [providers.CPU, [3], [(providers.CPU, "fast")]])
def test_a_provider_of_the_wrong_form(wrong):
    with pytest.raises(TypeError, match="provider"):
        providers.checked(Options.parse({"providers": wrong}).providers)


@without_cuda
def test_cuda_tensors_without_the_provider_stay_in_pytorch():
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(2, 3, device="cuda")
        graph = torch.fx.symbolic_trace(lambda x: (x.sin() + 1,))
        with pytest.warns(UserWarning, match="pip install onnxruntime-gpu"):
            run = backend.backend(graph, [x])
        assert run(x)[0].device == x.device
