"""Fine-tunes a pretrained encoder twice, eagerly and through ORTModule, and times both.

python examples/fine_tune.py [--model NAME] [--steps N]
"""

import argparse
import copy
import itertools
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ortbridge

SUBJECTS = ["The film", "Her second novel", "Our dinner by the harbour", "This little hotel"]
VERDICTS = [
    ["was dull", "went on far too long", "is a waste of money", "left everybody cold"],
    ["was a delight", "is worth every penny", "kept us smiling for days", "could not be better"],
]


def reviews(tokenizer: Any, batch_size: int) -> Iterator[dict[str, torch.Tensor]]:
    """Made-up reviews of 2 to 8 sentences, so that the padded length varies."""
    draw = random.Random(0)
    while True:
        labels = [draw.randrange(2) for _ in range(batch_size)]
        texts = [
            " ".join(
                f"{draw.choice(SUBJECTS)} {draw.choice(VERDICTS[label])}."
                for _ in range(draw.randint(2, 8))
            )
            for label in labels
        ]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        yield {**batch, "labels": torch.tensor(labels)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=8)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    eager = AutoModelForSequenceClassification.from_pretrained(arguments.model).train()
    models = {"eager": eager, "ORTModule": ortbridge.ORTModule(copy.deepcopy(eager))}
    optimizers = {
        name: torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        for name, model in models.items()
    }
    seconds: dict[str, list[float]] = {name: [] for name in models}

    batches = reviews(AutoTokenizer.from_pretrained(arguments.model), arguments.batch_size)
    print("Dropout is on, and each model draws its own masks.")
    for step, batch in enumerate(itertools.islice(batches, arguments.steps)):
        line = f"step {step:3}"
        for name, model in models.items():
            time.sleep(0.05)  # The other model's threads may still be spinning.
            start = time.perf_counter()
            loss = model(**batch).loss
            loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            seconds[name].append(time.perf_counter() - start)
            line += f"   {name}: loss {loss.item():.3f} in {seconds[name][-1] * 1e3:5.0f} ms"
        print(line)

    # The first step compiles the model, and the next new length compiles it for all lengths.
    plain, ours = (statistics.median(times[2:] or times) * 1e3 for times in seconds.values())
    print(
        f"Median step after the first two, optimizer included: eager {plain:.0f} ms, "
        f"ORTModule {ours:.0f} ms ({plain / ours:.2f}x)."
    )


if __name__ == "__main__":
    main()
