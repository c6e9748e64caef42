"""The Blackwell config space, in the tensor cores' terms."""

import dataclasses
import itertools

from opengemm.ops.gemm.op import GEMM
from opengemm.ops.gemm.sm100.knobs import BlackwellConfig, config_refusal
from opengemm.ops.gemm.sm100.search import SHAPES, Shape, most_stages
from opengemm.ops.gemm.tiling import Tiling


def config_of(problem, shape, swap_ab=False, storers=4, deep=False, **knobs):
    """With as many stages as the tuner would give it if `deep`, else with the fewest that are legal."""
    block = (shape.cols, shape.rows) if swap_ab else (shape.rows, shape.cols)
    cluster = (shape.patch_cols, shape.patch_rows) if swap_ab else (shape.patch_rows, shape.patch_cols)
    most = most_stages(problem, shape, swap_ab, storers)
    config = BlackwellConfig(*block, most, swap_ab, shape.split_k, *cluster, pair=shape.pair, storers=storers, **knobs)
    shallower = (dataclasses.replace(config, stages=stages) for stages in range(most if deep else 2, most))
    return next((each for each in shallower if config_refusal(problem, each) is None), config)


def shape_of(config):
    rows, cols, patch_rows, patch_cols = Tiling.of(config)
    return Shape(rows, cols, config.pair, patch_rows, patch_cols, config.split_k)


def knob_values(problem, config):
    shape = shape_of(config)
    others = {name: getattr(config, name) for name in ("swap_ab", "storers", "launch_control", "stream_b", "prefetch")}
    deep = config.stages == most_stages(problem, shape, config.swap_ab, config.storers)
    return {**shape._asdict(), **others, "deep": deep}


def knob_pairs(problem, config):
    return set(itertools.combinations(knob_values(problem, config).items(), 2))


def legal_configs(problem):
    """Every shape that the search knows, with every setting of the other knobs."""
    both = (False, True)
    for shape, swap_ab, storers, deep, launch_control, stream_b, prefetch in itertools.product(
        SHAPES, both, (4, 8), both, both, both, (0, 2)
    ):
        others = {"launch_control": launch_control, "stream_b": stream_b, "prefetch": prefetch}
        config = config_of(problem, shape, swap_ab, storers, deep, **others)
        if config_refusal(problem, config) is None:
            yield config


def problem_of(dtype, m=4096, n=4096, k=4096, arch="sm_100a", **options):
    return GEMM.call_for(arch, dtype, (m, n, k), **options).problem
