"""A small 2-CTA mxfp8 GEMM is right under every schedule, and each fault planted in it is caught under every one."""

import numpy as np
import pytest

from opengemm import sim
from tests.probes.formats import aligned, blocked, operand, scales
from tests.sim.faults import SCHEDULES, Kernel

KERNEL = Kernel("blackwell_gemm.cu", "sm_100a")
M, K = 600, 352
WRONG_NUMBERS = ["kWrongElementType", "kWrongScaleId"]
HARMLESS = ["kNoWaitForDrained"]  # the cluster barrier between tiles orders the same accesses

# The kinds of report that a fault may give, and words that the report must hold.
REPORTS = {
    "kWrongPhaseOfAccumulator": ("race poison deadlock", ""),
    "kNoWaitForFull": ("race barrier", ""),
    "kNoWaitForAccumulator": ("race poison", "tensor memory"),
    "kNoStageCommit": ("deadlock", "phase 0 lacks 1 of 1 arrivals"),
    "kStageFreedWithoutCommit": ("race", "a TMA load writes shared memory that a tcgen05.mma"),
    "kCommitOnlyToLeader": ("deadlock", "CTA (1, 0, 0), warp 4"),
    "kBytesOfOneCta": ("race deadlock", ""),
    "kNoWaitForLoad": ("race", "a tcgen05.mma writes tensor memory that a tcgen05.ld"),
    "kNoFenceBeforeSync": ("missing-fence", "before_thread_sync"),
    "kNoFenceAfterSync": ("missing-fence", "after_thread_sync"),
    "kNoFenceOnAnswer": ("missing-fence", "proxy fence"),
    "kHopperDescriptor": ("descriptor", "bits 46 to 48"),
    "kIllegalN": ("descriptor", "N = 56"),
    "kNoScaleCopy": ("poison", "tensor memory that nothing wrote"),
    "kOneScaleSlot": ("race", "a tcgen05.cp writes tensor memory that a tcgen05.mma"),
    "kAccumulateFromTheStart": ("poison", "tensor memory that nothing wrote"),
    "kWrongLaneQuarter": ("out-of-bounds", "of tensor memory, not 0 to 31"),
    "kOutsideAllocation": ("out-of-bounds", "has allocated 0 to 127"),
    "kIllegalColumnCount": ("tensor-memory", "not 96"),
    "kAllocateInOneLane": ("deadlock", "lanes 0xfffffffe of its warp"),
    "kNoDealloc": ("tensor-memory", "without freeing the 128 columns"),
    "kDeallocTooEarly": ("race out-of-bounds", "tensor memory"),
    "kUseIdOfFailedCancel": ("poison", "a try_cancel that failed"),
}


def run(fault, completion="random", seed=0, kernel=KERNEL, sms=2, **settings):
    random = np.random.default_rng(0)
    (a, a_bytes), (b, b_bytes) = operand(random, M, K, "e4m3"), operand(random, 64, K, "e4m3")
    (a_scales, sfa), (b_scales, sfb) = scales(random, M, K // 32, "ue8m0"), scales(random, 64, K // 32, "ue8m0")
    d = aligned(np.zeros((M, 64), np.float32))
    library = kernel.load(completion=completion, seed=seed, sms=sms, **settings)
    assert library.run(a_bytes, b_bytes, blocked(sfa), blocked(sfb), d, M, K, KERNEL.faults.index(fault)) == 0
    return np.array_equal(d, (a * a_scales.repeat(32, 1)) @ (b * b_scales.repeat(32, 1)).T)


@pytest.mark.parametrize("sms", [2, 4, None])
@pytest.mark.parametrize(("completion", "seed"), SCHEDULES)
def test_the_gemm_is_exact_without_a_fault(completion, seed, sms):
    assert run("kNone", completion, seed, sms=sms)


def test_the_gemm_is_exact_on_sm_103a():
    assert run("kNone", kernel=Kernel("blackwell_gemm.cu", "sm_103a"))


@pytest.mark.parametrize("fault", [one for one in KERNEL.faults[1:] if one not in WRONG_NUMBERS + HARMLESS])
def test_a_planted_fault_is_reported(fault):
    kinds, words = REPORTS[fault]
    for schedule in SCHEDULES:
        with pytest.raises(sim.SimulationError) as caught:
            run(fault, *schedule)
        assert caught.value.kind in kinds.split() and words in str(caught.value), str(caught.value)
        KERNEL.check_place(caught.value, fault)


@pytest.mark.parametrize("fault", WRONG_NUMBERS)
def test_a_legal_but_wrong_descriptor_gives_wrong_numbers(fault):
    assert not run(fault)


@pytest.mark.parametrize("fault", HARMLESS)
def test_a_redundant_wait_is_not_demanded(fault):
    assert run(fault, strict=False)


@pytest.mark.parametrize(
    "fault", ["kNoWaitForLoad", "kNoFenceBeforeSync", "kNoFenceAfterSync", "kNoFenceOnAnswer", "kOneScaleSlot"]
)
def test_what_shipping_kernels_do_passes_unless_strict(fault):
    assert run(fault, strict=False)
