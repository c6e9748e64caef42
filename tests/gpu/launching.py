"""Launches the tables' kernels with nothing around them.

As a program, it takes the sanitizer's tool, and which of how many shares of the rows to launch.
"""

import dataclasses
import re
import sys

import torch

from opengemm.codegen.render import JIT_ENTRY, jit_source
from opengemm.runtime.plan import load_plan
from tests.cases import HOPPER_CASES
from tests.declared_cases import DECLARED_CASES
from tests.feature_cases import GPU_FEATURES

_EVERY_LANE_ARRIVES = {
    r"if \((?:share\.)?lane(?:\(\))? == 0\) (\S+\.arrive\(\);)": r"\1",
    r"if \(lane < kPatchTiles\) arrive_in_cta": "for (int lane = 0; lane < kPatchTiles; ++lane) arrive_in_cta",
    r"\.init\((kTileWarps|4 \* kConsumers)": r".init(32 * \1",
    r"full\.init\(2\)": "full.init(1 + 32)",
    r"(landed\) barrier\.init\(1\);\s+for .* full\) barrier\.init)\(1\)": r"\1(kScreened ? 32 : 1)",
}


def source_for(tool, case, call):
    """Racecheck does not follow a __syncwarp into one lane's arrival, so where threads touch stages, all arrive."""
    source = jit_source(case.op, call, case.config)
    is_backward = case.op.name in ("flash_attn_backward", "flash_attn_varlen_backward")
    reads_stages = getattr(case.config, "fused_decode", False) or is_backward or "kScreened" in source.cu
    if tool == "racecheck" and (reads_stages or "load_factors" in source.cu):
        for one_lane, every_lane in _EVERY_LANE_ARRIVES.items():
            source = dataclasses.replace(source, cu=re.sub(one_lane, every_lane, source.cu))
    return source


def bare_tensors(op, call, inputs, multiple=1):
    """Each has an allocation of just its size, and no kernel of torch's fills it."""
    tensors = {}
    for name, layout in op.layouts(call).items():
        on_host = torch.zeros(-(-(layout.misalignment + layout.span) // multiple) * multiple, dtype=torch.uint8)

        def viewed(buffer, layout=layout):
            return buffer[layout.misalignment :].view(layout.dtype).as_strided(layout.shape, layout.strides)

        if name in inputs:
            distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in layout.strides)
            bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[layout.dtype.itemsize]
            viewed(on_host).view(bits)[distinct] = inputs[name].view(bits)[distinct].cpu()
        tensors[name] = viewed(on_host.cuda())
    return tensors


def rows():
    yield from ((case, case.call(77)) for case in (*HOPPER_CASES, *GPU_FEATURES))
    yield from ((case, case.call()) for case in (each._replace(arch="sm_90a") for each in DECLARED_CASES))


def launch_share(tool, share, shares):
    for case, call in list(rows())[share::shares]:
        print(case.name, flush=True)
        inputs = case.op.random_inputs(call, torch.Generator().manual_seed(0))
        # A cp.async is told to read only the bytes of a last piece that exist, and memcheck counts all 16. An aligned
        # piece cannot cross into another page, and the simulator holds it to the exact bounds.
        copies = getattr(call.problem, "family", "") == "portable" or getattr(call.problem, "gathers", False)
        tensors = bare_tensors(case.op, call, inputs, 16 if copies else 1)
        load_plan(source_for(tool, case, call), JIT_ENTRY, case.op, call, None).run(call, tensors)
        torch.cuda.synchronize()
    print("launched them all")


if __name__ == "__main__":
    launch_share(sys.argv[1], *map(int, sys.argv[2:]))
