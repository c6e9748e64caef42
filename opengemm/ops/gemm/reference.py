"""Random inputs for a GEMM, the right answer to them, and how far from it a kernel may be."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from opengemm.formats.elements import Element
from opengemm.formats.quantization import SCALE_BLOCK, decode, encode, quantize, spread_blocks
from opengemm.formats.scales import from_blocked, to_blocked
from opengemm.formats.table import Format
from opengemm.formats.weights import decode_weight, random_weight, stored_size
from opengemm.ops.gemm.epilogue_arguments import GATE_CONSTANTS
from opengemm.ops.gemm.problem import GATED, GemmProblem
from opengemm.ops.gemm.tensors import GemmCall, k_of, layouts
from opengemm.spec.op import Tensors

FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "relu2": lambda x: x.relu().square(),
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
_LARGEST_F16 = 65504
_STEEPEST_ACTIVATION = 1.13
_F32_STEP = 2.0**-23
_LARGEST_SUM = 4  # standard deviations: no running sum stays above that for long
_FURTHER_ADDITIONS = 16  # of the parts of a split K, and for the alignment of the products among themselves


def random_inputs(call: GemmCall, generator: torch.Generator) -> dict[str, torch.Tensor]:
    problem, entry, tensors = _with_true_k(call), call.problem.format, layouts(call)
    inputs: dict[str, torch.Tensor] = {}

    def uniform(shape: tuple[int, ...], low: float = -1.0, high: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float32, device=generator.device).uniform_(low, high, generator=generator)

    for name in ("a", "b"):
        k = tensors[name].shape[-1] if problem.gathers and name == "a" else problem.k
        x, element = uniform((*tensors[name].shape[:-1], k)), entry.element(name)
        if name in entry.scaled_operands:
            # Blocks of unlike magnitude, so that a scale applied to the wrong block shows.
            shifts = torch.randint(3, (*x.shape[:-1], -(-k // entry.block)), generator=generator, device=x.device)
            x /= 2.0 ** shifts.repeat_interleave(entry.block, -1)[..., :k]
        if name == "b" and entry.is_weight_only:
            inputs[name], scales = random_weight(entry, x)
        elif name in entry.scaled_operands:
            inputs[name], scales = quantize(x, entry)
            scales = to_blocked(scales)
        elif element.is_integer:
            inputs[name], scales = (
                encode((x.abs() if element.name == "u8" else x) * _range(problem, element), element),
                None,
            )
        else:
            inputs[name], scales = encode(x * _range(problem, element) if problem.multiplies_sums else x, element), None
        if scales is not None:
            inputs[f"sf{name}"] = scales
    inputs |= steering_inputs(call, generator)
    for name in filter(tensors.__contains__, ("c", "bias")):
        inputs[name] = uniform(tensors[name].shape).to(tensors[name].dtype)
    for name in filter(tensors.__contains__, ("scale_a", "scale_b")):
        element = entry.element(name[-1])
        size = stored_size(entry) if entry.is_weight_only and name == "scale_b" else 1
        size = _range(problem, element) if element.is_integer else size
        inputs[name] = uniform(tensors[name].shape, 0.25, 1) / size
    return inputs


def steering_inputs(call: GemmCall, generator: torch.Generator) -> dict[str, torch.Tensor]:
    problem, tensors, inputs = _with_true_k(call), layouts(call), {}
    if "offsets" in tensors:
        length = problem.k if problem.grouped_k else call.sizes["m"]
        inputs["offsets"] = _ragged_offsets(call.sizes["batch"], length).to(generator.device)
    if problem.gathers:
        shape, device = tensors["gather"].shape, generator.device
        inputs["gather"] = torch.randint(call.sizes["tokens"], shape, generator=generator, device=device).int()
    return inputs


def reference(call: GemmCall, inputs: Tensors) -> dict[str, torch.Tensor]:
    problem = call.problem
    if problem.gathers:  # what lies in no group may name anything
        lines = inputs["gather"].clamp(0, call.sizes["tokens"] - 1)
        inputs = {**inputs, "a": inputs["a"].index_select(int(problem.grouped_k), lines)}
    constants = GATE_CONSTANTS.value_from(call.others) if problem.gate_constants else None
    if not problem.grouped:
        out = activated(_sums(call, inputs), problem.activation, problem.halves, constants)
        return {"out": out.expand(layouts(call)["out"].shape)}
    a = inputs["a"]
    sums = torch.zeros(len(a), problem.n, dtype=torch.float64, device=a.device)
    offsets = inputs["offsets"].tolist()
    if any(start > end for start, end in itertools.pairwise([0, *offsets, len(a)])):
        sums, offsets = sums.fill_(torch.nan), []
    for group, (start, end) in enumerate(itertools.pairwise(offsets)):
        if start < end:
            sums[start:end] = _sums(call, _of_group(problem, inputs, group, slice(start, end)))
    out = activated(sums, problem.activation, problem.halves, constants)  # each activation of 0 is 0
    return {"out": out, "pre_activation": sums} if problem.pre_activation else {"out": out}


def _of_group(problem: GemmProblem, inputs: Tensors, group: int, rows: slice) -> Tensors:
    part = {name: inputs[name][group] for name in inputs.keys() & {"bias", "scale_b"}}
    part.update(a=inputs["a"][rows], b=inputs["b"] if problem.shared_b else inputs["b"][group])
    if "sfb" in inputs:
        part["sfb"] = inputs["sfb"] if problem.shared_b else inputs["sfb"].view(len(inputs["b"]), -1)[group]
    if "scale_a" in inputs:
        part["scale_a"] = inputs["scale_a"][slice(None) if problem.scale_a == "tensor" else rows]
    return part


def gates_and_ups(x: torch.Tensor, halves: bool) -> tuple[torch.Tensor, torch.Tensor]:
    half = x.shape[-1] // 2
    return (x[..., :half], x[..., half:]) if halves else (x[..., 0::2], x[..., 1::2])


def activated(x: torch.Tensor, activation: str, halves: bool, constants: Sequence[float] | None = None) -> torch.Tensor:
    if activation not in GATED:
        return FUNCTIONS[activation](x)
    gates, ups = gates_and_ups(x, halves)
    if constants is None:
        return FUNCTIONS[GATED[activation]](gates) * ups
    gate_limit, up_limit, sigmoid_scale, up_offset = constants
    largest = torch.finfo(x.dtype).max  # torch refuses a limit that x's type cannot hold
    gates, up_limit = gates.clamp(max=min(gate_limit, largest)), min(up_limit, largest)
    return gates * (sigmoid_scale * gates).sigmoid() * (ups.clamp(-up_limit, up_limit) + up_offset)


def tolerance(call: GemmCall, output: str = "out") -> tuple[float, float]:
    """What the arithmetic can lose, so that a sum or a result that passed through a narrower type shows."""
    problem = _with_true_k(call)
    rtol, atol = _error_of_sums(problem)
    if problem.has_epilogue:
        alpha, beta = abs(call.others.get("alpha", 1)), abs(call.others.get("beta", 0))
        rtol, atol = rtol + 1e-5, (atol * alpha + 1e-5 * (1 + beta)) * _STEEPEST_ACTIVATION
        if problem.multiplies_sums and output == "out":  # the error of each factor, times the other
            rtol, atol = 2 * rtol, atol * (2 + beta + alpha * math.sqrt(min(problem.k, 4096)))
    if not problem.out_element.is_integer:  # half a step of the result's type, subnormal ones too
        limits = torch.finfo(problem.out_element.dtype)
        rtol, atol = rtol + limits.eps / 2, atol * (1 + limits.eps) + limits.eps * limits.tiny / 2
    return rtol, atol


def _with_true_k(call: GemmCall) -> GemmProblem:
    return dataclasses.replace(call.problem, k=k_of(call))


def _error_of_sums(problem: GemmProblem) -> tuple[float, float]:
    """For factors that are uniform in [-1, 1), or smaller. Their products are exact, and a sum is about sqrt(K) / 3."""
    entry, k = problem.format, problem.k
    if entry.a.is_integer or entry.name == "f32":
        return entry.tolerance(k)
    if entry.is_fp8 and problem.family == "sm90":
        # Each addition of 32 products may drop what lies below the 14th bit of the running sum.
        drift = k / 32 * 2**-14 * problem.fast_accum
        rtol, atol = entry.tolerance(k)
        return rtol + drift, atol + drift * math.sqrt(k)
    # Tensor cores truncate, so each addition to an f32 sum may lose a whole step of it, always towards zero.
    products_at_once = (8 if entry.name == "tf32" else 16) // (2 if problem.arch.startswith("sm_8") else 1)
    if problem.family == "sm120":  # its sums keep 21 or 22 bits
        products_at_once = 8
    return _F32_STEP, (k / products_at_once + _FURTHER_ADDITIONS) * _F32_STEP * _LARGEST_SUM * math.sqrt(k) / 3


def _sums(call: GemmCall, inputs: Tensors) -> torch.Tensor:
    """What the activation is applied to."""
    problem, operands = call.problem, []
    for name, height in (("a", 1), ("b", SCALE_BLOCK)):
        values, kind = decoded_values(problem.format, name, inputs, k_of(call)), getattr(problem, f"scale_{name}")
        if kind != "none":
            factors = inputs[f"scale_{name}"].double()
            values = values * (spread_blocks(factors, height, *values.shape[-2:]) if kind == "block" else factors)
        operands.append(values)
    a, b = operands
    if problem.grouped_k:
        result = a.new_zeros(layouts(call)["out"].shape)
        a = a.expand(len(result), -1, -1)  # each group may have its own factors
        for group, (start, end) in enumerate(itertools.pairwise(inputs["offsets"].tolist())):
            result[group] = a[group, :, start:end] @ b[:, start:end].T
    else:
        result = a @ b.mT
    if problem.alpha:
        result *= call.others["alpha"]
    if "c" in inputs:
        result = result + call.others["beta"] * inputs["c"].double()
    if "bias" in inputs:
        result = result + inputs["bias"].double().unsqueeze(-2)
    return result


def decoded_values(entry: Format, name: str, inputs: Tensors, k: int) -> torch.Tensor:
    data, scales = inputs[name], inputs.get(f"sf{name}")
    if name == "b" and entry.is_weight_only:
        return decode_weight(entry, data, scales, k)
    values = decode(data, entry.element(name)).reshape(*data.shape[:-1], k)
    if entry.scale is None or scales is None:
        return values
    plain = from_blocked(scales, len(values), k // entry.block)
    return values * decode(plain, entry.scale).repeat_interleave(entry.block, 1)


def _range(problem: GemmProblem, element: Element) -> float:
    """An integer type's whole range, unless the sums, which are about a quarter of the worst case, would overflow."""
    k = max(problem.k, 1)
    if not element.is_integer:
        return min(1.0, (4096 / k) ** 0.25)
    room = 2**31 if problem.out != "f16" else math.sqrt(_LARGEST_F16) if problem.multiplies_sums else _LARGEST_F16
    return min(element.largest, max(1.0, math.sqrt(room / k)))


def _ragged_offsets(groups: int, rows: int) -> torch.Tensor:
    """The same on every device. Groups have from none to twice the average of rows."""
    shares = torch.rand(groups, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(groups))
    return functional.pad((shares.cumsum(0) / shares.sum() * rows).round(), (1, 0)).int()
