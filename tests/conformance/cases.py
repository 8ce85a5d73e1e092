"""Calls of one operator, drawn from PyTorch's OpInfo database."""

import collections
import dataclasses
import itertools
import random
import zlib
from collections.abc import Callable

import numpy
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

OTHER_DTYPES = (
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)

ENTRIES = {entry.full_name: entry for entry in database.op_db}

# The database reseeds around each random operator, in a way that Dynamo cannot trace.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


@dataclasses.dataclass
class Case:
    args: tuple
    kwargs: dict
    # Picks the part of the result that has a well-defined gradient.
    differentiable: Callable = lambda result: result

    def copy(self):
        """The same call on new memory, laid out alike."""
        args, kwargs = tree_map_only(torch.Tensor, _copy, (self.args, self.kwargs))
        return Case(args, kwargs, self.differentiable)

    def tensors(self):
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, torch.Tensor)]

    def __str__(self):
        def brief(x):
            if not isinstance(x, torch.Tensor):
                return x
            strided = x.layout == torch.strided and not x.is_contiguous()
            return f"{x.dtype}{list(x.shape)}{x.stride() if strided else ''}"

        args, kwargs = tree_map(brief, (self.args, self.kwargs))
        parts = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
        return ", ".join(parts).replace("'", "").replace("torch.", "")


def _copy(tensor):
    plain = tensor.layout == torch.strided and not tensor.is_meta
    if not plain or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    storage = tensor.untyped_storage().clone()
    copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


def _seeded(entry, purpose, seed):
    number = zlib.crc32(f"{entry.full_name} {purpose} {seed}".encode())
    torch.default_generator.manual_seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(number)
    numpy.random.seed(number)
    random.seed(number)
    return random.Random(number)


def _case(sample):
    return Case((sample.input, *sample.args), dict(sample.kwargs), sample.output_process_fn_grad)


def _kind(sample):
    def kind(x):
        if isinstance(x, torch.Tensor):
            return min(x.numel(), 2), x.dim() == 0
        return x if isinstance(x, bool | str) else type(x)

    values = (sample.input, *sample.args, *sample.kwargs.values())
    return tuple(sample.kwargs), tuple(map(kind, values))


def _varied(samples, count, rng):
    """Up to `count` samples, of as many kinds as possible, led by one with something to compute."""
    rng.shuffle(samples)
    seen = collections.Counter()
    turns = []
    for sample in samples:
        turns.append(seen[kind := _kind(sample)])
        seen[kind] += 1
    ordered = [samples[i] for i in sorted(range(len(samples)), key=turns.__getitem__)]
    for i, sample in enumerate(ordered):
        if isinstance(sample.input, torch.Tensor) and sample.input.numel() > 1:
            ordered.insert(0, ordered.pop(i))
            break
    return ordered[:count]


def draw(entry, dtype, count, seed, device, requires_grad=False):
    """Up to `count` of the entry's samples. Every third has its tensors spread out in memory."""
    if dtype not in entry.supported_dtypes(device):
        return []
    rng = _seeded(entry, (dtype, requires_grad), seed)
    samples = entry.sample_inputs_func(entry, device, dtype, requires_grad)
    # Making thousands of samples to keep one would take most of a run's time.
    samples = list(itertools.islice(samples, None if dtype == torch.float32 else 24 * count))
    cases = []
    for i, sample in enumerate(_varied(samples, count, rng)):
        case = _case(sample)
        # What as_strided reads depends on the layout, by definition.
        movable = "as_strided" not in entry.name and all(
            x.layout == torch.strided for x in case.tensors()
        )
        cases.append(_case(sample.noncontiguous()) if i % 3 == 2 and movable else case)
    return cases


def draw_errors(entry, count, seed):
    """Up to `count` calls that eager refuses."""
    if entry.error_inputs_func is None:
        return []
    rng = _seeded(entry, "errors", seed)
    cases = [_case(error.sample_input) for error in entry.error_inputs_func(entry, "cpu")]
    return rng.sample(cases, min(count, len(cases)))


def with_extremes(entry, case, rng):
    """A copy of `case` with NaN, infinities and zeros, or the widest integers, among its data."""
    case = case.copy()
    elementwise = isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo)
    # Later arguments are often sizes, weights or positions, for which such values mean nothing.
    for tensor in case.tensors()[: None if elementwise else 1]:
        if tensor.layout != torch.strided or tensor.numel() == 0:
            continue
        if tensor.is_floating_point():
            extremes = [float("nan"), float("inf"), -float("inf"), 0.0]
            extremes += [-0.0, 1.0, -1.0, 30.0, -30.0] if elementwise else []
        elif elementwise and tensor.dtype in OTHER_DTYPES and tensor.dtype != torch.bool:
            extremes = [torch.iinfo(tensor.dtype).max, torch.iinfo(tensor.dtype).min + 1]
        else:
            continue
        for value in rng.sample(extremes, min(len(extremes), (tensor.numel() + 1) // 2)):
            tensor[tuple(rng.randrange(size) for size in tensor.shape)] = value
    return case
