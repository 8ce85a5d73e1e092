"""`generate` through ORTModule gives eager's tokens, with its cache written in place."""

import copy
import logging

import pytest
import torch
import transformers
from language_models import NAMES, build, prompt
from marks import slow
from process_memory import resident_bytes
from torch.testing import assert_close

from ortbridge import ORTModule, observers
from ortbridge.generation.store import Shape, Store
from ortbridge.torch_internals import compiled_graph_count, tracing_state

pytestmark = pytest.mark.skipif(not tracing_state.is_checked_release(), reason="needs torch 2.13")
WHOLE = {"return_dict_in_generate": True, "output_logits": True}


def pair(model, **options):
    return ORTModule(copy.deepcopy(model), strict=True, freeze=True, **options), model


def contents(cache):
    parts = [getattr(cache, f"{side}_attention_cache", cache) for side in ("self", "cross")]
    return [(type(x).__name__ == "DynamicLayer", x.keys, x.values) for p in parts for x in p.layers]


def agree(models, tolerance=2e-4, **request):
    results = []
    for model in models:
        torch.manual_seed(1)
        results.append(model.generate(**{"max_new_tokens": 6, **WHOLE, **request}))
    ours, theirs = results
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert_close(ours.logits, theirs.logits, atol=tolerance, rtol=tolerance)
    return results


class Streamer(list):
    put = list.append

    def end(self):
        pass


def test_two_graphs_serve_every_way_to_generate():
    models, before = pair(build("llama")), compiled_graph_count()
    ours, plain = models
    with observers.observe() as seen:
        results = agree(models, **prompt("llama", 1, 5))
    for graph in seen.graphs:
        counts = graph.partitions[0].node_counts
        assert (counts["ortbridge.CachedAttention"], counts["ortbridge.Append"]) == (3, 0)
    assert type(results[0].cache) is transformers.DynamicCache
    assert_close(*(contents(result.cache) for result in results), atol=1e-4, rtol=1e-4)

    agree(models, input_ids=torch.tensor([[3]]))
    agree(models, **prompt("llama", 3, 8, padded=True), do_sample=True, top_k=5)
    agree(models, **prompt("llama", 2, 2), num_beams=3, repetition_penalty=1.3, max_new_tokens=12)
    # Past the room that a store starts with, and with enough keys for the threads to share them.
    agree(models, **prompt("llama", 1, 9), max_new_tokens=530, tolerance=2e-3)

    turn = torch.cat([results[0].sequences, prompt("llama", 1, 3)["input_ids"]], 1)
    streams = Streamer(), Streamer()
    for model, result, streamer in zip(models, results, streams, strict=True):
        model.generate(turn, cache=result.cache, max_new_tokens=3, streamer=streamer)
    assert_close(*streams)
    assert_close(*(contents(result.cache) for result in results), atol=1e-4, rtol=1e-4)

    def interrupt(tokens, scores):
        if tokens.shape[1] == 7:
            raise KeyboardInterrupt
        return scores

    caches = [transformers.DynamicCache(config=plain.config) for _ in models]
    for model, cache in zip(models, caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            model.generate(**prompt("llama", 1, 5), cache=cache, logits_processor=[interrupt])
    assert_close(*map(contents, caches), atol=1e-4, rtol=1e-4)

    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        ours.generate(torch.tensor([[3, 4000]]))
    agree(models, **prompt("llama", 1, 4))
    assert compiled_graph_count() - before == 2


@pytest.mark.parametrize("name", [slow(name) for name in NAMES[1:]])
def test_other_architectures_write_their_cache_in_place(name, caplog):
    models = pair(build(name))
    with caplog.at_level(logging.INFO, "ortbridge"):
        agree(models, **prompt(name, 2, 7, padded=True), max_new_tokens=8)
        agree(models, **prompt(name, 1, 5, padded=True), num_beams=4)
    assert "Compiling" in caplog.text
    assert "copied at each token" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "t5"])
def test_the_cache_is_left_as_eager_leaves_it(name):
    models = pair(build(name))
    results = agree(models, **prompt(name, 1, 7))
    assert_close(*(contents(result.cache) for result in results), atol=1e-3, rtol=1e-3)
    if name == "gemma3":
        turn = torch.cat([results[0].sequences, prompt(name, 1, 3)["input_ids"]], 1)
        later = [
            m.generate(turn, cache=r.cache, max_new_tokens=5)
            for m, r in zip(models, results, strict=True)
        ]
        assert_close(*later)


@pytest.mark.slow
@pytest.mark.parametrize(
    "request_",
    [{"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}, {"use_cache": False}],
    ids=str,
)
def test_other_uses_of_the_cache(request_):
    agree(pair(build("llama")), input_ids=torch.tensor([[3, 4, 5, 3, 4, 5, 3]]), **request_)


@pytest.mark.slow
def test_a_16_bit_model_attends_in_its_cache():
    ours, plain = pair(build("llama").bfloat16())
    request = prompt("llama", 1, 5) | WHOLE | {"max_new_tokens": 2}
    with observers.observe() as seen:
        result = ours.generate(**request)
    assert not any(graph.partitions[0].node_counts["ortbridge.Append"] for graph in seen.graphs)
    expected = plain.generate(**request)
    assert_close(contents(result.cache)[0], contents(expected.cache)[0], atol=0.1, rtol=0.03)


@pytest.mark.slow
def test_a_prompt_past_the_limit_raises_and_the_model_goes_on():
    models = pair(build("gpt2"))
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        models[0].generate(**prompt("gpt2", 1, 70), max_new_tokens=2)
    agree(models, **prompt("gpt2", 1, 5))


@pytest.mark.slow
def test_memory_is_flat_over_many_calls():
    ours, _ = pair(build("llama"))
    levels = []
    for call in range(60):
        ours.generate(**prompt("llama", 1, 2 + call), max_new_tokens=200)
        levels.append(resident_bytes())
    assert levels[-1] - levels[9] < 4 << 20


class Counting(transformers.GPT2LMHeadModel):
    def factor(self, cache):
        return cache.get_seq_length()

    def forward(self, input_ids, attention_mask=None, cache=None, **more):
        result = super().forward(input_ids, attention_mask=attention_mask, cache=cache, **more)
        return type(result)(logits=result.logits * self.factor(cache), cache=cache)


class Peeking(Counting):
    def factor(self, cache):
        return cache.layers[0].keys.mean()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Counting, Peeking])
def test_a_model_may_read_its_cache_afterwards(kind, caplog):
    with caplog.at_level(logging.INFO, "ortbridge"):
        agree(pair(kind(build("gpt2").config).eval()), **prompt("gpt2", 1, 3), tolerance=2e-3)
    assert ("uses a layer's cache again" in caplog.text) == (kind is Peeking)


@pytest.mark.parametrize("seed", range(5))
def test_reordering_in_place_equals_index_select(seed):
    torch.manual_seed(seed)
    store, length = Store(Shape(2, 3, 3, torch.float32), 4, 2, 0), 0
    expected = torch.empty(4, 2, 2, 0, 3)
    for _ in range(20):
        new = torch.randn(4, 2, 2, int(torch.randint(3, ())), 3)
        store.keys[:, :, :, length : length + new.shape[3]] = new
        sources = torch.randint(4, (4,))
        expected = torch.cat([expected, new], 3)[sources]
        store.reorder(sources, expected.shape[3])
        length = max(expected.shape[3] - int(torch.randint(2, ())), 0)
        expected = expected[:, :, :, :length]
        store.cut(length)
        assert torch.equal(store.keys[:, :, :, :length], expected)
