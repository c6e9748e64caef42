"""Many calls, on several streams, beside other work."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opengemm as og
from opengemm.build.cache import build_library
from opengemm.codegen.render import jit_source
from opengemm.runtime.plan import build_plan
from opengemm.spec.gpu import typical_gpu
from tests.cases import gemm, grouped, name_of
from tests.declared_cases import row
from tests.gpu.launching import bare_tensors
from tests.gpu.test_families import WIDE
from tests.gpu.test_launch import LARGE_TILES

TURNS = "block_m=16 block_n=64 stages=4 split_k=2 swap_ab=true fused_decode=true alternate=true"
OTHERS = [gemm("bf16xint4", 1024, 4096, TURNS, m=16), gemm("e4m3", 1024, 1024, m=1024, scales="block")]
OTHERS += [
    gemm("bf16xnvfp4", 8192, 4096, "block_m=16 block_n=128 stages=2 swap_ab=true fused_decode=true", m=16),
    gemm("bf16", 1024, 4096, "block_m=16 block_n=64 stages=2 swap_ab=true multipliers=1 split_k=4", m=16),
    gemm("bf16", 1024, 1024, m=1024, portable=True),
    *(grouped("bf16", 256, k, 12, m=1500) for k in (128, 384)),
    row("embedding_backward"),
    row("l2_norm", "f32", "1x3000000"),
]


@pytest.mark.parametrize("case", WIDE + OTHERS, ids=name_of)
def test_a_thousand_repeats_on_two_streams_are_bit_identical(case):
    call = case.call()
    configs = case.config, *case.op.kernel_for(call.problem).candidates(call.problem, typical_gpu("sm_90a"))
    config = next(each for each in configs if each.is_repeatable)  # as a deterministic run chooses
    plan, streams = build_plan(case.op, call, config), [torch.cuda.Stream() for _ in range(3)]
    inputs = [case.op.random_inputs(call, torch.Generator("cuda").manual_seed(seed)) for seed in range(2)]
    # Each stream takes both in turn, so what an earlier run left in a workspace is not the right answer.
    sets = [bare_tensors(case.op, call, inputs[index // 2]) for index in range(4)]

    def results(tensors):
        outputs = [tensors[name].view(-1).view(torch.uint8) for name in case.op.outputs if name in tensors]
        for output in outputs:
            output.fill_(0xFF)
        plan.run(call, tensors)
        return outputs

    firsts = [[each.clone() for each in results(tensors)] for tensors in sets]
    noise, differences = torch.zeros(2**22, device="cuda"), torch.zeros(2, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    for index in range(1000):
        with torch.cuda.stream(streams[2]):
            noise.add_(1)
        with torch.cuda.stream(streams[index % 2]):
            for result, first in zip(results(sets[index % 4]), firsts[index % 4], strict=True):
                differences[index % 2] += (result != first).any()
    torch.cuda.synchronize()
    assert differences.tolist() == [0, 0]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_a_hundred_thousand_calls_with_changing_m_leave_memory_flat():
    a, b = (torch.ones(rows, 64, device="cuda").bfloat16() for rows in (20000, 64))

    def memory_after_a_lap():
        for m in range(1, len(a) + 1):  # more sizes than the eager call remembers
            og.gemm(a[:m], b, config=LARGE_TILES)
        return resident_bytes(), torch.cuda.memory_reserved()

    (host, device), *_, (later_host, later_device) = (memory_after_a_lap() for _ in range(5))
    assert later_host - host < 2**23 and later_device == device  # a leak of 105 bytes a call would show


def test_a_library_launches_again_after_the_device_is_reset():
    """It remembers having asked for shared memory, and a reset takes that back."""
    case = gemm("bf16", 520, 328, "block_m=128 block_n=256 stages=4 cluster_m=2")
    call = case.call()
    program = f"""
import ctypes, sys
library, memory = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
for _ in range(3):
    library.cudaMalloc(ctypes.byref(memory), ctypes.c_size_t(2**21))
    out, sizes = ctypes.c_void_p(memory.value + 2**20), [*map(ctypes.c_int64, {[*call.scalars.values()]})]
    statuses = [library.opengemm_launch(memory, memory, out, *sizes, None) for _ in range(2)]
    print(*statuses, library.cudaDeviceSynchronize(), library.cudaDeviceReset())
"""
    library = build_library(jit_source(case.op, call, case.config))
    assert subprocess.check_output([sys.executable, "-c", program, library], text=True) == "0 0 0 0\n" * 3
