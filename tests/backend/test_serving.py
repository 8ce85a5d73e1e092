"""The lines and the example of docs/serving.md, on pretrained models."""

import re
import subprocess
import sys
from pathlib import Path

import pretrained
import pytest
import torch
import transformers
from torch.testing import assert_close

import ortbridge
from ortbridge.torch_internals import compiled_graph_count

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = pretrained.TEXTS


def check_line(library, names, answer, work):
    """Runs the line that the page's table gives for the library."""
    page = (ROOT / "docs" / "serving.md").read_text()
    (line,) = re.findall(rf"^\| `{library}.*?\| `(.*)` \|$", page, re.MULTILINE)
    expected = [answer(TEXTS), answer(TEXTS[:1])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORTBRIDGE_OPTIONS", '{"strict": true}')
        exec(line, {"ortbridge": ortbridge, **names})
        assert_close([answer(TEXTS), answer(TEXTS[:1])], expected, rtol=1e-4, atol=1e-4)
    assert work.since_last()[1] >= 1


@pytest.fixture
def small_encoder(tmp_path):
    """A folder with the real tokenizer, and one layer of random weights."""
    pretrained.load(transformers.AutoTokenizer, ENCODER).save_pretrained(tmp_path / "model")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, num_labels=1)
    config.initializer_range = 0.5
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def test_sentence_transformer(small_encoder, work):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(small_encoder)
    check_line("SentenceTransformer", {"model": model}, model.encode, work)


def test_cross_encoder(small_encoder, work):
    model = pytest.importorskip("sentence_transformers").CrossEncoder(small_encoder)

    def scores(texts):
        return model.predict([("What takes long?", text) for text in texts])

    check_line("CrossEncoder", {"model": model}, scores, work)


def test_pipeline(small_encoder, work):
    pipe = transformers.pipeline("text-classification", small_encoder)

    def scores(texts):
        return torch.tensor([each["score"] for each in pipe(texts)])

    check_line("transformers.pipeline", {"pipe": pipe}, scores, work)


def test_text_generation_pipeline():
    pipe = transformers.pipeline("text-generation", "distilbert/distilgpt2")
    settings = {"max_new_tokens": 8, "do_sample": False}
    expected, before = pipe(TEXTS[0], **settings), compiled_graph_count()
    pipe.model = ortbridge.ORTModule(pipe.model, freeze=True, strict=True)
    assert pipe(TEXTS[0], **settings) == expected
    assert compiled_graph_count() - before == 2


def test_the_chat_goes_on_from_its_cache():
    command = [sys.executable, ROOT / "examples" / "chat.py", "--max-new-tokens", "24"]
    questions = "What is the capital of France?\nAnd of Italy?\n"
    _, first, second, _ = subprocess.check_output(command, input=questions, text=True).split("> ")
    assert "Paris" in first
    assert "Rome" in second


def test_workers_share_what_the_warm_up_compiled(small_encoder, cache):
    command = [sys.executable, ROOT / "examples" / "serve.py", "--model", small_encoder]
    subprocess.check_call([*command, "--warm-up"])
    entries = {path.name: path.stat().st_ino for path in cache.iterdir()}
    output = subprocess.check_output(command, text=True)
    assert output.splitlines() == [f"{count} vectors of 32" for count in (1, 2, 3)]
    assert len(entries) == 2
    assert {path.name: path.stat().st_ino for path in cache.iterdir()} == entries
