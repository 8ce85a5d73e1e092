"""Sentence embeddings from several worker processes, which share one cache of compiled graphs.

    python examples/serve.py --warm-up     # once, as when an image is built
    python examples/serve.py --workers 2

The pool stands for a web server's workers, each of which would call `start` and then `embed`.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

import ortbridge

REQUESTS = [
    ["The ferry leaves at noon."],
    ["Bread needs time.", "Nobody knew why the last train to the coast had been cancelled."],
    ["A map is not the country.", "It rained.", "The keeper wrote down the wind every hour."],
]

_loaded: dict[str, Any] = {}


def start(name: str, threads: int) -> None:
    torch.set_num_threads(threads)
    model = transformers.AutoModel.from_pretrained(name).eval()
    _loaded["model"] = ortbridge.ORTModule(model, freeze=True, dynamic=True, strict=True)
    _loaded["tokenizer"] = transformers.AutoTokenizer.from_pretrained(name)
    embed(["A first call compiles the graph, or loads it."])


@torch.inference_mode()
def embed(texts: list[str]) -> list[list[float]]:
    tokens = _loaded["tokenizer"](texts, padding=True, truncation=True, return_tensors="pt")
    states, mask = _loaded["model"](**tokens).last_hidden_state, tokens["attention_mask"][..., None]
    return torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--warm-up", action="store_true", help="fill the cache, and stop")
    arguments = parser.parse_args()
    threads = max(1, len(os.sched_getaffinity(0)) // arguments.workers)
    if arguments.warm_up:
        start(arguments.model, threads)
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.workers, context, start, (arguments.model, threads)) as pool:
        for vectors in pool.map(embed, REQUESTS):
            print(f"{len(vectors)} vectors of {len(vectors[0])}")


if __name__ == "__main__":
    main()
