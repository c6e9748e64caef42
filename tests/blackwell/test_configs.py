"""Which configs are refused, and which the cost model chooses. Nothing here compiles."""

import itertools
import re

import pytest

from opengemm.formats.table import DTYPES
from opengemm.ops.gemm.sm100.kernel import BlackwellGemm
from opengemm.ops.gemm.sm100.knobs import accumulators
from opengemm.spec.fields import parse_fields
from opengemm.spec.gpu import Gpu, typical_gpu
from tests.blackwell.space import problem_of

KERNEL, B200 = BlackwellGemm(), typical_gpu("sm_100a")
USUAL = {"block_m": 128, "block_n": 128, "stages": 4}

REFUSALS = [
    ("bf16", "block_m=256", "for 256 rows, use block_m=128 cluster_m=2 pair=true"),
    ("bf16", "block_n=96 swap_ab=true", "block_n must be 64 or 128"),
    ("bf16", "block_m=64 cluster_m=2 pair=true", "block_m must be 128"),
    ("bf16", "block_m=64 storers=8", "block_m must be 128"),
    ("nvfp4", "block_m=64", "block_m must be 128 with block scales"),
    ("bf16", "block_n=0", "block_n must be a multiple of 8, up to 256"),
    ("bf16", "block_n=264", "block_n must be a multiple of 8, up to 256"),
    ("bf16", "block_m=12 swap_ab=true", "block_m must be a multiple of 8"),
    ("bf16", "block_n=24 cluster_m=2 pair=true", "multiple of 16"),
    ("s8", "block_n=24", "multiple of 16"),
    ("s8", "block_n=48 cluster_m=2 pair=true", "multiple of 32"),
    ("mxfp8", "block_n=96", "multiple of 64"),
    ("bf16", "cluster_m=4 cluster_n=4", "must be from 1 to 8"),
    ("bf16", "split_k=0", "must be from 1 to 8"),
    ("bf16", "pair=true", "pair needs an even cluster_m"),
    ("bf16", "pair=true cluster_m=2 swap_ab=true", "pair needs an even cluster_n"),
    ("bf16", "cluster_n=3", "a multicast slice"),
    ("bf16", "storers=6", "storers must be 4 or 8"),
    ("bf16", "stages=1", "stages must be from 2 to 32"),
    ("nvfp4", "split_k=8", "more than K's 4 steps of 256 values"),
    ("bf16", "split_k=2 launch_control=true", "need split_k=1"),
    ("bf16", "split_k=2 storers=8", "need split_k=1"),
    ("bf16", "stream_b=true cluster_m=2", "stream_b needs cluster_m=1"),
    ("bf16", "stages=7", "bytes of stages leave too little"),
    ("bf16", "block_n=256 stages=2 split_k=2", "partial sums do not fit"),
    ("bf16", "widths=0", "widths must be at least 1"),
    ("bf16", "widths=8", "each a multiple of 16 from 32 up"),
    ("nvfp4", "widths=3", "each a multiple of 64 from 32 up"),
    ("bf16", "multipliers=2", "has no field 'multipliers'"),
]


def favourite(dtype, m, n, k, **options):
    return KERNEL.candidates(problem_of(dtype, m, n, k, **options), B200)[0]


def ctas(config, m, n):
    return -(-m // config.block_m) * -(-n // config.block_n) * config.split_k


@pytest.mark.parametrize(("dtype", "knobs", "reason"), REFUSALS)
def test_refusal_names_its_cause(dtype, knobs, reason):
    problem = problem_of(dtype, k=1024)
    KERNEL.parse_config(problem, USUAL)
    with pytest.raises(ValueError, match=re.escape(reason)):
        KERNEL.parse_config(problem, {**USUAL, **parse_fields(knobs)})


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_problem_has_legal_and_distinct_candidates(dtype):
    sizes = itertools.product((1, 100, 2**30), (1, 520, 2**30), (32, 2**30))
    for number, (m, n, k) in enumerate(sizes):
        problem = problem_of(dtype, m, n, k, column_major=number % 3 == 0, out_dtype=DTYPES[dtype].out)
        candidates = KERNEL.candidates(problem, Gpu("any", "sm_100a", 2 if number % 4 == 0 else 148))
        assert len(set(candidates)) == len(candidates) > 0
        assert {KERNEL.config_refusal(problem, config) for config in candidates} == {None}


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_products_get_the_largest_mma(dtype):
    config = favourite(dtype, 8192, 8192, 8192)
    assert (config.block_m, config.block_n, config.pair, config.split_k, config.swap_ab) == (128, 256, True, 1, False)
    assert config.stages >= 5


@pytest.mark.parametrize("dtype", ["bf16", "e4m3", "nvfp4"])
@pytest.mark.parametrize("m", [1, 16])
def test_few_rows_are_split_to_keep_enough_sms_reading(dtype, m):
    config = favourite(dtype, m, 2112, 7168)
    assert config.swap_ab or dtype == "nvfp4"  # whose tiles are 64 wide either way
    assert config.split_k > 1
    # By the model's rates, a third of the SMs can draw all that DRAM gives.
    assert B200.sms / 3 <= ctas(config, m, 2112) <= B200.sms


@pytest.mark.parametrize("size", [512, 1024, 2048])
def test_middle_sizes_fill_the_gpu_once(size):
    assert 0.8 * B200.sms <= ctas(favourite("bf16", size, size, size), size, size) <= B200.sms


def test_a_column_major_result_is_swapped_so_that_tma_can_store_it():
    assert favourite("bf16", 4096, 4096, 512, column_major=True).swap_ab
    assert not favourite("bf16", 4096, 4096, 512).swap_ab


def test_the_tuner_meets_the_knobs_that_the_model_cannot_rank():
    first = KERNEL.candidates(problem_of("bf16"), B200)[:8]
    assert {config.launch_control for config in first} == {False, True}
    assert {config.storers for config in first} == {4, 8}
    assert {config.stream_b for config in KERNEL.candidates(problem_of("bf16", m=16), B200)[:8]} == {False, True}


def test_one_config_serves_its_bucket_by_its_widths():
    assert favourite("bf16", 1536, 4096, 7168).widths > 1


def test_with_block_factors_the_sums_of_many_rows_are_not_swapped():
    assert not favourite("e4m3", 2048, 4096, 4096, scales="block").swap_ab


def test_clusters_that_have_several_tiles_take_them_over():
    assert favourite("bf16", 8192, 8192, 8192).launch_control
    assert not favourite("bf16", 1024, 1024, 1024).launch_control


@pytest.mark.parametrize("m", [512, 16384])
def test_a_pair_shares_the_many_rows_that_a_prepared_weight_multiplies(m):
    config = favourite("bf16xint4", m, 14336, 4096)
    assert config.fused_decode and config.pair


@pytest.mark.parametrize(("dtype", "width", "count"), [("bf16", 256, 2), ("nvfp4", 192, 2), ("nvfp4", 256, 1)])
def test_accumulators_are_doubled_where_they_fit(dtype, width, count):
    problem = problem_of(dtype)
    assert accumulators(problem, KERNEL.parse_config(problem, {**USUAL, "block_n": width, "stages": 3})) == count


@pytest.mark.parametrize(
    ("dtype", "k", "copies"), [("mxfp8", 32, False), ("mxfp4", 64, False), ("nvfp4", 192, False), ("mxfp4", 96, True)]
)
def test_scales_are_copied_only_when_k_ends_inside_an_mma(dtype, k, copies):
    problem = problem_of(dtype, k=k)
    assert KERNEL.needs_workspace(problem, KERNEL.candidates(problem, B200)[0]) == copies
