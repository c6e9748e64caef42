"""A call to every public operator, from the tables that the kernels' own tests use."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import opengemm as og
from opengemm.ops.declared import Output
from opengemm.ops.gemm.op import GEMM, GEMM_DYNAMIC_K, GROUPED_GEMM
from tests.declared_cases import PLAIN, VARIANTS, row


def copied(x, device):
    """By its bytes, since torch cannot copy fp4."""
    return x.reshape(-1).view(torch.uint8).to(device, copy=True).view(x.dtype).view(x.shape).detach()


class Example(NamedTuple):
    name: str
    function: Callable
    tensors: Callable[[], dict]
    options: dict
    outputs: tuple[str, ...]  # the tensors that it would allocate if they were not given

    def inputs(self, device="cpu", with_outputs=False):
        named = self.tensors().items()
        return {
            name: x if x is None else copied(x, device) for name, x in named if with_outputs or name not in self.outputs
        }

    def __call__(self, tensors):
        return self.function(**tensors, **self.options)


def from_call(name, op, call, function, absent=()):
    @functools.cache
    def tensors():
        values = op.random_inputs(call, torch.Generator().manual_seed(0))
        zeros = {
            name: torch.zeros(layout.numel * layout.dtype.itemsize, dtype=torch.uint8)
            .view(layout.dtype)
            .view(layout.shape)
            for name, layout in op.layouts(call).items()
        }
        return {**dict.fromkeys(absent), **zeros, **{name: x.contiguous() for name, x in values.items()}}

    outputs = tuple(name for name in op.outputs if name in op.layouts(call) and not op.updates(call, name))
    return Example(name, function, tensors, op.options_of(call), outputs)


def declared(case):
    op = case.op
    if op.name == "quantize_fp8_both_ways":  # it lays the scales of 1x128 out by columns, and a stand-in sees strides
        case = case._replace(options="per=128x128 transposed_per=128x128")
    absent = [tensor.name for tensor in op.tensors if tensor.optional and not isinstance(tensor, Output)]
    example = from_call(case.name, op, case._replace(gap=0).call(), getattr(og, op.function.__name__), absent)
    if op.name == "sample" and example.tensors()["state"] is example.tensors()["seeds"] is None:
        example.options["seed"] = 2**64 - 3
    return example


def product(dtype, shape=(24, 64, 128), **options):
    op = GROUPED_GEMM if len(shape) == 4 else GEMM
    call = op.call_for("sm_90a", dtype, shape, **options)
    example = from_call("-".join([op.name, dtype, *options]), op, call, getattr(og, op.name))
    layout = "interleaved" if "activation" in options else None
    return example._replace(options={**example.options, "atype": dtype, "gate_layout": layout})


def product_over_tokens(**options):
    call = GEMM_DYNAMIC_K.call_for("sm_90a", "bf16", (24, 64, 100), **options)
    example = from_call("-".join(["gemm_dynamic_k", *options]), GEMM_DYNAMIC_K, call, og.gemm_dynamic_k)
    return example._replace(options={**example.options, "atype": "bf16"})


def fused_loss_tensors():
    hidden, weight = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    results = {"losses": torch.zeros(64), "grad_hidden": torch.zeros_like(hidden), "grad_weight": torch.zeros(64, 64)}
    return {"hidden": hidden, "weight": weight, "targets": torch.arange(64), **results}


def norm_tensors():
    return {"first": torch.ones(5), "second": torch.ones(3, 8), "out": torch.zeros(())}


def global_grad_norm(first, second, out=None):
    return og.global_grad_norm([first, None, second], out=out)


EVERY_OPERATOR = [
    *(declared(case) for case in PLAIN if case.op.name != "quantize_blocked"),
    declared(row("quantize_blocked", "bf16", "", "format=mxfp8")),  # opcheck copies its arguments, and cannot copy fp4
    product("bf16"),
    product("bf16", (24, 64, 128, 3)),
    product_over_tokens(),
    Example(
        "fused_loss", og.fused_linear_cross_entropy, fused_loss_tensors, {}, ("losses", "grad_hidden", "grad_weight")
    ),
    Example("global_grad_norm", global_grad_norm, norm_tensors, {}, ("out",)),
]
OTHER_FORMS = [
    *map(declared, VARIANTS),
    product_over_tokens(groups=3),
    product("s8"),
    product("s8", alpha=2.0),
    product("nvfp4"),
    product("bf16xint4"),
    product("e4m3", activation="swiglu", out_dtype="f16"),
]


def flat(results):
    return [x for x in (results if isinstance(results, tuple | list) else [results]) if x is not None]


def assert_same(results, expected):
    for got, wanted in zip(flat(results), flat(expected), strict=True):
        assert (got.shape, got.stride(), got.dtype) == (wanted.shape, wanted.stride(), wanted.dtype)
        assert torch.equal(*(x.detach().view(torch.uint8) if x.itemsize == 1 else x for x in (got, wanted)))
