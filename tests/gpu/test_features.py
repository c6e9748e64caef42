"""Batch invariance, and batches, groups and prepared weights with graphs, streams and large sizes."""

import pytest
import torch

import opengemm as og
from opengemm.compat import kernel_set as ks
from opengemm.ops.gemm.op import GEMM
from opengemm.runtime.plan import build_plan
from opengemm.spec.gpu import gpu_of
from opengemm.verify.trial import Trial
from tests.exact import assert_same, product
from tests.gpu.test_launch import captured, on_gpu
from tests.operators.test_batches import grouped_products, products

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    "dtype, options",
    [
        ("bf16", {"bias": True, "activation": "gelu"}),
        ("tf32", {}),
        ("e4m3", {"scales": "block"}),
        ("bf16xint4", {}),
        ("nvfp4", {}),
        ("f16", {"portable": True}),
    ],
)
def test_batch_invariant_rows_have_the_same_bits_at_any_m_and_with_any_config(dtype, options):
    results, configs = [], set()
    for m in (1, 100, 4096):
        call = GEMM.call_for("sm_90a", dtype, (m, 1024, 2048), batch_invariant=True, out_dtype="f32", **options)
        tensors = Trial(GEMM, call, GPU, seed=m).tensors
        first = results[0][0] if results else tensors
        for name in tensors.keys() - {"out"}:
            if name == "sfa":  # the scales of row 0
                tensors[name].view(torch.uint8).view(-1, 512)[:32, :4] = (
                    first[name].view(torch.uint8).view(-1, 512)[:, :4]
                )
            else:
                tensors[name][: len(first[name])] = first[name]
        for config in GEMM.kernel_for(call.problem).candidates(call.problem, gpu_of(GPU))[:4:3]:
            build_plan(GEMM, call, config).run(call, tensors)
            results.append((tensors, tensors["out"][0].clone()))
            configs.add(config)
    assert len(configs) > 3
    for _, row in results[1:]:
        assert_same(row, results[0][1])


def test_a_graph_follows_changing_offsets():
    a, b = on_gpu(700, 384), on_gpu(12, 256, 384)
    offsets = torch.zeros(13, dtype=torch.int32, device="cuda")
    graph, result = captured(lambda: og.grouped_gemm(a, b, offsets))
    for seed in range(30):
        inner = torch.randint(701, (11,), generator=torch.Generator().manual_seed(seed)).sort().values.tolist()
        offsets.copy_(torch.tensor([0, *inner, 700]))
        graph.replay()
        assert_same(result, grouped_products(a, b, [0, *inner, 700]))


def test_a_graph_with_a_prepared_weight_sees_new_inputs():
    weight = og.prepare_weight(on_gpu(512, 1024), "mxfp4")
    for m in (8, 600):
        x = on_gpu(m, 1024)
        graph, result = captured(lambda x=x: og.linear(x, weight))
        x.copy_(on_gpu(m, 1024, seed=1))
        graph.replay()
        assert_same(result, product(x, weight.dequantize(), torch.bfloat16))


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("k", [16, 5])
def test_more_products_than_a_grid_has_rows(portable, k):
    a, b = on_gpu(70001, 3, k), on_gpu(70001, 8, k)
    assert_same(og.gemm(a, b, portable=portable), products(a, b))


@pytest.mark.parametrize("portable", [False, True])
def test_more_than_2_to_the_31_elements(portable):
    a = torch.zeros(262147, 8192, dtype=torch.bfloat16, device="cuda")
    a[-3:], b = on_gpu(3, 8192), on_gpu(2, 16, 8192)
    offsets = torch.tensor([0, 5, len(a)], dtype=torch.int32, device="cuda")
    assert_same(og.grouped_gemm(a, b, offsets, portable=portable)[-3:], product(a[-3:], b[1]))
    batches = a.as_strided((2, 3, 8192), (262144 * 8192, 8192, 1))
    assert_same(og.gemm(batches, b, portable=portable), products(batches, b))
    x, w = a[:, :64].clone(), on_gpu(8192, 64)
    expected = (product(x[-3:], w) + a[-3:]).bfloat16()
    assert_same(og.gemm(x, w, out=a, c=a, beta=1, portable=portable)[-3:], expected)


def test_the_adapter_launches_on_the_stream_that_it_is_given():
    a, b, values = torch.zeros(24, 512, dtype=torch.bfloat16, device="cuda"), on_gpu(512, 256), on_gpu(24, 512)
    c, stream = torch.empty(24, 256, dtype=torch.bfloat16, device="cuda"), torch.cuda.Stream()
    ks.gemm.gemm(c, a, b, 24, 256, 512)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        a.copy_(values)
    ks.gemm.gemm(c, a, b, 24, 256, 512, stream=stream.cuda_stream)
    stream.synchronize()
    assert_same(c, product(values, b.T, torch.bfloat16))
