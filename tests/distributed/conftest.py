import pytest
from ranks import Ranks


@pytest.fixture(scope="session", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def ranks(request):
    ranks = Ranks(request.param)
    yield ranks
    ranks.stop()
