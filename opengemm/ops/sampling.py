"""From logits to probabilities and tokens."""

import functools

import torch
from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import (
    FLAG,
    INDICES,
    POSITIVE,
    Draw,
    Input,
    Operator,
    Output,
    Real,
    RowKernel,
    Updated,
    Values,
    Whole,
    require,
)
from opengemm.ops.declared.types import TYPES

_ROWS = "*rows cols"
_LARGEST_VOCABULARY = 2**24  # tokens are counted in f32


def spread_logits(v: Values, draw: Draw) -> Tensor:
    return 3 * draw.normal(v.rows, v.cols) + 10 * draw.normal(v.rows, 1)


_normalising = functools.partial(
    Operator,
    tensors=[Input("x", _ROWS), Output("out", _ROWS, may_be="x")],
    kernels=[RowKernel("sampling/softmax.cuh.j2", name="sampling/softmax")],
    samples=lambda v, draw: {"x": spread_logits(v, draw)},
)


def softmax(x: Tensor, temperature: float = 1.0, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """The softmax of x / temperature, along each row."""
    return run(SOFTMAX, (x, out), (temperature,), config)


SOFTMAX = _normalising(
    softmax,
    options={"temperature": POSITIVE},
    formula=lambda v: (v.x if v.temperature == 1 else v.x / v.temperature).softmax(1),
)


def log_softmax(x: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """x - log(sum(exp(x))), along each row."""
    return run(LOG_SOFTMAX, (x, out), (), config)


LOG_SOFTMAX = _normalising(log_softmax, formula=lambda v: v.x.log_softmax(1), atol=1e-6)


def argmax(x: Tensor, *, skip_nan: bool = False, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """Where each row first has its largest value, as int32. NaN is the largest, as in torch; or, with `skip_nan`, it
    counts as minus infinity.
    """
    return run(ARGMAX, (x, out), (skip_nan,), config)


ARGMAX = Operator(
    argmax,
    tensors=[Input("x", _ROWS), Output("out", "*rows", INDICES)],
    options={"skip_nan": FLAG},
    positive=("cols",),
    kernels=[RowKernel("sampling/argmax.cuh.j2", name="sampling/argmax")],
    formula=lambda v: v.x.argmax(1),
)


def sample(
    logits: Tensor,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    *,
    temperatures: Tensor | None = None,
    top_ks: Tensor | None = None,
    top_ps: Tensor | None = None,
    seed: int | None = None,
    offset: int = 0,
    seeds: Tensor | None = None,
    state: Tensor | None = None,
    greedy_at_zero: bool = True,
    with_probs: bool = False,
    out: Tensor | None = None,
    probs: Tensor | None = None,
    config: Knobs = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draws an int32 token for each row from the softmax of logits / temperature, cut to the `top_k` likeliest tokens
    and then to the fewest of those whose share reaches `top_p`. Ties with the last token that is kept stay too.

    Args:
        temperature, top_p: 0 takes the likeliest token. `top_p` is at most 1.
        top_k: 0 and -1 cut nothing.
        temperatures, top_ks, top_ps: A value for each row, in place of the one for all. One that is out of range is a
            device assert.
        greedy_at_zero: If false, a temperature or `top_p` of 0 acts as 1, and a row's value that is out of range has
            no effect.
        seed, offset: Philox's key, and the first half of its counter. The second half is the row's index. The same pair
            draws the same tokens, on each replay of a graph too.
        seeds: An int64 seed for each row, which then draws the same wherever it is in the batch.
        state: An int64 seed and offset on the device. Each call adds 1 to the offset, so a captured graph draws afresh.
            With no seed of any kind, torch's generator for the device gives one.
        with_probs: Also return each token's f32 probability, after top_k and before top_p.

    A row that holds NaN gives its first NaN's token, as `argmax` does, with a probability of NaN. A row of only minus
    infinity gives token 0, with probability 0.
    """
    if seed and (seeds is not None or state is not None):
        raise ValueError("seeds and state bring their own seed, so drop seed=")
    if seed is None and seeds is None and state is None and isinstance(logits, Tensor):
        state = torch.randint(2**62, (2,), device=logits.device)
    tensors = logits, temperatures, top_ks, top_ps, seeds, out, probs, state
    results = run(SAMPLE, tensors, (temperature, top_k, top_p, seed, offset, greedy_at_zero, with_probs), config)
    if state is None:
        return results
    return results[0] if len(results) == 2 else results[:2]


def philox_uniform(seed: Tensor, offset: Tensor, sequence: Tensor) -> Tensor:
    """The first word of Philox4x32-10, strictly between 0 and 1. The arguments are the 64 bits of int64 tensors."""
    low = 0xFFFFFFFF
    key = [seed & low, seed >> 32 & low]
    counter = [offset & low, offset >> 32 & low, sequence & low, sequence >> 32 & low]
    for _ in range(10):
        first, second = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        counter = [
            second >> 32 & low ^ counter[1] ^ key[0],
            second & low,
            first >> 32 & low ^ counter[3] ^ key[1],
            first & low,
        ]
        key = [key[0] + 0x9E3779B9 & low, key[1] + 0xBB67AE85 & low]
    return ((counter[0] >> 8).double() + 0.5) / 2**24


def _drawn(v: Values) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, their probabilities, and by how much of its whole mass each row is clear of deciding otherwise."""

    def by_row(own: Tensor | None, common: float) -> Tensor:
        return (v.logits.new_full((v.rows,), common) if own is None else own)[:, None]

    temperature, top_p = by_row(v.temperatures, v.temperature), by_row(v.top_ps, v.top_p)
    top_k, greedy = by_row(v.top_ks, v.top_k).long(), (temperature <= 0) & v.greedy_at_zero
    z = v.logits / torch.where(temperature > 0, temperature, 1)
    last = torch.where(top_k > 0, top_k, v.cols).clamp(max=v.cols) - 1
    p = z.masked_fill(z < z.sort(descending=True).values.gather(1, last), -torch.inf).softmax(1)
    ordered = p.sort(descending=True).values
    shares, cuts = ordered.cumsum(1), (top_p > 0) & (top_p < 1)
    cutoff = ordered.gather(1, (shares < top_p).sum(1, keepdim=True).clamp(max=v.cols - 1))
    running = torch.where(cuts & (p < cutoff), 0, p).cumsum(1)

    rows = torch.arange(v.rows, device=p.device)
    seed, offset = (rows.new_full((), v.seed), 0) if v.state is None else v.state
    draws = (seed, rows) if v.seeds is None else (v.seeds, 0 * rows)
    u = philox_uniform(draws[0], rows.new_full((), v.offset) + offset, draws[1])[:, None]
    running = running / running[:, -1:]
    takes_likeliest = greedy | (top_p == 0) & v.greedy_at_zero
    tokens = torch.where(takes_likeliest, z.argmax(1, keepdim=True), (running <= u).sum(1, keepdim=True))
    margins = torch.minimum((running - u).abs().amin(1), torch.where(cuts, (shares - top_p).abs(), 1).amin(1))
    return tokens[:, 0], torch.where(greedy, 1, p.gather(1, tokens))[:, 0], margins


def _sampled(v: Values) -> tuple[Tensor, Tensor, Tensor | None]:
    return *_drawn(v)[:2], None if v.state is None else v.state + torch.arange(2, device=v.state.device)


def _sampled_by_sorting(v: Values) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """As serving code does it in torch. It draws other tokens, from the same distribution."""
    ordered, tokens = (v.logits.float() / (v.temperature or 1)).sort(descending=True)
    if 0 < v.top_k < v.cols:
        ordered = ordered.masked_fill(ordered < ordered[:, v.top_k - 1, None], -torch.inf)
    p = ordered.softmax(1)
    kept = p.masked_fill(p.cumsum(1) - p > v.top_p, 0)
    choice = (kept / torch.empty_like(kept).exponential_()).argmax(1, keepdim=True)
    return tokens.gather(1, choice)[:, 0], p.gather(1, choice)[:, 0], v.state


def _clear_cases(v: Values, draw: Draw) -> dict[str, Tensor]:
    """Where f32 could decide otherwise than f64 does, the row gets one token that is certain."""
    inputs = {
        "logits": (4 * draw.normal(v.rows, v.cols)).to(TYPES[v.dtype].dtype).double(),
        "temperatures": (2 * draw.uniform(v.rows) - 0.3).double(),
        "top_ks": draw.integers(-10, 50, v.rows),
        "top_ps": (1.2 * draw.uniform(v.rows)).double(),
        "seeds": draw.like((v.rows,), torch.int64),
        "state": draw.like((2,), torch.int64),
    }
    if v.greedy_at_zero:
        inputs["temperatures"].clamp_(min=0)
        inputs["top_ks"].clamp_(min=-1)
        inputs["top_ps"].clamp_(max=1)
    margins = _drawn(Values(**vars(v), **{name: each if name in v.types else None for name, each in inputs.items()}))[2]
    inputs["logits"][margins < 2e-6, v.cols // 2] = 1000
    return inputs


SAMPLE = Operator(
    sample,
    tensors=[
        Input("logits", _ROWS),
        Input("temperatures", "*rows", ("f32",), optional=True),
        Input("top_ks", "*rows", INDICES, optional=True),
        Input("top_ps", "*rows", ("f32",), optional=True),
        Input("seeds", "*rows", ("s64",), optional=True),
        Output("out", "*rows", INDICES),
        Output("probs", "*rows", ("f32",), when="with_probs"),
        Updated("state", "2", ("s64",), optional=True),
    ],
    options={
        "temperature": Real(smallest=0),
        "top_k": Whole(smallest=-1),
        "top_p": Real(0, 1),
        "seed": Whole(-(2**63), 2**64 - 1, when_none=0),
        "offset": Whole(-(2**63), 2**64 - 1),
        "greedy_at_zero": FLAG,
        "with_probs": FLAG,
    },
    positive=("cols",),
    check=lambda v: require(v.cols <= _LARGEST_VOCABULARY, f"logits may have up to 2^24 columns, got {v.cols}"),
    kernels=[
        RowKernel(
            "sampling/sample.cuh.j2",
            name="sampling/sample",
            registers=2.5,
            serves=lambda problem: problem.state == "none",
        ),
        RowKernel(
            "sampling/sample.cuh.j2", name="sampling/sample", registers=2.5, steps=("enqueue_rows", "enqueue_advance")
        ),
    ],
    formula=_sampled,
    rival=_sampled_by_sorting,
    samples=_clear_cases,
)
