"""The kernels that `opengemm estimate` is judged on. No rate is fitted to any of them."""

import dataclasses
import functools
import random
import re
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from opengemm.codegen.render import JIT_ENTRY, jit_source
from opengemm.codegen.source import Source
from opengemm.estimate.recording import Entry
from opengemm.ops.registry import find_op
from opengemm.runtime.plan import load_plan
from opengemm.spec.fields import parse_fields
from opengemm.spec.gpu import typical_gpu
from opengemm.spec.problem import Call
from opengemm.tuning.selection import untuned_config
from opengemm.verify.timing import Stopwatch, interleave
from opengemm.verify.trial import Guarded

ARCH = "sm_90a"
_CLOCK_CYCLES = 500_000


class Case(NamedTuple):
    op: str
    dtype: str
    shape: tuple[int, ...]
    options: str = ""
    config: str = ""
    edit: str = ""  # a key of EDITS

    @property
    def call(self) -> Call[Any]:
        return find_op(self.op).call_for(ARCH, self.dtype, self.shape, **parse_fields(self.options))

    @property
    def source(self) -> Source:
        op, call = find_op(self.op), self.call
        source = jit_source(op, call, op.kernel_for(call.problem).parse_config(call.problem, parse_fields(self.config)))
        return dataclasses.replace(source, cu=edited(source.cu, self.edit)) if self.edit else source

    @property
    def entry(self) -> Entry:
        return Entry(self.source, JIT_ENTRY, find_op(self.op), self.call, takes_scalars=True)


_PRODUCT = Case("gemm", "bf16", (2048, 2048, 2048), "", "block_m=128 block_n=128 stages=6 cluster_m=2 alternate=true")
_DECODE = Case(
    "gemm", "bf16", (16, 4096, 4096), "", "block_m=16 block_n=64 stages=12 split_k=2 swap_ab=true multipliers=1"
)
_PORTABLE = Case("gemm", "bf16", (2048, 2048, 2048), "portable=true", "block_m=128 block_n=128 stages=3")
_ATTENTION = Case("flash_attn", "bf16", (2048, 2048, 16, 16, 128, 4), "", "held_rows=128 key_step=128 stages=2")
_GATE = Case("swiglu", "bf16", (4096, 4096), "", "threads=256")

# Each keeps the result right. It has the case that it changes, a pattern, and what replaces every match.
EDITS: dict[str, tuple[Case, str, str]] = {
    "fewer stages": (_PRODUCT, r"kStages = 6", "kStages = 2"),
    "an added wait": (_PRODUCT, r"wait_for_mmas<1>\(\)", "wait_for_mmas<0>()"),
    "half the grid": (_PRODUCT, r"ceil_div\(patches, resident\)", "ceil_div(patches, resident / 2)"),
    "fewer loads in flight": (_DECODE, r"kStages = 12", "kStages = 3"),
    "a bank conflict": (_PORTABLE, r" \^ (lane|line) % 8", ""),
    "a wait for every copy": (_PORTABLE, r"wait_for_copies<kStages - 2>", "wait_for_copies<0>"),
    "one stage of keys": (_ATTENTION, r"kStages = 2", "kStages = 1"),
    "a slower exponential": (
        _ATTENTION,
        r'asm\("ex2.approx.ftz.f32 %0, %0;" : "\+f"\(x\)\)',
        "x = expf(0.69314718f * x)",
    ),
    "double precision": (_GATE, r"x \* logistic\(-kLog2E \* x\)", "x / (1 + exp(-double{x}))"),
    "larger blocks": (_GATE._replace(config="threads=32"), r"kThreads = 32", "kThreads = 256"),
}


def edited(text: str, edit: str) -> str:
    _, pattern, replacement = EDITS[edit]
    changed, count = re.subn(pattern, replacement, text)
    if not count:
        raise ValueError(f"the edit {edit!r} no longer matches its kernel")
    return changed


# Problems, each with the number of its configs. The model's mistakes were looked for in the first suite only.
SUITES: dict[str, list[tuple[Case, int]]] = {
    "development": [
        (Case("gemm", "bf16", (16, 4096, 4096)), 5),
        (Case("gemm", "bf16", (512, 4096, 4096)), 6),
        (Case("gemm", "bf16", (1024, 1024, 1024)), 5),
        (Case("gemm", "bf16", (4096, 4096, 4096)), 5),
        (Case("gemm", "bf16", (8192, 4096, 256)), 4),
        (Case("gemm", "e4m3", (2048, 4096, 4096)), 4),
        (Case("gemm", "bf16xint4", (16, 4096, 14336)), 3),
        (Case("gemm", "bf16", (2048, 2048, 2048), "portable=true"), 4),
        (Case("flash_attn", "bf16", (4096, 4096, 16, 16, 128, 2), "causal=true"), 4),
        (Case("flash_attn", "bf16", (1024, 1024, 16, 16, 64, 8)), 3),
        (Case("flash_attn_backward", "bf16", (2048, 2048, 16, 16, 128, 2)), 2),
        (Case("paged_attn_decode", "bf16", (32, 128, 16, 32, 8, 128, 4096)), 2),
        *((Case("rms_norm", "bf16", (rows, 4096)), 4) for rows in (256, 8192)),
        (Case("softmax", "bf16", (1024, 32000)), 3),
        (Case("layer_norm_backward", "bf16", (8192, 2048)), 3),
        (Case("gelu", "bf16", (4096, 4096)), 2),
        (Case("transpose", "bf16", (4096, 4096, 1)), 2),
    ],
    "held_out": [
        (Case("gemm", "bf16", (8, 7168, 2048)), 6),
        (Case("gemm", "bf16", (64, 6144, 4096)), 6),
        (Case("gemm", "bf16", (128, 2112, 7168)), 6),
        (Case("gemm", "bf16", (512, 7168, 2048)), 6),
        (Case("gemm", "f16", (768, 3072, 768), "out_dtype=f16"), 6),
        (Case("gemm", "bf16", (4096, 6144, 4096), "out_dtype=bf16"), 6),
        (Case("gemm", "bf16", (4096, 3072, 512), "out_dtype=bf16 bias=true activation=gelu"), 5),
        (Case("gemm", "e4m3", (512, 6144, 4096)), 5),
        (Case("gemm", "tf32", (2048, 2048, 1024)), 4),
        (Case("gemm", "bf16xint4", (8, 14336, 4096)), 4),
        (Case("gemm", "bf16", (1024, 3072, 4096), "portable=true"), 4),
        *((Case("flash_attn", "f16", (n, n, 32, 8, 128, 8192 // n), "causal=true"), 4) for n in (1024, 8192)),
        *((Case("flash_attn", "bf16", (n, n, 12, 12, 64, 12288 // n)), 4) for n in (512, 4096)),
        (Case("flash_attn", "bf16", (2048, 2048, 8, 8, 128, 3), "portable=true"), 2),
        (Case("flash_attn_backward", "bf16", (2048, 2048, 16, 4, 64, 4), "causal=true"), 3),
        (Case("paged_attn_decode", "bf16", (8, 512, 16, 16, 4, 128, 4096)), 3),
        *((Case("layer_norm", "bf16", (rows, 2048)), 4) for rows in (1024, 16384)),
        *((Case("log_softmax", "f16", (rows, 8192)), 4) for rows in (128, 4096)),
        (Case("cross_entropy", "bf16", (512, 50304)), 4),
        (Case("rms_norm_backward", "bf16", (4096, 5120)), 4),
        (Case("rms_norm_residual", "bf16", (6000, 3072)), 3),
        (Case("geglu", "bf16", (2048, 11008)), 3),
    ],
}


def cases_of(suite: str) -> list[Case]:
    if suite == "edits":
        pairs = [(case, case._replace(edit=name)) for name, (case, *_) in EDITS.items()]
        return list(dict.fromkeys(case for pair in pairs for case in pair))
    return [case._replace(config=config) for case, count in SUITES[suite] for config in _configs(case, count)]


def _configs(case: Case, count: int) -> Iterator[str]:
    """The one that an untuned call takes; that one with two stages, if it has more; and random candidates."""
    op, problem, gpu = find_op(case.op), case.call.problem, typical_gpu(ARCH)
    kernel, usual = op.kernel_for(problem), untuned_config(op, problem, gpu)
    starved = [dataclasses.replace(usual, stages=2)] if hasattr(usual, "stages") and count > 3 else []
    others = kernel.candidates(problem, gpu)
    others = random.Random(f"{case.op} {case.dtype} {case.options}").sample(others, len(others))
    legal = [
        config for config in dict.fromkeys([usual, *starved, *others]) if not kernel.config_refusal(problem, config)
    ]
    return map(str, legal[:count])


class Timer:
    """Lives in a worker, so that a kernel that faults or hangs costs only its own result."""

    def time(self, case: Case) -> dict[str, float]:
        """By the method of `opengemm bench`, with no peer. The clock is read at once after it, and changes slowly."""
        op, call, device = find_op(case.op), case.call, torch.device("cuda")
        plan = load_plan(case.source, JIT_ENTRY, op, call, device)
        replay = _stopwatch(case._replace(config="", edit="")).record(functools.partial(plan.run, call))
        microseconds = statistics.median(interleave(device, [replay], rounds=24, window_us=4000)[0])
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(4):
            replay.graph.replay()
        start.record()
        torch.cuda._sleep(_CLOCK_CYCLES)
        end.record()
        end.synchronize()
        return {"us": microseconds, "ghz": _CLOCK_CYCLES / start.elapsed_time(end) / 1e6}


@functools.lru_cache(maxsize=1)
def _stopwatch(case: Case) -> Stopwatch:
    op, call, device = find_op(case.op), case.call, torch.device("cuda")
    values = op.random_inputs(call, torch.Generator(device).manual_seed(0))
    tensors = {name: Guarded(layout, device, values.get(name)).tensor for name, layout in op.layouts(call).items()}
    return Stopwatch(op, call, tensors, most_copies=256)
