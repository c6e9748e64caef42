"""What the tuner can propose compiles without spills or warnings.

By default a seeded sample is compiled. OPENGEMM_TEST_ALL=1 compiles every variant, the widest tiles first, which
takes over an hour of one core.
"""

import collections
import dataclasses
import functools
import itertools
import os
import random

import pytest

from opengemm.codegen.render import jit_source
from opengemm.formats.table import DTYPES
from opengemm.ops.gemm.op import GEMM
from opengemm.ops.gemm.sm100.kernel import BlackwellGemm
from opengemm.ops.gemm.sm100.knobs import config_refusal
from opengemm.ops.gemm.sm100.search import SHAPES
from opengemm.ops.gemm.tiling import Tiling
from opengemm.sim.host.build import build
from opengemm.spec.gpu import typical_gpu
from tests.blackwell.space import config_of, problem_of
from tests.nvcc.test_compile import complaints

_SAMPLE = 4
_ORDERS = ({}, {"column_major": True}, {"n": 4097})
_ALIKE_SHAPES = [
    [shape for shape in SHAPES if (shape.cols, shape.split_k > 1) == key]
    for key in sorted({(shape.cols, shape.split_k > 1) for shape in SHAPES})
]


def variant_of(problem, config):
    """What decides a storer's registers, and how many it may have. The other roles need few."""
    sums = "s32" if problem.format.a.is_integer else "f32"
    result = "x16" if problem.out_element.bits == 16 else problem.out
    schedule = "split" if config.split_k > 1 else "stealing" if config.launch_control else "static"
    order = f"{problem.out_order}{'-swapped' * config.swap_ab}"
    return Tiling.of(config).cols, f"{config.storers}storers-{schedule}-{order}-{sums}to{result}"


def some_configs(problem, draw):
    """One of each width, with each setting of the knobs that `variant_of` reads."""
    for shapes in _ALIKE_SHAPES:
        for swap_ab, storers, steals in itertools.product((False, True), (4, 8), (False, True)):
            if shapes[0].split_k == 1 or (storers, steals) == (4, False):
                for shape in draw.sample(shapes, len(shapes)):
                    config = config_of(problem, shape, swap_ab, storers, deep=True, launch_control=steals)
                    if config_refusal(problem, config) is None:
                        narrowing = dataclasses.replace(config, widths=draw.choice((1, 2, 5)))
                        yield config if config_refusal(problem, narrowing) else narrowing
                        break


@functools.cache
def examples():
    """A problem and a config for each variant. All else about them is drawn at random."""
    draw, found = random.Random(0), collections.defaultdict(list)
    for (dtype, entry), order in itertools.product(DTYPES.items(), _ORDERS):
        for result in ("f32", draw.choice(("bf16", "f16")), *(["s32"] if entry.a.is_integer else [])):
            problem = problem_of(dtype, out_dtype=result, **order)
            for config in some_configs(problem, draw):
                found[variant_of(problem, config)].append((problem, config))
    return {variant: draw.choice(pairs) for variant, pairs in found.items()}


def chosen():
    variants = sorted(examples(), reverse=True)
    return variants if os.environ.get("OPENGEMM_TEST_ALL") == "1" else random.Random(0).sample(variants, _SAMPLE)


@pytest.mark.parametrize("variant", chosen(), ids="{0[0]}cols-{0[1]}".format)
def test_variant_compiles_without_spills_or_warnings(variant):
    problem, config = examples()[variant]
    assert complaints(build(jit_source(GEMM, GEMM.typical_call(problem), config)).log) == []


@pytest.mark.parametrize("dtype", ["bf16", "s8", "nvfp4"])
def test_the_tuner_proposes_no_other_variant(dtype):
    for order, m in itertools.product(_ORDERS, (1, 200, 4096)):
        problem = problem_of(dtype, m, **order)
        candidates = BlackwellGemm().candidates(problem, typical_gpu("sm_100a"))
        assert {variant_of(problem, config) for config in candidates} <= examples().keys()
