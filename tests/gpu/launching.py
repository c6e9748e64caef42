"""Launches the tables' kernels with nothing around them. As a program, it takes one of so many shares of the rows."""

import sys

import torch

from opengemm.core.plan import build_plan
from tests.cases import HOPPER_CASES
from tests.declared_cases import DECLARED_CASES
from tests.feature_cases import GPU_FEATURES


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


def launch_share(share, shares):
    rows = [(case, case.call(77)) for case in (*HOPPER_CASES, *GPU_FEATURES)]
    rows += [(case, case.call()) for case in (each._replace(arch="sm_90a") for each in DECLARED_CASES)]
    for case, call in rows[share::shares]:
        print(case.name, flush=True)
        inputs = case.op.random_inputs(call, torch.Generator().manual_seed(0))
        # The portable kernel's cp.async is told to read only the bytes of a last piece that exist, and memcheck counts
        # all 16. An aligned piece cannot cross into another page, and the simulator holds it to the exact bounds.
        tensors = bare_tensors(case.op, call, inputs, 16 if getattr(call.problem, "family", "") == "portable" else 1)
        build_plan(case.op, call, case.config).run(call, tensors)
        torch.cuda.synchronize()
    print("launched them all")


if __name__ == "__main__":
    launch_share(*map(int, sys.argv[1:]))
