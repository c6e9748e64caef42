import pytest
import torch

import opengemm as og
from tests.fusion.comparing import assert_agrees
from tests.fusion.conftest import on
from tests.fusion.models import MODULES
from tests.sampling import sampled


@pytest.mark.parametrize("name", MODULES)
def test_the_cut_computes_it_in_few_kernels(name, references):
    (module, args), kernels = MODULES[name][0](), MODULES[name][1]
    assert_agrees(module, args, torch.float32, "cpu")
    args = [x.bfloat16() if x.is_floating_point() else x for x in args]
    found = og.fuse(module.bfloat16()).kernels(*args)
    assert len(found) == kernels, found


@on("sm_90a")
@pytest.mark.parametrize("name", sampled(MODULES, always=("QueryNormRope", "CappedCrossEntropy")))
def test_the_kernels_compute_it_and_its_gradients(name, device):
    assert_agrees(*MODULES[name][0](), torch.bfloat16, device)


@pytest.mark.parametrize("device", ["sm_100a", "sm_80"], indirect=True)
@pytest.mark.parametrize("name", sampled(MODULES, always=("PackedGate",)))
def test_other_architectures_compute_it(name, device):
    assert_agrees(*MODULES[name][0](), torch.bfloat16, device, gradients=False)
