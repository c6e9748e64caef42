"""The inverse of unit-triangular matrices."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.chunked import (
    CU_SEQLENS,
    ByToken,
    Chunks,
    ListedKernel,
    check_sequences,
    random_bounds,
    typical_bounds,
)
from opengemm.ops.declared import BUCKETED, FLAG, FLOATS, TYPE, Draw, Input, Operator, Values, require
from opengemm.spec.kernel import Config

_LARGEST_SIZE = 128


def tri_inv(
    x: Tensor,
    lower: bool = True,
    *,
    packed: bool = False,
    cu_seqlens: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """(I + M)^-1, where M is the part of each matrix of x that is strictly below its diagonal, or strictly above it.
    Nothing else of x is read. It is found by substitution in f32.

    Args:
        x: `[..., n, n]`, with n up to 128.
        packed: x is `[..., tokens, heads, n]`, and each run of n tokens of one head is a matrix. A last run of m
            tokens is m by m, and the other columns of its result are 0.
        cu_seqlens: where each sequence of a packed x starts, and where the last one ends. Runs restart with each.
    """
    return run(TRI_INV, (x, cu_seqlens, out), (lower, packed, out_dtype), config)


def _dims(v: Values) -> str:
    return "*batch tokens heads n" if v.packed else "*batch n n"


def _check(v: Values) -> None:
    require(v.n <= _LARGEST_SIZE, f"tri_inv takes matrices of up to {_LARGEST_SIZE} rows, got {v.n}")
    require(
        v.packed or "cu_seqlens" not in v.types, "cu_seqlens is for the layout [tokens, heads, n]: pass packed=True"
    )
    check_sequences(v)


def _inverse(x: Tensor, lower: bool) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    return torch.linalg.solve_triangular(x, identity, upper=not lower, unitriangular=True)


def _formula(v: Values) -> Tensor:
    if not v.packed:
        return _inverse(v.x, v.lower)
    chunks = Chunks(v.x, v.n, v.cu_seqlens)
    return chunks.join(_inverse(chunks.split(v.x).where(chunks.has_token[:, None, None], 0), v.lower))


def _samples(v: Values, draw: Draw) -> dict[str, Tensor]:
    """Rows of about unit length keep the elements of the inverse about as small as those of x."""
    shape = (v.batch, v.tokens, v.heads, v.n) if v.packed else (v.batch, v.n, v.n)
    return {"x": draw.normal(*shape) / math.sqrt(v.n), **random_bounds(v, draw)}


@dataclass(frozen=True)
class InverseConfig(Config):
    teams: int  # the matrices of a CTA


def _configs(problem: Any, shared_bytes: int) -> list[InverseConfig]:
    side = 16 * math.ceil(problem.n / 16)
    teams = dict.fromkeys(max(threads // side, 1) for threads in (128, 64, 256))
    return [InverseConfig(count) for count in teams if count * side * (side + 4) * 4 <= shared_bytes]


TRI_INV = Operator(
    tri_inv,
    tensors=[Input("x", _dims), CU_SEQLENS, ByToken("out", _dims, FLOATS, type_from="out_dtype", may_be="x")],
    options={"lower": FLAG, "packed": FLAG, "out_dtype": TYPE},
    sizes={"batch": 4, "n": 24, "tokens": 90, "heads": 2, "bounds": 0},
    run_time={"batch": BUCKETED, "tokens": lambda v: 16 * v.n, "heads": lambda v: 4, "bounds": typical_bounds},
    vector_along=(),
    check=_check,
    kernels=[
        ListedKernel("triangular/inverse.cuh.j2", name="triangular/inverse", knobs=InverseConfig, configs=_configs)
    ],
    formula=_formula,
    samples=_samples,
    atol=2e-6,  # an element is a sum of terms whose magnitudes add up to a few units, each rounded to 6e-8
)
