"""The whole recurrence in one call."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.chunked import CU_SEQLENS, ByToken, ListedKernel
from opengemm.ops.declared import FLAG, FLOATS, Input, Operator
from opengemm.ops.delta_rule import configs, formulas, samples
from opengemm.ops.delta_rule.declaring import (
    BETA,
    FINAL_STATE,
    INITIAL_STATE,
    KEYS,
    PER_CHANNEL,
    PER_HEAD,
    SCALE,
    VALUES,
    carry_over,
    declare,
)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    final_state: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet. For each token of a sequence and each head, S = exp(g) S, then S += beta k (v - S^T k)^T, and the
    output is scale S^T q.

    Args:
        q, k: `[batch, tokens, key_heads, key_dim]`, in f16 or bf16. Head h uses key head h // (heads / key_heads).
        v: `[batch, tokens, heads, value_dim]`.
        g: `[batch, tokens, heads]`: the logarithm of the gate. One above 0 gives NaN.
        beta: `[batch, tokens, heads]`.
        scale: by default 1 / sqrt(key_dim).
        initial_state: `[sequences, heads, key_dim, value_dim]`; by default zeros.
        cu_seqlens: with a batch of 1, where each sequence starts, and where the last one ends.

    Returns:
        The outputs, shaped like v; and each sequence's final state in f32, or None if that is not asked for.
    """
    tensors = q, k, v, g, beta, initial_state, cu_seqlens, out, final_state
    return _pair(run(GATED_DELTA_RULE, tensors, (scale, output_final_state), config), initial_state)


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    final_state: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention. For each token of a sequence and each head, S = diag(exp(g)) S, then
    S += beta k (v - S^T k)^T, and the output is scale S^T q.

    `g` is `[batch, tokens, heads, key_dim]`. All else is as in `gated_delta_rule`.
    """
    tensors = q, k, v, g, beta, initial_state, cu_seqlens, out, final_state
    return _pair(run(KDA, tensors, (scale, output_final_state), config), initial_state)


def _pair(results: Any, initial_state: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if isinstance(results, Tensor):
        return results, None
    carry_over(results[0], initial_state, results[1])
    return results


def _model(function: Callable[..., Any], per_channel: bool) -> Operator:
    gates = Input("g", PER_CHANNEL if per_channel else PER_HEAD, FLOATS, any_strides=True)
    inputs = [Input("q", KEYS), Input("k", KEYS), Input("v", VALUES), gates, BETA, INITIAL_STATE, CU_SEQLENS]
    kernel = ListedKernel(
        "delta_rule/model.cuh.j2",
        name="delta_rule/model",
        steps=("enqueue_preparation", "enqueue_recurrence"),
        workspace=True,
        constants={"per_channel": per_channel},
        knobs=configs.ModelConfig,
        configs=functools.partial(configs.model_configs, per_channel=per_channel),
    )
    return declare(
        function,
        [*inputs, ByToken("out", VALUES), FINAL_STATE],
        options={"scale": SCALE, "output_final_state": FLAG},
        kernels=[kernel],
        formula=formulas.model,
        samples=functools.partial(samples.model_inputs, per_channel=per_channel),
        atol=samples.model_errors,
    )


GATED_DELTA_RULE = _model(gated_delta_rule, per_channel=False)
KDA = _model(kda, per_channel=True)
