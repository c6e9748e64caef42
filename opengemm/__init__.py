"""A JIT kernel generator and autotuner that emits standalone CUDA."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from opengemm import declare, nn
from opengemm.build.cache import FrozenError
from opengemm.formats.packing import pack, pack_e2m1, unpack, unpack_e2m1
from opengemm.formats.quantization import quantize
from opengemm.formats.scales import to_blocked
from opengemm.formats.table import DTYPES, dtype_name
from opengemm.formats.weights import QuantizedWeight, prepare_weight
from opengemm.fusion import compiled_mods as _compiled_mods  # noqa: F401, for attention's hooks
from opengemm.fusion.function import fuse
from opengemm.fusion.refusals import FuseError
from opengemm.messages import OpenGemmWarning
from opengemm.ops.activation import (
    geglu,
    geglu_backward,
    gelu,
    gelu_backward,
    relu,
    relu_backward,
    silu,
    silu_backward,
    swiglu,
    swiglu_backward,
    swiglu_packed,
    swiglu_packed_backward,
)
from opengemm.ops.activation_backward import activation_backward
from opengemm.ops.attention.decode import attn_decode, mla_decode, paged_attn_decode
from opengemm.ops.attention.flash import flash_attn, flash_attn_backward, flash_attn_varlen, flash_attn_varlen_backward
from opengemm.ops.convolution import bn_folding, conv2d, conv2d_int8
from opengemm.ops.delta_rule import (
    delta_cumsum,
    delta_kkt,
    delta_outputs,
    delta_states,
    delta_wy,
    gated_delta_rule,
    kda,
)
from opengemm.ops.elementwise import abs, add, add_residual_, axpby, cast, csr_gather, mul, scale
from opengemm.ops.embedding import embedding_backward, embedding_lookup
from opengemm.ops.experts.few_tokens import moe_down, moe_up
from opengemm.ops.experts.layer import moe
from opengemm.ops.fused_loss import fused_linear_cross_entropy
from opengemm.ops.gemm.api import gemm, gemm_dynamic_k, grouped_gemm, interleave, linear
from opengemm.ops.gemm.files import emit_kernel
from opengemm.ops.layout import (
    extract_head,
    insert_head_,
    kv_cache_scatter_,
    merge_heads,
    reshape_and_cache_,
    split_heads,
    transpose,
)
from opengemm.ops.loss import cross_entropy
from opengemm.ops.moe import (
    combine,
    compute_permutation,
    gate_sigmoid_group_topk,
    gate_softmax_topk,
    permute,
    unpermute,
)
from opengemm.ops.norm import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward, rms_norm_residual
from opengemm.ops.optimizer import adamw_, global_grad_norm, l2_norm, sgd_momentum_
from opengemm.ops.quantization import (
    dequantize_fp8,
    dequantize_int4,
    dequantize_int8,
    quantization_scale,
    quantize_blocked,
    quantize_fp8,
    quantize_int8,
)
from opengemm.ops.quantization_both_ways import quantize_fp8_both_ways
from opengemm.ops.registry import emit
from opengemm.ops.rope import rope, rope_backward
from opengemm.ops.sampling import argmax, log_softmax, sample, softmax
from opengemm.ops.scan import prefix_sum
from opengemm.ops.triangular import tri_inv
from opengemm.pytorch.files import run_kernel
from opengemm.pytorch.registration import register
from opengemm.runtime.simulation import simulator
from opengemm.version import VERSION
from opengemm.workloads.warming import prebuild, warm

__version__ = VERSION

__all__ = [
    "DTYPES",
    "FrozenError",
    "FuseError",
    "OpenGemmWarning",
    "QuantizedWeight",
    "abs",
    "activation_backward",
    "adamw_",
    "add",
    "add_residual_",
    "argmax",
    "attn_decode",
    "axpby",
    "bn_folding",
    "cast",
    "combine",
    "compute_permutation",
    "conv2d",
    "conv2d_int8",
    "cross_entropy",
    "csr_gather",
    "declare",
    "delta_cumsum",
    "delta_kkt",
    "delta_outputs",
    "delta_states",
    "delta_wy",
    "dequantize_fp8",
    "dequantize_int4",
    "dequantize_int8",
    "dtype_name",
    "embedding_backward",
    "embedding_lookup",
    "emit",
    "emit_kernel",
    "extract_head",
    "flash_attn",
    "flash_attn_backward",
    "flash_attn_varlen",
    "flash_attn_varlen_backward",
    "fuse",
    "fused_linear_cross_entropy",
    "gate_sigmoid_group_topk",
    "gate_softmax_topk",
    "gated_delta_rule",
    "geglu",
    "geglu_backward",
    "gelu",
    "gelu_backward",
    "gemm",
    "gemm_dynamic_k",
    "global_grad_norm",
    "grouped_gemm",
    "insert_head_",
    "interleave",
    "kda",
    "kv_cache_scatter_",
    "l2_norm",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "log_softmax",
    "merge_heads",
    "mla_decode",
    "moe",
    "moe_down",
    "moe_up",
    "mul",
    "nn",
    "pack",
    "pack_e2m1",
    "paged_attn_decode",
    "permute",
    "prebuild",
    "prefix_sum",
    "prepare_weight",
    "quantization_scale",
    "quantize",
    "quantize_blocked",
    "quantize_fp8",
    "quantize_fp8_both_ways",
    "quantize_int8",
    "register",
    "relu",
    "relu_backward",
    "reshape_and_cache_",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_residual",
    "rope",
    "rope_backward",
    "run_kernel",
    "sample",
    "scale",
    "sgd_momentum_",
    "silu",
    "silu_backward",
    "simulator",
    "softmax",
    "split_heads",
    "swiglu",
    "swiglu_backward",
    "swiglu_packed",
    "swiglu_packed_backward",
    "to_blocked",
    "transpose",
    "tri_inv",
    "unpack",
    "unpack_e2m1",
    "unpermute",
    "warm",
]


def __getattr__(name: str) -> _ModuleType:
    """`opengemm.sim` is imported on first use, since it is large and most programs never need it."""
    if name != "sim":
        raise AttributeError(f"module 'opengemm' has no attribute {name!r}")
    return _importlib.import_module("opengemm.sim")
