"""Control flow, memory and ordinary faults, in kernels without tensor cores."""

import time

import numpy as np
import pytest

from opengemm import sim
from tests.probes.formats import aligned
from tests.sim.faults import SCHEDULES, Kernel

KERNEL = Kernel("plain.cu", "sm_90a")

# The kinds of report that a fault may give, and words that the report must hold.
REPORTS = {
    "kReadPastTheEnd": ("out-of-bounds", "at offset 256 of argument 1 of faulty, which has 256 bytes"),
    "kWriteBeforeTheStart": ("out-of-bounds", "at offset -4 of argument 2"),
    "kNullPointer": ("out-of-bounds", "in no buffer"),
    "kPrefetchPastTheEnd": ("out-of-bounds", "a bulk prefetch"),
    "kMisalignedVector": ("misaligned", "multiple of 8"),
    "kPastSharedMemory": ("out-of-bounds", "shared addresses"),
    "kPastLocalMemory": ("out-of-bounds", "local memory"),
    "kNoBarrierAfterWrite": ("race", "no barrier orders the two"),
    "kNoBarrierBeforeRewrite": ("race", "no barrier orders the two"),
    "kBarrierCountsDiffer": ("barrier", "barrier 1 counts"),
    "kAlignedBarrierInTwoPlaces": ("barrier", "two instructions for barrier 1"),
    "kBarrierThatFewReach": ("deadlock", "barrier 1: 64 of 96 threads"),
    "kUninitialisedShared": ("poison", "shared memory that nothing wrote, read at plain.cu"),
    "kUninitialisedIndex": ("poison", "an address"),
    "kUninitialisedMbarrier": ("barrier", "no mbarrier has been initialised"),
    "kOverwrittenMbarrier": ("barrier", "has overwritten the mbarrier"),
    "kOnlyOneLaneWaits": ("race", "a load reads shared memory that a bulk copy"),
    "kNoWaitForAsyncCopy": ("race", "a cp.async"),
    "kFlagNeverSet": ("deadlock", "a word of shared memory to change"),
    "kAssertion": ("trap", "assertion failed: fault != kAssertion"),
    "kUnknownInstruction": ("unsupported", "sad.s32"),
    "kUnknownModifier": ("unsupported", "prmt.b32.rc8"),
    "kPrintf": ("unsupported", "vprintf"),
}
GIVEN = aligned(np.arange(64, dtype=np.int32) ** 2)


def run(fault, completion, seed):
    out = np.zeros(64, np.int32)
    assert KERNEL.load(completion=completion, seed=seed).faulty(GIVEN, out, KERNEL.faults.index(fault)) == 0
    return out


@pytest.mark.parametrize(("completion", "seed"), SCHEDULES)
def test_the_kernel_is_right_without_a_fault(completion, seed):
    np.testing.assert_array_equal(run("kNone", completion, seed), GIVEN[::-1] + GIVEN + np.roll(GIVEN, 32) + 3)


@pytest.mark.parametrize("fault", KERNEL.faults[1:])
def test_a_planted_fault_is_reported(fault):
    kinds, words = REPORTS[fault]
    for schedule in SCHEDULES:
        with pytest.raises(sim.SimulationError) as caught:
            run(fault, *schedule)
        assert caught.value.kind in kinds.split() and words in str(caught.value), str(caught.value)
        assert isinstance(caught.value, sim.UnsupportedError) == (kinds == "unsupported")
        assert caught.value.kernel == "faulty_kernel"
        KERNEL.check_place(caught.value, fault)


def test_lanes_that_diverge_call_functions_and_exit_early():
    paths = {}
    for t in (t for t in range(100) if t % 7 != 3):
        paths[t] = [t + 1]
        while paths[t][-1] != 1:
            paths[t].append(3 * paths[t][-1] + 1 if paths[t][-1] % 2 else paths[t][-1] // 2)
    expected = np.full(100, -1, np.int32)
    for t, path in paths.items():
        digit = sum((i + t) % 4 == max(path) % 4 for i in range(len(path) - 1))
        odd_neighbours = sum((len(other) - 1) % 2 for u, other in paths.items() if u // 50 == t // 50)
        expected[t] = max(path) + 10 ** (t % 4) * digit + odd_neighbours
    out = np.full(100, -1, np.int32)
    assert KERNEL.load().diverge(out) == 0
    np.testing.assert_array_equal(out, expected)


def test_ctas_wait_for_each_other_only_if_they_fit_together():
    turn, order, total = np.zeros(1, np.uint32), np.zeros(3, np.int32), np.zeros(1, np.float32)
    assert KERNEL.load(sms=2).relay(turn, order, total, 3) == 0
    assert (turn[0], order.tolist(), total[0]) == (3, [2, 1, 0], 3 * 1023 * 1024 / 4)
    with pytest.raises(sim.SimulationError, match="deadlock"):
        KERNEL.load(sms=1).relay(turn * 0, order, total, 3)


def test_poison_is_followed_bit_by_bit():
    out = np.zeros(64, np.uint16)
    assert KERNEL.load().halves(out, 0) == 0
    assert out.tolist() == [t // 2 + 32 * (t % 2) for t in range(64)]
    with pytest.raises(sim.SimulationError, match="poison"):
        KERNEL.load().halves(out, 1)


def test_a_lane_sends_what_the_warp_wrote_only_after_syncwarp():
    with pytest.raises(sim.SimulationError, match=r"race: .*no __syncwarp"):
        KERNEL.load().send_words(aligned(np.zeros(32, np.int32)), np.zeros(1, np.int32), 0, 1)


@pytest.mark.parametrize(
    ("completion", "waits_for_write", "expected"), [("early", 0, 32), ("late", 0, 0), ("late", 1, 32)]
)
def test_a_late_store_reaches_global_memory_late(completion, waits_for_write, expected):
    out, seen = aligned(np.zeros(32, np.int32)), np.full(1, -1, np.int32)
    assert KERNEL.load(completion=completion).send_words(out, seen, 1, waits_for_write) == 0
    assert (seen[0], out[31]) == (expected, 32)


def test_warps_cannot_take_more_registers_than_others_gave_up():
    out = np.zeros(384, np.int32)
    assert KERNEL.load().move_registers(out, 0) == 0 and out.all()
    with pytest.raises(sim.SimulationError, match=r"(?s)deadlock.*72 more registers"):
        KERNEL.load().move_registers(out, 1)


@pytest.mark.parametrize(
    ("count", "effort", "ctas", "finding"),
    [
        (32, 1, 10**7, "has 10,000,000 warps"),
        (32 * 20_000, 1000, 20_000, "would take over"),
        (32 * 20_000, 1000, 4, "would take over"),  # persistent
    ],
)
def test_a_launch_that_is_too_large_is_refused_early(count, effort, ctas, finding):
    out, library = np.zeros(count, np.uint32), KERNEL.load(work_limit=10**7, sms=1)
    start = time.process_time()
    with pytest.raises(sim.WorkLimitError, match=f"{finding}.*the limit is 10,000,000 steps"):
        library.busy(out, count, effort, ctas)
    assert time.process_time() - start < 5


def test_a_launch_within_the_limit_runs_and_an_endless_loop_does_not():
    out, library = np.zeros(32 * 100, np.uint32), KERNEL.load(work_limit=100_000)
    assert library.busy(out, out.size, 100, 4) == 0 and out.all()
    with pytest.raises(sim.WorkLimitError, match="loops for ever"):
        library.busy(out, out.size, -1, 4)
    with pytest.raises(sim.WorkLimitError, match="raise time_limit"):
        KERNEL.load(time_limit=1e-9).busy(out, out.size, -1, 4)
    with pytest.raises(sim.SimulationError, match="endless-loop") as caught:
        KERNEL.load(loop_limit=100_000).busy(out, out.size, -1, 4)
    assert "effort" in KERNEL.source.cu.splitlines()[caught.value.line - 1]
