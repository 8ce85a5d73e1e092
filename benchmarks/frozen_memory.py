"""The memory that graphs for further shapes add to a frozen model."""

import gc
import os

import no_cache  # noqa: F401
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import ortbridge


def resident_mb() -> float:
    gc.collect()
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@torch.no_grad()
def main() -> None:
    model = GPT2LMHeadModel(GPT2Config(n_layer=4, use_cache=False)).eval()
    wrapped = ortbridge.ORTModule(model, freeze=True, strict=True)
    wrapped(torch.zeros(1, 9, dtype=torch.long))
    before = resident_mb()
    for shape in (1, 23), (4, 12), (1, 1):
        wrapped(torch.zeros(shape, dtype=torch.long))
    weights = sum(p.nbytes for p in model.parameters()) / 1e6
    print(f"{weights:.0f} MB of weights; three more shapes add {resident_mb() - before:.0f} MB")


if __name__ == "__main__":
    main()
