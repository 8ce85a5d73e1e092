"""Pretrained models, with inputs of the kind that they were trained on."""

from collections.abc import Callable

import matplotlib.cbook
import matplotlib.image
import torch
import transformers
from models import FirstOutput

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
PROSE = (
    "The harbour town wakes slowly in winter. Fishermen mend their nets on the quay while the "
    "baker carries trays of bread across the square, and the first bus of the day waits with its "
    "engine running. Most of the young people have left for the city, where the work is steadier, "
    "but some return each summer to help in the hotels. The council has argued for years about "
    "whether to build a new sea wall. Engineers say that the old one will not survive another "
    "great storm, yet nobody can agree on who should pay for it. Meanwhile the school has shrunk "
    "to two classrooms, and the teacher, who came here for a single year and stayed for twenty, "
    "keeps a list of every child she has taught. In the evening the lights of the boats can be "
    "seen far out on the water. Scientists who study the coast have found that the fish are "
    "moving north as the sea warms, so the crews must travel further and burn more fuel than "
    "their fathers did. Still, few of them would choose another life. A library opened last "
    "spring in the building that once held the customs office. It has three thousand books, two "
    "computers and a stove, and on Thursdays a retired doctor comes to explain the letters that "
    "people receive from the hospital. When the price of oil rose, the island's only shop began "
    "to sell wood again, and the children learned to stack it. Historians believe that the first "
    "settlers arrived in the ninth century, although no written record survives from that time."
)

Case = tuple[torch.nn.Module, torch.Tensor]


def _encoder(name: str, **settings: object) -> torch.nn.Module:
    return FirstOutput(transformers.AutoModel.from_pretrained(name, **settings)).float().eval()


def _text(name: str, batch: int, length: int) -> Case:
    """Each row is a stretch of the prose, from another word on."""
    words = PROSE.split()
    texts = [" ".join(words[7 * row :]) for row in range(batch)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt")
    return _encoder(name, add_pooling_layer=False), tokens["input_ids"]


def _picture(name: str) -> Case:
    file = str(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    pixels = torch.tensor(matplotlib.image.imread(file)).permute(2, 0, 1)[None] / 255
    pixels = torch.nn.functional.interpolate(pixels, (224, 224), mode="bilinear", antialias=True)
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return _encoder(name), ((pixels - mean) / spread).contiguous()


_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CASES: dict[str, Callable[[], Case]] = {
    "minilm-1x14": lambda: _text(_MINILM, 1, 14),
    "minilm-16x96": lambda: _text(_MINILM, 16, 96),
    "bert-base": lambda: _text("google-bert/bert-base-uncased", 1, 128),
    "resnet-50": lambda: _picture("microsoft/resnet-50"),
    "dinov2-small": lambda: _picture("facebook/dinov2-small"),
}


def language_model() -> Case:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        LANGUAGE_MODEL, dtype=torch.float32, use_cache=False
    )
    tokens = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(PROSE, return_tensors="pt")
    return FirstOutput(model).eval(), tokens["input_ids"]
