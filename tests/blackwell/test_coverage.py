"""The table of cases covers the config space."""

from opengemm.formats.table import DTYPES
from opengemm.ops.gemm.problem import OUT_ORDERS, OUT_TYPES
from opengemm.ops.gemm.sm100.kernel import BlackwellGemm
from opengemm.ops.gemm.sm100.search import SHAPES
from opengemm.spec.gpu import typical_gpu
from tests.blackwell.space import knob_pairs, knob_values, legal_configs, problem_of, shape_of
from tests.blackwell_cases import BLACKWELL_CASES

B200_CASES = [case for case in BLACKWELL_CASES if case.problem.arch == "sm_100a"]


def test_every_legal_pair_of_knob_values_has_a_row():
    # No format allows a shape that bf16 does not.
    problem = problem_of("bf16")
    legal = set().union(*(knob_pairs(problem, config) for config in legal_configs(problem)))
    covered = set().union(*(knob_pairs(case.problem, case.config) for case in B200_CASES))
    assert len(legal) > 500
    assert sorted(legal - covered) == []


def test_the_space_that_is_covered_is_the_tuners():
    problem = problem_of("bf16")
    assert {shape_of(config) for config in legal_configs(problem)} == set(SHAPES)
    config = B200_CASES[0].config
    in_other_words = {"block_m", "block_n", "cluster_m", "cluster_n", "stages"}
    in_other_words.add("fused_decode")  # which is for prepared weights, and has its rows among the features
    in_other_words.add("widths")  # which has its rows in test_widths.py
    assert set(vars(config)) - in_other_words <= set(knob_values(problem, config))
    for dtype in DTYPES:
        for m in (1, 200, 4096):
            candidates = BlackwellGemm().candidates(problem_of(dtype, m), typical_gpu("sm_100a"))
            assert {shape_of(config) for config in candidates} <= set(SHAPES)


def test_every_format_has_a_row():
    assert {case.problem.dtype for case in B200_CASES} >= set(DTYPES)


def test_every_kind_of_mma_runs_with_pairs_and_without():
    kinds = {(BlackwellGemm().context(case.problem, case.config)["mma"].kind, case.config.pair) for case in B200_CASES}
    assert len(kinds) == 2 * len(("f16", "tf32", "i8", "f8f6f4", "mxf8f6f4", "mxf4", "mxf4nvf4"))


def test_every_output_is_written_both_ways_round():
    for swap_ab in (False, True):
        problems = [case.problem for case in B200_CASES if case.config.swap_ab == swap_ab]
        assert {problem.out for problem in problems} == set(OUT_TYPES)
        assert {problem.out_order for problem in problems} == set(OUT_ORDERS)
        assert any(problem.repack_a for problem in problems)
        assert any(problem.repack_b for problem in problems)
