"""A file with its cache as inputs and outputs gives eager's tokens, from the prompt on."""

import numpy as np
import pytest
import torch
from exported import session_for
from language_models import build, prompt
from marks import slow

import ortbridge


def decode(session, given, start, count):
    """As a program would that knows only the names."""
    ports = {port.name: port for port in session.get_inputs()}
    batch = len(next(iter(given.values())))
    feeds = {name: x.numpy() for name, x in given.items()}
    for name, port in ports.items():
        if name.startswith("past_key_values."):
            feeds[name] = np.zeros((batch, port.shape[1], 0, port.shape[3]), np.float32)
    has_encoder = "decoder_input_ids" in ports
    tokens, logits = np.full((batch, 1), start) if has_encoder else feeds["input_ids"], []
    for _ in range(count):
        feeds["decoder_input_ids" if has_encoder else "input_ids"] = tokens
        if "position_ids" in ports:
            places = np.maximum(feeds["attention_mask"].cumsum(1) - 1, 0)
            feeds["position_ids"] = places[:, -tokens.shape[1] :]
        names = [port.name for port in session.get_outputs()]
        results = dict(zip(names, session.run(None, feeds), strict=True))
        logits.append(torch.tensor(results.pop("logits")[:, -1]))
        tokens = logits[-1].argmax(1, keepdim=True).numpy()
        feeds |= {name.replace("present", "past_key_values"): x for name, x in results.items()}
        if not has_encoder:
            feeds["attention_mask"] = np.pad(
                feeds["attention_mask"], ((0, 0), (0, 1)), constant_values=1
            )
    return logits


@pytest.mark.filterwarnings("error:ortbridge")
@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("gpt2", "standard"),
        *(slow(name, ops) for name in ("llama", "t5") for ops in ("standard", "contrib", "native")),
        slow("gemma3", "native"),
        slow("whisper", "standard"),
    ],
)
def test_one_file_serves_the_prompt_and_later_tokens(name, ops, tmp_path):
    model, path = build(name), tmp_path / "model.onnx"
    ortbridge.export(model, (next(iter(prompt(name, 1, 4).values())),), path, ops=ops)
    session = session_for(path, ops)
    part = ".encoder" if model.config.is_encoder_decoder else ""
    assert f"past_key_values.1{part}.value" in {port.name for port in session.get_inputs()}
    for batch, length in ((1, 1), (3, 7)):
        given = prompt(name, batch, length, padded=True)
        settings = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
        expected = model.generate(**given, **settings).logits
        actual = decode(session, given, model.generation_config.decoder_start_token_id, 4)
        torch.testing.assert_close(actual, list(expected), atol=1e-3, rtol=1e-3)
