"""The five stages of the chunked recurrence, with `tri_inv` between the second and the third.

Tensors are `[..., tokens, heads, ...]`, and `gates` is the result of the first stage. With `per_channel` it has a last
dimension of key_dim, as in KDA. In the formulas i and j are tokens of one chunk, and G is `gates`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.chunked import CU_SEQLENS, ByToken, ListedKernel, check_sequences, most_chunks, random_bounds
from opengemm.ops.declared import FLAG, SIZE, Choice, Input, Operator, Output, PlainKernel, Values
from opengemm.ops.delta_rule import configs, formulas, samples
from opengemm.ops.delta_rule.declaring import (
    BETA,
    FINAL_STATE,
    INITIAL_STATE,
    KEYS,
    PER_CHANNEL,
    PER_HEAD,
    RUN_TIME,
    SCALE,
    SIZES,
    VALUES,
    carry_over,
    declare,
)
from opengemm.spec.kernel import Config


def _gate_dims(v: Values) -> str:
    return PER_CHANNEL if v.per_channel else PER_HEAD


_CHUNK_SIZE = Choice((64, 128))
_OPTIONS = {"chunk_size": _CHUNK_SIZE, "per_channel": FLAG}
_K, _GATES = Input("k", KEYS), Input("gates", _gate_dims, ("f32",), any_strides=True)
_SQUARES = "*batch tokens heads chunk_size"
_W = "*batch tokens heads key_dim"
_STATES = "chunks heads key_dim value_dim"
_SIZES_WITH_STATES = {**SIZES, "chunks": 2}


def _kernels(name: str, knobs: type[Config], listed: Callable[[Any, int], Sequence[Config]]) -> list[ListedKernel]:
    return [ListedKernel(f"delta_rule/{name}.cuh.j2", name=f"delta_rule/{name}", knobs=knobs, configs=listed)]


def delta_cumsum(
    g: Tensor,
    *,
    chunk_size: int = 64,
    per_channel: bool = False,
    cu_seqlens: Tensor | None = None,
    exact: bool = False,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """The running sums of the log-gates within each chunk, in f32. Unless `exact`, it takes gates as `gated_delta_rule`
    does: one above 0 gives NaN, and one below -40 counts as -40, so that it does not drown the later ones.
    """
    return run(DELTA_CUMSUM, (g, cu_seqlens, out), (chunk_size, per_channel, exact), config)


DELTA_CUMSUM = Operator(
    delta_cumsum,
    tensors=[
        Input("g", _gate_dims, any_strides=True),
        CU_SEQLENS,
        ByToken("out", _gate_dims, ("f32",), any_strides=True, may_be="g"),
    ],
    options={**_OPTIONS, "exact": FLAG},
    sizes={"tokens": 83, "heads": 3, "channels": 24, "batch": 1, "bounds": 0},
    run_time=RUN_TIME,  # type: ignore[arg-type]
    vector_along=(),
    check=check_sequences,
    kernels=[
        PlainKernel("delta_rule/cumsum.cuh.j2", name="delta_rule/cumsum", configs=((128, 16), (32, 16), (256, 8)))
    ],
    formula=lambda v: formulas.running_sums(v.g, v.chunk_size, v.cu_seqlens),
    rival=None,
    samples=lambda v, draw: {"g": samples.random_gates(v, draw, v.per_channel), **random_bounds(v, draw)},
)


def delta_kkt(
    k: Tensor,
    beta: Tensor,
    gates: Tensor,
    *,
    chunk_size: int = 64,
    per_channel: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """L[i, j] = beta[i] * sum(k[i] * k[j] * exp(G[i] - G[j])) for j < i, and else 0. Each token has its row of L."""
    return run(DELTA_KKT, (k, beta, gates, cu_seqlens, out), (chunk_size, per_channel), config)


DELTA_KKT = declare(
    delta_kkt,
    [_K, BETA, _GATES, CU_SEQLENS, ByToken("out", _SQUARES)],
    sizes={name: size for name, size in SIZES.items() if name != "value_dim"},
    options=_OPTIONS,
    kernels=_kernels("kkt", configs.ChunkConfig, configs.chunk_configs),
    formula=formulas.kkt,
    samples=samples.stage_inputs,
    atol=samples.kkt_errors,
)


def delta_wy(
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    gates: Tensor,
    inverse: Tensor,
    *,
    chunk_size: int = 64,
    per_channel: bool = False,
    cu_seqlens: Tensor | None = None,
    w: Tensor | None = None,
    u: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor]:
    """w = inverse @ (beta * exp(G) * k) and u = inverse @ (beta * v) in each chunk, where inverse is (I + L)^-1."""
    return run(DELTA_WY, (k, v, beta, gates, inverse, cu_seqlens, w, u), (chunk_size, per_channel), config)


DELTA_WY = declare(
    delta_wy,
    [
        _K,
        Input("v", VALUES),
        BETA,
        _GATES,
        Input("inverse", _SQUARES),
        CU_SEQLENS,
        ByToken("w", _W),
        ByToken("u", VALUES),
    ],
    options=_OPTIONS,
    kernels=_kernels("wy", configs.ChunkConfig, configs.chunk_configs),
    formula=formulas.wy,
    samples=samples.stage_inputs,
    atol=samples.wy_errors,
)


def delta_states(
    k: Tensor,
    w: Tensor,
    u: Tensor,
    gates: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    chunk_size: int = 64,
    per_channel: bool = False,
    cu_seqlens: Tensor | None = None,
    chunks: int | None = None,
    states: Tensor | None = None,
    v_new: Tensor | None = None,
    final_state: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The state S on entry to each chunk, v_new = u - w @ S, and the final states. From one chunk to the next,
    S = exp(G[last]) * S + (exp(G[last] - G) * k)^T @ v_new.

    `states` is `[chunks, heads, key_dim, value_dim]`, sequence by sequence, and then zeros. By default it has room for
    the most chunks that the tokens could make. With too little room, every result is NaN. The final states are f32, or
    None if they are not asked for.
    """
    if chunks is None and states is None:
        chunks = _room_for(k, cu_seqlens, _CHUNK_SIZE.parse("chunk_size", chunk_size))
    tensors = k, w, u, gates, initial_state, cu_seqlens, states, v_new, final_state
    results = run(DELTA_STATES, tensors, (chunk_size, per_channel, output_final_state, chunks), config)
    if len(results) == 2:
        return results[0], results[1], None
    carry_over(k, initial_state, results[2])
    return results


def _room_for(k: object, cu_seqlens: object, chunk_size: int) -> int:
    if not isinstance(k, Tensor) or k.ndim < 3:
        return 0  # validation says what is wrong with it
    bounds = cu_seqlens.numel() if isinstance(cu_seqlens, Tensor) else 0
    return math.prod(k.shape[:-3]) * most_chunks(k.shape[-3], chunk_size, bounds)


DELTA_STATES = declare(
    delta_states,
    [
        *(_K, Input("w", _W), Input("u", VALUES), _GATES, INITIAL_STATE, CU_SEQLENS),
        *(Output("states", _STATES), ByToken("v_new", VALUES), FINAL_STATE),
    ],
    sizes=_SIZES_WITH_STATES,
    options={**_OPTIONS, "output_final_state": FLAG, "chunks": SIZE},
    kernels=_kernels("states", configs.StatesConfig, configs.states_configs),
    formula=formulas.states,
    samples=samples.stage_inputs,
    atol=samples.states_errors,
)


def delta_outputs(
    q: Tensor,
    k: Tensor,
    v_new: Tensor,
    states: Tensor,
    gates: Tensor,
    scale: float | None = None,
    *,
    chunk_size: int = 64,
    per_channel: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """scale * ((exp(G) * q) @ S + P @ v_new) in each chunk, where S is its entry of `states`, and
    P[i, j] = sum(q[i] * k[j] * exp(G[i] - G[j])) for j <= i. The default scale is 1 / sqrt(key_dim).
    """
    return run(DELTA_OUTPUTS, (q, k, v_new, states, gates, cu_seqlens, out), (chunk_size, per_channel, scale), config)


DELTA_OUTPUTS = declare(
    delta_outputs,
    [
        Input("q", KEYS),
        _K,
        Input("v_new", VALUES),
        Input("states", _STATES),
        _GATES,
        CU_SEQLENS,
        ByToken("out", VALUES),
    ],
    sizes=_SIZES_WITH_STATES,
    options={**_OPTIONS, "scale": SCALE},
    kernels=_kernels("outputs", configs.OutputsConfig, configs.outputs_configs),
    formula=formulas.outputs,
    samples=samples.stage_inputs,
    atol=samples.outputs_errors,
)
