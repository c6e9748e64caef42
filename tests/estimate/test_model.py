"""The timing model, on kernels whose times follow from the table by hand."""

from pathlib import Path

import numpy as np
import pytest

from opengemm.codegen.source import Source
from opengemm.estimate.launch_time import time_launch
from opengemm.estimate.tables import H200
from opengemm.estimate.waits import Listing, bound_of, roles_of
from opengemm.sim import Library, UnsupportedError
from opengemm.sim.host.build import build
from opengemm.sim.host.tracing import TracingRuntime

SOURCE = Source.from_file(Path(__file__).with_name("kernels.cu"), "sm_90a")


def timed(entry, *arguments, data_bytes=4096):
    built = build(SOURCE)
    runtime = TracingRuntime(built, SOURCE.arch, H200.usable_sms, None)
    Library(built, runtime)[entry](np.zeros(data_bytes, np.uint8), *arguments)
    (recording,) = runtime.recordings
    return time_launch(recording, H200, 0)


@pytest.mark.parametrize(("entry", "each"), [("one_chain", H200.sm.single.latency), ("eight_chains", 1)])
def test_a_chain_takes_its_latency_and_independent_chains_are_interleaved(entry, each):
    lap = (timed(entry, 20).cycles - timed(entry, 10).cycles) / 10
    assert 512 * each <= lap <= 512 * each + 40


@pytest.mark.parametrize(("stride", "passes"), [(1, 1), (2, 2), (3, 1), (8, 8), (32, 32)])
def test_words_in_one_bank_take_a_pass_each(stride, passes):
    assert timed("strided_writes", stride).timing.busy["shared"] == 100 * passes


def test_a_stream_runs_at_the_rate_of_dram_though_few_ctas_are_simulated():
    size = 2**30
    launch = timed("stream", size // 4096, size // 16, data_bytes=size)
    assert launch.recording.clusters == -(-size // 4096 // 132)
    assert 1 <= launch.microseconds / (size / H200.dram_tbps / 1e6) < 1.25
    assert bound_of(launch, roles_of(launch, Listing(SOURCE))).kind == "dram"


def test_bytes_that_are_read_again_do_not_come_from_dram_again():
    size = 2**22
    launch = timed("stream", 16 * size // 4096, size // 16, data_bytes=size)
    assert launch.load("dram") * launch.microseconds == pytest.approx(size / H200.dram_tbps / 1e6, rel=0.01)


@pytest.mark.parametrize(("neighbours", "served"), [(1, 1), (2, 0.5), (4, 0.5)])
def test_l2_answers_two_neighbours_at_once_but_not_sms_that_lie_apart(neighbours, served):
    launch = timed("teams", neighbours, data_bytes=2**18)
    from_l2 = served * 132 * 2**14 / H200.l2_read_tbps / 1e6
    own_link = 2**14 / H200.sm.sm_read_bytes / H200.top_ghz / 1000
    assert launch.load("l2") * launch.microseconds == pytest.approx(max(from_l2, own_link), rel=0.01)


def test_a_wait_is_put_down_to_its_role_and_its_line():
    launch = timed("sleeper", 20_000)
    waiter, sleeper = roles = roles_of(launch, Listing(SOURCE))
    assert (waiter.warps, waiter.does, sleeper.warps, sleeper.does) == ([0], ["stores"], [1], [])
    assert launch.microseconds == pytest.approx(20 + H200.launch_us, abs=0.2)
    bound = bound_of(launch, roles)
    line = 1 + next(number for number, text in enumerate(SOURCE.cu.splitlines()) if "comes late" in text)
    assert (bound.kind, bound.place, bound.source) == ("barrier", f"kernels.cu:{line}", "__syncthreads();")
    assert bound.share > 0.95


def test_atomics_whose_results_are_read_are_noticed():
    assert timed("tickets", 500).recording.shares_by_atomics
    assert not timed("sleeper", 1).recording.shares_by_atomics


def test_waiting_for_a_cta_outside_the_sample_is_not_called_a_deadlock():
    assert timed("wait_for_previous", 1000).recording.waits_for_other_sms
    with pytest.raises(UnsupportedError, match="wait for each other through global memory"):
        timed("wait_for_last", 100)
