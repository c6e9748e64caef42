"""cuBLAS through torch, as the other side of a benchmark. No operator ever falls back to it."""

import functools
from collections.abc import Callable

import torch

from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.reference import activated
from opengemm.ops.gemm.tensors import GemmCall
from opengemm.spec.op import Tensors

Peer = Callable[[Tensors], object]

_HAS_FP32_PRECISION = hasattr(torch.backends, "fp32_precision")


def cublas(call: GemmCall) -> Peer | None:
    """The same product with the same result type and accumulation, or None where torch offers none."""
    problem = call.problem
    scaled = (problem.scale_a, problem.scale_b) != ("none", "none")
    adds = problem.bias != "none" or problem.activation != "none"
    if problem.out_order == "col" or problem.alpha or problem.c != "none":
        return None
    if problem.grouped or problem.grouped_k:
        return _grouped_mm if (problem.dtype, problem.out) == ("bf16", "bf16") and not (scaled or adds) else None
    if problem.dtype in ("e4m3", "e4m3xe5m2", "e5m2xe4m3", "nvfp4", "mxfp8"):
        aligned = problem.n % 16 == 0 and problem.format.k_extent(problem.k) % 16 == 0
        takes_scales = problem.scale_a == problem.scale_b and not (problem.format.scale and scaled)
        return _scaled_mm(problem) if aligned and takes_scales and not (adds or problem.batch) else None
    if scaled or (problem.batch and (adds or problem.shared_a or problem.shared_b)):
        return None
    if adds:
        same_types = problem.out == problem.dtype and problem.bias in ("none", problem.dtype)
        return functools.partial(_linear, problem) if same_types and problem.dtype != "f32" else None
    return _plain(call)


def _plain(call: GemmCall) -> Peer | None:
    problem, multiply = call.problem, torch.bmm if call.problem.batch else torch.mm
    if problem.dtype in ("bf16", "f16") and problem.out == problem.dtype:
        return lambda tensors: multiply(tensors["a"], tensors["b"].mT, out=tensors["out"])
    if problem.dtype in ("bf16", "f16") and problem.out == "f32":
        return lambda tensors: multiply(tensors["a"], tensors["b"].mT, out_dtype=torch.float32, out=tensors["out"])
    if problem.dtype in ("tf32", "f32") and problem.out == "f32":
        return functools.partial(_f32_product, multiply, problem.dtype == "tf32")
    if problem.dtype == "s8" and problem.out == "s32" and not problem.batch:
        aligned = call.sizes["m"] > 16 and problem.n % 8 == 0 and problem.k % 8 == 0
        return (lambda tensors: torch._int_mm(tensors["a"], tensors["b"].T, out=tensors["out"])) if aligned else None
    return None


def _f32_product(multiply: Callable[..., torch.Tensor], as_tf32: bool, tensors: Tensors) -> object:
    # From 2.9 on, torch refuses to tell its older flag once the newer one has been set.
    settings = torch.backends.cuda.matmul
    name, value = ("fp32_precision", "tf32" if as_tf32 else "ieee") if _HAS_FP32_PRECISION else ("allow_tf32", as_tf32)
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        return multiply(tensors["a"], tensors["b"].mT, out=tensors["out"])
    finally:
        setattr(settings, name, before)


def _linear(problem: GemmProblem, tensors: Tensors) -> object:
    """As a model has it: cuBLAS adds the bias, and the activation is a kernel of its own."""
    sums = torch.nn.functional.linear(tensors["a"], tensors["b"], tensors.get("bias"))
    return activated(sums, problem.activation, problem.halves)


def _grouped_mm(tensors: Tensors) -> object:
    a, b = tensors["a"], tensors["b"]
    if "gather" in tensors:
        a = a.index_select(0, tensors["gather"]) if b.ndim == 3 else a.T.index_select(0, tensors["gather"]).T
    return torch._grouped_mm(a, b.mT, tensors["offsets"][1:])


def _scaled_mm(problem: GemmProblem) -> Peer:
    one = torch.ones((), dtype=torch.float32, device="cuda")

    def multiply(tensors: Tensors) -> object:
        scales = tensors.get("sfa", one), tensors.get("sfb", one)
        if "scale_a" in tensors:
            scales = tensors["scale_a"], tensors["scale_b"].T
        out = tensors["out"]
        return torch._scaled_mm(
            tensors["a"], tensors["b"].T, *scales, out_dtype=out.dtype, use_fast_accum=problem.fast_accum, out=out
        )

    return multiply
