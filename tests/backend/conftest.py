import pytest

from ortbridge import _core, disk_cache, torch_internals
from ortbridge.torch_internals import tracing_state


class Work:
    """Counts the graphs that Dynamo traces and the programs that our compiler makes."""

    def __init__(self):
        self.programs = 0
        self._graphs = torch_internals.compiled_graph_count()

    def since_last(self):
        graphs = torch_internals.compiled_graph_count()
        done = graphs - self._graphs, self.programs
        self._graphs, self.programs = graphs, 0
        return done


@pytest.fixture
def work(monkeypatch):
    counts, compile_program = Work(), _core.compile

    def counted(*arguments):
        counts.programs += 1
        return compile_program(*arguments)

    monkeypatch.setattr(_core, "compile", counted)
    return counts


@pytest.fixture
def checked_release():
    if not tracing_state.is_checked_release():
        pytest.skip("it is turned off on this release of PyTorch")


@pytest.fixture
def cache(checked_release, tmp_path, monkeypatch):
    """An empty cache. A new ORTModule knows nothing of an earlier one, as in a new process."""
    monkeypatch.setenv("ORTBRIDGE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "_has_warned", False)
    return tmp_path / "cache"
