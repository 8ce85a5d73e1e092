import pytest

from gpu import stand_in


@pytest.fixture(params=["stand-in", pytest.param("card", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """The device on which graphs for a GPU run: a real one, or the CPU over a stand-in."""
    if request.param == "card":
        return request.getfixturevalue("cuda")
    stand_in.install(monkeypatch.setattr)
    return "cpu"


@pytest.fixture
def counting(monkeypatch, tmp_path):
    """Launches are counted and not run. Gives the folder that gets each kernel's source."""
    stand_in.install(monkeypatch.setattr)
    with stand_in.only_counting(tmp_path):
        yield tmp_path
