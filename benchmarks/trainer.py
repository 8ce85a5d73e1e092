"""Times Hugging Face's `Trainer` on distilbert by the wall clock, compilation included."""

import argparse
import random
import tempfile
import time
from typing import Any

import no_cache  # noqa: F401
import pretrained_models
import torch
import transformers

import ortbridge
from ortbridge.tools import machine

SOURCE = "distilbert/distilbert-base-uncased"
BATCH = 8


def train(ours: bool, steps: int) -> tuple[float, float]:
    """The seconds and the mean loss. Each batch is padded to its own longest text."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCE)
    words, data = pretrained_models.PROSE.split(), []
    for _ in range(BATCH * steps):
        start = random.randrange(len(words) - 40)
        text = " ".join(words[start : start + random.randint(4, 40)])
        data.append({**tokenizer(text), "label": int(start > len(words) / 2)})
    model: Any = transformers.AutoModelForSequenceClassification.from_pretrained(SOURCE)
    begin, optimizer = time.perf_counter(), None
    if ours:
        model = ortbridge.ORTModule(model, dynamic=True)
        optimizer = ortbridge.optim.AdamW(model.parameters(), 5e-5, weight_decay=0, max_grad_norm=1)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            max_steps=steps,
            max_grad_norm=0 if ours else 1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = transformers.Trainer(
            model,
            settings,
            train_dataset=data,
            processing_class=tokenizer,
            optimizers=(optimizer, None),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
    return time.perf_counter() - begin, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(f"{machine.processor()}, {torch.get_num_threads()} threads, {given.steps} steps\n")
    print("| contender | seconds | mean loss |\n|---|--:|--:|")
    for name in ("eager", "ortbridge"):
        seconds, loss = train(name == "ortbridge", given.steps)
        print(f"| {name} | {seconds:.1f} | {loss:.3f} |", flush=True)


if __name__ == "__main__":
    main()
