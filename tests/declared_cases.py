"""One table of calls to the declared operators. Each row is compiled, simulated and, if there is a GPU, run on it.

Every operator gets three rows by being declared. `VARIANTS` adds those that take other paths through a template.
"""

import math
from typing import NamedTuple

from opengemm.ops.declared import Operator
from opengemm.ops.registry import OPS
from opengemm.spec.fields import parse_fields
from opengemm.spec.gpu import typical_gpu
from opengemm.spec.layout import Layout
from opengemm.spec.problem import Call

DECLARED = {name: op for name, op in OPS.items() if isinstance(op, Operator)}


class DeclaredCase(NamedTuple):
    op: Operator
    dtype: str
    shape: tuple[int, ...]
    options: str = ""
    knobs: str = ""
    arch: str = "sm_90a"
    gap: int = 0  # elements after each row

    @property
    def name(self):
        words = [self.op.name, self.arch, self.dtype, "x".join(map(str, self.shape)), f"gap{self.gap}" * bool(self.gap)]
        return "-".join(filter(None, [*words, *self.options.split(), *self.knobs.split()])).replace("=", ":")

    def call(self) -> Call:
        op, call = self.op, self.op.call_for(self.arch, self.dtype, self.shape, **parse_fields(self.options))
        if not self.gap:
            return call
        layouts = {}
        for name, (shape, _, dtype, _) in op.layouts(call).items():
            if op.flattens and shape == (math.prod(self.shape[:2]),):
                shape = self.shape[:2]
            padded = (*shape[:-1], shape[-1] + self.gap) if len(shape) > 1 else shape
            layouts[name] = Layout.contiguous(padded, dtype)._replace(shape=shape)
        return op.bind(self.arch, layouts, **op.options_of(call))

    @property
    def config(self):
        problem = self.call().problem
        kernel = self.op.kernel_for(problem)
        if self.knobs:
            return kernel.parse_config(problem, parse_fields(self.knobs))
        return kernel.candidates(problem, typical_gpu(self.arch))[0]


def row(name, dtype="", shape="", options="", knobs="", **more):
    op = DECLARED[name]
    sizes = tuple(map(int, shape.split("x"))) if shape else tuple(op.sizes.values())
    return DeclaredCase(op, dtype if dtype in op.dtypes else op.dtypes[-1], sizes, options, knobs, **more)


PLAIN = [row(name, "bf16") for name in DECLARED]
STRIDED = [row(name, "f16", arch="sm_100a", gap=16) for name in DECLARED]
MISALIGNED = [row(name, "f32", arch="sm_80", gap=0 if op.aligned_rows else 1) for name, op in DECLARED.items()]

WIDE = "row_threads=64 ctas=4"  # a cluster shares the row
LONG = "row_threads=4"  # the row does not fit in registers
KDA_STAGE = "per_channel=true chunk_size=128 cu_seqlens=true"
ALL_OPTIONS = "softcap=7.5 sinks=f32 key_mask=true"
ONE_PASS = "one_pass=true stages=2 key_step={0} query_step={0}"
VARIANTS = [
    # Runs that end within a vector and within a block
    row("add", "bf16", "1x8203", knobs="threads=64 slots=8"),
    row("mul", "f16", "1x5"),
    row("relu", "f32", "1x1001", "nan_to_zero=true"),
    *(row(name, "f16", "", "tanh_approx=true") for name in ("gelu", "geglu", "gelu_backward", "geglu_backward")),
    *(
        row("cast", source, "1x1003", f"out_dtype={target}", arch=arch)
        for source, target, arch in (
            ("f32", "bf16", "sm_90a"),
            ("bf16", "e4m3", "sm_90a"),
            ("f16", "e5m2", "sm_80"),
            ("e4m3", "f16", "sm_80"),
            ("e5m2", "f64", "sm_89"),
            ("f64", "f16", "sm_120"),
            ("f64", "u8", "sm_90a"),
            ("f32", "s8", "sm_90a"),
            ("bf16", "s64", "sm_90a"),
            ("s64", "s32", "sm_90a"),
            ("s64", "f32", "sm_90a"),
            ("s8", "u8", "sm_90a"),
            ("u8", "bf16", "sm_90a"),
        )
    ),
    row("csr_gather", "f16", "1x1003x77", "indices=s64"),
    row("adamw", "bf16", "1x1003", "master_param=true grad=f32 weight_decay=0.1 grad_scale=4 step=1 beta1=0.8"),
    row("adamw", "f32", "1x1003", "steps_taken=true step=1"),
    row("sgd_momentum", "f16", "1x1003", "master_param=true nesterov=true weight_decay=0.1 grad_scale=4"),
    row("l2_norm", "bf16", "1x300007", knobs="threads=32"),
    # Teams of every kind
    *(row("rms_norm", "bf16", f"5x{cols}") for cols in (1, 264, 776, 1288, 1001)),
    row("rms_norm", "f16", "67x128", "weight=f32", "row_threads=8"),
    row("rms_norm", "bf16", "3x4104", "", WIDE),
    row("rms_norm_residual", "bf16", "35x776", "", LONG),
    row("layer_norm", "bf16", "3x4104", "bias=f32", "row_threads=1024"),
    row("layer_norm", "f32", "35x776", "bias=true", LONG),
    row("rms_norm_backward", "bf16", "75x264", "accumulate=true weight=f32", "row_threads=16 teams=35"),
    *(  # rows are loaded ahead
        row(name, "bf16", "7x8200", "", "row_threads=512 ctas=2 teams=2")
        for name in ("rms_norm_backward", "layer_norm_backward")
    ),
    row("cross_entropy", "bf16", "2x20008", "with_grad=true", "row_threads=256 ctas=8"),  # more warps than lanes
    row("rms_norm_backward", "f16", "7x776", "", f"{LONG} teams=3"),
    row("layer_norm_backward", "bf16", "7x1288", "accumulate=true", f"{WIDE} teams=3"),
    row("layer_norm_backward", "f32", "7x777", "", f"{LONG} teams=2"),
    row("softmax", "bf16", "3x4104", "temperature=0.7", WIDE),
    row("softmax", "f32", "3x20001", "", "row_threads=128", arch="sm_86"),
    row("log_softmax", "f16", "35x776", "", LONG),
    row("argmax", "bf16", "3x4104", "out=s64", WIDE),
    row("cross_entropy", "bf16", "40x1003", "with_grad=true label_smoothing=0.1 targets=s64 grad_losses=true"),
    row("cross_entropy", "f32", "40x776", "grad_logits=bf16 skip_invalid=false ignore_index=3", LONG),
    row("cross_entropy", "f16", "9x4104", "with_grad=true label_smoothing=0.5", WIDE),
    row("sample", "bf16", "9x1003", "top_k=20 top_p=0.8 temperature=1.5 with_probs=true seed=-5 offset=4294967299"),
    row("sample", "f32", "24x264", "temperatures=true top_ks=true top_ps=true with_probs=true state=true"),
    row("sample", "f16", "24x264", "temperatures=true top_ks=s64 seeds=true greedy_at_zero=false", "row_threads=2"),
    row("sample", "bf16", "2x4104", "top_k=50 top_p=0.9", WIDE),
    # Quantising
    *(row("quantize_fp8", "bf16", "131x328", f"per={per}") for per in ("row", "1x128", "128x128")),
    row("quantize_fp8_both_ways", "bf16", "131x328", "transposed_per=128x128"),
    row("quantize_fp8_both_ways", "bf16", "131x328", "per=128x128 transposed_per=128x128", arch="sm_100a"),
    row("quantize_fp8_both_ways", "f32", "131x131", "per=128x128 out_dtype=e5m2", arch="sm_80", gap=2),
    row("quantize_fp8", "f32", "131x131", "per=128x128 out_dtype=e5m2", "threads=1024", arch="sm_80", gap=2),
    *(row("quantize_int8", "f16", "19x330", f"per={per}") for per in ("tensor", "1x128")),
    *(row("dequantize_fp8", "e4m3", "131x328", f"per={per} out_dtype=bf16") for per in ("row", "1x128", "128x128")),
    row("dequantize_int4", "bf16", "9x40x12"),
    row("quantize_blocked", "bf16", "131x208", "format=nvfp4 factor=true", "threads=512"),
    row("quantize_blocked", "f32", "131x160", "format=mxfp8"),
    row("quantize_blocked", "f16", "5x288", "format=mxfp4", gap=2),
    # RoPE
    row("rope", "bf16", "", "k=true cos=true sin=true offset=5", "threads=64 slots=4"),
    row("rope", "f16", "9x4x2x96x2x16", "k=true cos=f32 sin=f32 positions=s64 interleaved=true"),
    row("rope", "f32", "9x2x1x128x2x1", "positions=true theta=1000000"),
    row("rope", "f32", "9x2x1x6x2x1", "interleaved=true offset=131000 theta=1000000"),
    row("rope_backward", "bf16", "", "k=true positions=true interleaved=true"),
    # Moving
    row("transpose", "u8", "80x144x2"),
    row("transpose", "f64", "66x70x1", knobs="threads=256"),
    row("transpose", "bf16", "65x3x3"),
    row("extract_head", "e4m3", "", "head=2"),
    row("insert_head", "bf16", "", "head=1"),
    row("reshape_and_cache", "e5m2", "30x2x32x3x4", "slot_mapping=s64"),
    row("kv_cache_scatter", "bf16", "", "positions=true position=1"),
    row("embedding_lookup", "bf16", "", "indices=s64", "threads=32 slots=8"),
    row("embedding_backward", "bf16", "300x264x3", "accumulate=true indices=s64", "threads=32 slots=2"),
    row("embedding_backward", "f32", "60x4x2100", "", "threads=32"),
    # Routing
    row("gate_softmax_topk", "f32", "6x300x40", "renormalize=false indices=s64", "threads=128"),
    row("gate_sigmoid_group_topk", "bf16", "9x256x8x4x8", "correction_bias=f32 routed_scaling_factor=2.5"),
    row("gate_sigmoid_group_topk", "f32", "9x40x40x3x5", "correction_bias=true renormalize=false"),
    row("compute_permutation", "s32", "700x5x3", knobs="threads=256 slots=4"),
    *(row(name, "bf16", "", "skip_invalid=true") for name in ("permute", "unpermute")),
    row("unpermute", "bf16", "9x72x5", "sorted_ids=s64", "threads=64 slots=2"),
    row("compute_permutation", "s64", "", "with_places=true"),
    row("combine", "f16", "9x72x5", "weights=bf16", "threads=64 slots=2"),
    row("moe_up", "bf16", "2x2x3x264x616", "format=int4_g128 b=s8 sfb=u8 scale=f32 bias=bf16"),
    row("moe_up", "f16", "", "format=int4z_g32 b=s8 sfb=u8 scale=f32 activation=gelu", "threads=32 slots=1"),
    row("moe_up", "bf16", "", "format=mxfp4 b=s8 sfb=u8 scale=f32 gate_layout=interleaved gate_constants=1:2:2:1"),
    row("moe_up", "bf16", "2x2x3x264x336", "b=e4m3 scale=f32 block_scale=true", "threads=64 slots=4"),
    row("moe_down", "bf16", "2x2x3x140x616", "format=nvfp4 b=s8 sfb=u8 scale=f32 bias=f32 indices=s64"),
    row("moe_down", "f16", "2x5x3x20x344", "format=e4m3 b=s8 scale=f32 weights=f32", "threads=128 slots=3"),
    row("moe_up", "f16", gap=1),
    row("moe_down", "bf16", "", "b=e4m3 scale=f32", gap=8),
    row("moe_down", "f16", "", "b=e5m2 scale=f32", arch="sm_120"),
    row("activation_backward", "bf16", "", "weights=f32 gate_constants=1:2:2:1"),
    row("activation_backward", "f16", "5x4104", "weights=f32 activation=geglu gate_layout=interleaved"),
    *(row("activation_backward", "f32", "", f"activation={name}") for name in ("relu", "relu2", "gelu_tanh")),
    # Convolution and scan
    row("conv2d", "f32", "19x40x5x2", "relu=true precise=true", "threads=64 slots=2"),
    row("conv2d", "bf16", "19x40x7x1", "weight=f32", "threads=32 slots=4"),
    row("conv2d", "f32", "5x7x3x2", "tiled=false"),
    row("conv2d", "f32", "5x7x11x1"),
    row("conv2d_int8", "f32", "9x12x3x1", "tiled=false output_scale=3"),
    row("bn_folding", "f16", "7x27", "bias=true mean=f32 variance=f32"),
    row("prefix_sum", "f32", "135003x1", knobs="threads=32"),  # three levels of tiles
    row("prefix_sum", "bf16", "4099x3", knobs="threads=64 slots=8"),
    row("prefix_sum", "f16", "1x1"),
    # Attention. Sizes are queries x keys x heads x kv_heads x head_dim x batch.
    row(
        "flash_attn",
        "bf16",
        "400x370x2x1x128x1",
        "causal=true with_lse=true",
        "held_rows=128 key_step=176 stages=2 persistent=true",
    ),
    row(
        "flash_attn",
        "f16",
        "200x420x1x1x96x2",
        "causal=true align=top_left out_dtype=f32",
        "held_rows=192 key_step=80 stages=3 persistent=true held_stages=2",
    ),
    row("flash_attn", "f16", "70x100x1x1x256x1", "softmax_scale=0.1"),
    row("flash_attn", "f16", "70x0x1x1x32x1", "with_lse=true finite_lse=true"),
    row(
        "flash_attn",
        "bf16",
        "150x100x2x1x64x1",
        "causal=true portable=true",
        "held_rows=128 key_step=32 stages=3 strip_rows=32",
    ),
    row("flash_attn_varlen", "f16", "300x280x2x1x32x5", "causal=true with_lse=true cu_seqlens_k=s64"),
    row("flash_attn_varlen", "f16", "200x180x1x1x160x5", "causal=true with_lse=true", arch="sm_86"),
    row(
        "flash_attn_backward",
        "bf16",
        "280x200x2x1x128x1",
        "causal=true",
        "held_rows=128 key_step=128 query_step=64 stages=2 persistent=true",
    ),
    *(
        row(name, "bf16", shape, options, f"held_rows=128 persistent=true {knobs}")
        for name, shape, options, knobs in (
            ("flash_attn", "330x330x7x7x32x3", "causal=true", "key_step=128 stages=2 held_stages=2"),
            ("flash_attn", "70x150x8x2x64x2", "causal=true", "key_step=64 stages=2 held_stages=2 packed_heads=4"),
            ("flash_attn_varlen", "200x230x4x2x32x4", "sinks=true", "key_step=64 stages=2 packed_heads=2"),
            ("flash_attn_backward", "330x330x7x7x32x3", "causal=true", ONE_PASS.format(128)),
            ("flash_attn_backward", "210x170x2x1x128x2", "", ONE_PASS.format(64)),
            ("flash_attn_backward", "300x410x2x1x72x2", f"{ALL_OPTIONS} window_size=150:20", ONE_PASS.format(64)),
            ("flash_attn_varlen_backward", "410x370x2x2x64x4", "causal=true", ONE_PASS.format(128)),
        )
    ),
    # The producer has the fewest registers here, and the most to keep
    row(
        "flash_attn_varlen",
        "f16",
        "400x900x2x1x64x3",
        "causal=true key_mask=true",
        "held_rows=192 key_step=112 stages=2",
    ),
    row("flash_attn_backward", "f16", "70x150x1x1x256x2", "causal=true align=top_left"),
    row("flash_attn_backward", "f16", "70x90x1x1x192x1", "causal=true", arch="sm_120"),
    *(
        row(name + way, dtype, shape, f"{options} {more}", arch=arch)
        for way, more in (("", "with_lse=true"), ("_backward", "grad_lse=true"))
        for name, dtype, shape, options, arch in (
            ("flash_attn", "f16", "300x410x2x1x72x2", f"{ALL_OPTIONS} window_size=150:20", "sm_90a"),
            ("flash_attn", "bf16", "290x170x2x1x40x2", f"{ALL_OPTIONS} window_size=70:-1 causal=true", "sm_80"),
            ("flash_attn", "f16", "330x140x1x1x8x1", "window_size=-1:33 align=top_left sinks=true", "sm_90a"),
            ("flash_attn", "bf16", "200x330x1x1x136x3", "key_mask=true causal=true", "sm_90a"),
            ("flash_attn", "f16", "150x170x2x1x64x2", "dropout_p=0.3 dropout_seed=true causal=true", "sm_90a"),
            ("flash_attn_varlen", "bf16", "150x170x2x1x32x3", "dropout_p=0.5 dropout_seed=true softcap=9", "sm_80"),
            ("flash_attn", "bf16", "200x230x2x1x192x1", "value_dim=128 causal=true", "sm_90a"),
            ("flash_attn", "f16", "100x130x2x1x128x2", "value_dim=72 key_mask=true", "sm_90a"),
            ("flash_attn_varlen", "f16", "150x170x2x1x192x3", "value_dim=40", "sm_86"),
            ("flash_attn", "f16", "40x0x2x1x32x1", "sinks=f32 key_mask=true", "sm_90a"),
            ("flash_attn_varlen", "bf16", "500x610x2x1x80x4", f"{ALL_OPTIONS} window_size=90:0 causal=true", "sm_90a"),
            ("flash_attn_varlen", "f16", "350x280x2x2x24x4", f"{ALL_OPTIONS} window_size=0:45", "sm_100a"),
        )
    ),
    row("paged_attn_decode", "f16", "1x100x12x20x1x160x100", "block_tables=s64", "key_step=32 stages=2 ctas=99"),
    row("paged_attn_decode", "f16", "2x30x12x4x2x72x70", "window_size=100:0 softcap=7.5 sinks=true"),
    row("attn_decode", "f16", "2x300x5x8x2x136", f"{ALL_OPTIONS} window_size=70:0", "key_step=16 stages=2 ctas=99"),
    row("attn_decode", "bf16", "3x9x4x1x1x8", "seq_lens=s64 window_size=-1:0", arch="sm_80"),
    row("attn_decode", "bf16", "2x90x2x4x4x192", "value_dim=128"),
    row("paged_attn_decode", "f16", "2x9x16x4x2x128x18", "value_dim=40"),
    row("paged_attn_decode", "f16", "2x30x12x8x2x72x70", "queries=5 window_size=100:0 softcap=7.5 sinks=true"),
    row("paged_attn_decode", "bf16", "3x2x16x2x2x64x6", "queries=64", arch="sm_80"),  # more queries than tokens
    row("mla_decode", "bf16", "2x3x64x12x512x64x6", "queries=2"),
    row("attn_decode", "bf16", "3x0x2x1x1x32", "sinks=true"),
    row("mla_decode", "f16", "3x5x7x3x96x8x9", "softmax_scale=0.05"),
    # Linear attention
    row("tri_inv", "f16", "1x128x90x1x4", "packed=true cu_seqlens=true"),
    row("tri_inv", "f16", "19x7x0x0x0", "lower=false out_dtype=f32"),
    row("delta_kkt", "f16", "140x2x2x16x1x4", KDA_STAGE),
    *(row(name, "f16", "140x2x2x16x32x1x4x5", KDA_STAGE) for name in ("delta_states", "delta_outputs")),
    row(
        "gated_delta_rule",
        "f16",
        "90x2x1x16x32x1x5",
        "cu_seqlens=s64 initial_state=f32 output_final_state=true g=f32",
    ),
    row("kda", "bf16", "40x1x1x128x128x1x0", "g=f32 initial_state=true", arch="sm_86"),  # room only for chunks of 32
]
DECLARED_CASES = PLAIN + STRIDED + MISALIGNED + VARIANTS
