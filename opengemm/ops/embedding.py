"""Looking rows up in a table, and the gradient of that."""

from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import BUCKETED, FLAG, INDICES, SIZE, Draw, Input, Operator, Output, PlainKernel, Values
from opengemm.ops.elementwise import gathered
from opengemm.ops.layout import moving

_INDICES = Input("indices", "*rows", INDICES)
_SIZES = {"rows": 19, "cols": 264, "vocab": 11}


def _indices(v: Values, draw: Draw) -> dict[str, Tensor]:
    return {"indices": draw.indices(v.vocab, v.rows)}


def embedding_lookup(table: Tensor, indices: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """table[indices]. A negative index gives a row of zeros, and one past the end a row of NaN."""
    return run(EMBEDDING_LOOKUP, (table, indices, out), (), config)


EMBEDDING_LOOKUP = moving(
    embedding_lookup,
    tensors=[Input("table", "vocab cols"), _INDICES, Output("out", "*rows cols")],
    sizes=_SIZES,
    run_time={"rows": BUCKETED, "vocab": lambda v: v.rows},
    may_be_zero=("vocab",),
    formula=lambda v: gathered(v.table, v.indices),
    rival=lambda v: v.table.index_select(0, v.indices.clamp(0, v.vocab - 1)),
    samples=_indices,
    copies="out",
)


def embedding_backward(
    grad_out: Tensor,
    indices: Tensor,
    vocab: int | None = None,
    *,
    accumulate: bool = False,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """The f32 gradient of `embedding_lookup`'s table, which has `vocab` rows. With `accumulate` it is added to `out`.
    The rows of one index are summed in their order. A negative index is skipped, and one past the end is a device
    assert.
    """
    return run(EMBEDDING_BACKWARD, (grad_out, indices, out), (vocab, accumulate), config)


def _table_gradient(v: Values) -> Tensor:
    inside = v.indices.clamp(0, v.vocab - 1)
    terms = v.grad_out * (inside == v.indices)[:, None]
    terms = terms if terms.itemsize > 2 else terms.float()
    return (v.out if v.accumulate else terms.new_zeros(v.vocab, v.cols)).index_add_(0, inside, terms)


EMBEDDING_BACKWARD = Operator(
    embedding_backward,
    tensors=[
        Input("grad_out", "*rows cols"),
        _INDICES,
        Output("out", "vocab cols", ("f32",), added_to_when="accumulate"),
    ],
    options={"vocab": SIZE, "accumulate": FLAG},
    sizes=_SIZES,
    run_time={"rows": BUCKETED, "vocab": lambda v: v.rows},
    may_be_zero=("vocab",),
    kernels=[
        PlainKernel(
            "training/embedding_backward.cuh.j2",
            name="training/embedding_backward",
            configs=((256, 2), (128, 4), (128, 1)),
            slots=(1, 2, 4),
        )
    ],
    formula=_table_gradient,
    samples=_indices,
    atol=lambda v: {"out": 1e-6 * (2 + v.rows / max(v.vocab, 1))},
)
