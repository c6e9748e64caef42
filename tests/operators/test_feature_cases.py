"""Every row of the table of features, in the simulator and on the GPU."""

import pytest

import opengemm as og
from tests.cases import name_of
from tests.feature_cases import FEATURE_CASES, GPU_FEATURES
from tests.operators.test_hopper_cases import CPU, GPU, fault_of
from tests.sampling import sampled


@pytest.mark.parametrize("case", sampled(FEATURE_CASES), ids=name_of)
def test_right_in_the_simulator_under_both_completion_orders(case):
    config = case.config
    sms = getattr(config, "cluster_m", 1) * getattr(config, "cluster_n", 1) * config.split_k
    for completion, rows in (("early", 13), ("late", min(2 * config.block_m, 128) + 8)):
        with og.simulator(case.problem.arch, completion=completion, sms=sms):
            assert fault_of(case, rows, CPU) is None


@pytest.mark.gpu
@pytest.mark.parametrize("case", GPU_FEATURES, ids=name_of)
def test_right_on_the_gpu(case):
    for rows in (1, 77, 304, 20001):
        assert fault_of(case, rows, GPU) is None
