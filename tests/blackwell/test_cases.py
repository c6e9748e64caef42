"""Every row of the table, in the simulator."""

import pytest

from opengemm.codegen.render import WIDTH, render_pair
from tests.blackwell.running import exact_result, fault_on_random_inputs, on_one_cluster
from tests.blackwell_cases import BLACKWELL_CASES
from tests.cases import name_of
from tests.exact import assert_same
from tests.sampling import sampled


@pytest.mark.parametrize("case", sampled(BLACKWELL_CASES), ids=name_of)
def test_right_under_both_completion_orders(case):
    config = case.config
    patch_m = config.block_m * config.cluster_m
    # A column-major result is stored by TMA when M is a multiple of 8, and directly when it is odd.
    with on_one_cluster(case, completion="early"):
        assert fault_on_random_inputs(case, min(patch_m - 3, 77)) is None
    # N has two patches. Four wrap the ring of accumulators, and six that of launch control's answers.
    whole_patches = 2 if config.launch_control else 1
    with on_one_cluster(case, completion="late", seed=1):
        assert_same(*exact_result(case, whole_patches * patch_m + 8))


@pytest.mark.parametrize("case", BLACKWELL_CASES, ids=name_of)
def test_emitted_lines_fit_the_page(case):
    source, _ = render_pair(case.op, case.call(), case.config, "mm", "mm", [], "0x0")
    assert [line for line in source.splitlines() if len(line) > WIDTH] == []
