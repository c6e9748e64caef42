"""Copies that rearrange a tensor, and those into a KV cache. They keep every bit, of any type."""

import functools

import torch
from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import (
    BUCKETED,
    INDICES,
    SIZE,
    STORED,
    Draw,
    Input,
    Operator,
    Output,
    PlainKernel,
    Updated,
    Values,
    Whole,
    require,
)

moving = functools.partial(
    Operator,
    dtypes=STORED,
    kernels=[PlainKernel("layout/moves.cuh.j2", name="layout/moves", slots=(1, 2, 4, 8))],
    atol=None,
)


def transpose(x: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """A copy of x with its last two dimensions swapped."""
    return run(TRANSPOSE, (x, out), (), config)


TRANSPOSE = moving(
    transpose,
    tensors=[Input("x", "*batch rows cols"), Output("out", "*batch cols rows")],
    sizes={"rows": 72, "cols": 136, "batch": 2},
    run_time={"rows": BUCKETED, "cols": BUCKETED, "batch": lambda v: 1},
    vector_along=("rows", "cols"),
    kernels=[
        PlainKernel(
            "layout/transpose.cuh.j2",
            name="layout/transpose",
            configs=((256, 1), (128, 1)),
            threads=(128, 256),
            slots=(1,),
        )
    ],
    formula=lambda v: v.x.mT.contiguous(),
)


def _check_heads(v: Values) -> None:
    require(v.width % v.heads == 0, f"a width of {v.width} does not divide into {v.heads} heads")
    require(getattr(v, "head", 0) < v.heads, f"head={getattr(v, 'head', 0)}, but there are only {v.heads} heads")


_MERGED, _SPLIT = "*batch tokens width", "*batch heads tokens head_dim"
_of_heads = functools.partial(moving, positive=("heads",), vector_along=("width", "head_dim"), check=_check_heads)


def split_heads(x: Tensor, heads: int, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """From [..., tokens, heads * head_dim] to [..., heads, tokens, head_dim]."""
    return run(SPLIT_HEADS, (x, out), (heads,), config)


SPLIT_HEADS = _of_heads(
    split_heads,
    tensors=[Input("x", _MERGED), Output("out", _SPLIT)],
    options={"heads": SIZE},
    sizes={"tokens": 19, "width": 192, "heads": 3, "batch": 2},
    run_time={"tokens": BUCKETED, "batch": lambda v: 1},
    derived={"head_dim": lambda v: v.width // v.heads},
    formula=lambda v: v.x.unflatten(2, (v.heads, v.head_dim)).transpose(1, 2).contiguous(),
)


def merge_heads(x: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """From [..., heads, tokens, head_dim] to [..., tokens, heads * head_dim]."""
    return run(MERGE_HEADS, (x, out), (), config)


MERGE_HEADS = _of_heads(
    merge_heads,
    tensors=[Input("x", _SPLIT), Output("out", _MERGED)],
    sizes={"tokens": 19, "heads": 3, "head_dim": 64, "batch": 2},
    run_time={"tokens": BUCKETED, "batch": lambda v: 1},
    derived={"width": lambda v: v.heads * v.head_dim},
    formula=lambda v: v.x.transpose(1, 2).flatten(2),
)

_of_one_head = functools.partial(
    _of_heads,
    options={"heads": SIZE, "head": Whole(example=0)},
    sizes={"rows": 19, "width": 192, "heads": 3},
    derived={"head_dim": lambda v: v.width // v.heads},
)


def extract_head(x: Tensor, heads: int, head: int, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """A copy of one head of [..., heads * head_dim]."""
    return run(EXTRACT_HEAD, (x, out), (heads, head), config)


EXTRACT_HEAD = _of_one_head(
    extract_head,
    tensors=[Input("x", "*rows width"), Output("out", "*rows head_dim")],
    formula=lambda v: v.x.chunk(v.heads, 1)[v.head].clone(),
    copies="out",
)


def insert_head_(merged: Tensor, x: Tensor, heads: int, head: int, *, config: Knobs = None) -> Tensor:
    """Copies x into one head of `merged`, which is [..., heads * head_dim]."""
    return run(INSERT_HEAD, (merged, x), (heads, head), config)


def _inserted(v: Values) -> Tensor:
    v.merged.chunk(v.heads, 1)[v.head].copy_(v.x)
    return v.merged


INSERT_HEAD = _of_one_head(
    insert_head_,
    tensors=[Updated("merged", "*rows width"), Input("x", "*rows head_dim")],
    formula=_inserted,
    copies="x",
)


def reshape_and_cache_(
    k_cache: Tensor, v_cache: Tensor, key: Tensor, value: Tensor, slot_mapping: Tensor, *, config: Knobs = None
) -> tuple[Tensor, Tensor]:
    """Copies each token's keys and values to row s % block_size of block s // block_size of the paged caches, where s
    is its slot. A negative slot is skipped, and one past the end is a device assert.

    Tokens that share a slot, as padding may, leave a mixture of their values in it, as in torch's `index_put_`.
    """
    return run(RESHAPE_AND_CACHE, (k_cache, v_cache, key, value, slot_mapping), (), config)


def _paged(v: Values) -> tuple[Tensor, Tensor]:
    inside = (v.slot_mapping >= 0) & (v.slot_mapping < v.blocks * v.block_size)
    slots = v.slot_mapping[inside].long()
    for cache, new in ((v.k_cache, v.key), (v.v_cache, v.value)):
        cache[slots // v.block_size, :, slots % v.block_size] = new[inside]
    return v.k_cache, v.v_cache


def _distinct_slots(v: Values, draw: Draw) -> dict[str, Tensor]:
    slots = v.blocks * v.block_size
    count = max(slots + 4, v.tokens)
    return {"slot_mapping": draw.permutation(count)[: v.tokens] - (count - slots)}


RESHAPE_AND_CACHE = moving(
    reshape_and_cache_,
    tensors=[
        *(Updated(name, "blocks heads block_size head_dim") for name in ("k_cache", "v_cache")),
        *(Input(name, "*tokens heads head_dim") for name in ("key", "value")),
        Input("slot_mapping", "*tokens", INDICES),
    ],
    sizes={"tokens": 19, "heads": 3, "head_dim": 64, "block_size": 4, "blocks": 5},
    run_time={"tokens": BUCKETED, "blocks": lambda v: v.tokens // max(v.block_size, 1) + 1},
    may_be_zero=("blocks",),
    vector_along=("head_dim",),
    formula=_paged,
    rival=None,
    samples=_distinct_slots,
    copies="key value",
)


def kv_cache_scatter_(
    cache: Tensor, x: Tensor, positions: Tensor | None = None, *, position: int = 0, config: Knobs = None
) -> Tensor:
    """Copies one token of each sequence into a plain cache, at `position` plus its entry of `positions`. A negative sum
    is skipped, and one past the end is a device assert.

    `positions` is read on the device, and broadcasts to the leading dimensions.
    """
    return run(KV_CACHE_SCATTER, (cache, x, positions), (position,), config)


def _scattered(v: Values) -> Tensor:
    positions = v.position + (0 if v.positions is None else v.positions[:, None, None, None])
    return torch.where(torch.arange(v.length, device=v.x.device)[:, None] == positions, v.x[:, :, None], v.cache)


KV_CACHE_SCATTER = moving(
    kv_cache_scatter_,
    tensors=[
        Updated("cache", "*batch heads length head_dim"),
        Input("x", "*batch heads head_dim"),
        Input("positions", "*batch", INDICES, optional=True, any_strides=True, broadcasts=True),
    ],
    options={"position": Whole(-(2**40), 2**40)},
    sizes={"batch": 19, "heads": 3, "head_dim": 64, "length": 5},
    run_time={"batch": BUCKETED, "length": lambda v: 4},
    may_be_zero=("length",),
    vector_along=("head_dim",),
    check=lambda v: require(
        "positions" in v.types or 0 <= v.position < v.length,
        f"position={v.position} is outside the cache, whose length is {v.length}",
    ),
    formula=_scattered,
    rival=None,
    samples=lambda v, draw: {"positions": draw.indices(v.length, v.batch) - v.position},
    copies="x",
)
