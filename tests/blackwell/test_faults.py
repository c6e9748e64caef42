"""Faults planted in the Blackwell kernel's text are caught, by the simulator or by the comparison of results."""

import dataclasses

import pytest
import torch

import opengemm as og
from opengemm.codegen.render import jit_source
from opengemm.sim import SimulationError
from tests.blackwell.running import exact_result, on_one_cluster
from tests.blackwell_cases import PAIR, STEAL, SWAP, row, split
from tests.cases import name_of
from tests.exact import assert_same, integers, product
from tests.sampling import sampled

SCALED = row("mxfp8", 128, 64, PAIR)
FP4 = row("nvfp4", 128, 64, tail=32)
FP6 = row("e3m2", 64, 8, tail=128)
SPLIT = row("bf16", 64, 8, split(2), SWAP)
STEALING = row("bf16", 64, 8, STEAL, order="any")  # the proxy fence of a TMA store would cover the answers too
WRONG = "a wrong result"

# The kernel, a piece of its text, what replaces that, and how it shows.
FAULTS = {
    "wrong phase of a full stage": (
        FP6,
        "stage_full[ring.slot].wait(ring.parity",
        "stage_full[ring.slot].wait(!ring.parity",
        "race",
    ),
    "wrong phase of an empty stage": (FP6, "wait(ring.parity ^ 1);  //", "wait(ring.parity);  //", "deadlock"),
    "dropped wait for an empty accumulator": (
        FP6,
        "shared.accumulator_empty[accumulator.slot].wait(accumulator.parity ^ 1);",
        "",
        "race",
    ),
    "dropped wait for tcgen05.ld": (FP6, "tcgen05.wait::ld.sync.aligned;", "", "race"),
    "dropped commit": (FP6, "commit(shared.accumulator_full[accumulator.slot]);", "", "deadlock"),
    "arrival in place of a commit": (
        FP6,
        "commit(shared.stage_empty[ring.slot])",
        "shared.stage_empty[ring.slot].arrive()",
        "race",
    ),
    "commit that misses the peer": (SCALED, "((1 << kMmaCtas) - 1) << work.rank", "1 << work.rank", "deadlock"),
    "dropped fence before a barrier": (FP6, "tcgen05.fence::before_thread_sync;", "", "missing-fence"),
    "dropped fence after a barrier": (FP6, "tcgen05.fence::after_thread_sync;", "", "missing-fence"),
    "dropped proxy fence": (FP6, "    hand_over_to_tma();\n", "__syncwarp();", "missing-fence"),
    "dropped fences around an answer": (STEALING, '"fence.proxy.async::generic', '"// ', "missing-fence"),
    "partial sums read too soon": (SPLIT, "partials_arrived[strip], 0)", "partials_arrived[strip], 1)", "race"),
    "bytes counted with their padding": (FP6, "kBitsX = 6", "kBitsX = 8", "deadlock"),
    # The stage seems full too early. Under other seeds the count overshoots first, which is a deadlock.
    "scale bytes of only one CTA of the pair": (SCALED, "kMmaCtas * sizeof(Scales)", "sizeof(Scales)", "race"),
    "descriptor without its version": (FP6, "uint64_t{1} << 46", "0", "descriptor"),
    "descriptor with another swizzle": (FP6, "uint64_t{2} << 61", "uint64_t{4} << 61", WRONG),
    "wrong operand type": (FP6, "kTypeX = 4", "kTypeX = 3", WRONG),
    "wrong scale id": (SCALED, "scales.first_byte << 29", "0 << 29", WRONG),
    "scales of the tile before": (SCALED, " + y_skip", "", WRONG),
    "MMAs beyond K": (SCALED, "i >= kLastStepMmas", "i >= kLastStepMmas + 1", WRONG),
    "scale padding not cleared": (FP4, "? kRealScales :", "? ~0u :", WRONG),
    "accumulator not reset": (FP6, "step > first_step || i > 0", "true", "poison"),
    "tensor memory not freed": (FP6, "if (warp == kMmaWarp) free_", "if (warp < 0) free_", "tensor-memory"),
}


def verdict(case, old="", new=""):
    source = jit_source(case.op, case.call(), case.config)
    assert old in source.cu
    edited = dataclasses.replace(source, cu=source.cu.replace(old, new))
    rows = 2 * case.config.block_m * case.config.cluster_m + 8
    try:
        with on_one_cluster(case, completion="late"):
            result, expected = exact_result(case, rows, edited)
    except SimulationError as error:
        return error.kind
    return None if torch.equal(result, expected) else WRONG


@pytest.mark.parametrize("case", [SCALED, FP4, FP6, SPLIT, STEALING], ids=name_of)
@pytest.mark.exhaustive
def test_the_kernels_are_right_before_they_are_edited(case):
    assert verdict(case) is None


@pytest.mark.parametrize("fault", sampled(FAULTS))
def test_fault_is_caught(fault):
    case, old, new, symptom = FAULTS[fault]
    assert verdict(case, old, new) == symptom


def test_a_small_view_with_gaps_needs_the_drivers_bit_cleared(tmp_path):
    last_tokens, weight = integers(4, 9, 64)[:, -1], integers(16, 64)
    source, _ = og.emit_kernel(last_tokens, weight, arch="sm_100a", file=tmp_path / "k")
    with og.simulator("sm_100a"):
        assert_same(og.run_kernel(tmp_path / "k.cu", last_tokens, weight), product(last_tokens, weight))
        (tmp_path / "k.cu").write_text(source.replace("< 128 * 1024", "< 0"))
        with pytest.raises(SimulationError, match="clear bit 21"):
            og.run_kernel(tmp_path / "k.cu", last_tokens, weight)
