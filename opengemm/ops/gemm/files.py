"""Writes a GEMM as a standalone pair of files."""

from collections.abc import Mapping
from typing import Any

import torch

from opengemm.dispatch.arguments import layouts_of, named_tensors
from opengemm.dispatch.emit import Destination, emit_pair, target_gpu
from opengemm.formats.table import resolve_format
from opengemm.formats.weights import QuantizedWeight
from opengemm.ops.gemm.api import c_if_read, unwrap_weight
from opengemm.ops.gemm.epilogue_arguments import check_gate_layout
from opengemm.ops.gemm.op import GEMM
from opengemm.ops.gemm.samples import sample_layouts
from opengemm.spec.fields import whole_number


def emit_kernel(
    a: torch.Tensor | None = None,
    b: torch.Tensor | QuantizedWeight | None = None,
    sfa: torch.Tensor | None = None,
    sfb: torch.Tensor | None = None,
    file: Destination = None,
    atype: object = None,
    btype: object = None,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    sftype: object = None,
    dtype: object = None,
    *,
    arch: str | None = None,
    config: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    name: str | None = None,
    out: torch.Tensor | None = None,
    out_dtype: object = None,
    alpha: float = 1.0,
    beta: float | None = None,
    c: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    gate_layout: str | None = None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    portable: bool = False,
) -> tuple[str, str]:
    """Generates a GEMM as a standalone .cu/.cuh pair and returns both texts. Never tunes; needs no GPU or nvcc.

    Give the operands as `gemm` takes them (meta tensors will do), or `atype`, `m`, `n` and `k`. The arguments from
    `out` on are `gemm`'s.

    Args:
        file: The pair's path, with or without .cu. A folder, or None for the current one, gets a name made of the
            types and sizes. False writes nothing.
        k: Counts values, also in packed formats.
        sftype: The scales' type, ue4m3 or ue8m0, unless `atype` names a block-scaled format.
        dtype: The result's type; the same as `out_dtype`.
        arch: Defaults to the operands' GPU, else this machine's, else sm_100a.
        config: Knobs to use instead of the stored ones or the cost model's.
        overwrite: Replace files that opengemm did not write.
        name: The C entry's name, instead of `mm_<format>_<M>_<N>_<K>`.
    """
    if dtype is not None and out_dtype is not None:
        raise TypeError("dtype and out_dtype are the same option; give one of them")
    if isinstance(b, QuantizedWeight):
        b, sfb, scale_b, atype = unwrap_weight(a, b, sfb, scale_b, atype)
    check_gate_layout(activation, gate_layout)
    c, beta = c_if_read(c, beta), 0.0 if beta is None else beta
    tensors = named_tensors(GEMM, (a, b, sfa, sfb, c, bias, scale_a, scale_b, out))
    gpu, layouts, sizes = target_gpu(arch, tensors), layouts_of(GEMM, tensors), {"m": m, "n": n, "k": k}
    if not layouts.keys() & {"a", "b", "sfa", "sfb"}:
        if missing := [argument for argument, value in {"atype": atype, **sizes}.items() if value is None]:
            raise ValueError(f"give the tensors a and b, or atype, m, n and k; {', '.join(missing)} missing")
        atype, btype, sftype = resolve_format(None, None, None, atype, btype, sftype), None, None
        layouts = {**sample_layouts(atype, list(sizes.values()), None, {}), **layouts}
    options = (alpha, beta, activation, gate_layout, fast_accum, batch_invariant, portable, sftype)
    call = GEMM.bind(gpu.arch, layouts, atype, btype, dtype if out_dtype is None else out_dtype, *options)
    for (size, given), actual in zip(sizes.items(), GEMM.shape_of(call), strict=True):
        if given is not None and whole_number(size, given) != actual:
            raise ValueError(f"{size}={given}, but the operands have {size}={actual}; give tensors or sizes")
    return emit_pair(GEMM, call, gpu, file, config, overwrite, name)
