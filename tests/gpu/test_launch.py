"""Streams, graphs, threads, memory and sizes that only a real GPU has."""

import ctypes
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import opengemm as og
from opengemm.build.cache import build_library
from opengemm.codegen.source import Source
from tests.exact import assert_same, integers, product

SPLIT_K = {"block_m": 24, "block_n": 64, "stages": 6, "swap_ab": True, "multipliers": 1, "split_k": 6}
LARGE_TILES = {"block_m": 128, "block_n": 256, "stages": 4, "cluster_m": 2}
ALTERNATING = {"block_m": 128, "block_n": 192, "stages": 5, "cluster_m": 2, "alternate": True}


def on_gpu(*shape, **options):
    return integers(*shape, device="cuda", **options)


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize("k, config", [(12288, SPLIT_K), (512, None), (515, None)])
def test_graph_replays_see_new_inputs(k, config):
    a, b = on_gpu(24, k), on_gpu(256, k)
    og.gemm(a, b, config=config)
    graph, result = captured(lambda: og.gemm(a, b, config=config))
    for seed in range(1, 50):
        a.copy_(on_gpu(24, k, seed=seed))
        graph.replay()
        assert_same(result, product(a, b))


def test_a_larger_call_leaves_a_graphs_workspace_alone():
    a, b = on_gpu(8, 515), on_gpu(256, 515)
    graph, result = captured(lambda: og.gemm(a, b))
    og.gemm(on_gpu(6000, 515), b)
    canaries = [torch.full((size,), 7, dtype=torch.uint8, device="cuda") for size in (2**12, 2**18, 2**19) * 8]
    graph.replay()
    assert_same(result, product(a, b))
    assert all(bool((canary == 7).all()) for canary in canaries)


def test_launches_on_the_current_stream():
    a, b, values = torch.zeros(24, 512, dtype=torch.bfloat16, device="cuda"), on_gpu(256, 512), on_gpu(24, 512)
    og.gemm(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        a.copy_(values)
        assert_same(og.gemm(a, b), product(values, b))


def test_two_streams_of_split_k_at_once():
    inputs, b = [on_gpu(24, 12288, seed=seed) for seed in (1, 2)], on_gpu(256, 12288)
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], [[], []]
    torch.cuda.synchronize()
    for _ in range(500):
        for a, stream, outs in zip(inputs, streams, results, strict=True):
            with torch.cuda.stream(stream):
                outs.append(og.gemm(a, b, config=SPLIT_K))
    torch.cuda.synchronize()
    for a, outs in zip(inputs, results, strict=True):
        assert_same(torch.stack(outs), product(a, b).expand(500, -1, -1))


@pytest.mark.parametrize("config", [LARGE_TILES, ALTERNATING, SPLIT_K])
def test_repeats_are_bit_identical_under_competing_load(config):
    inputs = [torch.randn(2048 if config is not SPLIT_K else 24, 768, device="cuda").bfloat16() for _ in range(2)]
    b, noise = torch.randn(4096, 768, device="cuda").bfloat16(), torch.zeros(2**24, device="cuda")
    firsts = [og.gemm(a, b, config=config) for a in inputs]
    differences, side = torch.zeros((), dtype=torch.int64, device="cuda"), torch.cuda.Stream()
    for index in range(1000):
        with torch.cuda.stream(side):
            noise.add_(1)
        differences += (og.gemm(inputs[index % 2], b, config=config) != firsts[index % 2]).any()
    torch.cuda.synchronize()
    assert int(differences) == 0


@pytest.mark.parametrize(
    ("late", "config"),
    [*itertools.product("ab", [SPLIT_K, {**SPLIT_K, "prefetch": 8}, LARGE_TILES]), ("rms_norm", None)],
)
def test_dependent_launch_waits_for_a_kernel_that_writes_its_inputs(late, config):
    source = Source.from_file(Path(__file__).with_name("late_writer.cu"), "sm_90a")
    late_copy = ctypes.CDLL(str(build_library(source))).late_copy
    late_copy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p]
    a, b = on_gpu(24, 512), on_gpu(256, 512)
    operator = (lambda: og.rms_norm(a, b[0])) if late == "rms_norm" else (lambda: og.gemm(a, b, config=config))
    expected = operator()
    target = b if late == "b" else a
    values = target.clone()
    for _ in range(20):
        target.zero_()
        assert late_copy(target.data_ptr(), values.data_ptr(), target.numel(), None) == 0
        assert_same(operator(), expected)


@pytest.mark.parametrize("prefetch", [0, 8])
def test_a_chain_of_products_in_one_graph(prefetch):
    x = on_gpu(24, 512)
    shift = torch.eye(512, device="cuda").roll(1, 0).bfloat16()

    def chain():
        result = x
        for _ in range(100):
            result = og.gemm(result, shift, out_dtype="bf16", config={**SPLIT_K, "prefetch": prefetch})
        return result

    graph, result = captured(chain)
    graph.replay()
    assert_same(result, x.roll(100, 1))


def test_first_cuda_call_of_a_new_thread():
    a, b, out = on_gpu(24, 512), on_gpu(256, 512), torch.empty(24, 256, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(og.gemm, a, b, out=out).result()
    assert_same(out, product(a, b))


def test_a_child_forked_after_import_can_use_the_gpu():
    program = (
        "import os, torch, opengemm as og\n"
        "if os.fork() == 0:\n"
        "    a = torch.ones(24, 512, device='cuda').bfloat16()\n"
        "    print(og.gemm(a, a).unique().item(), flush=True)\n"
        "    os._exit(0)\n"
        "os.wait()\n"
    )
    assert subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True).stdout == "512.0\n"


@pytest.mark.parametrize("m, config", [(24, SPLIT_K), (4096, LARGE_TILES)])
def test_aligned_operands_need_no_memory_beyond_the_output(m, config):
    a, b, out = on_gpu(m, 768), on_gpu(4096, 768), torch.empty(m, 4096, device="cuda")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    og.gemm(a, b, out=out, config=config)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_more_than_2_to_the_31_elements():
    a = torch.zeros(262147, 8192, dtype=torch.bfloat16, device="cuda")
    a[-3:], b = on_gpu(3, 8192), on_gpu(16, 8192)
    assert_same(og.gemm(a, b)[-3:], product(a[-3:], b))
    assert_same(og.gemm(a[:, 1:], b[:, 1:])[-3:], product(a[-3:, 1:], b[:, 1:]))
    assert_same(og.rms_norm(a, b[0])[-3:], og.rms_norm(a[-3:], b[0]))
    for n in (8192, 8191):  # by TMA, and by threads
        x, w = a[:, :64].clone(), on_gpu(n, 64)
        assert_same(og.gemm(x, w, out=a[:, :n])[-3:], product(x[-3:], w, torch.bfloat16))


def test_a_small_view_with_a_huge_stride():
    a = torch.empty(2 * (2**30 + 256) + 256, dtype=torch.bfloat16, device="cuda").as_strided((3, 256), (2**30 + 256, 1))
    a.copy_(on_gpu(3, 256))
    b = on_gpu(16, 256)
    assert_same(og.gemm(a, b), product(a, b))
    assert_same(og.rms_norm(a, b[0]), og.rms_norm(a.contiguous(), b[0]))


def test_fp8_sums_are_promoted_unless_fast_accum():
    a = torch.full((4096, 24576), 0.75, device="cuda").to(torch.float8_e4m3fn)
    b = torch.full((1024, 24576), 1.25, device="cuda").to(torch.float8_e4m3fn)
    assert og.gemm(a, b).unique().tolist() == [23040]
    assert og.gemm(a[:8], b).unique().tolist() == [23040]
    assert og.gemm(a, b, fast_accum=True, config=LARGE_TILES).max() < 23040


def test_mixed_devices_are_refused():
    a = on_gpu(8, 128)
    with pytest.raises(ValueError, match="a is on cuda:0 and b is on cpu"):
        og.gemm(a, a.cpu())


def test_torchs_list_of_architectures_does_not_reach_our_builds(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")  # which has no wgmma
    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path))
    a, b = on_gpu(24, 136), on_gpu(72, 136)
    assert_same(og.gemm(a, b, config=LARGE_TILES), product(a, b))
    assert any(tmp_path.rglob("*.so"))
