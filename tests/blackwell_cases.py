"""The table of Blackwell kernels. Each row is compiled, and run in the simulator.

Between them the rows hold every format, and every legal pair of knob values: see blackwell/test_coverage.py.
"""

from opengemm.ops.gemm.sm100.knobs import step_k
from opengemm.ops.gemm.sm100.search import Shape
from tests.blackwell.space import config_of, problem_of
from tests.cases import gemm

PAIR = {"pair": True, "patch_rows": 2}
SWAP = {"swap_ab": True}
EIGHT = {"storers": 8}
STEAL = {"launch_control": True}
STREAM = {"stream_b": True}
PREFETCH = {"prefetch": 2}
DEEP = {"deep": True}


def patch(rows, cols):
    return {"patch_rows": rows, "patch_cols": cols}


def split(ways):
    return {"split_k": ways}


def row(dtype, rows, cols, *features, tail=32, order="row", arch="sm_100a", **options):
    """A tile of `rows` by `cols`, as the tensor cores see it, on a problem just large enough to wrap its rings.

    N ends inside a patch, and K ends `tail` values into a step.
    """
    knobs = {"pair": False, "patch_rows": 1, "patch_cols": 1, "split_k": 1}
    for feature in features:
        knobs.update(feature)
    shape = Shape(rows, cols, *(knobs.pop(name) for name in Shape._fields[2:]))
    if order == "col":
        options["column_major"] = True
    odd = order == "any"
    stand_in = problem_of(dtype, n=4096 + odd, **{k: v for k, v in options.items() if not k.startswith("repack")})
    config = config_of(stand_in, shape, **knobs)
    patch_n = config.block_n * config.cluster_n
    if shape.split_k > 1:  # a cluster has only one patch
        n, steps = max(8, patch_n - 8), shape.split_k * (config.stages + 1) - 1
    else:  # the tests give it at least two patches along M too
        n, steps = patch_n + min(patch_n, 72), max(3, config.stages // 4 + 1)
    k = (steps - 1) * step_k(stand_in.format) + tail
    return gemm(dtype, n - 3 * odd, k, str(config), arch=arch, **options)


BLACKWELL_CASES = [
    # The largest tiles
    row("bf16", 128, 256, PAIR, DEEP, tail=8),
    row("nvfp4", 128, 256, PAIR, EIGHT, STEAL, DEEP, tail=64),
    row("mxfp8", 128, 256, PAIR, patch(4, 2), SWAP, order="col"),
    row("mxfp8", 128, 256, EIGHT),
    # Block scales on tiles that start in the middle of an atom, and K that ends inside an MMA
    row("nvfp4", 128, 192, PAIR, patch(2, 2), EIGHT, DEEP, PREFETCH, tail=80),
    row("mxfp4", 128, 192, PAIR, patch(4, 1), SWAP, tail=96, out_dtype="f32"),
    row("mxfp8", 128, 64, PAIR, EIGHT, STEAL, DEEP, PREFETCH, tail=96, out_dtype="f16"),
    row("nvfp4", 128, 64, patch(1, 2), STREAM, tail=160, out_dtype="f32"),
    row("mxfp4", 128, 128, PAIR, patch(4, 2), EIGHT, STEAL, DEEP, PREFETCH, tail=256),
    row("mxfp4", 128, 128, patch(2, 1), SWAP, STREAM, tail=128, order="any", repack_a=True),
    # Multicast without pairs
    row("s8", 128, 8, patch(1, 2), SWAP, EIGHT, STEAL, DEEP, PREFETCH, tail=48),
    row("f16", 64, 16, patch(2, 1), SWAP, STEAL, DEEP, tail=16, order="col", out_dtype="f16"),
    row("e2m1", 128, 16, patch(1, 2), EIGHT, tail=128),
    row("tf32", 128, 32, patch(1, 2), EIGHT, STEAL, STREAM, DEEP, tail=4),
    row("e3m2", 64, 192, patch(1, 2), STEAL, STREAM, tail=128, out_dtype="bf16"),
    # Widths that fill the last round of tiles
    row("u8", 64, 48, STREAM, DEEP, tail=16),
    row("e4m3xe2m1", 128, 48, PAIR, SWAP, EIGHT, STEAL, PREFETCH, tail=128),
    row("e2m3", 64, 80, STREAM, tail=36, out_dtype="f16"),
    row("e5m2", 128, 80, PAIR, SWAP, EIGHT, STEAL, DEEP, PREFETCH, order="col"),
    row("e4m3xe5m2", 64, 96, STEAL, STREAM, DEEP, tail=112, out_dtype="bf16"),
    row("s8xu8", 128, 96, PAIR, SWAP, EIGHT, PREFETCH, tail=96, order="col", out_dtype="f32"),
    row("bf16", 64, 112, SWAP, STEAL, STREAM, tail=11, out_dtype="bf16"),
    row("e3m2xe2m3", 128, 112, PAIR, EIGHT, DEEP, PREFETCH, tail=128),
    row("u8xs8", 64, 144, SWAP, STEAL, STREAM, tail=3, order="col", out_dtype="bf16"),
    row("tf32", 128, 144, PAIR, EIGHT, DEEP, PREFETCH, tail=32, out_dtype="f16"),
    row("e2m1xe5m2", 64, 160, SWAP, STEAL, STREAM, tail=66),
    row("s8", 128, 160, PAIR, EIGHT, DEEP, PREFETCH, tail=128),
    row("f16", 64, 176, SWAP, STEAL, STREAM, tail=64, order="any"),
    row("e4m3", 128, 176, PAIR, EIGHT, DEEP, PREFETCH, out_dtype="bf16"),
    row("e4m3", 64, 208, STEAL, STREAM, order="col", repack_b=True),
    row("bf16", 128, 208, PAIR, SWAP, EIGHT, DEEP, PREFETCH, order="col", out_dtype="bf16"),
    row("u8", 64, 224, SWAP, STEAL, STREAM, PREFETCH, order="col", out_dtype="f16"),
    row("e2m1", 128, 224, PAIR, EIGHT, DEEP, tail=2, order="any"),
    row("e5m2xe3m2", 64, 240, SWAP, STEAL, STREAM, DEEP, tail=128, order="col"),
    row("f16", 128, 240, PAIR, EIGHT, PREFETCH, out_dtype="f16"),
    # Split-K
    row("bf16", 64, 8, split(2), SWAP, STREAM),
    row("e2m3xe4m3", 64, 8, split(3), PREFETCH, tail=128),
    row("u8", 128, 8, split(4), SWAP, STREAM, PREFETCH, order="col"),
    row("e4m3", 64, 8, split(8), SWAP, PREFETCH, out_dtype="bf16"),
    row("tf32", 128, 16, split(2), PAIR, SWAP, tail=1),
    row("e2m1", 64, 16, split(3), SWAP, STREAM, PREFETCH, tail=128),
    row("e5m2", 128, 16, split(4), PAIR, out_dtype="f16"),
    row("f16", 128, 16, split(8), SWAP, STREAM, PREFETCH),
    row("s8", 128, 32, split(2), PAIR, SWAP),
    row("bf16", 128, 32, split(3), PAIR, order="any"),
    row("e3m2", 64, 32, split(4), SWAP, STREAM, PREFETCH, tail=100),
    row("u8xs8", 64, 32, split(8)),
    row("mxfp8", 128, 64, split(2), SWAP, STREAM, PREFETCH),
    row("e2m3", 64, 64, split(3), STREAM, PREFETCH, tail=128),
    row("nvfp4", 128, 64, split(4), PAIR, SWAP, tail=48),
    row("bf16", 64, 64, split(8), PREFETCH, out_dtype="bf16"),
    row("f16", 64, 128, split(2), STREAM, PREFETCH),
    row("mxfp4", 128, 128, split(3), STREAM, DEEP, PREFETCH, tail=64),
    row("e4m3", 128, 128, split(4), SWAP, DEEP, order="col"),
    row("tf32", 128, 128, split(8), STREAM, DEEP, PREFETCH),
    row("bf16", 64, 256, split(2), SWAP, STREAM, DEEP),
    row("nvfp4", 128, 256, split(4), PREFETCH, tail=256),
    # The same kernel on sm_103a
    row("nvfp4", 128, 128, PAIR, STEAL, tail=192, arch="sm_103a"),
    row("e3m2xe4m3", 64, 48, patch(2, 2), tail=128, arch="sm_103a"),
]
