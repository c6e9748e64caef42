"""Epilogues, factors, layouts, batches, groups and decoded formats, in each of the three GEMM kernels."""

import functools

from tests import cases
from tests.cases import SWAP, dynamic_k, gemm, grouped

FUSED = "swap_ab=true fused_decode=true"
FUSED_PAIR = f"{FUSED} cluster_n=2 pair=true"
WIDE = f"{FUSED} wgmma=true"
SHORT = "short_tiles=true"
TURNED = "swap_ab=true tma_store=true"
HALVES = {"activation": "swiglu", "gate_layout": "halves"}
EXPERTS = {**HALVES, "gather": True, "with_pre_activation": True, "out_dtype": "bf16"}
CLAMPED = {"activation": "swiglu", "gate_constants": (7.0, 7.0, 1.702, 1.0), "gather": True, "bias": True}

HOPPER_FEATURES = [
    # Epilogue
    gemm(
        "bf16",
        264,
        136,
        "block_m=128 block_n=128 stages=3 alternate=true",
        bias=True,
        activation="gelu",
        out_dtype="bf16",
    ),
    gemm("f16", 72, 1032, "block_m=64 block_n=48 stages=3 alternate=true", bias=True, activation="gelu"),
    gemm("f16", 264, 136, "block_m=128 block_n=256 stages=3", alpha=0.5, beta=2.0, bias=True, activation="relu"),
    gemm(
        "bf16",
        200,
        520,
        f"block_m=16 block_n=64 stages=3 {SWAP} split_k=2",
        beta=1.0,
        activation="gelu_tanh",
        out_dtype="f16",
    ),
    gemm(
        "bf16",
        272,
        136,
        "block_m=128 block_n=160 stages=3 cluster_m=2",
        bias=True,
        activation="swiglu",
        out_dtype="bf16",
    ),
    gemm("f16", 266, 136, "block_m=64 block_n=48 stages=3 multipliers=1", activation="geglu"),
    gemm("bf16", 272, 136, "block_m=24 block_n=128 stages=3 swap_ab=true", activation="geglu_tanh", column_major=True),
    # Gates and ups in halves
    gemm("bf16", 272, 136, "block_m=128 block_n=160 stages=3 cluster_m=2 prefetch=2", bias=True, beta=1.0, **HALVES),
    gemm("f16", 266, 136, f"block_m=24 block_n=64 stages=3 {SWAP} split_k=2", batch=2, bias=True, **HALVES),
    gemm("bf16", 80, 136, "block_m=64 block_n=48 stages=3 multipliers=1", layout="tn", **HALVES),
    gemm("e4m3", 384, 400, "block_m=128 block_n=128 stages=3", scales="block", **HALVES),
    grouped("e4m3", 320, 400, 3, f"block_m=16 block_n=64 stages=3 {SWAP}", scales="block", **HALVES),
    gemm("bf16xint4", 384, 600, f"block_m=16 block_n=128 stages=3 prefetch=2 {FUSED}", **HALVES),
    gemm("bf16xnvfp4", 200, 200, "block_m=128 block_n=64 stages=3", **HALVES),
    # Factors
    gemm("s8", 264, 272, "block_m=256 block_n=128 stages=3", scales="row", bias=True, out_dtype="bf16"),
    gemm(
        "e4m3",
        264,
        272,
        "block_m=64 block_n=128 stages=3 swap_ab=true",
        scales="tensor",
        activation="silu",
        column_major=True,
    ),
    gemm("e4m3", 264, 656, "block_m=256 block_n=128 stages=4 cluster_n=2", scales="block", out_dtype="bf16"),
    gemm("e4m3xe5m2", 264, 1168, f"block_m=24 block_n=64 stages=3 {SWAP} split_k=2", scales="block", bias=True),
    gemm("e4m3", 264, 656, "block_m=192 block_n=128 stages=4 multipliers=3 cluster_m=2", scales="block"),
    # Layouts and batches
    gemm("bf16", 264, 200, "block_m=128 block_n=256 stages=3 cluster_m=2", layout="nn", out_dtype="bf16"),
    gemm("f16", 264, 200, "block_m=128 block_n=128 stages=3 cluster_m=2 cluster_n=2 alternate=true", layout="tn"),
    gemm("bf16", 264, 328, f"block_m=64 block_n=128 stages=3 {SWAP} split_k=2", layout="tt", batch=2),
    gemm(
        "bf16",
        136,
        72,
        "block_m=128 block_n=64 stages=3 cluster_n=2 prefetch=2",
        batch=3,
        beta=1.0,
        bias=True,
        out_dtype="bf16",
    ),
    gemm(
        "e4m3",
        72,
        144,
        "block_m=32 block_n=64 stages=3 swap_ab=true multipliers=1",
        batch=3,
        layout="nn",
        scales="block",
        column_major=True,
    ),
    # Groups
    grouped("bf16", 264, 136, 5, "block_m=128 block_n=256 stages=3 cluster_m=2", out_dtype="bf16"),
    grouped(
        "f16",
        144,
        136,
        37,
        "block_m=64 block_n=64 stages=3 alternate=true",
        layout="nn",
        bias=True,
        activation="swiglu",
    ),
    grouped("e4m3", 200, 400, 6, "block_m=32 block_n=128 stages=3 swap_ab=true", scales="block", out_dtype="bf16"),
    # Experts
    grouped("bf16", 272, 328, 3, "block_m=128 block_n=256 stages=4 cluster_m=2", **EXPERTS),
    grouped(
        "f16",
        144,
        203,
        3,
        "block_m=64 block_n=64 stages=4 alternate=true",
        layout="nn",
        with_pre_activation=True,
        **CLAMPED,
    ),
    grouped("bf16", 138, 520, 9, f"block_m=32 block_n=64 stages=3 {SWAP} split_k=3", **EXPERTS),
    grouped(
        "bf16",
        72,
        72,
        3,
        "block_m=128 block_n=64 stages=3 alternate=true",
        **{**EXPERTS, "activation": "relu2", "gate_layout": None},
    ),
    grouped("bf16xmxfp4", 200, 1056, 5, f"block_m=8 block_n=64 stages=2 split_k=2 alternate=true {FUSED}", **CLAMPED),
    grouped("f16xint4", 256, 520, 3, f"block_m=32 block_n=128 stages=3 {FUSED}", **HALVES),
    grouped("bf16xnvfp4", 200, 200, 3, "block_m=128 block_n=64 stages=3", gather=True),
    dynamic_k("bf16", 264, "block_m=128 block_n=256 stages=4 cluster_m=2", groups=4, gather=True),
    dynamic_k(
        "f16",
        72,
        "block_m=128 block_n=64 stages=3 swap_ab=true alternate=true",
        groups=3,
        gather=True,
        column_major=True,
    ),
    # A run-time K
    dynamic_k("bf16", 264, "block_m=128 block_n=256 stages=3 cluster_m=2", out_dtype="bf16"),
    dynamic_k("f16", 136, "block_m=64 block_n=64 stages=3 multipliers=1 split_k=4", alpha=0.5, beta=1.0),
    dynamic_k("tf32", 72, "block_m=64 block_n=40 stages=3 alternate=true", batch=2),
    dynamic_k("bf16", 72, f"block_m=16 block_n=64 stages=3 {SWAP} split_k=2 prefetch=2", layout="nt"),
    dynamic_k("bf16", 264, "block_m=128 block_n=128 stages=3 cluster_m=2 cluster_n=2 alternate=true", groups=8),
    dynamic_k("f16", 67, "block_m=64 block_n=64 stages=3 multipliers=1 split_k=2", groups=4, layout="nt"),
    # Decoded into the workspace
    gemm("nvfp4", 136, 208, "block_m=128 block_n=128 stages=3", scales="tensor"),
    gemm("mxfp8", 136, 160, "block_m=64 block_n=64 stages=3 multipliers=1"),
    gemm("e3m2xe2m1", 136, 200, "block_m=128 block_n=64 stages=3", batch=2),
    gemm("bf16xint4z_g8", 136, 200, "block_m=128 block_n=64 stages=3"),
    gemm("bf16xnvfp4", 136, 200, "block_m=128 block_n=64 stages=3"),
    # Decoded in the kernel
    gemm(
        "bf16xint4", 392, 1096, f"block_m=16 block_n=256 stages=3 multipliers=4 split_k=3 prefetch=2 {FUSED}", bias=True
    ),
    gemm("f16xint4z_g32", 200, 520, f"block_m=8 block_n=64 stages=2 multipliers=1 stream_b=true prefetch=4 {FUSED}"),
    gemm("bf16xnvfp4", 200, 600, f"block_m=64 block_n=128 stages=3 {FUSED}", activation="swiglu"),
    gemm("bf16xmxfp4", 200, 2336, f"block_m=16 block_n=64 stages=4 multipliers=4 split_k=2 alternate=true {FUSED}"),
    gemm("f16xint4", 200, 1288, f"block_m=8 block_n=128 stages=2 split_k=3 alternate=true {FUSED}"),
    gemm("f16xmxfp4", 200, 512, f"block_m=32 block_n=128 stages=2 {FUSED}"),
    gemm("bf16xe4m3", 72, 296, f"block_m=16 block_n=64 stages=3 multipliers=1 {FUSED}"),
    gemm("nvfp4", 200, 592, f"block_m=16 block_n=64 stages=3 multipliers=1 split_k=2 {FUSED}"),
    gemm("mxfp4", 200, 544, f"block_m=16 block_n=256 stages=3 prefetch=1 {FUSED}"),
    gemm("mxfp8", 200, 288, f"block_m=16 block_n=128 stages=3 {FUSED}"),
    gemm("e5m2xe2m3", 72, 416, f"block_m=16 block_n=64 stages=3 multipliers=1 {FUSED}"),
    dynamic_k("e4m3", 264, "block_m=192 block_n=128 stages=4 multipliers=3", scales="block", out_dtype="bf16"),
    dynamic_k("e5m2xe4m3", 136, "block_m=64 block_n=64 stages=3 multipliers=1 split_k=2", scales="block"),
    # Tiles whose width the launcher chooses
    gemm("bf16", 584, 136, "block_m=128 block_n=256 stages=4 cluster_m=2 widths=7 prefetch=2", out_dtype="bf16"),
    gemm("f16", 456, 200, "block_m=256 block_n=192 stages=3 cluster_n=2 widths=5", layout="tt", out_dtype="f16"),
    gemm("bf16", 336, 136, "block_m=128 block_n=128 stages=3 alternate=true widths=4", bias=True, beta=1.0),
    gemm("bf16", 328, 136, "block_m=128 block_n=192 stages=3 cluster_m=2 widths=6", layout="nn", out_dtype="bf16"),
    dynamic_k("bf16", 264, "block_m=128 block_n=128 stages=3 widths=4"),
    gemm("bf16", 203, 136, "block_m=128 block_n=96 stages=3 widths=4", bias=True, out_dtype="bf16"),
    gemm("bf16", 272, 136, "block_m=256 block_n=128 stages=3 swap_ab=true cluster_n=2 widths=8", **HALVES),
    gemm("bf16xint4", 392, 328, f"block_m=128 block_n=256 stages=4 {WIDE} widths=5", out_dtype="bf16"),
    gemm("bf16xnvfp4", 256, 600, f"block_m=256 block_n=128 stages=2 {WIDE} split_k=2 widths=8", **HALVES),
    gemm("s8", 272, 528, "block_m=64 block_n=176 stages=3 multipliers=1 split_k=2 widths=8"),
    # Swapped tiles that TMA stores
    gemm("bf16", 328, 136, f"block_m=256 block_n=128 stages=4 {TURNED} cluster_n=2 widths=8", out_dtype="bf16"),
    gemm("f16", 328, 136, f"block_m=192 block_n=256 stages=3 {TURNED} cluster_m=2 widths=7", out_dtype="f16"),
    gemm("bf16", 200, 136, f"block_m=192 block_n=128 stages=5 {TURNED} alternate=true cluster_n=2 widths=7"),
    gemm("bf16", 200, 136, f"block_m=80 block_n=64 stages=3 {TURNED} multipliers=1", batch=2, bias=True, beta=1.0),
    gemm("bf16", 200, 136, f"block_m=128 block_n=128 stages=3 {TURNED} widths=5", layout="tn", activation="gelu"),
    gemm("bf16", 272, 136, f"block_m=256 block_n=128 stages=4 {TURNED} widths=8", out_dtype="bf16", **HALVES),
    gemm("bf16", 264, 136, f"block_m=96 block_n=128 stages=3 {TURNED} alternate=true", activation="geglu", bias=True),
    gemm("bf16", 392, 136, f"block_m=192 block_n=192 stages=4 {TURNED} multipliers=3 widths=7", bias=True, beta=1.0),
    gemm("bf16xint4z_g32", 520, 352, f"block_m=192 block_n=192 stages=2 {WIDE} tma_store=true multipliers=3 widths=7"),
    gemm("bf16xnvfp4", 456, 592, f"block_m=64 block_n=192 stages=5 {WIDE} multipliers=3 split_k=3 prefetch=2"),
    gemm("s8", 200, 272, f"block_m=112 block_n=128 stages=3 {TURNED} widths=4"),
    gemm("bf16xint4", 392, 328, f"block_m=256 block_n=128 stages=2 {WIDE} tma_store=true widths=8", out_dtype="bf16"),
    gemm("bf16xnvfp4", 256, 344, f"block_m=128 block_n=256 stages=3 {WIDE} tma_store=true", out_dtype="bf16", **HALVES),
    # Decoded into wgmma's registers
    gemm("bf16xint4", 392, 1096, f"block_m=128 block_n=256 stages=4 {WIDE}", out_dtype="bf16"),
    gemm("f16xint4z_g32", 200, 520, f"block_m=256 block_n=128 stages=2 prefetch=2 {WIDE}", bias=True, out_dtype="f16"),
    gemm("bf16xint4_g256", 200, 1100, f"block_m=56 block_n=256 stages=3 split_k=3 {WIDE}", out_dtype="bf16"),
    gemm("bf16xnvfp4", 512, 600, f"block_m=128 block_n=256 stages=3 {WIDE}", out_dtype="bf16", **HALVES),
    gemm("f16xmxfp4", 200, 416, f"block_m=40 block_n=64 stages=3 multipliers=1 {WIDE}", column_major=True),
    gemm("bf16xe4m3", 264, 296, f"block_m=128 block_n=256 stages=3 {WIDE}", out_dtype="bf16"),
    gemm("e5m2xe2m3", 72, 416, f"block_m=80 block_n=128 stages=3 {WIDE}"),
    gemm("mxfp8", 200, 288, f"block_m=64 block_n=128 stages=3 split_k=2 {WIDE}"),
    grouped("bf16xmxfp4", 256, 352, 5, f"block_m=96 block_n=256 stages=3 {WIDE}", out_dtype="bf16", **CLAMPED),
    grouped("bf16xint4", 200, 328, 3, f"block_m=48 block_n=128 stages=3 {WIDE}", out_dtype="bf16"),
]

sm100 = functools.partial(gemm, arch="sm_100a")
PAIR = "block_m=128 cluster_m=2 pair=true"

BLACKWELL_FEATURES = [
    sm100(
        "bf16",
        264,
        136,
        f"{PAIR} block_n=192 stages=3",
        alpha=0.5,
        beta=2.0,
        bias=True,
        activation="gelu",
        out_dtype="bf16",
    ),
    sm100("nvfp4", 272, 272, "block_m=128 block_n=128 stages=3 storers=8", scales="tensor", activation="swiglu"),
    sm100("s8", 144, 528, "block_m=16 block_n=64 stages=3 swap_ab=true split_k=2", scales="row", activation="geglu"),
    sm100(
        "e4m3", 264, 656, f"{PAIR} block_n=128 stages=3 storers=8 launch_control=true", scales="block", out_dtype="bf16"
    ),
    sm100("e5m2", 264, 784, "block_m=32 block_n=128 stages=2 swap_ab=true", scales="block", bias=True),
    sm100("bf16", 264, 200, f"{PAIR} block_n=256 stages=3 cluster_n=2", layout="tn"),
    sm100("f16", 264, 200, "block_m=128 block_n=128 stages=3 cluster_m=4 pair=true", layout="nn", batch=2),
    sm100("s8", 272, 400, "block_m=128 block_n=128 stages=3 cluster_m=2", layout="tn"),
    sm100("e2m1", 136, 200, "block_m=64 block_n=64 stages=3 launch_control=true prefetch=1", batch=3, bias=True),
    sm100(
        "bf16",
        136,
        328,
        "block_m=64 block_n=64 stages=3 swap_ab=true split_k=2",
        layout="tt",
        batch=2,
        column_major=True,
    ),
    grouped("bf16", 264, 136, 5, f"{PAIR} block_n=128 stages=3", arch="sm_100a", out_dtype="bf16"),
    grouped(
        "e4m3", 208, 272, 9, "block_m=32 block_n=128 stages=3 swap_ab=true", arch="sm_100a", layout="nn", scales="block"
    ),
    grouped("e2m3xe4m3", 72, 132, 3, "block_m=128 block_n=64 stages=3", arch="sm_100a"),
    dynamic_k("bf16", 264, f"{PAIR} block_n=128 stages=3 launch_control=true", arch="sm_100a", groups=4),
    dynamic_k("tf32", 72, "block_m=64 block_n=64 stages=3 split_k=4", arch="sm_100a"),
    dynamic_k("e4m3", 264, "block_m=128 block_n=128 stages=3", arch="sm_100a", scales="block"),
    grouped("bf16", 272, 136, 3, f"{PAIR} block_n=128 stages=3", arch="sm_100a", bias=True, **HALVES),
    grouped("bf16", 272, 328, 3, f"{PAIR} block_n=256 stages=4", arch="sm_100a", **EXPERTS),
    grouped("f16", 264, 200, 5, "block_m=32 block_n=128 stages=3 swap_ab=true cluster_m=2", arch="sm_100a", **CLAMPED),
    dynamic_k("bf16", 264, f"{PAIR} block_n=128 stages=3 storers=8", arch="sm_100a", groups=4, gather=True),
    sm100("nvfp4", 336, 272, "block_m=128 block_n=128 stages=3", **HALVES),
    sm100("mxfp8", 272, 256, "block_m=64 block_n=128 stages=3 swap_ab=true", **HALVES),
    sm100("e4m3", 384, 272, "block_m=128 block_n=64 stages=3", scales="block", **HALVES),
    sm100("bf16xint4", 136, 200, f"{PAIR} block_n=128 stages=3"),
    sm100("f16xnvfp4", 136, 200, "block_m=128 block_n=64 stages=3"),
    sm100("bf16xint4", 264, 840, f"block_m=128 block_n=128 stages=3 prefetch=2 {FUSED}", out_dtype="bf16"),
    sm100("f16xnvfp4", 200, 600, f"block_m=80 block_n=128 stages=3 split_k=2 stream_b=true {FUSED}", bias=True),
    sm100("bf16xint4z", 384, 600, f"block_m=128 block_n=128 stages=2 {FUSED}", bias=True, **HALVES),
    grouped("bf16xmxfp4", 256, 328, 3, f"block_m=96 block_n=128 stages=3 {FUSED}", arch="sm_100a", **EXPERTS),
    sm100("bf16xnvfp4", 264, 840, f"block_m=160 block_n=128 stages=3 widths=6 {FUSED_PAIR}", bias=True),
    sm100("f16xint4z", 384, 600, f"block_m=112 block_n=128 stages=3 {FUSED_PAIR}", **HALVES),
    sm100("bf16xe4m3", 200, 840, f"block_m=48 block_n=128 stages=4 split_k=2 {FUSED_PAIR}", column_major=True),
    grouped("bf16xmxfp4", 328, 328, 3, f"block_m=96 block_n=128 stages=3 {FUSED_PAIR}", arch="sm_100a", bias=True),
]


def portable_features(arch):
    options = {"arch": arch, "portable": arch == "sm_90a"}
    gemm, grouped = (functools.partial(make, **options) for make in (cases.gemm, cases.grouped))
    small = "block_m=64 block_n=64 stages=3"
    narrow = "block_m=16 block_n=32 stages=3 warps_m=1 swap_ab=true"
    return [
        gemm("bf16", 264, 200, "block_m=128 block_n=256 stages=2 warps_n=4", out_dtype="bf16"),
        gemm("f16", 136, 200, "block_m=128 block_n=128 stages=3", layout="tn", alpha=2.0, beta=1.0, activation="silu"),
        gemm("bf16", 73, 203, small, layout="nn", batch=3, bias=True, column_major=True),
        gemm("tf32", 72, 100, f"{narrow} split_k=4"),
        gemm("f32", 72, 100, "block_m=64 block_n=64 stages=3 warps_m=2 warps_n=2", bias=True),
        gemm("s8xu8", 72, 400, f"{narrow} split_k=2"),
        gemm("s8", 80, 272, small, scales="row", activation="swiglu", out_dtype="f16"),
        gemm("e4m3", 136, 272, small, scales="block"),
        gemm("e4m3xe5m2", 136, 288, f"{narrow} fused_decode=true", scales="block", activation="geglu"),
        dynamic_k("e4m3", 136, small, scales="block", **options),
        dynamic_k("e4m3", 72, f"{narrow} fused_decode=true", scales="block", **options),
        gemm("e3m2", 72, 416, f"{narrow} fused_decode=true"),
        gemm("e2m3xe2m1", 72, 200, small),
        gemm("nvfp4", 136, 336, f"{narrow} fused_decode=true split_k=4"),
        gemm("mxfp8", 72, 192, small),
        gemm("mxfp4", 72, 160, small),
        gemm(
            "f16xint4_g64",
            264,
            512,
            "block_m=32 block_n=256 stages=2 warps_m=1 warps_n=8 swap_ab=true fused_decode=true",
        ),
        gemm("bf16xint4", 264, 640, f"block_m=64 block_n=256 stages=2 warps_n=4 {FUSED}", out_dtype="bf16"),
        gemm("bf16xnvfp4", 256, 528, f"block_m=48 block_n=128 stages=2 warps_m=1 warps_n=4 {FUSED}", **HALVES),
        gemm("bf16xmxfp4", 392, 288, f"block_m=16 block_n=192 stages=2 warps_m=1 warps_n=6 {FUSED}"),
        gemm("bf16xe4m3", 264, 384, f"block_m=64 block_n=128 stages=2 warps_m=1 warps_n=4 {FUSED}"),
        gemm("bf16", 264, 200, f"block_m=128 block_n=128 stages=3 {SHORT}", bias=True, out_dtype="bf16"),
        gemm("f16", 136, 200, f"block_m=128 block_n=64 stages=2 {SHORT}", layout="tn", batch=3, beta=1.0),
        gemm("f32", 72, 100, f"block_m=64 block_n=32 stages=3 warps_m=1 split_k=2 {SHORT}"),
        gemm("e4m3", 136, 272, f"block_m=128 block_n=32 stages=3 {SHORT}", scales="block"),
        gemm("bf16xint4", 264, 640, f"block_m=64 block_n=128 stages=2 warps_m=1 warps_n=4 {FUSED} {SHORT}"),
        gemm("f16xe4m3", 256, 200, f"block_m=64 block_n=64 stages=2 warps_m=1 warps_n=4 {FUSED} {SHORT}", **HALVES),
        dynamic_k("bf16", 72, f"block_m=128 block_n=64 stages=3 {SHORT}", groups=4, **options),
        gemm("f16xe5m2", 72, 200, f"{narrow} fused_decode=true split_k=2"),
        gemm("bf16", 72, 0, small, beta=1.0, bias=True, activation="relu"),
        gemm("bf16", 138, 136, small, batch=2, bias=True, **HALVES),
        grouped("e4m3", 320, 272, 3, small, scales="block", **HALVES),
        gemm("f16xmxfp4", 352, 320, f"{narrow} fused_decode=true", **HALVES),
        grouped("bf16", 138, 136, 3, "block_m=128 block_n=128 stages=2 warps_n=4", **EXPERTS),
        grouped("bf16xint4", 200, 328, 5, f"{narrow} fused_decode=true", **CLAMPED),
        dynamic_k("bf16", 72, small, groups=4, gather=True, **options),
        dynamic_k("bf16", 72, small, groups=4, beta=1.0, **options),
        dynamic_k("f32", 72, small, **options),
        grouped("bf16", 72, 136, 7, small, layout="nn", out_dtype="bf16"),
        grouped("e4m3", 72, 160, 4, f"{narrow} fused_decode=true", scales="row"),
    ]


sm120 = functools.partial(gemm, arch="sm_120")
LARGE, NARROW = "block_m=128 block_n=128 stages=4 warps_m=4", "block_m=16 block_n=32 stages=3 warps_m=1 swap_ab=true"

SM120_FEATURES = [
    sm120("nvfp4", 264, 640, LARGE, scales="tensor", out_dtype="bf16"),
    sm120("nvfp4", 200, 336, f"{NARROW} stream_b=true", bias=True),
    sm120("mxfp4", 328, 448, "block_m=64 block_n=256 stages=3 warps_n=4", activation="gelu", out_dtype="f16"),
    sm120("mxfp4", 336, 288, "block_m=32 block_n=64 stages=2", **HALVES),
    sm120("mxfp8", 264, 352, "block_m=128 block_n=64 stages=3 swap_ab=true", column_major=True),
    sm120("e4m3", 203, 200, LARGE, scales="row", layout="tn", batch=2),
    sm120("e5m2", 203, 208, "block_m=128 block_n=64 stages=4 warps_m=4", beta=1.0),
    sm120("e5m2xe4m3", 384, 400, "block_m=128 block_n=64 stages=4 warps_m=4", scales="block", **HALVES),
    grouped("e4m3", 136, 272, 5, NARROW, arch="sm_121", scales="block"),
    grouped("e4m3", 136, 272, 3, LARGE, arch="sm_120", out_dtype="bf16", bias=True),
    dynamic_k("e4m3", 136, "block_m=64 block_n=64 stages=3", arch="sm_120", scales="block"),
]

# The cost model's choices, within each GPU's shared memory.
OTHER_GPUS = [
    gemm("bf16", 264, 136, m=4096, arch="sm_86"),
    gemm("e4m3", 136, 256, m=16, arch="sm_89", scales="row"),
    gemm("nvfp4", 136, 256, m=16, arch="sm_120"),
]

FEATURE_CASES = HOPPER_FEATURES + BLACKWELL_FEATURES + SM120_FEATURES + portable_features("sm_80") + OTHER_GPUS
GPU_FEATURES = HOPPER_FEATURES + portable_features("sm_90a")
