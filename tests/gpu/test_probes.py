"""The same code must give the same bits on a Hopper GPU and in the simulator."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import opengemm as og
from opengemm.build.cache import build_library
from opengemm.codegen.source import Source
from opengemm.sim.host.library import load_source
from tests.probes.formats import aligned, operand
from tests.probes.table import PROBES, SOURCE, simulate
from tests.sim import test_hopper_faults as small_gemm

M, N, K = 200, 264, 400
SHIPPED = {  # by the element type
    "bf16": {"block_m": 128, "block_n": 256, "stages": 3, "cluster_m": 2},
    "s8": {"block_m": 128, "block_n": 128, "stages": 4, "split_k": 2},
}


def emitted(name):
    cu, header = og.emit_kernel(atype=name, m=M, n=N, k=K, arch="sm_90a", config=SHIPPED[name], file=False)
    return Source(cu, "sm_90a", {cu.partition('#include "')[2].partition('"')[0]: header})


@pytest.fixture(scope="module")
def libraries():
    """A real and a simulated library for each source, all built at once."""
    sources = {"probes": SOURCE, "small": small_gemm.KERNEL.source, **{name: emitted(name) for name in SHIPPED}}
    with ThreadPoolExecutor(2 * len(sources)) as pool:
        builds = {
            name: (pool.submit(build_library, one), pool.submit(load_source, one)) for name, one in sources.items()
        }
        return {
            name: (ctypes.CDLL(str(real.result())), simulated.result()) for name, (real, simulated) in builds.items()
        }


def on_gpu(function, arrays, *others):
    """Calls with a device copy of each array, and returns what the last then holds."""
    tensors = [torch.from_numpy(array.view(np.uint8)).cuda() for array in arrays]
    torch.cuda.synchronize()
    status = function(*(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors), *others)
    assert status == 0, f"CUDA error {status}"
    torch.cuda.synchronize()
    return tensors[-1].cpu().numpy().view(arrays[-1].dtype)


@pytest.mark.parametrize("name", PROBES)
def test_probe(libraries, name):
    probe, (real, simulated) = PROBES[name](), libraries["probes"]
    *arrays, options = probe.arguments()
    differences = probe.differences(
        gpu=on_gpu(real[f"probe_{probe.entry}"], arrays, options), simulator=simulate(simulated, probe)
    )
    assert not differences, differences


def test_the_gemm_that_faults_are_planted_in(libraries):
    real, simulated = libraries["small"]
    a, b, _ = small_gemm.problem()
    d, sizes = aligned(np.zeros((small_gemm.M, 32), np.float32)), (small_gemm.M, small_gemm.K, 0)
    from_gpu = on_gpu(real.run, [a, b, d], *sizes)
    assert simulated.run(a, b, d, *sizes) == 0
    np.testing.assert_array_equal(d.view(np.uint32), from_gpu.view(np.uint32))


@pytest.mark.parametrize("name", SHIPPED)
def test_an_emitted_gemm(libraries, name):
    real, simulated = (library[f"mm_{name}_{M}_{N}_{K}"] for library in libraries[name])
    random = np.random.default_rng(0)
    arrays = [operand(random, M, K, name)[1], operand(random, N, K, name)[1], aligned(np.zeros((M, N), np.uint32))]
    from_gpu = on_gpu(real, arrays, None)
    assert simulated(*arrays, None) == 0
    assert from_gpu.any()
    np.testing.assert_array_equal(arrays[-1], from_gpu)
