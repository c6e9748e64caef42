"""Rotary position embedding."""

from collections.abc import Callable

import torch
from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import (
    BUCKETED,
    FLAG,
    FLOATS,
    INDICES,
    Draw,
    Input,
    Operator,
    Output,
    PlainKernel,
    Real,
    Values,
    Whole,
    require,
)

_Q, _K = "*batch tokens heads head_dim", "*batch tokens kv_heads head_dim"


def rope(
    q: Tensor,
    k: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    theta: float = 10000.0,
    offset: int = 0,
    interleaved: bool = False,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Turns pair j of each head by the angle whose cosine and sine are cos[p, j] and sin[p, j], or without tables by
    p * theta^(-2j / head_dim). A token's p is `offset` plus its entry of `positions`, or else plus its index. Pair j is
    values j and j + head_dim / 2, or 2j and 2j + 1 if `interleaved`. With tables, a token whose p is negative
    is not turned, and one past their end gives NaN.

    Returns q, or with k both. `positions` is read on the device, and broadcasts to `[..., tokens]`.
    """
    return run(ROPE, (q, k, cos, sin, positions, q_out, k_out), (theta, offset, interleaved), config)


def rope_backward(
    q: Tensor,
    k: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    theta: float = 10000.0,
    offset: int = 0,
    interleaved: bool = False,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Turns the other way than `rope` does with the same arguments, which gives the gradients of its inputs."""
    return run(ROPE_BACKWARD, (q, k, cos, sin, positions, q_out, k_out), (theta, offset, interleaved), config)


def _check(v: Values) -> None:
    require(v.head_dim % 2 == 0, f"a head is turned in pairs, so its size of {v.head_dim} must be even")
    require(("cos" in v.types) == ("sin" in v.types), "give both cos and sin, or neither")
    if "cos" in v.types and "positions" not in v.types and v.tokens:
        fits = 0 <= v.offset <= v.table_rows - v.tokens
        require(fits, f"cos has {v.table_rows} rows, and the positions are {v.offset} to {v.offset + v.tokens - 1}")


def _turned(v: Values, direction: int) -> tuple[Tensor, Tensor | None]:
    positions = v.offset + (torch.arange(v.tokens, device=v.q.device) if v.positions is None else v.positions.long())
    if v.cos is None:
        exponents = torch.arange(v.half, dtype=torch.promote_types(v.q.dtype, torch.float32), device=v.q.device)
        angles = positions[..., None] * v.theta ** (-exponents / v.half)
        cos, sin = angles.cos(), angles.sin()
    else:
        rows = positions.clamp(0, v.table_rows - 1)
        inside = (rows == positions)[..., None]
        cos, sin = torch.where(inside, v.cos[rows], 1), torch.where(inside, v.sin[rows], 0)
    cos, sin = cos.to(v.q.dtype)[..., None, :], direction * sin.to(v.q.dtype)[..., None, :]

    def turn(x: Tensor) -> Tensor:
        axis = -1 if v.interleaved else -2
        a, b = x.unflatten(-1, (v.half, 2) if v.interleaved else (2, v.half)).unbind(axis)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)

    return turn(v.q), None if v.k is None else turn(v.k)


def _samples(v: Values, draw: Draw) -> dict[str, Tensor]:
    angles = 7 * draw.uniform(v.table_rows, v.half)
    positions = draw.indices(v.table_rows if "cos" in v.types else 2**17, v.batch, v.tokens)
    positions -= v.offset * ("cos" in v.types)
    return {"cos": angles.cos(), "sin": angles.sin(), "positions": positions}


def _declare(function: Callable[..., object], direction: int) -> Operator:
    return Operator(
        function,
        tensors=[
            Input("q", _Q),
            Input("k", _K, optional=True),
            Input("cos", "table_rows half", FLOATS, optional=True),
            Input("sin", "table_rows half", FLOATS, optional=True),
            Input("positions", "*batch tokens", INDICES, optional=True, any_strides=True, broadcasts=True),
            Output("q_out", _Q, may_be="q"),
            Output("k_out", _K, may_be="k", when="k"),
        ],
        options={"theta": Real(1e-30, double=True), "offset": Whole(-(2**40), 2**40), "interleaved": FLAG},
        sizes={"tokens": 7, "heads": 6, "kv_heads": 3, "head_dim": 64, "batch": 2, "table_rows": 16},
        run_time={"tokens": BUCKETED, "batch": lambda v: 1, "table_rows": lambda v: v.tokens},
        derived={"half": lambda v: v.head_dim // 2},
        positive=("heads", "kv_heads", "table_rows"),
        vector_along=("head_dim", "half"),
        check=_check,
        kernels=[
            PlainKernel(
                "rope/rope.cuh.j2", name="rope/rope", configs=((128, 2), (128, 4), (256, 4), (128, 1)), slots=(1, 2, 4)
            )
        ],
        formula=lambda v: _turned(v, direction),
        samples=_samples,
        atol=2e-6,
    )


ROPE, ROPE_BACKWARD = _declare(rope, 1), _declare(rope_backward, -1)
