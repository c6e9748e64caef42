"""What og.gemm refuses, and how it sorts what it takes into problems."""

import numpy as np
import pytest
import torch

import opengemm as og
from opengemm.codegen.render import jit_source
from opengemm.ops.gemm.op import GEMM
from opengemm.spec.gpu import typical_gpu
from opengemm.spec.layout import Layout

A, B = torch.zeros(8, 64, dtype=torch.bfloat16), torch.zeros(16, 64, dtype=torch.bfloat16)
FP8, PLAIN_SCALES = og.quantize(A, "mxfp8")
SCALES = og.to_blocked(PLAIN_SCALES)
TILE = {"block_m": 128, "block_n": 128, "stages": 4}
PAIRS = {"gate_layout": "interleaved"}


def problem(a=A, b=B, out=None, **options):
    tensors = {name: Layout.of(tensor) for name, tensor in (("a", a), ("b", b), ("out", out)) if tensor is not None}
    return GEMM.bind("sm_90a", tensors, **options).problem


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"b": B[:, :32]}, ValueError, "has K=64 and b .* has K=32"),
        ({"b": B.T}, ValueError, r"pass b\.T"),
        ({"a": A[0]}, ValueError, "a must be a matrix"),
        ({"a": np.zeros((8, 64))}, TypeError, "a must be a torch.Tensor, got ndarray"),
        ({"b": None}, TypeError, "b must be a torch.Tensor"),
        ({"a": A.float().to_sparse()}, TypeError, "a must be a dense tensor"),
        ({"a": torch.zeros(8, 64, dtype=torch.cfloat).conj().imag}, ValueError, "resolve_neg"),
        ({"a": A.double()}, TypeError, r"a is torch.float64.*bfloat16\(\)"),
        ({"b": B.half()}, TypeError, "a is bf16 and b is f16"),
        ({"b": B.to("meta")}, ValueError, "a is on cpu and b is on meta"),
        ({}, ValueError, r"a is on cpu.*a\.cuda\(\)"),
        ({"out": torch.zeros(16, 8)}, ValueError, r"out has shape \[16, 8\], but the product is \[8, 16\]"),
        ({"out": torch.zeros(8, 16).double()}, TypeError, "out is torch.float64"),
        ({"out": torch.zeros(1, 16).expand(8, 16)}, ValueError, "out has strides"),
        ({"out": torch.zeros(8, 16), "out_dtype": "bf16"}, TypeError, "out_dtype is bf16"),
        ({"out_dtype": "s32"}, TypeError, "out_dtype is s32"),
        ({"out_dtype": ["f32"]}, ValueError, "out_dtype must be one of"),
        ({"fast_accum": "no"}, TypeError, "fast_accum"),
        ({"sfa": SCALES}, ValueError, "both or neither"),
        ({"a": FP8, "b": FP8, "atype": "mxfp8"}, ValueError, "pass sfa and sfb"),
        ({"a": FP8, "b": FP8, "sfa": PLAIN_SCALES, "sfb": SCALES}, ValueError, r"to_blocked\(sfa\), or sfa.flatten"),
        ({"a": FP8, "b": FP8, "sfa": SCALES, "sfb": SCALES[:256]}, ValueError, "sfb has 256 scales"),
        ({"a": A[None, None]}, ValueError, "og.linear takes any leading dimensions"),
        ({"a": A.expand(2, -1, -1), "b": B.expand(3, -1, -1)}, ValueError, "batches of different sizes"),
        ({"a": FP8[None], "b": FP8, "sfa": SCALES, "sfb": SCALES}, ValueError, "mxfp8 takes matrices, not batches"),
        ({"alpha": torch.ones(())}, TypeError, "alpha must be a number.*scale_a"),
        ({"alpha": float("inf")}, ValueError, "alpha must be finite"),
        ({"beta": 1}, ValueError, "c is None"),
        ({"beta": 1, "c": torch.zeros(16, 8)}, ValueError, r"c has shape \[16, 8\].*\[8, 16\]"),
        ({"bias": torch.zeros(8)}, ValueError, r"bias has shape \[8\], and must be \[16\]"),
        ({"bias": torch.zeros(16).double()}, TypeError, "bias is torch.float64"),
        ({"activation": torch.relu}, ValueError, "activation must be None or one of relu"),
        ({"b": B[:15], "activation": "swiglu", **PAIRS}, ValueError, "b has 15 rows"),
        ({"activation": "geglu", **PAIRS, "out": torch.zeros(8, 16)}, ValueError, r"the product is \[8, 8\]"),
        ({"scale_a": torch.ones(8)}, ValueError, r"scale_a has shape \[8\]. It must be one value, \[8, 1\]"),
        ({"scale_b": torch.ones(1, 16)}, ValueError, r"scale_b has shape \[1, 16\].*\[16, 1\] for a factor per row"),
        ({"scale_b": torch.ones(16, 1).half()}, TypeError, r"use scale_b.float\(\)"),
        ({"scale_a": PLAIN_SCALES}, TypeError, "block scales go in sfa and sfb"),
        ({"a": A.repeat(1, 4), "b": B.repeat(1, 4), "scale_a": torch.ones(8, 2)}, ValueError, "is for e4m3 and e5m2"),
        ({"a": A.char(), "b": B.char(), "alpha": 2, "out_dtype": "s32"}, TypeError, "s8 with factors"),
        ({"b": og.quantize(B, "e4m3"), "atype": "bf16xe4m3"}, TypeError, "as og.prepare_weight returns it"),
        ({"b": og.quantize(B, "e4m3")}, TypeError, "weight-only operand with og.prepare_weight"),
        ({"b": og.prepare_weight(B, dtype="f16")}, TypeError, "prepared for torch.float16"),
        ({"b": og.prepare_weight(B[:, :60])}, ValueError, "must have the same K"),
        ({"b": og.prepare_weight(B), "scale_b": torch.ones(())}, ValueError, "brings its own scales"),
    ],
)
def test_refusals_name_the_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        og.gemm(**{"a": A, "b": B, **arguments})


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"b": B}, ValueError, r"b \[groups, N, K\]"),
        ({"b": B.T.expand(2, -1, -1)}, ValueError, r"pass b\.mT"),
        ({"b": og.prepare_weight(B)}, ValueError, r"b \[groups, N, K\]"),
        ({"a": FP8, "b": FP8.expand(2, -1, -1), "atype": "mxfp8"}, ValueError, "no block-scaled format such as mxfp8"),
        ({"offsets": None}, TypeError, "offsets must be a torch.Tensor"),
        ({"offsets": [0, 3, 8]}, TypeError, "offsets must be a torch.Tensor, got list"),
        ({"offsets": torch.tensor([0, 3, 8])}, TypeError, r"offsets.int\(\)"),
        ({"offsets": torch.tensor([3, 8]).int()}, ValueError, r"2 groups need \[3\]"),
        ({"scale_b": torch.ones(2)}, ValueError, "each shape may have 2 in front"),
    ],
)
def test_grouped_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        og.grouped_gemm(**{"a": A, "b": B.expand(2, -1, -1), "offsets": torch.tensor([0, 3, 8]).int(), **arguments})


WAYS_IN = {
    "gemm": lambda **options: og.gemm(A, B, **options),
    "emit": lambda **options: og.emit("gemm", A, B, file=False, **options),
    "emit_kernel": lambda **options: og.emit_kernel(A, B, file=False, **options),
    "linear": lambda **options: og.linear(A, B, **options),
    "grouped_gemm": lambda **options: og.grouped_gemm(A, B[None], torch.tensor([0, 8]).int(), **options),
}


@pytest.mark.parametrize("way", ["gemm", "emit", "emit_kernel"])
def test_c_is_never_ignored_unasked(way):
    with pytest.raises(ValueError, match="pass beta=1 to add c"):
        WAYS_IN[way](c=torch.zeros(8, 16))


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize(
    "activation, gate_layout, error, message",
    [
        ("swiglu", None, ValueError, 'gate_layout="interleaved".*gate_layout="halves"'),
        (" GeGLU", "pairs", ValueError, "gate_layout is 'pairs'"),
        ("silu", "interleaved", ValueError, "gate_layout is for swiglu"),
        (None, "interleaved", ValueError, "gate_layout is for swiglu"),
    ],
)
def test_a_gates_layout_is_never_guessed(way, activation, gate_layout, error, message):
    with pytest.raises(error, match=message):
        WAYS_IN[way](activation=activation, gate_layout=gate_layout)


@pytest.mark.parametrize("dtype, longest", [("u8", 33025), ("s8", 131071), ("s8xu8", 65793), ("u8xs8", 65793)])
def test_integer_sums_that_could_wrap_are_refused_unless_s32_is_asked_for(dtype, longest):
    def bound(k, **options):
        return GEMM.call_for("sm_90a", dtype, (8, 8, k), **options).problem

    assert (bound(longest).out, bound(longest, out_dtype="f32").out) == ("s32", "f32")
    assert bound(longest + 1, out_dtype="s32").k == longest + 1
    for options in ({}, {"out_dtype": "f32"}, {"scales": "row"}):
        with pytest.raises(ValueError, match=f"can overflow beyond K={longest}"):
            bound(longest + 1, **options)


def test_interleave_takes_packed_codes_and_stacks_of_experts():
    gate, up = torch.arange(8, dtype=torch.uint8).view(2, 2, 2, 1).view(torch.float4_e2m1fn_x2)
    assert og.interleave(gate, up, dim=-2).view(torch.uint8).flatten(1).tolist() == [[0, 4, 1, 5], [2, 6, 3, 7]]


def test_linear_and_interleave_refusals():
    with pytest.raises(ValueError, match=r"x is \[8, 64\] and weight is \[64, 16\]"):
        og.linear(A, B.T)
    with pytest.raises(TypeError, match="x must be a bf16, f16 or f32 tensor"):
        og.linear(FP8, FP8)
    with pytest.raises(ValueError, match="they must be alike"):
        og.interleave(A, B)


@pytest.mark.parametrize(
    "config, message",
    [
        ({**TILE, "blok_k": 1}, "no field 'blok_k'"),
        ({"block_m": 128}, "lacks block_n, stages"),
        ({**TILE, "stages": "4; evil()"}, "stages must be an integer"),
        ({**TILE, "stages": 9}, "shared memory"),
        ({**TILE, "block_m": 64}, "block_m must be a multiple of 128"),
        ({**TILE, "block_m": 256, "block_n": 256}, "spill"),
        ({**TILE, "split_k": 2}, "split_k is more than"),
        ({**TILE, "cluster_m": 0}, "from 1 to 8"),
        ("fast", "must be a dict"),
    ],
)
def test_bad_configs_are_refused_before_anything_is_built(config, message):
    with og.simulator("sm_90a"), pytest.raises((TypeError, ValueError), match=message):
        og.gemm(A, B, config=config)


def test_m_is_not_compiled_in_and_falls_into_13_buckets():
    calls = [GEMM.call_for("sm_90a", "bf16", (m, 1024, 1024)) for m in range(1, 3001)]
    assert len({call.problem for call in calls}) == 13
    assert all(call.sizes["m"] <= call.problem.m for call in calls)
    config = GEMM.kernel_for(calls[0].problem).parse_config(calls[0].problem, TILE)
    assert jit_source(GEMM, calls[0], config) == jit_source(GEMM, calls[-1], config)


@pytest.mark.parametrize("k", [64, 67])
@pytest.mark.parametrize("out", [lambda m: torch.empty(m, 16), lambda m: torch.empty(16, m).T], ids=["rows", "columns"])
def test_every_m_of_a_bucket_is_one_problem(k, out):
    b = torch.empty(16, k)
    assert len({problem(torch.empty(m, k), b, out(m)) for m in range(2, 9)}) == 1
    assert problem(torch.empty(1, k), b) == problem(torch.empty(8, k), b)


def test_whatever_changes_the_kernel_changes_the_problem():
    problems = [
        problem(),
        problem(A.half(), B.half()),
        problem(out_dtype="bf16"),
        problem(out=torch.empty(16, 8).T),
        problem(out=torch.empty(8, 17)[:, 1:]),
        problem(a=A.T.contiguous().T),
        problem(b=torch.empty(16, 65, dtype=B.dtype)[:, 1:]),
        problem(FP8, FP8),
        problem(FP8, FP8, fast_accum=True),
    ]
    assert len(set(problems)) == len(problems)
    assert problem(fast_accum=True) == problem()


@pytest.mark.parametrize("dtype", ["bf16", "tf32", "s8", "e4m3"])
@pytest.mark.parametrize("column_major", [False, True])
def test_every_shape_has_candidates(dtype, column_major):
    for shape in np.ndindex(3, 3, 2):
        sizes = [(1, 300, 2**30)[index] for index in shape]
        call = GEMM.call_for("sm_90a", dtype, sizes, column_major=column_major)
        kernel = GEMM.kernel_for(call.problem)
        candidates = kernel.candidates(call.problem, typical_gpu("sm_90a"))
        assert len(set(candidates)) == len(candidates) > 0
        assert not any(kernel.config_refusal(call.problem, config) for config in candidates)
