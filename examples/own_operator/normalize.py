"""An operator from outside the package: each row divided by its length, with its gradient.

python normalize.py                     # on the GPU, or else in the simulator
opengemm check --import normalize.py --op normalize
opengemm emit  --import normalize.py --op normalize --shape 4096 128 --arch sm_90a
opengemm bench --import normalize.py --op normalize --shape 4096 128
"""

import contextlib
from pathlib import Path

import torch
from torch import Tensor

import opengemm as og
from opengemm.declare import Gradient, Input, Knobs, Operator, Output, Real, RowKernel, Values, run

ROWS = "*rows cols"  # the star folds any number of leading dimensions into one
TEMPLATES = Path(__file__).parent / "templates"


def normalize(x: Tensor, eps: float = 1e-12, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """x / sqrt(sum(x^2) + eps), along each row."""
    return run(NORMALIZE, (x, out), (eps,), config)


def normalize_backward(
    grad_out: Tensor, x: Tensor, eps: float = 1e-12, *, grad_x: Tensor | None = None, config: Knobs = None
) -> Tensor:
    """The gradient of `normalize`."""
    return run(NORMALIZE_BACKWARD, (grad_out, x, grad_x), (eps,), config)


def inverse_length(v: Values) -> Tensor:
    return (v.x.square().sum(-1, keepdim=True) + v.eps).rsqrt()


def gradient_formula(v: Values) -> Tensor:
    unit = v.x * inverse_length(v)
    return (v.grad_out - unit * (v.grad_out * unit).sum(-1, keepdim=True)) * inverse_length(v)


NORMALIZE = og.register(
    Operator(
        normalize,
        tensors=[Input("x", ROWS), Output("out", ROWS, may_be="x")],
        options={"eps": Real(smallest=0)},
        templates=TEMPLATES,
        kernels=[RowKernel("normalize.cuh.j2")],
        formula=lambda v: v.x * inverse_length(v),
    ),
    Gradient(lambda v: {"x": normalize_backward(v.grad_out, v.x, v.eps)}, saves="x"),
)
NORMALIZE_BACKWARD = og.register(
    Operator(
        normalize_backward,
        tensors=[Input("grad_out", ROWS), Input("x", ROWS), Output("grad_x", ROWS)],
        options={"eps": Real(smallest=0)},
        templates=TEMPLATES,
        kernels=[RowKernel("normalize_backward.cuh.j2", registers=2)],
        formula=gradient_formula,
        atol=1e-6,  # the difference cancels
    )
)

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(4, 3, 128, device=device, requires_grad=True)
    upstream = torch.randn_like(x)
    with og.simulator("sm_90a") if device == "cpu" else contextlib.nullcontext():
        ours = normalize(x)
        (our_gradient,) = torch.autograd.grad(ours, x, upstream)
    theirs = torch.nn.functional.normalize(x, dim=-1)
    torch.testing.assert_close((ours, our_gradient), (theirs, *torch.autograd.grad(theirs, x, upstream)))
    print("The result and the gradient are torch's.")
