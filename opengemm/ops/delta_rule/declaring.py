"""The tensors and sizes that the delta rule's operators have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from opengemm.ops.chunked import check_sequences, most_chunks, typical_bounds
from opengemm.ops.declared import BUCKETED, FLOATS, Input, Operator, Output, Real, Values, require

KEYS = "*batch tokens key_heads key_dim"
VALUES = "*batch tokens heads value_dim"
PER_HEAD = "*batch tokens heads"
# Gates and f32 states are read one value at a time. Their sizes have other names, so that they need no alignment.
PER_CHANNEL = "*batch tokens heads channels"
_STATE = "sequences heads channels value_channels"

BETA = Input("beta", PER_HEAD, FLOATS, any_strides=True)
INITIAL_STATE = Input("initial_state", _STATE, FLOATS, optional=True)
FINAL_STATE = Output("final_state", _STATE, ("f32",), when="output_final_state", may_be="initial_state")

SIZES = {"tokens": 83, "heads": 2, "key_heads": 1, "key_dim": 32, "value_dim": 16, "batch": 1, "bounds": 0}
RUN_TIME = {"tokens": BUCKETED, "batch": lambda v: 1, "bounds": typical_bounds}
_LARGEST = {"key_dim": 128, "value_dim": 256}  # a warp keeps 16 * key_dim values of the state in registers


class _RealOrNone(Real):
    def parse(self, name: str, value: Any) -> Any:
        return None if value is None else super().parse(name, value)


SCALE = _RealOrNone()


def _scale(v: Values) -> float:
    given = getattr(v, "scale", None)
    return max(v.key_dim, 1) ** -0.5 if given is None else given


def typical_chunks(v: Values) -> int:
    return v.batch * most_chunks(v.tokens, v.chunk_size, v.bounds)


def declare(
    function: Callable[..., Any],
    tensors: Sequence[Input],
    sizes: Mapping[str, int] = SIZES,
    derived: Mapping[str, Callable[[Values], Any]] | None = None,
    **more: Any,
) -> Operator:
    aliases = {"channels": lambda v: v.key_dim, "sequences": lambda v: v.bounds - 1 if v.bounds else v.batch}
    if "value_dim" in sizes:
        aliases["value_channels"] = lambda v: v.value_dim
    if "scale" in more["options"]:
        aliases["scale"] = _scale
    head_sizes = tuple(name for name in _LARGEST if name in sizes)
    return Operator(
        function,
        tensors=tensors,
        dtypes=("f16", "bf16"),
        sizes=sizes,
        run_time={**RUN_TIME, **({"chunks": typical_chunks} if "chunks" in sizes else {})},  # type: ignore[dict-item]
        derived={**aliases, **(derived or {})},
        positive=("heads", "key_heads", *head_sizes),
        vector_along=(*head_sizes, "chunk_size") if "chunk_size" in more["options"] else head_sizes,
        check=_check,
        rival=None,
        **more,
    )


def _check(v: Values) -> None:
    check_sequences(v)
    for name, largest in _LARGEST.items():
        size = getattr(v, name, largest)
        require(size % 16 == 0 and size <= largest, f"{name} must be a multiple of 16 up to {largest}, got {size}")
    require(v.heads % v.key_heads == 0, f"{v.heads} heads of values cannot share {v.key_heads} heads of keys evenly")
    if hasattr(v, "chunks"):
        fewest = min(v.tokens, 1) if v.bounds else typical_chunks(v)
        require(v.chunks >= fewest, f"states has room for {v.chunks} chunks, and these tokens make {fewest} or more")


def carry_over(tokens: Tensor, initial_state: Tensor | None, final_state: Tensor) -> None:
    """With no tokens no kernel runs, and the state is as it was."""
    if initial_state is not None and not tokens.numel():
        final_state.detach().copy_(initial_state.detach())
