"""Routing for mixtures of experts: choosing each token's experts, and moving tokens to and from `grouped_gemm`.

A pair is a token and one of its `top_k` slots, and has the id token * top_k + slot.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import (
    FLAG,
    FLOATS,
    INDICES,
    SIZE,
    Draw,
    Input,
    Operator,
    Output,
    PlainKernel,
    Real,
    Values,
    require,
)
from opengemm.ops.declared.kernels import BlockConfig
from opengemm.ops.declared.types import TYPES
from opengemm.ops.elementwise import gathered
from opengemm.ops.layout import moving
from opengemm.spec.gpu import Gpu

_MOST_EXPERTS, _MOST_GROUPS = 2048, 512  # a gate keeps their keys in shared memory
_LOGITS = Input("logits", "*rows experts")
_CHOSEN = [Output("weights", "*rows top_k", ("f32",)), Output("indices", "*rows top_k", INDICES)]
_SORTED_IDS = Input("sorted_ids", "pairs", INDICES)
_SUMMING_CONFIGS = ((256, 4), (128, 8), (128, 2))
_PAIRS = {"pairs": lambda v: v.rows * v.top_k}


def _gate(function: Callable[..., object], grouped: bool) -> Callable[..., Operator]:
    kernel = PlainKernel(
        "moe/gate.cuh.j2",
        name="moe/gate",
        configs=((128, 1), (32, 1)),
        threads=(32, 64, 128),
        slots=(1,),
        constants={"grouped": grouped},
    )
    return functools.partial(Operator, function, kernels=[kernel], vector_along=(), check=_check_gate)


def _check_gate(v: Values) -> None:
    require(v.experts <= _MOST_EXPERTS, f"a gate takes up to {_MOST_EXPERTS} experts, got {v.experts}")
    require(v.top_k <= v.experts, f"top_k={v.top_k}, but there are only {v.experts} experts")
    if hasattr(v, "n_group"):
        require(v.n_group <= _MOST_GROUPS, f"n_group may be up to {_MOST_GROUPS}, got {v.n_group}")
        require(v.experts % v.n_group == 0, f"{v.experts} experts do not divide into n_group={v.n_group} groups")
        require(v.topk_group <= v.n_group, f"topk_group={v.topk_group}, but there are only {v.n_group} groups")


def _best_first(scores: Tensor) -> tuple[Tensor, Tensor]:
    return scores.sort(descending=True, stable=True)


def gate_softmax_topk(
    logits: Tensor,
    top_k: int,
    renormalize: bool = True,
    *,
    weights: Tensor | None = None,
    indices: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor]:
    """The `top_k` largest values of each row's softmax, in f32, and their int32 indices: the best first, and of equals
    the lowest index. To `renormalize` is to divide them by their sum.

    A row that holds NaN or plus infinity has weights of NaN, and one of only minus infinity has zeros. Its indices are
    still distinct experts.
    """
    return run(GATE_SOFTMAX_TOPK, (logits, weights, indices), (top_k, renormalize), config)


def _softmax_choice(v: Values) -> tuple[Tensor, Tensor]:
    indices = _best_first(v.logits)[1][:, : v.top_k]
    weights = v.logits.softmax(1).gather(1, indices)
    return weights / weights.sum(1, keepdim=True) if v.renormalize else weights, indices


GATE_SOFTMAX_TOPK = _gate(gate_softmax_topk, grouped=False)(
    tensors=[_LOGITS, *_CHOSEN],
    options={"top_k": SIZE, "renormalize": FLAG},
    sizes={"rows": 19, "experts": 72, "top_k": 4},
    positive=("experts", "top_k"),
    formula=_softmax_choice,
)


def gate_sigmoid_group_topk(
    logits: Tensor,
    n_group: int,
    topk_group: int,
    top_k: int,
    correction_bias: Tensor | None = None,
    renormalize: bool = True,
    routed_scaling_factor: float = 1.0,
    *,
    weights: Tensor | None = None,
    indices: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3's gate. An expert's score is sigmoid(logit) + correction_bias, and a group's is the sum of its two
    best. It takes the `top_k` best experts of the `topk_group` best groups, in the order of `gate_softmax_topk`. Their
    weights are the sigmoids alone, over their sum if `renormalize`, times `routed_scaling_factor`.

    A row with a score of NaN has weights of NaN. Slots for which no expert is left get index 0 and weight 0.
    """
    options = n_group, topk_group, top_k, renormalize, routed_scaling_factor
    return run(GATE_SIGMOID_GROUP_TOPK, (logits, correction_bias, weights, indices), options, config)


def _group_choice(v: Values) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, the indices, and the gaps between the scores that decided them."""
    sigmoids = v.logits.sigmoid()
    groups = (sigmoids if v.correction_bias is None else sigmoids + v.correction_bias).unflatten(1, (v.n_group, -1))
    group_scores, order = _best_first(groups.topk(min(2, groups.shape[2])).values.sum(2))
    dropped = order.argsort() >= v.topk_group
    scores, indices = _best_first(groups.masked_fill(dropped[..., None], -torch.inf).flatten(1))
    found = scores[:, : v.top_k] > -torch.inf
    weights = found * sigmoids.gather(1, indices[:, : v.top_k])
    weights = weights / weights.sum(1, keepdim=True) if v.renormalize else weights
    gaps = -torch.cat([group_scores.diff(), scores[:, : v.top_k + 1].diff()], 1)
    return weights * v.routed_scaling_factor, found * indices[:, : v.top_k], gaps


def _clear_scores(v: Values, draw: Draw) -> dict[str, Tensor]:
    """Where f32 could order a row's scores otherwise than f64 does, the row is replaced with a clear one."""
    logits = draw.normal(v.rows + 64, v.experts).to(TYPES[v.dtype].dtype).double()
    bias_type = v.types.get("correction_bias")
    bias = (0.1 * draw.normal(v.experts)).to(TYPES[bias_type].dtype).double() if bias_type else None
    gaps = _group_choice(Values(**vars(v), logits=logits, correction_bias=bias))[2]
    unclear = ((gaps > 0) & (gaps < 1e-6)).any(1)
    logits[unclear] = logits[unclear.byte().argmin()].clone()
    return {"logits": logits[: v.rows], **({} if bias is None else {"correction_bias": bias})}


GATE_SIGMOID_GROUP_TOPK = _gate(gate_sigmoid_group_topk, grouped=True)(
    tensors=[_LOGITS, Input("correction_bias", "experts", FLOATS, optional=True), *_CHOSEN],
    options={"n_group": SIZE, "topk_group": SIZE, "top_k": SIZE, "renormalize": FLAG, "routed_scaling_factor": Real()},
    sizes={"rows": 19, "experts": 72, "n_group": 6, "topk_group": 2, "top_k": 4},
    positive=("experts", "n_group", "topk_group", "top_k"),
    formula=lambda v: _group_choice(v)[:2],
    samples=_clear_scores,
)


def _check_pairs(v: Values) -> None:
    require(v.pairs < 2**31, f"there are {v.pairs} pairs, and their ids must fit int32")


def compute_permutation(
    indices: Tensor,
    experts: int,
    *,
    with_places: bool = False,
    sorted_ids: Tensor | None = None,
    offsets: Tensor | None = None,
    tokens: Tensor | None = None,
    places: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, ...]:
    """The int32 ids of the pairs, ordered by expert and then by id; and where each expert's start, as `grouped_gemm`
    takes that. Pairs that name no expert are left out, and the list ends with as many -1.

    `with_places` also returns the token of each entry, for `grouped_gemm`'s `gather`; and where in the list each pair
    is, for `combine`. Both have -1 for none.
    """
    return run(COMPUTE_PERMUTATION, (indices, sorted_ids, offsets, tokens, places), (experts, with_places), config)


def _by_expert(v: Values) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    named = v.indices.flatten().long()
    is_named = (named >= 0) & (named < v.experts)
    experts, ids = torch.where(is_named, named, v.experts).sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(v.experts + 1, device=named.device))
    sorted_ids = torch.where(experts < v.experts, ids, -1)
    return sorted_ids, offsets, sorted_ids // v.top_k, torch.where(is_named, ids.argsort(), -1).view(v.indices.shape)


class _PermutationKernel(PlainKernel):
    def candidates(self, problem: Any, gpu: Gpu) -> list[BlockConfig]:
        """Every block reads all the pairs, so the best is the smallest that needs few rounds for them."""
        configs = BlockConfig(128, 2), BlockConfig(512, 4), BlockConfig(1024, 8)
        return sorted(configs, key=lambda each: -(-problem.rows * problem.top_k // (2 * each.threads * each.slots)))


COMPUTE_PERMUTATION = Operator(
    compute_permutation,
    tensors=[
        Input("indices", "*rows top_k"),
        Output("sorted_ids", "pairs", ("s32",)),
        Output("offsets", "bounds", ("s32",)),
        Output("tokens", "pairs", ("s32",), when="with_places"),
        Output("places", "*rows top_k", ("s32",), when="with_places"),
    ],
    options={"experts": SIZE, "with_places": FLAG},
    dtypes=INDICES,
    sizes={"rows": 77, "top_k": 3, "experts": 6},
    derived={**_PAIRS, "bounds": lambda v: v.experts + 1},
    positive=("experts",),
    vector_along=(),
    check=_check_pairs,
    kernels=[_PermutationKernel("moe/permutation.cuh.j2", name="moe/permutation")],
    formula=_by_expert,
    samples=lambda v, draw: {"indices": draw.indices(v.experts, v.rows, v.top_k, past_end=True)},
)


def _shuffled(v: Values, draw: Draw) -> dict[str, Tensor]:
    """Some pairs are missing, and their rows name none."""
    chance = draw.uniform(v.pairs)
    none = torch.where((chance < 0.05) & v.skip_invalid, v.pairs, -1)
    return {"sorted_ids": torch.where(chance < 0.1, none, draw.permutation(v.pairs))}


def permute(
    x: Tensor,
    sorted_ids: Tensor,
    top_k: int,
    *,
    skip_invalid: bool = False,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """The token of each pair of `sorted_ids`. A negative id gives a row of zeros. One past the last pair gives a row of
    NaN, or with `skip_invalid` zeros.
    """
    return run(PERMUTE, (x, sorted_ids, out), (top_k, skip_invalid), config)


_SIZES = {"rows": 19, "cols": 264, "top_k": 3}
PERMUTE = moving(
    permute,
    tensors=[Input("x", "*rows cols"), _SORTED_IDS, Output("out", "pairs cols")],
    options={"top_k": SIZE, "skip_invalid": FLAG},
    sizes=_SIZES,
    derived=_PAIRS,
    positive=("top_k",),
    formula=lambda v: gathered(v.x, v.sorted_ids // v.top_k),
    rival=lambda v: v.x.index_select(0, (v.sorted_ids // v.top_k).clamp(0, v.rows - 1)),
    samples=_shuffled,
)


def unpermute(
    permuted: Tensor,
    sorted_ids: Tensor,
    weights: Tensor,
    *,
    skip_invalid: bool = False,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """For each token, the sum of its pairs' rows times their weights. A pair that is not listed adds nothing, and
    one that is listed twice gives NaN.

    A negative id is skipped. One past the last pair is a device assert. With `skip_invalid` it is skipped too, and of a
    pair's rows the last counts.
    """
    return run(UNPERMUTE, (permuted, sorted_ids, weights, out), (skip_invalid,), config)


def _combined(v: Values) -> Tensor:
    ids = torch.where((v.sorted_ids >= 0) & (v.sorted_ids < v.pairs), v.sorted_ids, v.pairs).long()
    by_pair = v.permuted.new_zeros(v.pairs + 1, v.cols).index_copy_(0, ids, v.permuted)[:-1]
    return (by_pair.view(v.rows, v.top_k, v.cols) * v.weights[..., None]).sum(1)


UNPERMUTE = Operator(
    unpermute,
    tensors=[
        Input("permuted", "pairs cols"),
        _SORTED_IDS,
        Input("weights", "*rows top_k", ("f32",)),
        Output("out", "*rows cols"),
    ],
    options={"skip_invalid": FLAG},
    sizes=_SIZES,
    derived=_PAIRS,
    check=_check_pairs,
    kernels=[PlainKernel("moe/unpermute.cuh.j2", name="moe/unpermute", configs=_SUMMING_CONFIGS, workspace=True)],
    formula=_combined,
    samples=_shuffled,
    atol=lambda v: {"out": 1e-6 * v.top_k},
)


def combine(
    permuted: Tensor, places: Tensor, weights: Tensor | None = None, *, out: Tensor | None = None, config: Knobs = None
) -> Tensor:
    """For each token, the sum of the rows that its `places` name, each times its weight if there are any. A negative
    place adds nothing, and one past the last row gives NaN. It is `unpermute` in one kernel.
    """
    return run(COMBINE, (permuted, places, weights, out), (), config)


def _summed(v: Values) -> Tensor:
    rows = gathered(v.permuted, v.places.flatten()).view(v.rows, v.top_k, v.cols)
    return (rows if v.weights is None else rows * torch.where(v.places < 0, 0, v.weights)[..., None]).sum(1)


COMBINE = Operator(
    combine,
    tensors=[
        Input("permuted", "pairs cols"),
        Input("places", "*rows top_k", ("s32",)),
        Input("weights", "*rows top_k", FLOATS, optional=True),
        Output("out", "*rows cols"),
    ],
    sizes=_SIZES,
    derived=_PAIRS,
    check=_check_pairs,
    kernels=[PlainKernel("moe/combine.cuh.j2", name="moe/combine", configs=_SUMMING_CONFIGS)],
    formula=_summed,
    samples=lambda v, draw: {"places": torch.where(draw.uniform(v.pairs) < 0.1, -1, draw.permutation(v.pairs))},
    atol=lambda v: {"out": 1e-6 * v.top_k},
)
