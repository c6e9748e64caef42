"""The element types of tensors, as torch and as CUDA name them."""

from typing import NamedTuple

import torch

from opengemm.formats.elements import canonical_name


class Type(NamedTuple):
    dtype: torch.dtype
    c_name: str
    header: str = "stdint.h"
    from_floats: str = ""  # what rounds a float2 to a pair of them


TYPES = {
    "f32": Type(torch.float32, "float"),
    "f16": Type(torch.float16, "__half", "cuda_fp16.h", ("__float22half2_rn")),
    "bf16": Type(torch.bfloat16, "__nv_bfloat16", "cuda_bf16.h", ("__float22bfloat162_rn")),
    "e4m3": Type(torch.float8_e4m3fn, "__nv_fp8_e4m3", "cuda_fp8.h", ("__nv_fp8x2_e4m3")),
    "e5m2": Type(torch.float8_e5m2, "__nv_fp8_e5m2", "cuda_fp8.h", ("__nv_fp8x2_e5m2")),
    "f64": Type(torch.float64, "double"),
    "s64": Type(torch.int64, "int64_t"),
    "s32": Type(torch.int32, "int32_t"),
    "s8": Type(torch.int8, "int8_t"),
    "u8": Type(torch.uint8, "uint8_t"),
    "bool": Type(torch.bool, "bool"),
    "e2m1": Type(torch.float4_e2m1fn_x2, "uint8_t"),  # two values in an element
    "ue8m0": Type(torch.float8_e8m0fnu, "uint8_t"),
}
NAMES = {entry.dtype: name for name, entry in TYPES.items()}

FLOATS = ("f32", "f16", "bf16")
FLOAT_DTYPES = tuple(TYPES[name].dtype for name in FLOATS)
FP8 = ("e4m3", "e5m2")
INDICES = ("s32", "s64")
STORED = (*FLOATS, *FP8, "f64", *INDICES, "s8", "u8")  # what operators that only move or convert values take


def parse_type(argument: str, spelling: object, allowed: tuple[str, ...]) -> str:
    name = canonical_name(argument, spelling)
    if name not in allowed:
        raise TypeError(f"{argument} must be {listed(allowed)}, got {spelling!r}")
    return name


def listed(names: tuple[str, ...]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"
