import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from opengemm import messages
from opengemm.dispatch import eager
from opengemm.sim.host.device import Kernel
from opengemm.tuning import ahead, selection

ROOT = Path(__file__).parent.parent

# Most of the tests' time is nvcc reading headers, and a quarter of that is <cmath>'s Bessel functions and their kin.
os.environ.setdefault("NVCC_APPEND_FLAGS", "-D_GLIBCXX_BITS_SPECFUN_H")

# Each core has a worker already. On tensors this small, torch's threads would mostly wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

# The same examples on every run. A failure is shown as it was found, since each step of shrinking may compile.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    has_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    for item in items:
        if item.path.is_relative_to(ROOT / "tests" / "gpu"):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not has_hopper:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True)
def shared_gpu_memory():
    """The workers share one GPU, so none may keep what a large test took."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Each test has an empty user store, and remembers nothing of the test before. The build cache is shared."""
    monkeypatch.setenv("OPENGEMM_CONFIGS", str(tmp_path / "configs"))
    monkeypatch.setenv("OPENGEMM_AUTOTUNE", "0")
    monkeypatch.setenv("OPENGEMM_SHARED_GPU", "1")  # with the other workers
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    monkeypatch.setattr(messages, "_warned", set())
    monkeypatch.setattr(selection, "_tuned_here", {})
    monkeypatch.setattr(ahead, "_serves_models", False)
    eager.forget()
    return tmp_path / "configs" / "tuned_configs.json"


@pytest.fixture
def grids(monkeypatch):
    """The blocks of each launch that the simulator accepts."""
    seen, accept = [], Kernel.accept

    def accepted(*args):
        seen.append((launch := accept(*args)).grid[0])
        return launch

    monkeypatch.setattr(Kernel, "accept", accepted)
    return seen
