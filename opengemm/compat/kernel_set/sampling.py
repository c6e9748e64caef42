"""`ks.sampling`. A temperature or a top_p of 0 or less acts as 1."""

from typing import Any

import torch

import opengemm as og
from opengemm.compat.kernel_set.calling import Invocation


def _matrices(call: Invocation, names: str, rows: int, cols: int, dtype: Any) -> list[Any]:
    call.require_sizes(1, rows=rows, cols=cols)
    return call.views(names, call.float_type(dtype, names.split()), rows, cols)


def softmax(
    out: Any, input: Any, rows: int, cols: int, temperature: float = 1.0, dtype: Any = None, stream: Any = None
) -> Any:
    call = Invocation("softmax", out=out, input=input)
    x, y = _matrices(call, "input out", rows, cols, dtype)
    with call.running_on(stream):
        og.softmax(x, 1.0 if temperature <= 0 else temperature, out=y)
    return out


def log_softmax(out: Any, input: Any, rows: int, cols: int, dtype: Any = None, stream: Any = None) -> Any:
    call = Invocation("log_softmax", out=out, input=input)
    x, y = _matrices(call, "input out", rows, cols, dtype)
    with call.running_on(stream):
        og.log_softmax(x, out=y)
    return out


def argmax(out_tokens: Any, logits: Any, num_seqs: int, vocab_size: int, dtype: Any = None, stream: Any = None) -> Any:
    call = Invocation("argmax", out_tokens=out_tokens, logits=logits)
    (x,) = _matrices(call, "logits", num_seqs, vocab_size, dtype)
    with call.running_on(stream):
        og.argmax(x, skip_nan=True, out=call.view("out_tokens", torch.int32, (num_seqs,)))
    return out_tokens


def sample(
    out_tokens: Any,
    logits: Any,
    num_seqs: int,
    vocab_size: int,
    out_probs: Any = None,
    temperatures: Any = None,
    top_ks: Any = None,
    top_ps: Any = None,
    seed: int = 0,
    philox_offset: int = 0,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    optional = {"out_probs": out_probs, "temperatures": temperatures, "top_ks": top_ks, "top_ps": top_ps}
    call = Invocation("sample", list(optional), out_tokens=out_tokens, logits=logits, **optional)
    (x,) = _matrices(call, "logits", num_seqs, vocab_size, dtype)
    tokens, ks = call.views("out_tokens top_ks", torch.int32, num_seqs)
    probs, heats, ps = call.views("out_probs temperatures top_ps", torch.float32, num_seqs)
    with call.running_on(stream):
        og.sample(
            x,
            temperatures=heats,
            top_ks=ks,
            top_ps=ps,
            seed=seed,
            offset=philox_offset,
            greedy_at_zero=False,
            out=tokens,
            probs=probs,
        )
    return out_tokens, out_probs
