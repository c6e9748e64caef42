"""The public GEMM functions."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from opengemm.dispatch.arguments import NoMemoryError, require_memory
from opengemm.dispatch.autocast import lowered, may_autocast
from opengemm.dispatch.routing import DISPATCHER, run, way_for
from opengemm.formats.weights import QuantizedWeight
from opengemm.ops.gemm.epilogue_arguments import check_gate_layout
from opengemm.ops.gemm.op import GEMM, GEMM_DYNAMIC_K, GROUPED_GEMM
from opengemm.ops.gemm.problem import LARGEST_BATCH
from opengemm.runtime.torch_cuda import f32_format


def gemm(
    a: torch.Tensor,
    b: torch.Tensor | QuantizedWeight,
    sfa: torch.Tensor | None = None,
    sfb: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    atype: object = None,
    btype: object = None,
    *,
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
    config: Mapping[str, Any] | None = None,
) -> torch.Tensor:
    """activation(alpha * (scale_a * A[M, K]) @ (scale_b * B[N, K]).T + beta * c + bias), on the current stream.

    The first call for a format, N, K and range of M compiles a kernel and, unless a config is stored, tunes it.

    Args:
        a, b: Matrices or 3-D batches on one GPU, with any strides. Their dtypes give the format; float32 is
            multiplied as tf32 unless `atype="f32"`. `b` may come from `prepare_weight`.
        sfa, sfb: The scales of a block-scaled format, from `to_blocked`.
        out: Where to write, with any strides. Its dtype is the result's. It may be `c`, and overlap no other input.
        atype, btype: The format's name, needed for uint8 tensors. `btype` follows `atype` if the dtypes match.
        out_dtype: f32, bf16, f16 or s32. The default is f32; s32 for a plain product of integers; bf16 when
            block-scaled; a's type for a prepared weight.
        c: Broadcasts to [M, N]. It needs a `beta`, and is not read when that is 0.
        bias: [N], in f32, bf16 or f16.
        activation: relu, relu2 (its square), gelu, gelu_tanh or silu. With swiglu, geglu or geglu_tanh, b holds a
            gate and an up projection, and the result has N / 2 columns.
        gate_layout: Needed with those three. With "halves", b's rows are all the gates and then all the ups. With
            "interleaved" they alternate, as `interleave` gives them.
        scale_a, scale_b: f32 factors: one value, [rows, 1], or for fp8 [M, K/128] and [N/128, K/128].
        fast_accum: On Hopper, keep fp8 sums in the tensor cores' 14-bit accumulator: faster and less exact.
        batch_invariant: A row's bits do not depend on M or on the other rows.
        portable: Use the mma.sync kernel, also on a GPU that has a faster one.
        config: Knobs to use instead of the stored or tuned ones.
    """
    if type(b) is QuantizedWeight:
        if out is None and may_autocast():
            (a,) = lowered(a=a)
        b, sfb, scale_b, atype = unwrap_weight(a, b, sfb, scale_b, atype)
    if c is not None:
        c = c_if_read(c, beta)
    if activation is not None or gate_layout is not None:
        check_gate_layout(activation, gate_layout)
    beta = 0.0 if beta is None else beta
    options = (atype, btype, out_dtype, alpha, beta, activation, gate_layout, fast_accum, batch_invariant, portable)
    return run(GEMM, (a, b, sfa, sfb, c, bias, scale_a, scale_b, out), options, config)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor | QuantizedWeight,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    *,
    gate_layout: str | None = None,
    batch_invariant: bool = False,
    config: Mapping[str, Any] | None = None,
) -> torch.Tensor:
    """activation(x @ weight.T + bias), in x's dtype: bf16, f16 or f32, which is tf32 only if torch's is.

    `x` is [..., K]. `weight` is [N, K] in the same dtype, or comes from `prepare_weight`. The rest is as in `gemm`.
    """
    if may_autocast():
        x, weight = lowered(x=x, weight=weight)
    if not isinstance(x, torch.Tensor) or x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"x must be a bf16, f16 or f32 tensor, got {getattr(x, 'dtype', type(x))}; gemm takes others")
    if not isinstance(weight, (torch.Tensor, QuantizedWeight)):
        raise TypeError(f"weight must be a torch.Tensor or come from og.prepare_weight, got {type(weight).__name__}")
    if len(weight.shape) != 2 or not x.ndim or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"x is {list(x.shape)} and weight is {list(weight.shape)}; they must be [..., K] and [N, K]")
    if isinstance(weight, torch.Tensor) and weight.dtype != x.dtype:
        raise TypeError(f"x is {x.dtype} and weight is {weight.dtype}; convert one, or use og.prepare_weight")
    is_flat = x.ndim == 2 or _folds_by_itself(x, bias, weight.shape[0])
    if not is_flat and not x.is_contiguous() and way_for([x]) != DISPATCHER:
        require_memory(x=x)  # before torch copies it
    try:
        result = gemm(
            x if is_flat else x.reshape(math.prod(x.shape[:-1]), x.shape[-1]),
            weight,
            atype=f32_format() if x.dtype == torch.float32 and isinstance(weight, torch.Tensor) else None,
            out_dtype=x.dtype,
            bias=bias,
            activation=activation,
            gate_layout=gate_layout,
            batch_invariant=batch_invariant,
            config=config,
        )
    except NoMemoryError:
        if isinstance(weight, torch.Tensor) and way_for([x, weight]) != DISPATCHER:
            require_memory(x=x, weight=weight)  # by the caller's names
        raise
    return result if is_flat else result.view(*x.shape[:-1], result.shape[1])


def _folds_by_itself(x: torch.Tensor, bias: object, n: int) -> bool:
    """`gemm` takes such a batch as one tall product, which saves two views, and their steps in a backward pass."""
    if torch.compiler.is_compiling() or type(x) is not torch.Tensor or x.ndim != 3:
        return False
    has_plain_bias = bias is None or getattr(bias, "shape", None) == (n,)  # `gemm` would also take one for each matrix
    return has_plain_bias and x.is_contiguous() and x.numel() > 0 and x.shape[0] <= LARGEST_BATCH


def grouped_gemm(
    a: torch.Tensor,
    b: torch.Tensor | QuantizedWeight,
    offsets: torch.Tensor,
    out: torch.Tensor | None = None,
    atype: object = None,
    btype: object = None,
    *,
    gather: torch.Tensor | None = None,
    out_dtype: object = None,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    gate_layout: str | None = None,
    gate_constants: tuple[float | None, float | None, float, float] | None = None,
    with_pre_activation: bool = False,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    portable: bool = False,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """Multiplies rows offsets[e] to offsets[e + 1] - 1 of a[M, K] by b[e].T, for each of b's [E, N, K] matrices.

    `offsets` is int32 [E + 1], and only the GPU reads it, so a captured graph follows its changes. Groups may have any
    size, 0 included. Rows in no group are zeros, but a given `out` keeps its own. Offsets that fall, or lie outside 0
    to M, make all of the result NaN; for an s32 result they stop the kernel, as a device assert does.

    `bias` and `scale_b` may have E in front, for a value per group. The rest is as in `gemm`.

    Args:
        b: May be a stack from `prepare_weight`.
        gather: int32 [M]. The product is then of `a[gather]`, which is never stored; `a` is bf16 or f16. An entry that
            is in a group and names no row stops the kernel, as a device assert does.
        gate_constants: (gate_limit, up_limit, sigmoid_scale, up_offset), as `moe` describes them.
        with_pre_activation: Also return the [M, N] values that the activation was applied to.
    """
    sfb = None
    if type(b) is QuantizedWeight:
        if out is None and may_autocast():
            (a,) = lowered(a=a)
        b, sfb, scale_b, atype = unwrap_weight(a, b, None, scale_b, atype)
    check_gate_layout(activation, gate_layout)
    of_activation = (activation, gate_layout, gate_constants, with_pre_activation)
    options = (atype, btype, out_dtype, *of_activation, fast_accum, batch_invariant, portable)
    return run(GROUPED_GEMM, (a, b, offsets, gather, sfb, bias, scale_a, scale_b, out, None), options, config)


def gemm_dynamic_k(
    a: torch.Tensor,
    b: torch.Tensor,
    offsets: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    atype: object = None,
    btype: object = None,
    *,
    gather: torch.Tensor | None = None,
    out_dtype: object = None,
    alpha: float = 1.0,
    beta: float | None = None,
    c: torch.Tensor | None = None,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    portable: bool = False,
    config: Mapping[str, Any] | None = None,
) -> torch.Tensor:
    """a[M, K] @ b[N, K].T for a K that changes from call to call, such as the tokens in a weight's gradient.

    The operands are bf16, f16, f32 or e4m3; beside e4m3, `a` may be e5m2. With `offsets`, which are int32 [E + 1], the
    result is [E, M, N]: matrix e sums over K from offsets[e] up to offsets[e + 1]. Only the GPU reads them. If they
    fall, or lie outside 0 to K, they stop the kernel, as a device assert does. Such groups need bf16 or f16. With them,
    an int32 [K] `gather` makes the product one of `a[:, gather]`, as in `grouped_gemm`. It has no gradient. The rest is
    as in `gemm`.
    """
    options = (atype, btype, out_dtype, alpha, 0.0 if beta is None else beta, portable)
    return run(GEMM_DYNAMIC_K, (a, b, offsets, gather, c_if_read(c, beta), scale_a, scale_b, out), options, config)


GEMM.function, GROUPED_GEMM.function, GEMM_DYNAMIC_K.function = gemm, grouped_gemm, gemm_dynamic_k


def interleave(gate: torch.Tensor, up: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """Alternates the slices of two weights, biases or scales along `dim`, for `gate_layout="interleaved"`."""
    for name, tensor in (("gate", gate), ("up", up)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}; interleave, then prepare")
    if (gate.shape, gate.dtype) != (up.shape, up.dtype) or not -gate.ndim <= dim < gate.ndim:
        raise ValueError(
            f"gate is {gate.dtype} {list(gate.shape)} and up is {up.dtype} {list(up.shape)}; "
            f"they must be alike, and have a dimension {dim}"
        )
    dim %= gate.ndim
    if gate.dtype == torch.float4_e2m1fn_x2:  # which torch cannot copy
        return interleave(gate.view(torch.uint8), up.view(torch.uint8), dim).view(gate.dtype)
    return torch.stack([gate, up], dim + 1).flatten(dim, dim + 1)


def c_if_read(c: torch.Tensor | None, beta: object) -> torch.Tensor | None:
    """As in BLAS, NaN in c does no harm when beta is 0."""
    if c is not None and beta is None:
        raise ValueError("c is given without beta, which multiplies it; pass beta=1 to add c, or beta=0 to ignore it")
    return c if c is None or isinstance(beta, torch.Tensor) or beta != 0 else None


def unwrap_weight(
    a: torch.Tensor | None, weight: QuantizedWeight, sfb: object, scale_b: object, atype: object = None
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, str]:
    """The b, sfb, scale_b and atype that a prepared weight stands for."""
    if sfb is not None or scale_b is not None or atype is not None:
        raise ValueError("a prepared weight brings its own scales and format, so drop sfb, scale_b and atype")
    if isinstance(a, torch.Tensor) and (not a.ndim or a.shape[-1] != weight.shape[-1]):
        raise ValueError(f"a is {list(a.shape)} and the weight is {list(weight.shape)}; they must have the same K")
    return weight.data, weight.scales, weight.factors, weight.format
