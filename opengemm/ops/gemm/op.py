"""The declarations of GEMM, of grouped GEMM, and of GEMM with a run-time K."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opengemm.formats.table import DTYPES, parse_format
from opengemm.ops.gemm import binding, peer, reference, samples, tensors, wording
from opengemm.ops.gemm.epilogue_arguments import GATE_CONSTANTS
from opengemm.ops.gemm.kernels import KERNELS
from opengemm.ops.gemm.problem import DYNAMIC_K_FORMATS, GATE_LAYOUTS, GemmProblem, k_bucket
from opengemm.ops.gemm.tensors import GemmCall
from opengemm.spec.layout import Layout
from opengemm.spec.op import Op, Tensors
from opengemm.spec.problem import BUCKETS, bucket

_ACTIVATION = ("activation", "gate_layout")
_OF_EXPERTS = ("gate_constants", "with_pre_activation")
_FLAGS = ("fast_accum", "batch_invariant", "portable")


class Gemm(Op[GemmProblem]):
    name = "gemm"
    problem_type = GemmProblem
    kernels = KERNELS
    tensor_names: tuple[str, ...] = ("a", "b", "sfa", "sfb", "c", "bias", "scale_a", "scale_b", "out")
    option_names: tuple[str, ...] = ("atype", "btype", "out_dtype", "alpha", "beta", *_ACTIVATION, *_FLAGS)
    required: tuple[str, ...] = ("a", "b")
    lacks: tuple[str, ...] = ("groups", "gather", *_OF_EXPERTS)  # of the options with which calls are made from sizes
    in_place = (("out", "c"),)
    dtypes: tuple[str, ...] = tuple(DTYPES)
    size_names: tuple[str, ...] = ("m", "n", "k")

    bind = staticmethod(binding.bind)
    infer_outputs = staticmethod(binding.infer_outputs)
    layouts = staticmethod(tensors.layouts)
    random_inputs = staticmethod(reference.random_inputs)
    steering_inputs = staticmethod(reference.steering_inputs)
    tolerance = staticmethod(reference.tolerance)
    label = staticmethod(wording.label)
    contract = staticmethod(wording.contract)

    def __reduce__(self) -> str:
        return self.name.upper()  # as the variable that holds it

    def options_of(self, call: GemmCall) -> dict[str, Any]:
        return {
            "atype": call.problem.format,
            "out_dtype": call.problem.out,
            **{name: call.others[name] for name in ("alpha", "beta") if name in call.others},
            **{name: getattr(call.problem, name) for name in ("activation", *_FLAGS) if name in self.option_names},
            **({"gate_layout": GATE_LAYOUTS[call.problem.halves]} if call.problem.is_gated else {}),
        }

    def call_for(self, arch: str, dtype: object, shape: Sequence[Any], **options: Any) -> GemmCall:
        self._refuse_lacking(options)
        entry, groups = parse_format("dtype", dtype), shape[3] if len(shape) > 3 else None
        layouts = samples.sample_layouts(entry, shape[:3], groups, options)
        return binding.bind(arch, layouts, atype=entry, **options)

    def _refuse_lacking(self, options: Mapping[str, Any]) -> None:
        if given := [name for name in self.lacks if options.get(name) is not None]:
            raise ValueError(f"{self.name} takes no {' or '.join(given)}")

    def shape_of(self, call: GemmCall) -> tuple[int, ...]:
        return call.sizes["m"], call.problem.n, tensors.k_of(call)

    def typical_call(self, problem: GemmProblem, rows: int | None = None) -> GemmCall:
        return samples.typical_call(problem, rows)

    def in_buckets(self, problem: GemmProblem) -> GemmProblem:
        return dataclasses.replace(problem, m=bucket(problem.m))

    def has_outgrown(self, problem: GemmProblem, kernel: str) -> bool:
        has_moved = problem.family == "sm120" or (problem.family == "sm100" and problem.format.is_weight_only)
        return has_moved and kernel == "gemm.portable"

    def in_other_buckets(self, problem: GemmProblem) -> list[GemmProblem]:
        if problem.dynamic_k:  # its tokens are its K
            return [dataclasses.replace(problem, k=k) for k in dict.fromkeys(map(k_bucket, BUCKETS))]
        return [dataclasses.replace(problem, m=m) for m in BUCKETS]

    def output_shape(self, name: str, call: GemmCall, given: Mapping[str, Layout]) -> tuple[int, ...]:
        batch = None if call.problem.grouped else binding.batch_size(given, call.problem.grouped_k)
        cols = call.problem.out_cols if name == "out" else call.problem.n
        return (*(() if batch is None else (batch,)), binding.rows_of_result(given), cols)

    def has_work(self, call: GemmCall) -> bool:
        """With K = 0 the sums are zeros, and so is the result unless something is added to them."""
        problem = call.problem
        adds = problem.bias != "none" or problem.c != "none" or problem.grouped
        return all(call.sizes.values()) and problem.n > 0 and (problem.k > 0 or adds)

    def reference(self, call: GemmCall, inputs: Tensors) -> dict[str, torch.Tensor]:
        return reference.reference(call, inputs)

    def flops(self, call: GemmCall) -> int:
        products = 1 if call.problem.grouped or call.problem.grouped_k else call.sizes.get("batch", 1)
        return 2 * products * call.sizes["m"] * call.problem.n * tensors.k_of(call)

    def peer(self, call: GemmCall) -> Callable[[Tensors], object] | None:
        return peer.cublas(call)

    def entry_name(self, call: GemmCall) -> str:
        problem = call.problem
        return "_".join(map(str, (problem.format.impl, problem.dtype, *self.shape_of(call)[:3]))) + _variant(call)

    def file_stem(self, call: GemmCall) -> str:
        problem, entry = call.problem, call.problem.format
        parts = [entry.a.name, entry.b.name, *([entry.scale.name] if entry.scale else [])]
        types = entry.name.split("x", 1) if entry.is_weight_only else parts  # the name has the size of a group
        return "_".join(map(str, (*types, problem.out, *self.shape_of(call)[:3]))) + _variant(call)


class GroupedGemm(Gemm):
    name = "grouped_gemm"
    tensor_names = ("a", "b", "offsets", "gather", "sfb", "bias", "scale_a", "scale_b", "out", "pre_activation")
    option_names = ("atype", "btype", "out_dtype", *_ACTIVATION, *_OF_EXPERTS, *_FLAGS)
    outputs = gapped_outputs = ("out", "pre_activation")
    required = ("a", "b", "offsets")
    lacks = ("alpha", "beta", "batch", "groups")
    dtypes = tuple(name for name, entry in DTYPES.items() if entry.scale is None)
    size_names = ("m", "n", "k", "groups")  # m counts the rows of all groups

    @staticmethod
    def bind(arch: str, tensors: Mapping[str, Layout], *options: Any, **named_options: Any) -> GemmCall:
        if "offsets" not in tensors:
            raise TypeError("offsets must be a torch.Tensor, got None")
        return binding.bind(arch, tensors, *options, **named_options)

    def options_of(self, call: GemmCall) -> dict[str, Any]:
        constants = GATE_CONSTANTS.value_from(call.others) if call.problem.gate_constants else None
        return {
            **super().options_of(call),
            "gate_constants": constants,
            "with_pre_activation": call.problem.pre_activation,
        }

    def leaves_gaps(self, call: GemmCall) -> bool:
        return True

    def shape_of(self, call: GemmCall) -> tuple[int, ...]:
        return *super().shape_of(call), call.sizes["batch"]


class DynamicKGemm(Gemm):
    name = "gemm_dynamic_k"
    tensor_names = ("a", "b", "offsets", "gather", "c", "scale_a", "scale_b", "out")
    option_names = ("atype", "btype", "out_dtype", "alpha", "beta", "portable")
    lacks = ("bias", *_ACTIVATION, *_OF_EXPERTS, "fast_accum", "batch_invariant")
    dtypes = DYNAMIC_K_FORMATS

    @staticmethod
    def bind(arch: str, tensors: Mapping[str, Layout], *options: Any, **named_options: Any) -> GemmCall:
        return binding.bind(arch, tensors, *options, **{**named_options, "dynamic_k": True})

    def call_for(self, arch: str, dtype: object, shape: Sequence[Any], **options: Any) -> GemmCall:
        """Its operands lie as in a weight's gradient, unless `layout` says otherwise. `groups` are along K."""
        entry = parse_format("dtype", dtype)
        options = {"layout": "nt" if entry.is_fp8 else "tn", **options}
        self._refuse_lacking(options)
        layouts = samples.dynamic_k_layouts(entry, shape, options)
        return self.bind(arch, layouts, atype=entry, **options)

    def in_buckets(self, problem: GemmProblem) -> GemmProblem:
        return dataclasses.replace(super().in_buckets(problem), k=k_bucket(problem.k))


def _variant(call: GemmCall) -> str:
    """Entries of one shape that take other arguments, or compute something else, need other names."""
    problem = call.problem
    words = {
        "dynamic_k": problem.dynamic_k,
        f"{'groups' if problem.grouped or problem.grouped_k else 'batch'}{call.sizes.get('batch')}": problem.batch,
        wording.layout(problem): problem.transposed_a or problem.transposed_b,
        "by_columns": problem.out_order == "col",
        "alpha": problem.alpha,
        "scaled": (problem.scale_a, problem.scale_b) != ("none", "none") and not problem.format.is_weight_only,
        "add": problem.c != "none",
        "bias": problem.bias != "none",
        problem.activation: problem.activation != "none",
        "halves": problem.halves,
        "clamped": problem.gate_constants,
        "with_sums": problem.pre_activation,
        "gathered": problem.gathers,
    }
    return "".join(f"_{word}" for word, applies in words.items() if applies)


GEMM, GROUPED_GEMM, GEMM_DYNAMIC_K = Gemm(), GroupedGemm(), DynamicKGemm()
