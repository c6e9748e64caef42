import pytest
import torch

from tests.families.conftest import device_fixture
from tests.pytorch.conftest import fresh_compiler, launches, quick_device, references  # noqa: F401

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
device = pytest.fixture(params=[GPU, "sm_90a"])(device_fixture)


def on(*targets):
    return pytest.mark.parametrize("device", [GPU, *targets], indirect=True)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")
