"""Times sentence-transformers and a pipeline over a stream of texts of varied lengths.

The libraries' own ONNX and OpenVINO back ends need older releases of transformers. So a peer is the
same library with its model's `forward` replaced by a run of the exported file, as in those.
"""

import argparse
import copy
import functools
import logging
import random
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import contenders
import numpy as np
import openvino
import pretrained_models
import sentence_transformers
import torch
import transformers
from timing import take_turns

import ortbridge
from ortbridge.tools import machine

PEERS = ("eager", "onnxruntime", "openvino")


def texts(count: int) -> list[str]:
    """Most are short, and a few are long."""
    words, chance = pretrained_models.PROSE.split(), random.Random(0)
    lengths = [min(150, 2 + round(chance.lognormvariate(2.8, 0.8))) for _ in range(count)]
    starts = [chance.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[i : i + n]) for i, n in zip(starts, lengths, strict=True)]


def from_file(model: Any, engine: str, path: Path) -> Any:
    names = ["input_ids", "attention_mask"]
    names += ["token_type_ids"] if hasattr(model.config, "type_vocab_size") else []
    example = {name: torch.ones(2, 8, dtype=torch.int64) for name in names}
    answer = model(**example)
    if not path.exists():
        sizes = {name: {0: "batch", 1: "length"} for name in names}
        torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=sizes, verbose=False)
    run: Callable[..., Any]
    if engine == "onnxruntime":
        run = functools.partial(contenders.stock_session(str(path)).run, None)
    else:
        settings = {
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "INFERENCE_PRECISION_HINT": "f32",
        }
        run = openvino.Core().compile_model(path, "CPU", settings)

    def forward(**given: Any) -> Any:
        first = run({name: given[name].numpy() for name in names})[0]
        return type(answer)(**{next(iter(answer)): torch.from_numpy(first)})

    model = copy.deepcopy(model)
    model.forward = forward
    return model


def embed(library: Any, stream: list[str]) -> Any:
    return np.concatenate([library.encode(stream[i : i + 16]) for i in range(0, len(stream), 16)])


def rank(library: Any, stream: list[str]) -> Any:
    pairs = [("who pays for the sea wall", text) for text in stream]
    return np.concatenate([library.predict(pairs[i : i + 16]) for i in range(0, len(pairs), 16)])


def classify(library: Any, stream: list[str]) -> Any:
    return np.array([answer["score"] for answer in library(stream)])


CASES: dict[str, tuple[Callable[..., Any], str, Callable[..., Any]]] = {
    "encode": (
        sentence_transformers.SentenceTransformer,
        "sentence-transformers/all-MiniLM-L6-v2",
        embed,
    ),
    "predict": (sentence_transformers.CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2", rank),
    "pipeline": (
        functools.partial(transformers.pipeline, "text-classification"),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        classify,
    ),
}


def measure(case: str, rounds: int, folder: Path) -> list[float]:
    load, source, job = CASES[case]
    stream, calls = texts(48), {}
    for name in (*PEERS, "ortbridge"):
        library = load(source)
        holder = library if case == "pipeline" else library[0]
        if name == "ortbridge":
            holder.model = ortbridge.ORTModule(holder.model, freeze=True, dynamic=True, strict=True)
        elif name != "eager":
            holder.model = from_file(holder.model.eval(), name, folder / f"{case}.onnx")
        calls[name] = functools.partial(job, library, stream)
        np.testing.assert_allclose(calls[name](), calls["eager"](), rtol=1e-3, atol=1e-4)
    return [len(stream) / seconds for seconds in take_turns(calls, rounds).values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    print(f"{machine.processor()}, {torch.get_num_threads()} threads\n")
    print(f"| texts a second | {' | '.join(PEERS)} | ortbridge | over best peer |")
    print("|---" * (len(PEERS) + 3) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for case in given.cases:
            rates = measure(case, given.rounds, Path(folder))
            cells = " | ".join(f"{rate:.0f}" for rate in rates)
            print(f"| {case} | {cells} | {rates[-1] / max(rates[:-1]):.2f}x |", flush=True)


if __name__ == "__main__":
    main()
