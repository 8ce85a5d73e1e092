"""Models that are neither transformers nor image classifiers, each with one batch of data."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import no_cache  # noqa: F401
import torch
import torch.nn.functional as F
import transformers as tf
from torch import Tensor, nn
from torch.nn.utils import rnn


def _cross_entropy(model: Callable[..., Tensor], *data: Tensor) -> Tensor:
    """The last of the data are the labels."""
    return F.cross_entropy(model(*data[:-1]).flatten(0, -2), data[-1].flatten())


def _own_loss(model: Callable[..., Tensor], *data: Tensor) -> Tensor:
    return model(*data)


@dataclasses.dataclass
class Job:
    model: nn.Module
    data: tuple[Tensor, ...]
    loss: Callable[..., Tensor] = _cross_entropy


class Tagger(nn.Module):
    def __init__(self, cell: type[nn.LSTM] | type[nn.GRU]) -> None:
        super().__init__()
        self.words = nn.Embedding(5000, 128)
        self.layers = cell(128, 256, 2, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(512, 17)

    def forward(self, words: Tensor, lengths: Tensor | None = None) -> Tensor:
        x = self.words(words)
        if lengths is None:
            return self.tags(self.layers(x)[0])
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        x, _ = rnn.pad_packed_sequence(self.layers(packed)[0], True, total_length=words.shape[1])
        return self.tags(x)


def tagger(cell: type[nn.LSTM] | type[nn.GRU], packed: bool) -> Job:
    lengths = [torch.randint(10, 49, (16,))] if packed else []
    return Job(Tagger(cell), (torch.randint(5000, (16, 48)), *lengths, torch.randint(17, (16, 48))))


class UNet(nn.Module):
    def __init__(self, axes: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        conv, up = (getattr(nn, f"{name}{axes}d") for name in ("Conv", "ConvTranspose"))

        def block(before: int, after: int) -> nn.Module:
            first = conv(before, after, 3, padding=1), nn.GroupNorm(4, after), nn.ReLU()
            second = conv(after, after, 3, padding=1), nn.GroupNorm(4, after), nn.ReLU()
            return nn.Sequential(*first, *second)

        rising = list(itertools.pairwise(widths[::-1]))
        self.down = nn.ModuleList(block(a, b) for a, b in itertools.pairwise((1, *widths)))
        self.up = nn.ModuleList(up(a, b, 2, 2) for a, b in rising)
        self.join = nn.ModuleList(block(2 * b, b) for _, b in rising)
        self.pool = getattr(nn, f"MaxPool{axes}d")(2)
        self.classes = conv(widths[0], 3, 1)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        skips = []
        for depth, block in enumerate(self.down):
            x = block(self.pool(x) if depth else x)
            skips.append(x)
        for up, join, skip in zip(self.up, self.join, skips[-2::-1], strict=True):
            x = join(torch.cat([up(x), skip], 1))
        return F.cross_entropy(self.classes(x), labels)


def unet(widths: tuple[int, ...], *sizes: int) -> Job:
    data = torch.randn(2, 1, *sizes), torch.randint(3, (2, *sizes))
    return Job(UNet(len(sizes), widths), data, _own_loss)


class GraphNet(nn.Module):
    def __init__(self, by_maximum: bool) -> None:
        super().__init__()
        self.by_maximum = by_maximum
        self.messages = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
        self.selves = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
        self.classes = nn.Linear(64, 7)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        for message, own in zip(self.messages, self.selves, strict=True):
            sent, zeros = message(x)[edges[0]], torch.zeros_like(x)
            if self.by_maximum:
                targets = edges[1].unsqueeze(1).expand_as(sent)
                got = zeros.scatter_reduce(0, targets, sent, "amax", include_self=False)
            else:
                got = zeros.index_add(0, edges[1], sent) / 8
            x = (own(x) + got).relu()
        return self.classes(x)


def graph_net(by_maximum: bool) -> Job:
    data = torch.randn(8000, 64), torch.randint(8000, (2, 64000)), torch.randint(7, (8000,))
    return Job(GraphNet(by_maximum), data)


def _mlp(*widths: int) -> nn.Module:
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


class Recommender(nn.Module):
    def __init__(self, sparse: bool) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(50_000, 32, mode="sum", sparse=sparse) for _ in range(6)
        )
        self.bottom, self.top = _mlp(13, 128, 32), _mlp(32 + 49, 256, 128, 2)

    def forward(self, numbers: Tensor, items: Tensor, offsets: Tensor) -> Tensor:
        x = self.bottom(numbers)
        parts = torch.stack([x, *(bag(items[i], offsets) for i, bag in enumerate(self.tables))], 1)
        return self.top(torch.cat([x, (parts @ parts.mT).flatten(1)], 1))


def recommender(sparse: bool) -> Job:
    items, offsets = torch.randint(50_000, (6, 5120)), torch.arange(0, 5120, 5)
    return Job(
        Recommender(sparse), (torch.randn(1024, 13), items, offsets, torch.randint(2, (1024,)))
    )


class LanguageModel(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.model = tf.AutoModelForCausalLM.from_config(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss


def experts() -> Job:
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = tf.MixtralConfig(vocab_size=4096, **sizes, **heads)
    return Job(LanguageModel(config), (torch.randint(4096, (4, 128)),), _own_loss)


def mamba() -> Job:
    config = tf.MambaConfig(vocab_size=4096, hidden_size=192, num_hidden_layers=2)
    return Job(LanguageModel(config), (torch.randint(4096, (4, 32)),), _own_loss)


class Recognizer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(400))
        self.bands = nn.Buffer(torch.rand(80, 201))
        self.front = nn.Sequential(
            nn.Conv1d(80, 192, 5, 2, 2), nn.GELU(), nn.Conv1d(192, 192, 5, 1, 2), nn.GELU()
        )
        self.layers = nn.GRU(192, 128, bidirectional=True)
        self.letters = nn.Linear(256, 32)

    def forward(self, sound: Tensor, text: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
        spectrum = torch.stft(sound, 400, 160, window=self.window, return_complex=True)
        x = self.front((self.bands @ spectrum.abs().square() + 1e-6).log()).permute(2, 0, 1)
        return F.ctc_loss(self.letters(self.layers(x)[0]).log_softmax(-1), text, frames, lengths)


def speech() -> Job:
    lengths = torch.randint(120, 151, (8,)), torch.randint(20, 41, (8,))
    data = torch.randn(8, 48000), torch.randint(1, 32, (8, 40)), *lengths
    return Job(Recognizer(), data, _own_loss)


def _critics_loss(critic: Callable[..., Tensor], real: Tensor, fake: Tensor) -> Tensor:
    between = ((real + fake) / 2).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
    return critic(fake).mean() - critic(real).mean() + 10 * penalty


def critic() -> Job:
    normed = nn.utils.parametrizations.spectral_norm
    widths = itertools.pairwise((3, 64, 128, 256))
    layers = [(normed(nn.Conv2d(a, b, 4, 2, 1)), nn.LeakyReLU(0.2)) for a, b in widths]
    model = nn.Sequential(*itertools.chain(*layers), nn.Flatten(), normed(nn.Linear(4096, 1)))
    return Job(model, tuple(torch.randn(2, 32, 3, 32, 32)), _critics_loss)


def tabular() -> Job:
    widths = itertools.pairwise((54, 256, 256, 128))
    layers = [(nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU()) for a, b in widths]
    model = nn.Sequential(*itertools.chain(*layers), nn.Linear(128, 7))
    return Job(model, (torch.randn(256, 54), torch.randint(7, (256,))))


JOBS: dict[str, Callable[[], Job]] = {
    "lstm": lambda: tagger(nn.LSTM, False),
    "lstm-packed": lambda: tagger(nn.LSTM, True),
    "gru": lambda: tagger(nn.GRU, False),
    "gru-packed": lambda: tagger(nn.GRU, True),
    "unet-2d": lambda: unet((16, 32, 64, 128), 96, 96),
    "unet-3d": lambda: unet((8, 16, 32), 24, 24, 24),
    "graph-sum": lambda: graph_net(False),
    "graph-max": lambda: graph_net(True),
    "recommender": lambda: recommender(False),
    "recommender-sparse": lambda: recommender(True),
    "experts": experts,
    "mamba": mamba,
    "speech": speech,
    "critic": critic,
    "tabular": tabular,
}
