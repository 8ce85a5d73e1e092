"""Times transformers' `generate`, beside llama.cpp, eager and an exported file."""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import contenders
import llama_cpp
import no_cache  # noqa: F401
import numpy as np
import pretrained_models
import torch
import transformers
from timing import take_turns

import ortbridge
from ortbridge.tools import machine

# Each with its batch, the tokens of its prompt, and its new tokens.
CASES = {
    "decoding": (1, 2, 64),
    "after 1,000 tokens": (1, 1000, 32),
    "a prompt of 256": (1, 256, 1),
    "a batch of 8": (8, 2, 32),
}
OTHERS = {
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM"),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
}
NEW_TOKENS = 32


class _Clock(list[float]):
    """A streamer that notes when the prompt and each token come."""

    def put(self, _: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def our_rate(model: Any, batch: int, length: int, new: int) -> float:
    clock, tokens = _Clock(), torch.randint(1000, (batch, length))
    settings = {"max_new_tokens": new, "do_sample": False, "eos_token_id": None, "streamer": clock}
    model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)
    if new == 1:
        return batch * length / (clock[1] - clock[0])
    return batch * (new - 1) / (clock[-1] - clock[1])


def peer_rate(program: Path, file: Path, length: int, new: int) -> float:
    sizes = (length, 0, 0) if new == 1 else (0, new, length)
    return llama_cpp.tokens_a_second(program, file, *sizes)


def beside_llama_cpp(program: Path | None, rounds: int, folder: Path) -> None:
    name = pretrained_models.LANGUAGE_MODEL
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    print(f"| tokens a second | {' | '.join(CASES)} |\n{'|---' * (len(CASES) + 1)}|")
    for quantize, (peer, _) in llama_cpp.FORMATS.items():
        model = ortbridge.ORTModule(plain, freeze=True, strict=True, quantize=quantize)
        our_rate(model, 1, 2, 8)
        if program:
            llama_cpp.write(plain.config, quantize, folder / "model.gguf")
        rates: dict[str, dict[str, list[float]]] = {}
        for _, (case, (batch, *sizes)) in itertools.product(range(rounds), CASES.items()):
            turns = {
                f"ortbridge {quantize or 'float32'}": functools.partial(our_rate, model, batch)
            }
            if program and batch == 1:
                turns[f"llama.cpp {peer}"] = functools.partial(
                    peer_rate, program, folder / "model.gguf"
                )
            for who, rate in turns.items():
                time.sleep(0.1)
                rates.setdefault(who, {}).setdefault(case, []).append(rate(*sizes))
        for who, found in rates.items():
            cells = (f"{statistics.median(found[c]):,.0f}" if c in found else "" for c in CASES)
            print(f"| {who} | {' | '.join(cells)} |", flush=True)


def from_file(session: Any, given: dict[str, Any], start: int | None, beams: int) -> None:
    """A search's work, in a bare loop: each beam takes its best token, and they change places."""
    feeds = {name: x.numpy().repeat(beams, 0) for name, x in given.items()}
    ports = {port.name: port.shape for port in session.get_inputs()}
    names = [port.name.replace("present", "past_key_values") for port in session.get_outputs()]
    feeds |= {n: np.zeros((beams, ports[n][1], 0, ports[n][3]), np.float32) for n in names[1:]}
    tokens = feeds["input_ids"] if start is None else np.full((beams, 1), start)
    for _ in range(NEW_TOKENS):
        feeds["input_ids" if start is None else "decoder_input_ids"] = tokens
        if start is None:
            length = feeds[names[1]].shape[2] + tokens.shape[1]
            feeds["attention_mask"] = np.ones((beams, length), np.int64)
            feeds["position_ids"] = feeds["attention_mask"].cumsum(1)[:, -tokens.shape[1] :] - 1
        logits, *cache = session.run(None, feeds)
        tokens = logits[:, -1].argmax(1)[:, None]
        for name, held in zip(names[1:], cache, strict=True):
            feeds[name] = held if beams == 1 or ".encoder." in name else np.roll(held, 1, 0)


def other_model(name: str, rounds: int, folder: Path) -> None:
    source, kind = OTHERS[name]
    plain = getattr(transformers, kind).from_pretrained(source, dtype=torch.float32)
    tokens = torch.randint(1000, (1, 32))
    given = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    settings: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    if name == "whisper":
        given, settings["language"] = {"input_features": torch.randn(1, 80, 3000)}, "en"
    ortbridge.export(plain, (), folder / "model.onnx", kwargs=given, ops="contrib")
    session = contenders.stock_session(str(folder / "model.onnx"))
    start = plain.config.decoder_start_token_id if plain.config.is_encoder_decoder else None
    ours: Any = ortbridge.ORTModule(plain, freeze=True, strict=True)
    for beams in (1, 4):
        calls: dict[str, Callable[[], Any]] = {
            who: functools.partial(model.generate, **given, **settings, num_beams=beams)
            for who, model in (("ours", ours), ("eager", plain))
        }
        torch.testing.assert_close(calls["ours"](), calls["eager"]())
        calls["file"] = functools.partial(from_file, session, given, start, beams)
        times = take_turns(calls, rounds, 0.01)
        cells = [f"{1e3 * times[who]:.0f}" for who in calls]
        cells += [f"{times[who] / times['ours']:.2f}x" for who in ("eager", "file")]
        print(f"| {name} | {beams} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama-bench", type=Path, help="built for this processor; needs `gguf` too"
    )
    parser.add_argument(
        "--models", nargs="+", choices=["smollm", *OTHERS], default=["smollm", *OTHERS]
    )
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(f"{machine.processor()}, {torch.get_num_threads()} threads\n")
    with tempfile.TemporaryDirectory() as folder:
        if "smollm" in given.models:
            beside_llama_cpp(given.llama_bench, given.rounds, Path(folder))
        print(f"\n| {NEW_TOKENS} tokens | beams | ms | eager | file | over eager | over the file |")
        print("|---" * 7 + "|")
        for name in filter(OTHERS.__contains__, given.models):
            other_model(name, given.rounds, Path(folder))


if __name__ == "__main__":
    main()
