"""Times small calls, where the cost of a call counts: a tiny network, and generating tokens."""

import copy
import functools

import contenders
import models
import torch
import transformers
from timing import take_turns


def tiny_network(dynamic: bool | None) -> None:
    """Unless `dynamic` has its default, None, Dynamo changes its settings around each call."""
    torch.compiler.reset()
    layers = [part for _ in range(4) for part in (torch.nn.Linear(48, 48), torch.nn.ReLU())]
    model, x = torch.nn.Sequential(*layers[:-1]).eval(), torch.randn(1, 48)
    calls = {}
    for name in ("eager", "inductor", "frozen", "live"):
        run = contenders.compiled(model, name, name != "live", dynamic)
        calls[name] = functools.partial(run, x)
        with torch._inductor.config.patch(freezing=name == "inductor"):
            torch.testing.assert_close(calls[name](), model(x))
    times = take_turns(calls, 21, 0.1)
    print(
        f"4 layers of width 48, one row, dynamic={dynamic}:",
        *(f"{name} {1e6 * seconds:.1f} us;" for name, seconds in times.items()),
    )


def generation(tokens: int = 64) -> None:
    torch.manual_seed(0)
    eager = transformers.LlamaForCausalLM(models.llama_config(use_cache=True)).eval()
    prompt = torch.randint(8192, (1, 16))
    for cache in ("dynamic", "static"):
        ours = copy.deepcopy(eager)
        ours.compile(backend="ortbridge", options={"strict": True, "freeze": True})
        settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
        calls = {
            name: functools.partial(
                model.generate, prompt, cache_implementation=cache, pad_token_id=0, **settings
            )
            for name, model in (("eager", eager), ("frozen", ours))
        }
        torch.testing.assert_close(calls["frozen"](), calls["eager"]())
        times = take_turns(calls, 5)
        print(
            f"generate(), {cache} cache:",
            *(f"{name} {tokens / seconds:.0f} tokens/s;" for name, seconds in times.items()),
            f"{times['eager'] / times['frozen']:.2f}x",
        )
        torch.compiler.reset()


if __name__ == "__main__":
    with torch.no_grad():
        tiny_network(dynamic=None)
        tiny_network(dynamic=False)
        generation()
