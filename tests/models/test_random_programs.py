"""Random programs against eager, with the passes on and off."""

import pytest
from conformance import programs


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 300))]
)
def test_program_agrees_with_eager(seed):
    fault = programs.fault(seed)
    assert not fault, fault
