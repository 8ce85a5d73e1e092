"""Runs a small pretrained model with and without ortbridge, and in int8, then fine-tunes it."""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from ortbridge.tools import machine

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LENGTH = 64
STEPS = 10
# Each sentence means the same as its neighbour.
SENTENCES = [
    "The ferry leaves at dawn, if the fog has lifted by then.",
    "Weather permitting, the boat departs early in the morning.",
    "She tuned the piano before the guests arrived.",
    "The instrument was made ready ahead of the party.",
    "Interest rates rose for the third time this year.",
    "Borrowing has become dearer once again.",
    "Add the salt only after the water boils.",
    "Wait for the pot to bubble, then season it.",
]

Batch = dict[str, torch.Tensor]


def load() -> tuple[torch.nn.Module, Batch]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModel.from_pretrained(MODEL)
    except Exception as error:  # The hub's client raises many kinds when it is offline.
        print(f"Could not fetch {MODEL} ({type(error).__name__}).")
        print("Using a built-in model of the same shape, with random weights.")
        return built_in()
    print(f"Model: {MODEL}")
    batch = tokenizer(SENTENCES, padding="max_length", max_length=LENGTH, return_tensors="pt")
    return model, dict(batch)


def built_in() -> tuple[torch.nn.Module, Batch]:
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    ids = torch.tensor([list(text.encode().ljust(LENGTH, b"\0")) for text in SENTENCES])
    return transformers.BertModel(config), {"input_ids": ids, "attention_mask": (ids > 0).long()}


def embed(model: Any, batch: Batch) -> torch.Tensor:
    mask = batch["attention_mask"].unsqueeze(-1)
    return F.normalize((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))


def repeat(call: Callable[[], torch.Tensor], times: int) -> tuple[list[torch.Tensor], float]:
    """The results, and the median milliseconds of a call, leaving out the first, which compiles."""
    results, seconds = [], []
    for _ in range(times):
        start = time.perf_counter()
        results.append(call())
        seconds.append(time.perf_counter() - start)
    return results, 1e3 * statistics.median(seconds[1:])


def fine_tune(model: Any, batch: Batch) -> tuple[list[torch.Tensor], float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> torch.Tensor:
        vectors = embed(model, batch)
        loss = F.cross_entropy(5 * vectors[::2] @ vectors[1::2].T, torch.arange(len(vectors) // 2))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return repeat(step, STEPS)


def print_speed(eager_ms: float, our_ms: float) -> None:
    print(f"  eager {eager_ms:.1f} ms, ortbridge {our_ms:.1f} ms: {eager_ms / our_ms:.2f}x as fast")


def main() -> None:
    torch.manual_seed(0)
    model, batch = load()
    # Dropout stays off, so that the two runs can be compared number by number.
    model.eval()
    print(f"Processor: {machine.processor()}, {torch.get_num_threads()} threads")

    print(f"\nInference on {len(SENTENCES)} sentences, padded to {LENGTH} tokens", flush=True)
    fast = torch.compile(model, backend="ortbridge", options={"strict": True, "freeze": True})
    with torch.no_grad():
        expected, eager_ms = repeat(lambda: embed(model, batch), 20)
        actual, our_ms = repeat(lambda: embed(fast, batch), 20)
    print(f"  largest difference from eager: {(actual[0] - expected[0]).abs().max():.1e}")
    print_speed(eager_ms, our_ms)

    print('\nThe same with "quantize": "int8"', flush=True)
    options: Any = {"strict": True, "freeze": True, "quantize": "int8"}
    small = torch.compile(model, backend="ortbridge", options=options)
    with torch.no_grad():
        actual, our_ms = repeat(lambda: embed(small, batch), 20)
    print(f"  lowest cosine with eager's embedding: {(actual[0] * expected[0]).sum(1).min():.4f}")
    print_speed(eager_ms, our_ms)

    print(f"\nFine-tuning for {STEPS} steps with AdamW", flush=True)
    expected, eager_ms = fine_tune(copy.deepcopy(model), batch)
    trained = torch.compile(copy.deepcopy(model), backend="ortbridge", options={"strict": True})
    actual, our_ms = fine_tune(trained, batch)
    print("  step  eager's loss  ortbridge's")
    for step, (theirs, ours) in enumerate(zip(expected, actual, strict=True), 1):
        print(f"  {step:4}  {theirs:12.6f}  {ours:11.6f}")
    print_speed(eager_ms, our_ms)


if __name__ == "__main__":
    main()
