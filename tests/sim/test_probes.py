"""The probes that tests/gpu compares with a real GPU, here against known answers."""

import numpy as np
import pytest

from opengemm import sim
from opengemm.sim.host.library import load_source
from tests.probes import registers
from tests.probes.table import PROBES, SOURCE, simulate


@pytest.fixture(scope="module")
def library():
    return load_source(SOURCE)


@pytest.mark.parametrize("name", PROBES)
def test_probe_gives_the_known_answer(library, name):
    probe = PROBES[name]()
    differences = probe.differences(simulated=simulate(library, probe), known=probe.expected)
    assert not differences, differences


def test_lanes_that_agree_get_the_same_answers(library):
    """A value that all lanes share takes other code than 32 different ones."""
    probe = PROBES["registers"]()
    rows = registers.NAMES.index("shuffle_down")  # from here on, lanes see each other
    for thread in range(0, registers.THREADS, 3):
        out = np.zeros(len(registers.NAMES), np.uint64)
        one_thread = np.array([1], np.int32)
        with pytest.raises(sim.SimulationError, match="a shuffle from a lane that did not take part"):
            library.probe_registers(probe.input[:, thread].copy(), out, one_thread)
        wrong = [registers.NAMES[row] for row in range(rows) if out[row] != probe.expected[row, thread]]
        assert not wrong, f"thread {thread}"
