"""A chat in the terminal. Each turn goes on from the cache that the last one left.

python examples/chat.py [--model NAME] [--quantize int4]
"""

import argparse
import contextlib
from typing import Any

import transformers

import ortbridge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["int8", "int4", "bfloat16"], default="int8")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    given = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype="float32")
    model = ortbridge.ORTModule(model, freeze=True, quantize=given.quantize)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

    messages: list[dict[str, str]] = []
    cache, cached = transformers.DynamicCache(config=model.config), list[int]()
    print("The first answer compiles the model. Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            messages.append({"role": "user", "content": input("> ")})
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
            # A template may write an earlier answer with other tokens than the model chose.
            if prompt["input_ids"][0, : len(cached)].tolist() != cached:
                cache = transformers.DynamicCache(config=model.config)
            (tokens,) = model.generate(
                **prompt,
                past_key_values=cache,
                streamer=streamer,
                max_new_tokens=given.max_new_tokens,
            )
            cached = tokens[: cache.get_seq_length()].tolist()
            answer = tokenizer.decode(
                tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True
            )
            messages.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    main()
