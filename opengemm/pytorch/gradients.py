"""Every operator that is differentiable, and how."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from opengemm.ops import activation, norm
from opengemm.ops.declared import Values
from opengemm.ops.elementwise import add
from opengemm.ops.embedding import embedding_backward
from opengemm.ops.loss import cross_entropy
from opengemm.ops.rope import rope_backward
from opengemm.pytorch.attention_gradients import DENSE_GRADIENT, PACKED_GRADIENT
from opengemm.pytorch.autograd import Gradient
from opengemm.pytorch.composites import FUSED_LOSS
from opengemm.pytorch.gemm_gradients import GEMM_GRADIENT, GROUPED_GRADIENT


def _by_kernel(backward: Callable[..., Any], inputs: str, options: str = "", gives: str = "") -> Gradient:
    """`backward` takes the result's gradient, these inputs and these options, and gives their gradients."""

    def formula(v: Values) -> dict[str, Tensor]:
        grads = backward(v.grad_out, *(getattr(v, each) for each in f"{inputs} {options}".split()))
        return dict(zip((gives or inputs).split(), _several(grads), strict=True))

    return Gradient(formula, saves=inputs)


def _several(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def _relu(v: Values) -> dict[str, Tensor]:
    # The result has x's sign, but is 0 where `nan_to_zero` replaced x.
    return {"x": activation.relu_backward(v.grad_out, v.out)}


def _norm_of_sum(v: Values) -> dict[str, Tensor]:
    grad_sum, grad_weight = norm.rms_norm_backward(v.grad_out, v.residual_out, v.weight, v.eps)
    grad_sum = add(grad_sum, v.grad_residual_out)
    return {"x": grad_sum, "residual": grad_sum, "weight": grad_weight}


def _rope(v: Values) -> dict[str, Tensor]:
    grad_k = v.grad_k_out if "k" in v.shapes else None
    options = {"theta": v.theta, "offset": v.offset, "interleaved": v.interleaved}
    grads = rope_backward(v.grad_q_out, grad_k, v.cos, v.sin, v.positions, **options)
    return dict(zip("qk", _several(grads), strict=False))


def _embedding(v: Values) -> dict[str, Tensor]:
    return {"table": embedding_backward(v.grad_out, v.indices, v.shapes["table"][0])}


def _cross_entropy(v: Values) -> dict[str, Tensor | None]:
    options = {"with_grad": True, "grad_losses": v.grad_losses, "skip_invalid": v.skip_invalid}
    grad = cross_entropy(v.logits, v.targets, v.ignore_index, v.label_smoothing, **options)[1]
    return {"logits": grad, "grad_losses": None}  # the losses do not depend on the input of that name


def _fused_cross_entropy(v: Values) -> dict[str, Tensor | None]:
    """Each token may have its own weight, which the forward pass cannot know, so it is run again."""
    options = v.ignore_index, v.label_smoothing, v.chunk_size, v.skip_invalid
    wanted = "hidden" in v.shapes, "weight" in v.shapes
    _, grad_hidden, grad_weight = FUSED_LOSS(v.hidden, v.weight, v.targets, v.grad_losses, *options, *wanted)
    return {"hidden": grad_hidden, "weight": grad_weight, "grad_losses": None}


GRADIENTS = {
    "gemm": GEMM_GRADIENT,
    "grouped_gemm": GROUPED_GRADIENT,
    "relu": Gradient(_relu, "out"),
    "silu": _by_kernel(activation.silu_backward, "x"),
    "gelu": _by_kernel(activation.gelu_backward, "x", "tanh_approx"),
    "swiglu": _by_kernel(activation.swiglu_backward, "gate up"),
    "geglu": _by_kernel(activation.geglu_backward, "gate up", "tanh_approx"),
    "swiglu_packed": _by_kernel(activation.swiglu_packed_backward, "x"),
    "rms_norm": _by_kernel(norm.rms_norm_backward, "x weight", "eps"),
    "layer_norm": _by_kernel(norm.layer_norm_backward, "x weight", "eps", gives="x weight bias"),
    "rms_norm_residual": Gradient(_norm_of_sum, "residual_out weight"),
    "rope": Gradient(_rope, "cos sin positions"),
    "embedding_lookup": Gradient(_embedding, "indices"),
    "cross_entropy": Gradient(_cross_entropy, "logits targets", first_order="grad_logits"),
    "fused_linear_cross_entropy": Gradient(
        _fused_cross_entropy, "hidden weight targets", first_order="grad_hidden grad_weight"
    ),
    "flash_attn": DENSE_GRADIENT,
    "flash_attn_varlen": PACKED_GRADIENT,
}
