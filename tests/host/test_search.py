"""Every problem has configs that the tuner may try, on every architecture, and a place of its own in the store."""

import itertools

import pytest

import opengemm as og
from opengemm.ops.gemm.op import GEMM, GROUPED_GEMM
from opengemm.spec.fields import from_fields, to_fields
from opengemm.spec.gpu import SHARED_KIB, typical_gpu
from opengemm.spec.problem import BUCKETS
from opengemm.tuning.store import store_config, stored_config

FEATURES = [
    {},
    {"layout": "nn"},
    {"layout": "tn", "column_major": True},
    {"layout": "tt", "batch": 5},
    {"bias": True, "activation": "geglu", "layout": "nn"},
    {"activation": "swiglu", "column_major": True},
    {"beta": 1.0, "batch_invariant": True},
]
SHAPES = [(1, 2, 32), (16, 16, 128), (200, 4096, 4096), (8192, 48, 256), (4096, 4096, 64)]


def candidates(op, arch, dtype, shape, **options):
    problem = op.call_for(arch, dtype, shape, **options).problem
    assert from_fields(op.problem_type, to_fields(problem), "problem") == problem
    kernel = op.kernel_for(problem)
    found = kernel.candidates(problem, typical_gpu(arch))
    assert found, problem
    assert all(kernel.config_refusal(problem, config) is None for config in found)
    return found


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_every_format_has_a_kernel(arch):
    for dtype, shape in itertools.product([*og.DTYPES, "f32", "bf16xint4", "f16xnvfp4", "bf16xint4_g2"], SHAPES[:3]):
        candidates(GEMM, arch, dtype, shape)


@pytest.mark.parametrize("arch", ["sm_86", "sm_90a", "sm_100a"])
def test_every_feature_has_a_kernel(arch):
    formats = [("bf16", {}), ("s8", {"scales": "row", "out_dtype": "bf16"}), ("e4m3", {"scales": "block"}), ("f32", {})]
    for (dtype, scales), features, shape in itertools.product(formats, FEATURES, SHAPES):
        candidates(GEMM, arch, dtype, shape, **scales, **features)
        if not features.keys() & {"batch", "beta"}:
            candidates(GROUPED_GEMM, arch, dtype, (*shape, 8), **scales, **features)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a"])
@pytest.mark.parametrize("dtype", ["bf16", "bf16xint4"])
def test_batch_invariance_leaves_one_kernel_and_no_split_of_k(arch, dtype):
    assert any(config.split_k > 1 for config in candidates(GEMM, arch, dtype, (1, 1024, 8192)))
    found = [candidates(GEMM, arch, dtype, (m, 1024, 8192), batch_invariant=True) for m in (1, 4096)]
    assert len({(type(config), config.split_k) for config in itertools.chain(*found)}) == 1


def test_few_rows_decode_in_the_kernel_and_many_in_a_pass():
    for dtype in ("nvfp4", "e4m3"):
        found = [candidates(GEMM, "sm_80", dtype, (m, 4096, 4096))[0] for m in (16, 4096)]
        assert [config.fused_decode for config in found] == [True, False]


@pytest.mark.parametrize("dtype", ["bf16xint4", "f16xint4z_g32", "bf16xnvfp4", "bf16xmxfp4", "bf16xe4m3"])
def test_hopper_decodes_a_prepared_weight_in_the_kernel_at_any_number_of_rows(dtype):
    found = {m: candidates(GEMM, "sm_90a", dtype, (m, 4096, 4096)) for m in (1, 230, 8192)}
    assert all(config.fused_decode for config in itertools.chain(*found.values()))
    assert [configs[0].wgmma for configs in found.values()] == [False, True, True]


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_no_candidate_for_a_prepared_weight_needs_a_workspace_in_any_bucket(arch):
    formats = ["bf16xint4", "f16xint4z_g32", "bf16xnvfp4", "bf16xmxfp4", "bf16xe4m3"]
    for m, dtype in itertools.product(BUCKETS, formats):
        problem = GEMM.call_for(arch, dtype, (m, 4096, 4096)).problem
        kernel = GEMM.kernel_for(problem)
        assert {kernel.needs_workspace(problem, x) for x in kernel.candidates(problem, typical_gpu(arch))} == {False}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a"])
def test_quantised_experts_are_decoded_in_the_kernel_however_many_rows_they_have(arch):
    for options in ({}, {"gather": True, "activation": "swiglu", "gate_layout": "halves"}):
        found = candidates(GROUPED_GEMM, arch, "bf16xmxfp4", (65536, 5760, 2880, 8), **options)
        assert all(config.fused_decode for config in found)


@pytest.mark.parametrize("shape", [(384, 4608, 3584), (512, 2048, 8192), (1024, 4096, 4096)])
def test_hopper_does_not_multicast_a_for_a_few_rows_of_tiles(shape):
    assert candidates(GEMM, "sm_90a", "bf16", shape, out_dtype="bf16")[0].cluster_n == 1


def test_each_feature_has_its_own_entry_in_the_store():
    options = [*FEATURES, *({"scales": kind} for kind in ("tensor", "row", "block")), {"portable": True}, {"alpha": 2}]
    gpu = typical_gpu("sm_100a")
    for each in options:
        problem = GEMM.call_for(gpu.arch, "e4m3", (256, 256, 256), **each).problem
        assert stored_config(GEMM, problem, gpu) is None
        config = GEMM.kernel_for(problem).candidates(problem, gpu)[0]
        store_config(GEMM, problem, gpu, config, 1.0)
        assert stored_config(GEMM, problem, gpu) == config
