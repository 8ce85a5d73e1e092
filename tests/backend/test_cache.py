"""What the cache serves, and all that must miss it."""

import copy
import os
import subprocess
import sys
import textwrap
import types
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import ortbridge
from ortbridge import observers
from ortbridge.backend.caching import keys
from ortbridge.compiler import FallbackWarning

pytestmark = pytest.mark.usefixtures("cache")

NOTHING = (0, 0)
SOURCE = """
import enum, sys, types, torch
__version__ = "1.0"
OFFSET = 1.0
TABLE = {}
THIS = sys.modules[__name__]

class Kind(enum.Enum):
    ONE = 3

def scaled(x, by=2.0):
    return x * by + OFFSET

def adding(amount):
    return lambda x: x + amount

class Base(torch.nn.Module):
    power = 2

    def finish(self, x):
        return x ** self.power

    @property
    def shift(self):
        return 5

class Net(Base):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.settings = types.SimpleNamespace()
        self.act, self.add, self.kind, self.steps = torch.relu, adding(1), Kind.ONE, [1, 2]

    def optional(self):
        try:
            found = TABLE["key"]
        except KeyError:
            found = 0
        try:
            found += self.settings.extra
        except AttributeError:
            pass
        return found + getattr(THIS, "EXTRA", 0) + max(1, 2)

    def forward(self, x):
        x = self.add(scaled(self.act(self.linear(x)))) + self.shift * self.kind.value
        x = x + sum(self.steps) + self.optional()
        return self.finish(-x if self.training else x / 7)
"""


@pytest.fixture
def build(monkeypatch):
    """Imports the source afresh, as another process would, and makes a model with new weights."""

    def made(source=SOURCE):
        module = types.ModuleType("cached_model")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        # Dynamo remembers modules by their names.
        torch._dynamo.symbolic_convert._import_module.cache_clear()
        exec(compile(source, "cached_model.py", "exec"), vars(module))
        return module.Net().eval()

    return made


def infer(model, *inputs, **options):
    with torch.no_grad():
        result = ortbridge.ORTModule(model, **{"strict": True} | options)(*inputs)
        assert_close(result, model(*inputs))
    return result


@pytest.mark.parametrize("options", [{}, {"freeze": True}])
def test_other_weights_hit_and_give_their_own_answers(build, work, options):
    x = torch.randn(3, 4)
    first = infer(build(), x, **options)
    assert work.since_last() == (1, 1)
    assert not torch.allclose(first, infer(build(), x, **options))
    assert work.since_last() == NOTHING


EDITS = {
    "forward": ("x / 7", "x / 8"),
    "called function": ("x * by + OFFSET", "x * by - OFFSET"),
    "default argument": ("by=2.0", "by=3.0"),
    "global": ("OFFSET = 1.0", "OFFSET = 2.0"),
    "closure's value": ("adding(1)", "adding(2)"),
    "closure's code": ("x + amount", "x - amount"),
    "inherited method": ("x ** self.power", "x * self.power"),
    "class attribute": ("power = 2", "power = 3"),
    "property": ("return 5", "return 6"),
    "enumeration": ("ONE = 3", "ONE = 4"),
    "function attribute": ("torch.relu", "torch.tanh"),
    "list attribute": ("[1, 2]", "[1, 2, 3]"),
    "layer": ("Linear(4, 4)", "Linear(4, 4, bias=False)"),
    "key that was missing": ("TABLE = {}", "TABLE = {'key': 1}"),
    "attribute that was missing": ("SimpleNamespace()", "SimpleNamespace(extra=1)"),
    "global that was missing": ("TABLE = {}", "TABLE = {}; EXTRA = 1"),
    "global that hides a builtin": ("TABLE = {}", "TABLE = {}; max = min"),
    "library version": ('"1.0"', '"1.1"'),
}


def test_each_edit_of_the_source_misses(build, work):
    x = torch.randn(3, 4)
    infer(build(), x)
    for name, edit in EDITS.items():
        work.since_last()
        infer(build(SOURCE.replace(*edit)), x)
        assert work.since_last()[0] == 1, name
    infer(build(), x)
    assert work.since_last() == NOTHING


def _negated(module, inputs, output):
    return -output


CHANGES = {
    "mode": lambda model, _: model.train(),
    "hook": lambda model, _: model.linear.register_forward_hook(_negated),
    "another hook": lambda model, _: model.linear.register_forward_hook(lambda m, i, y: y * 2),
    "method of an instance": lambda model, _: setattr(model, "finish", torch.sin),
    "method of a class": lambda model, p: p.setattr(type(model), "finish", lambda _, x: x + 1),
    "PyTorch's class": lambda _, p: p.setattr(nn.Linear, "forward", lambda _, x: x * 3),
    "PyTorch's function": lambda _, p: p.setattr(nn.functional, "linear", lambda x, w, b: x @ w),
    "processor": lambda _, p: p.setattr(keys, "_processor", lambda: ["another"]),
    "installation": lambda _, p: p.setattr(keys, "_installation", lambda: "another"),
    "PyTorch's version": lambda _, p: p.setattr(torch.version, "git_version", "another"),
}


def test_each_change_at_run_time_misses(build, work):
    x = torch.randn(3, 4)
    infer(build(), x)
    for name, change in CHANGES.items():
        work.since_last()
        model = build()
        with pytest.MonkeyPatch.context() as patch:
            change(model, patch)
            infer(model, x)
        assert work.since_last()[0] == 1, name


def test_other_inputs_options_and_modes_miss(work):
    model, x = nn.Linear(4, 4), torch.randn(4, 4)
    infer(model, x)
    work.since_last()
    for inputs in (x[:3], x.T):
        infer(model, inputs)
        assert work.since_last() == (1, 1)
    for options in ({"freeze": True}, {"strict": False}, {"dynamic": True}):
        infer(model, x, **options)
        assert work.since_last() == (1, 1)
    infer(copy.deepcopy(model).double(), x.double())
    assert work.since_last() == (1, 1)
    with torch.autocast("cpu"):
        assert infer(model, x).dtype == torch.bfloat16
    assert work.since_last() == (1, 1)
    assert ortbridge.ORTModule(model, strict=True)(x).requires_grad


def test_quantize_and_keep_precision_are_in_the_key(work):
    model, x = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)), torch.randn(2, 128)
    choices = [{"quantize": "int8"}, {"quantize": "int8", "keep_precision": ["1"]}]

    def answers():
        with torch.no_grad():
            return [ortbridge.ORTModule(model, strict=True, freeze=True, **c)(x) for c in choices]

    cold = answers()
    assert work.since_last() == (2, 2)
    assert not torch.equal(*cold)
    assert_close(answers(), cold, rtol=0, atol=0)
    assert work.since_last() == NOTHING


def test_a_loaded_frame_is_guarded_like_a_traced_one(build, work):
    x = torch.randn(3, 4)
    infer(build(), x)
    model = build()
    wrapped = ortbridge.ORTModule(model, strict=True)
    work.since_last()
    with torch.no_grad():
        wrapped(x)
        assert work.since_last() == NOTHING
        model.act = torch.tanh
        assert_close(wrapped(x), model(x))
        model.linear.register_forward_hook(_negated)
        assert_close(wrapped(x), model(x))


class _Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def test_sizes_that_tracing_fixed_or_bounded_miss(work):
    model = _Function(lambda x: x * 2 if x.shape[0] == 3 and x.shape[1] < 9 else x * 5)
    for shape, traces in ((3, 4), 1), ((3, 6), 0), ((5, 4), 1), ((3, 9), 1), ((7, 2), 0):
        infer(model, torch.randn(shape), dynamic=True)
        assert work.since_last()[0] == traces


@pytest.mark.parametrize(
    "read", [lambda x: x + int(os.getenv("BIAS", "0")), lambda x: x + ("BIAS" in os.environ)]
)
def test_a_variable_of_the_environment_misses(monkeypatch, read):
    monkeypatch.delenv("BIAS", raising=False)
    infer(_Function(read), torch.zeros(2))
    monkeypatch.setenv("BIAS", "1")
    assert infer(_Function(read), torch.zeros(2)).all()


def test_inputs_that_share_memory_miss():
    def function(a, b):
        a.add_(1)
        return a * b

    for second in (lambda a: torch.ones(4), lambda a: a, lambda a: a.view(4)):
        a, twin = torch.ones(4), torch.ones(4)
        result = ortbridge.ORTModule(_Function(function), strict=True)(a, second(a))
        assert_close((result, a), (function(twin, second(twin)), twin))


def test_a_result_taken_for_a_constant_is_not_stored(work):
    state = {"factor": 2}

    @torch.compiler.assume_constant_result
    def factor():
        return state["factor"]

    for state["factor"] in (2, 3):
        infer(_Function(lambda x: x * factor()), torch.ones(2))


def test_a_function_that_dynamo_does_not_look_into_is_not_stored(cache):
    state = {"factor": 2}
    scaled = torch.compiler.allow_in_graph(lambda x: x * state["factor"])
    for state["factor"] in (2, 3):
        infer(_Function(lambda x: scaled(x)), torch.ones(2))
    assert not cache.exists()


class _Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second = nn.BatchNorm1d(4), nn.Linear(4, 3), nn.Linear(4, 2)

    def forward(self, x):
        return self.first(self.norm(x)).relu(), self.second(x).tanh()


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_hits_and_compiles_the_backward_graphs_that_it_lacks(work, dynamic):
    def step(*calls):
        model, x = _Heads(), torch.randn(5, 4)
        twin = copy.deepcopy(model)
        for module in (ortbridge.ORTModule(model, strict=True, dynamic=dynamic), twin):
            outputs = module(x)
            for heads in calls:
                sum(outputs[head].square().sum() for head in heads).backward()
        assert_close(model.state_dict(), twin.state_dict())
        for ours, eagers in zip(model.parameters(), twin.parameters(), strict=True):
            assert_close(ours.grad, eagers.grad)
        return work.since_last()

    assert step([0]) == (1, 2)
    assert step([0]) == NOTHING
    assert step([0, 1]) == (0, 1)
    assert step([0], [1]) == (0, 1)
    assert step([1], [0]) == NOTHING


def test_dropout_follows_the_seed_on_a_hit(work):
    def masks():
        torch.manual_seed(1)
        wrapped = ortbridge.ORTModule(nn.Dropout(), strict=True)
        return [wrapped(torch.ones(64)) for _ in range(2)]

    cold = masks()
    work.since_last()
    assert_close(masks(), cold)
    assert work.since_last() == NOTHING
    assert not torch.equal(*cold)


def test_torch_compile_skips_the_compiler(work):
    x = torch.randn(3, 4)
    for programs in (2, 0):
        torch.compiler.reset()
        model = nn.Linear(4, 2)
        twin = copy.deepcopy(model)
        torch.compile(model, backend="ortbridge", options={"strict": True})(x).sum().backward()
        twin(x).sum().backward()
        assert_close(model.weight.grad, twin.weight.grad)
        assert work.since_last() == (1, programs)


def test_torch_compile_keeps_the_guards_that_autograds_trace_added(work):
    def function(x, y):
        # Only the gradient's trace asks whether the sizes are equal.
        return torch.nn.functional.adaptive_avg_pool1d(x, 2) * y.sum()

    for _ in range(2):
        torch.compiler.reset()
        work.since_last()
        compiled = torch.compile(function, backend="ortbridge", dynamic=True, options={"strict": 1})
        for length in (8, 7):
            x, y = torch.randn(3, length, requires_grad=True), torch.randn(5)
            ours, eagers = compiled(x, y), function(x, y)
            assert_close(ours, eagers)
            assert_close(*(torch.autograd.grad(z.sum(), x) for z in (ours, eagers)))
    assert work.since_last()[1] == 0


def _with_a_break(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def test_the_graphs_between_breaks_are_kept(work):
    for programs in (2, 0):
        torch.compiler.reset()
        infer(_Function(_with_a_break), torch.randn(3))
        assert work.since_last()[1] == programs


@pytest.mark.parametrize(
    ("model", "options", "category", "text"),
    [
        (_Function(lambda x: (x * 1j).logcumsumexp(0).abs()), {}, FallbackWarning, "no lowering"),
        (nn.Linear(4, 4), {"freeze": True}, UserWarning, "freeze=True is ignored"),
        (nn.Linear(4, 4), {"quantize": "int8"}, UserWarning, "leaves the model as it is"),
        (nn.Softmax(), {"strict": True}, UserWarning, "Implicit dimension"),
    ],
)
def test_each_start_gives_the_same_warnings(model, options, category, text):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ortbridge.ORTModule(model, **options)(torch.randn(2, 4))
    with pytest.warns(category, match=text):
        ortbridge.ORTModule(model, **options)(torch.randn(2, 4))


def test_strict_raises_whatever_the_cache_holds():
    model = _Function(lambda x: (x * 1j).logcumsumexp(0).abs())
    with pytest.warns(FallbackWarning):
        infer(model, torch.randn(4), strict=False)
    with pytest.raises(Exception, match="Drop strict=True"):
        infer(model, torch.randn(4))


def test_whoever_watches_the_compiler_sees_it_work(work, tmp_path):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    infer(model, x)
    with observers.observe() as observer:
        infer(model, x)
    assert len(observer.graphs) == 1
    for _ in range(2):
        infer(model, x, dump_dir=tmp_path / "dump")
    assert len(list((tmp_path / "dump").iterdir())) == 2
    work.since_last()
    for _ in range(2):
        assert ortbridge.verify(model, x).ok
        assert work.since_last()[1] >= 1


def test_a_damaged_entry_costs_a_compilation(cache, work):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    infer(model, x)
    for kind in ("frame", "graph"):
        (entry,) = cache.glob(f"*.{kind}")
        entry.write_bytes(entry.read_bytes()[:-9])
        work.since_last()
        infer(model, x)
        assert work.since_last() == (1, kind == "graph")
    infer(model, x)
    assert work.since_last() == NOTHING


_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("kind", "trains"),
    [
        ("Bert", False),
        *(
            pytest.param(k, t, marks=pytest.mark.slow)
            for k, t in [("Bert", True), ("Llama", False)]
        ),
        *(pytest.param(k, t, marks=pytest.mark.slow) for k, t in [("Llama", True), ("GPT2", True)]),
    ],
)
def test_transformers_start_with_no_tracing(work, kind, trains):
    config = getattr(transformers, f"{kind}Config")(**_SIZES, vocab_size=64, use_cache=False)
    x = torch.randint(64, (2, 7))
    for _ in range(2):
        work.since_last()
        model = getattr(transformers, f"{kind}Model")(config).eval()
        with torch.set_grad_enabled(trains):
            ours, eagers = (
                f(input_ids=x) for f in (ortbridge.ORTModule(model, strict=True), model)
            )
        assert type(ours) is type(eagers)
        assert_close(ours, eagers)
        if trains:
            weight = model.get_input_embeddings().weight
            grads = (torch.autograd.grad(y[0][..., 0].sum(), weight) for y in (ours, eagers))
            assert_close(*grads, rtol=1e-3, atol=1e-3)
    assert work.since_last() == NOTHING


@pytest.mark.slow
def test_another_process_traces_nothing(tmp_path, cache):
    """It differs as a container does: in folder, threads, hashes, dates and write permission."""
    program = textwrap.dedent("""
        import sys, torch, ortbridge, cached_model
        model, x = cached_model.Net(), torch.randn(3, 4)
        ours, eagers = ortbridge.ORTModule(model, strict=True)(x).sum(), model(x).sum()
        weight = model.linear.weight
        torch.testing.assert_close(*(torch.autograd.grad(y, weight) for y in (ours, eagers)))
        print(ortbridge.torch_internals.compiled_graph_count())
    """)
    graphs = []
    for number in "12":
        (tmp_path / number).mkdir()
        (tmp_path / number / "cached_model.py").write_text(SOURCE)
        environment = os.environ | {"PYTHONHASHSEED": number, "OMP_NUM_THREADS": number}
        command = [sys.executable, "-c", program]
        graphs.append(subprocess.check_output(command, cwd=tmp_path / number, env=environment))
        for entry in cache.iterdir():
            os.utime(entry, (0, 0))
            entry.chmod(0o400)
    assert graphs == [b"1\n", b"0\n"]
