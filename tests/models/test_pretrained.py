import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from conformance.compiling import compiled
from marks import slow
from pretrained import TEXTS, load, padded, photographs

from ortbridge import observers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
Text, Causal, Image = (
    transformers.AutoModel,
    transformers.AutoModelForCausalLM,
    transformers.AutoModelForImageClassification,
)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-5 * float(expected.abs().max()))


@pytest.mark.parametrize(
    ("loader", "name", "freeze"),
    [
        (Text, MINILM, True),
        slow(Causal, "distilbert/distilgpt2", False),
        slow(Text, MINILM, False),
        slow(Causal, "distilbert/distilgpt2", True),
        slow(Causal, "openai-community/gpt2", True),
        slow(Text, "sentence-transformers/all-mpnet-base-v2", True),
        slow(Text, "distilbert/distilbert-base-uncased", False),
        slow(Text, "FacebookAI/roberta-base", True),
    ],
)
@torch.no_grad()
def test_text_models_on_padded_batches(loader, name, freeze):
    model = load(loader, name).eval()
    run = compiled(model, freeze=freeze)
    side = "left" if loader is Causal else "right"
    with observers.observe() as observer:
        for texts in (TEXTS[:2], TEXTS[1:], TEXTS):
            batch = padded(name, texts, side)
            assert_near(run(**batch)[0], model(**batch)[0])
    assert len(observer.graphs) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "name", "freeze"),
    [
        (Image, "microsoft/resnet-50", True),
        slow(Image, "google/vit-base-patch16-224", False),
        slow(Image, "microsoft/resnet-50", False),
        slow(Image, "google/vit-base-patch16-224", True),
        slow(Text, "facebook/dinov2-small", True),
    ],
)
@torch.no_grad()
def test_image_models_on_a_photograph(loader, name, freeze):
    model, images = load(loader, name).eval(), photographs()
    assert_near(compiled(model, freeze=freeze)(images)[0], model(images)[0])


@pytest.mark.slow
def test_fine_tuning_follows_eagers_loss_curve():
    batch, labels = padded(MINILM, TEXTS), torch.tensor([0, 1, 1, 0])
    eager = load(transformers.AutoModelForSequenceClassification, MINILM).eval()

    def losses(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        for _ in range(15):
            loss = F.cross_entropy(model(**batch).logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    actual = list(losses(compiled(copy.deepcopy(eager))))
    assert actual == pytest.approx(list(losses(eager)), rel=0.01)
    assert actual[-1] < 0.8 * actual[0]
