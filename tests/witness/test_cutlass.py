"""CUTLASS's GEMMs, which run on real B200s and RTX 5090s, must be right in the simulator. Each compiles for minutes."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from opengemm import sim
from tests.probes.formats import aligned, blocked, operand, scales

PACKAGE = importlib.util.find_spec("cutlass_library")
pytestmark = pytest.mark.skipif(PACKAGE is None, reason="needs: pip install --no-deps nvidia-cutlass==4.2.0.0")

# CUTLASS's operand type, its alignment, the tile's N and K, the cluster's N; then element, scale and block.
GEMMS = {
    "bf16": ("bfloat16_t", 8, 128, 64, 2, "bf16", None, 0),
    "e3m2": ("float_e3m2_t", 128, 128, 128, 1, "e3m2", None, 0),
    "e2m3": ("float_e2m3_t", 128, 256, 128, 1, "e2m3", None, 0),
    "e2m1": ("float_e2m1_t", 128, 128, 128, 1, "e2m1", None, 0),
    "nvfp4": ("nv_float4_t<float_e2m1_t>", 32, 256, 256, 1, "e2m1", "e4m3", 16),
    "mxfp8": ("mx_float8_t<float_e4m3_t>", 16, 192, 128, 1, "e4m3", "ue8m0", 32),
    "mxfp4": ("mx_float4_t<float_e2m1_t>", 32, 128, 256, 2, "e2m1", "ue8m0", 32),
    "nvfp4 on sm_120": ("nv_float4_t<float_e2m1_t>", 32, 128, 128, 1, "e2m1", "e4m3", 16),
    "mxfp8 on sm_120": ("mx_float8_t<float_e4m3_t>", 16, 128, 128, 1, "e4m3", "ue8m0", 32),
    "mxfp4 on sm_120": ("mx_float4_t<float_e2m1_t>", 32, 128, 128, 1, "e2m1", "ue8m0", 32),
}


@pytest.mark.parametrize("completion", ["early", "late", "random"])
@pytest.mark.parametrize("name", GEMMS)
def test_cutlass_gemm_is_exact(name, completion):
    *settings, element, scale, block = GEMMS[name]
    macros = zip(("OPERAND", "ALIGNMENT", "TILE_N", "TILE_K", "CLUSTER_N"), settings, strict=True)
    arch, tag, ctas = ("sm_120", "Sm120", 1) if name.endswith("sm_120") else ("sm_100a", "Sm100", 2)
    others = {"SCALED": int(bool(scale)), "ARCH": tag, "CTAS": ctas}
    flags = [f"-D{macro}={value}" for macro, value in (*macros, *others.items())]
    library = sim.load(
        Path(__file__).with_name("cutlass_gemm.cu"),
        arch,
        flags=["--expt-relaxed-constexpr", "-DNDEBUG", *flags],
        include=[Path(PACKAGE.submodule_search_locations[0], "source", "include")],
        completion=completion,
        strict=False,
        sms=2,  # one cluster, which takes over all the other tiles by cluster launch control
    )
    m, n, k = 300, 520, 640
    random = np.random.default_rng(0)
    (a, a_bytes), (b, b_bytes) = operand(random, m, k, element), operand(random, n, k, element)
    sfa = sfb = None
    if scale:
        (a_scales, sfa), (b_scales, sfb) = scales(random, m, k // block, scale), scales(random, n, k // block, scale)
        a, b, sfa, sfb = a * a_scales.repeat(block, 1), b * b_scales.repeat(block, 1), blocked(sfa), blocked(sfb)
    d = aligned(np.full((m, n), np.nan, np.float32))

    assert library.run(a_bytes, b_bytes, sfa, sfb, d, m, n, k) == 0
    np.testing.assert_array_equal(d, a @ b.T)
