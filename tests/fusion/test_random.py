"""Random functions against float64: their values and their gradients."""

import pytest
import torch

from tests.fusion.comparing import assert_agrees
from tests.fusion.random_functions import random_function
from tests.sampling import sampled


def agrees(seed, dtype, device, gradients=True):
    source, function, args = random_function(seed)
    print(source)
    assert_agrees(function, args, dtype, device, gradients)


@pytest.mark.parametrize("seed", range(120))
def test_the_cut_computes_the_function(seed, references):
    agrees(seed, torch.float32, "cpu", gradients=seed % 3 > 0)


@pytest.mark.parametrize(
    ("device", "seed"),
    [
        *(
            pytest.param(("sm_90a", "sm_100a", "sm_80")[row.values[0] % 3], *row.values, marks=row.marks)
            for row in sampled(range(30))
        ),
        *(pytest.param("gpu", seed, marks=pytest.mark.gpu) for seed in range(100)),
    ],
    indirect=["device"],
)
def test_the_kernels_compute_the_function(device, seed):
    agrees(
        seed, (torch.bfloat16, torch.float32, torch.bfloat16, torch.float16)[seed % 4], device, gradients=seed % 5 > 1
    )
