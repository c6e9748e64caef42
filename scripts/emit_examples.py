#!/usr/bin/env python3
"""Writes the pairs in emitted/. They are the examples, and a test compares them with what the templates give."""

import shlex
from pathlib import Path

from opengemm.cli import main

SUITE = shlex.quote(str(Path(__file__).with_name("fused_suite.py")))
EXAMPLES = {
    "sm90_bf16_large": "--arch sm_90a --dtype bf16 --shape 4096 4096 4096 "
    "--config 'block_m=128 block_n=128 stages=6 cluster_n=2 alternate=true'",
    "sm90_bf16_short_k": "--arch sm_90a --dtype bf16 --shape 4096 24576 1536 --out-dtype bf16",
    "sm90_bf16_decode": "--arch sm_90a --dtype bf16 --shape 16 4096 14336 --out-dtype bf16",
    "sm90_f16_unaligned": "--arch sm_90a --dtype f16 --shape 4095 4097 4093",
    "sm90_e4m3": "--arch sm_90a --dtype e4m3 --shape 4096 4096 4096",
    "sm90_s8": "--arch sm_90a --dtype s8 --shape 8192 8192 8192",
    "sm90_e4m3_blocks": "--arch sm_90a --dtype e4m3 --shape 4096 4096 4096 --scales block --out-dtype bf16",
    "sm90_int4_decode": "--arch sm_90a --dtype bf16xint4 --shape 16 4096 14336",
    "sm90_grouped_swiglu": "--arch sm_90a --op grouped_gemm --shape 4096 1536 2048 128 --activation swiglu",
    "sm80_bias_gelu": "--arch sm_80 --shape 4096 4096 4096 --bias --activation gelu --out-dtype bf16",
    "sm90_rms_norm": "--arch sm_90a --op rms_norm --dtype bf16 --shape 16384 4096",
    "sm90_swiglu": "--arch sm_90a --op swiglu --shape 4096 14336",
    "sm90_rope": "--arch sm_90a --op rope --shape 4096 32 8 128 1 1 --set k=true positions=true theta=500000",
    "sm90_flash_attn": "--arch sm_90a --op flash_attn --shape 8192 8192 32 8 128 1 --set causal=true",
    "sm90_fused_norm": f"--arch sm_90a --function {SUITE}:residual_norm --shape 512x4096 --shape 512x4096 --shape 4096",
    "sm90_fused_gate": f"--arch sm_90a --function {SUITE}:gate_and_up --shape 4096x1024 --shape 4096x1024",
    "sm100_bf16_large": "--arch sm_100a --dtype bf16 --shape 4096 4096 4096",
    "sm100_bf16_decode": "--arch sm_100a --dtype bf16 --shape 16 4096 14336 --out-dtype bf16",
    "sm100_flash_attn": "--arch sm_100a --op flash_attn --shape 8192 8192 32 8 128 1 --set causal=true",
    "sm100_e3m2": "--arch sm_100a --dtype e3m2 --shape 2048 2048 2048",
    "sm100_nvfp4": "--arch sm_100a --dtype nvfp4 --shape 4096 4096 4096",
    "sm120_nvfp4": "--arch sm_120 --dtype nvfp4 --shape 4096 4096 4096 --out-dtype bf16",
    "sm100_mxfp8": "--arch sm_100a --dtype mxfp8 --shape 512 4096 4096",
}


def emit_examples(folder: Path) -> None:
    for name, flags in EXAMPLES.items():
        if status := main(["emit", *shlex.split(flags), "--file", str(folder / name), "--overwrite"]):
            raise SystemExit(status)


if __name__ == "__main__":
    emit_examples(Path(__file__).parent.parent / "emitted")
