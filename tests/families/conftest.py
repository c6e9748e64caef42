import pytest
import torch

import opengemm as og


def device_fixture(request):
    """A GPU, and then the CPU within the simulator."""
    torch.manual_seed(0)
    if request.param == "gpu":
        yield torch.device("cuda", 0)
    else:
        with og.simulator(request.param):
            yield torch.device("cpu")


device = pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "sm_90a"])(device_fixture)


@pytest.fixture
def portable(request, monkeypatch):
    """True or False; or "one_pass", for the Hopper kernel that only longer sequences would get."""
    if request.param == "one_pass":
        monkeypatch.setattr("opengemm.ops.attention.flash_cost._ROWS_THAT_REPAY_SUMS", -(10**6))
    return request.param is True
