"""Pretrained models and real inputs for them."""

import pytest
import torch
import transformers

TEXTS = [
    "The lighthouse keeper wrote down the wind's direction every hour of the night.",
    "Bread needs time.",
    "Nobody on the platform knew why the last train to the coast had been cancelled.",
    "A map is not the country.",
]


def load(loader, name, **settings):
    """Skips the test if the model hub cannot be reached."""
    try:
        return loader.from_pretrained(name, **settings)
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error}")


def padded(name, texts, side="right"):
    tokenizer = load(transformers.AutoTokenizer, name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


def photographs(size=224):
    """A photograph that matplotlib ships, and its mirror image, scaled to [-1, 1]."""
    import matplotlib.cbook
    import matplotlib.image

    with matplotlib.cbook.get_sample_data("grace_hopper.jpg") as file:
        image = torch.tensor(matplotlib.image.imread(file)).permute(2, 0, 1)[None] / 127.5 - 1
    image = torch.nn.functional.interpolate(image, (size, size), mode="bilinear", antialias=True)
    return torch.cat([image, image.flip(3)]).contiguous()
