import gc

import pytest
import torch
from agreement import check
from conformance.compiling import compiled
from torch.nn.utils import prune, vector_to_parameters

from ortbridge import _core, observers


def network(width=64):
    layers = [torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.Linear(width, 48)]
    return torch.nn.Sequential(*layers).eval()


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(5))
        self.register_buffer("total", torch.zeros(5))

    def forward(self, x):
        self.total += x
        return x * self.weight.exp() + self.total.sin(), self.weight.exp()


def test_work_on_weights_is_done_once_and_written_buffers_stay_live():
    record = check(Scaled(), torch.randn(5), then=[(torch.randn(5),)], freeze=True)
    assert record.prologue_nodes == {"Pointwise": 1}


@torch.no_grad()
def test_weights_are_live_by_default():
    model, x = network(), torch.randn(40, 64)
    run = compiled(model)
    run(x)
    model[0].weight.data.mul_(2)
    model[2].weight.data = torch.randn(48, 64)
    torch.testing.assert_close(run(x), model(x))


def swap_in_other_weights(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(network().state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


MOVES = {
    "data": lambda model: setattr(model[0].weight, "data", torch.randn(64, 64) / 8),
    "vector": lambda model: vector_to_parameters(torch.randn(65 * 112) / 8, model.parameters()),
    "prune": lambda model: prune.remove(prune.l1_unstructured(model[0], "weight", 0.5), "weight"),
    "swap": swap_in_other_weights,
    "round trip": lambda model: model.half().float(),
}


@torch.no_grad()
@pytest.mark.parametrize("keeps_the_old", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_frozen_weights_that_move_are_prepared_again(move, keeps_the_old):
    model, x, kept = network(), torch.randn(40, 64), []
    run = compiled(model, freeze=True)
    run(x)
    in_use = _core.arena_bytes_in_use()
    for _ in range(3):
        kept += [p.untyped_storage() for p in model.parameters() if keeps_the_old]
        MOVES[move](model)
        torch.testing.assert_close(run(x), model(x))
    assert _core.arena_bytes_in_use() < in_use + model[0].weight.nbytes


@torch.no_grad()
def test_instances_share_a_graph_but_not_weights():
    models, x = [network(), network()], torch.randn(40, 64)
    with observers.observe() as observer:
        for model in models * 2:
            torch.testing.assert_close(compiled(model, freeze=True)(x), model(x))
    assert len(observer.graphs) == 1
    assert observer.graphs[0].partitions[0].prologue_counts


@torch.no_grad()
def test_a_dropped_model_frees_its_prepared_weights():
    x = torch.randn(40, 512)
    kept = compiled(network(512), freeze=True)
    kept(x)
    gc.collect()
    before = _core.arena_bytes_in_use()
    dropped = compiled(network(512), freeze=True)
    dropped(x)
    assert _core.arena_bytes_in_use() >= before + 512 * 512 * 4
    del dropped
    gc.collect()
    assert _core.arena_bytes_in_use() == before


def test_freeze_with_gradients_warns_and_is_right():
    with pytest.warns(UserWarning, match=r"freeze=True is ignored.*no_grad"):
        check(network(), torch.randn(3, 64), grad=True, freeze=True)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(3))

    def forward(self, x, counts):
        if counts:
            self.count += 1
        return x + self.count * 2


def test_a_buffer_that_another_graph_writes_is_read_again():
    x = torch.randn(3)
    check(Counting(), x, False, then=[(x, True), (x, False)], freeze=True)


@torch.no_grad()
def test_weights_that_are_loaded_later_are_prepared_again():
    model, x = network(), torch.randn(2, 64)
    frozen = compiled(model, freeze=True)
    frozen(x)
    model.load_state_dict(network().state_dict())
    torch.testing.assert_close(frozen(x), model(x))
