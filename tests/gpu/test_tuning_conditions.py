"""The tuner under torch's global settings, and beside other jobs."""

import json
import os
import subprocess
import sys

import pytest
import torch

import opengemm as og
from opengemm.dispatch import eager
from opengemm.tuning import selection
from opengemm.verify.timing import is_disturbed
from tests.gpu.test_tuning import GPU, add
from tests.toy import Add

OTHER_JOB = """
import torch
x = torch.ones(8192, 8192, dtype=torch.bfloat16, device="cuda")
(x @ x)[0, 0].item()
print("busy", flush=True)
while True:
    for _ in range(20):
        x @ x
    torch.cuda.synchronize()
"""


@pytest.fixture(autouse=True)
def autotune(store, monkeypatch):
    monkeypatch.delenv("OPENGEMM_AUTOTUNE")
    monkeypatch.setattr(selection, "_MOST_CANDIDATES", 2)


def test_a_grouped_product_tunes_under_a_default_device(store):
    with torch.device("cuda"):
        a, b = torch.ones(24, 64, dtype=torch.bfloat16), torch.ones(2, 64, 64, dtype=torch.bfloat16)
        assert og.grouped_gemm(a, b, torch.tensor([0, 8, 24], dtype=torch.int32)).unique().tolist() == [64]
    assert len(json.loads(store.read_text())["entries"]) == 1


def test_a_tuned_config_does_not_outlive_the_switch_to_determinism(monkeypatch):
    op, configs, build_plan = Add("idles", "none"), [], eager.build_plan
    monkeypatch.setattr(eager, "build_plan", lambda *each: configs.append(each[2].flaw) or build_plan(*each))
    add(op)
    torch.use_deterministic_algorithms(True)
    try:
        add(op)
    finally:
        torch.use_deterministic_algorithms(False)
    assert configs == ["none", "idles"]  # the tuner's, and then the favourite


def test_the_tuners_scratch_stays_out_of_the_callers_pool(store):
    """As the first call under mode="reduce-overhead" runs."""
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        total = add(Add())
    assert total.unique().tolist() == [5] and store.exists()
    assert sum(segment["total_size"] for segment in pool.snapshot()) == 2 * 2**20  # one segment, for the arguments


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself")
def test_a_winner_is_stored_on_a_hot_gpu_and_not_beside_another_job(store, monkeypatch):
    monkeypatch.delenv("OPENGEMM_SHARED_GPU")
    x = torch.randn(8192, 8192, dtype=torch.bfloat16, device=GPU)
    for _ in range(10):
        for _ in range(50):
            x @ x
        assert not is_disturbed(GPU)
    with subprocess.Popen([sys.executable, "-c", OTHER_JOB], stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == "busy\n"
            with pytest.warns(UserWarning, match="another job used the GPU"):
                assert add(Add()).unique().tolist() == [5]
        finally:
            job.kill()
    assert not store.exists()
    add(Add(), count=100)
    assert store.exists()
