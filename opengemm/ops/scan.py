"""Running sums."""

import math

import torch
from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import BUCKETED, Input, Operator, Output, PlainKernel


def prefix_sum(x: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """The inclusive running sum along each row, in f32."""
    return run(PREFIX_SUM, (x, out), (), config)


PREFIX_SUM = Operator(
    prefix_sum,
    tensors=[Input("x", "*rows length"), Output("out", "*rows length", ("f32",), may_be="x")],
    sizes={"length": 5000, "rows": 2},
    run_time={"length": BUCKETED, "rows": lambda v: 1},
    vector_along=("length",),
    has_tail=True,
    kernels=[
        PlainKernel(
            "scan/prefix_sum.cuh.j2",
            name="scan/prefix_sum",
            configs=((512, 8), (256, 8), (512, 16), (256, 4), (128, 1)),
            slots=(1, 2, 4, 8, 16),
            workspace=True,
        )
    ],
    formula=lambda v: v.x.cumsum(1, dtype=torch.promote_types(v.x.dtype, torch.float32)),
    atol=lambda v: {"out": 1e-6 * math.sqrt(v.length)},
)
