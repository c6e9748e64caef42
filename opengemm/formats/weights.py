"""Narrow weights for 16-bit activations, laid out once in the order that kernels decode them."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from opengemm.formats.checks import is_captured, refuse_if
from opengemm.formats.elements import Element, canonical_name, parse_element
from opengemm.formats.fitting import fitted_grids
from opengemm.formats.packing import require_floats
from opengemm.formats.quantization import decode, quantize
from opengemm.formats.scales import from_blocked, to_blocked
from opengemm.formats.table import CHUNK, DTYPES, Format, format_named

WEIGHT_FORMATS = ("int4", "nvfp4", "mxfp4", "e4m3", "e5m2")
DEFAULT_GROUP = 128
_USUAL_GROUPS = (16, 32, 64, 128, 256, 512, 1024)
_LARGEST_BLOCK = 256  # a kernel takes this many int4 values in a step; larger groups repeat their scale
MIDDLE_CODE = 8
_BLOCKED_ROWS = 128  # whose scales lie together
_MOST_VALUES = 2**25  # of a stack, in one step
_EXPONENT_BIAS = {"bf16": 127, "f16": 15}
_TOP_STEP = 256.0  # with zero points, a scale need not be huge; this keeps its products clear of subnormals
_NVFP4_TOP = 256.0  # the greatest power of two that its scales reach
# How far below its row's top a scale may lie before an f16 kernel's values are subnormal, and lose bits.
_F16_OCTAVES = {"int4": 5, "int4z": 13, "mxfp4": 24}
# Where the 16 bits of four fp4 codes go, so that a shift and a mask make most of them a bf16.
_SPREAD = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 14, 10, 11, 13)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """What `prepare_weight` returns. `linear`, `gemm`, `emit_kernel` and `run_kernel` take it in place of a matrix."""

    format: str  # such as bf16xint4_g128
    shape: tuple[int, ...]  # N and K, after the number of experts if it is a stack
    data: torch.Tensor
    scales: torch.Tensor | None  # of blocks along K; flat, with one expert's after another's
    factors: torch.Tensor | None  # f32: one value, or [N, 1]; in a stack, [E, 1, 1] or [E, N, 1]

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        tensors = {name: getattr(self, name) for name in ("data", "scales", "factors")}
        moved = {name: tensor.to(torch.device(device)) for name, tensor in tensors.items() if tensor is not None}
        return dataclasses.replace(self, **moved)

    def dequantize(self) -> torch.Tensor:
        """The values that kernels multiply by, in f32."""
        values = decode_weight(format_named(self.format), self.data, self.scales, self.shape[-1])
        return (values if self.factors is None else values * self.factors).float()


def prepare_weight(
    weight: torch.Tensor,
    format: object = "int4",
    *,
    dtype: object = None,
    group_size: int | None = None,
    zero_points: bool = False,
    importance: torch.Tensor | None = None,
    scales: torch.Tensor | None = None,
    zeros: torch.Tensor | None = None,
    tensor_scale: torch.Tensor | None = None,
) -> QuantizedWeight:
    """Prepares an `[N, K]` weight for `linear`, from floats or, if `scales` is given, from existing codes.

    A stack of experts, `[E, N, K]`, is for `moe` and `grouped_gemm`. The scales and zeros then have E in front too.

    Args:
        weight: Floats; or fp8; or uint8 `[N, K/2]` with two 4-bit codes a byte, the even one in the low bits.
        format: int4, nvfp4, mxfp4, e4m3 or e5m2.
        dtype: The activations' type, bf16 or f16. It is f16 by default if the floats or the scales are, else bf16.
        group_size: For int4, the values along K that share a scale: any even number. The default is 128, or what
            `scales` implies if it implies only one size.
        zero_points: For int4 from floats, give each group a zero point, rather than centring it on code 8.
        importance: For int4 from floats, `[K]`: the mean square of each column's input. Each group's scale and offset
            are then fitted to make the product's error small, at no cost in size or speed.
        scales: `[N, groups]` for int4, nvfp4 and mxfp4. For fp8, one value or `[N, 1]`.
        zeros: For int4 codes, `[N, groups]` integers or floats. A value is (code - zero) * scale; the default is 8.
        tensor_scale: For nvfp4 codes, the one value that multiplies them all.
    """
    kind = canonical_name("format", format)
    if kind not in WEIGHT_FORMATS:
        raise ValueError(f"format must be one of {', '.join(WEIGHT_FORMATS)}; got {format!r}")
    given = {"weight": weight, "scales": scales, "zeros": zeros, "tensor_scale": tensor_scale, "importance": importance}
    for name, tensor in given.items():
        if not isinstance(tensor, torch.Tensor) and (tensor is not None or name == "weight"):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor is not None and tensor.device != weight.device:
            raise ValueError(f"weight is on {weight.device} and {name} is on {tensor.device}; move them to one device")
    if weight.ndim == 3:
        options = {"dtype": dtype, "group_size": group_size, "zero_points": zero_points, "importance": importance}
        return _stack(weight, kind, options, {"scales": scales, "zeros": zeros, "tensor_scale": tensor_scale})
    if weight.ndim != 2:
        raise ValueError(f"weight must be [N, K] or [E, N, K], got shape {list(weight.shape)}")
    if kind != "int4" and (group_size is not None or zero_points or zeros is not None):
        raise ValueError(f"group_size, zero_points and zeros are for int4, not {kind}")
    if tensor_scale is not None and kind != "nvfp4":
        raise ValueError(f"tensor_scale is for nvfp4, not {kind}")
    if scales is None and (zeros is not None or tensor_scale is not None or weight.itemsize == 1):
        raise ValueError("existing codes need their scales: pass scales=, or a weight of floats alone")
    if scales is not None and zero_points and zeros is None:
        raise ValueError("zero_points is for a weight of floats; with codes, pass zeros=")
    if importance is not None:
        _check_importance(importance, weight.shape[-1], is_fitted=kind == "int4" and scales is None)
    in_f16 = (weight if scales is None else scales).dtype == torch.float16
    wide = parse_element("dtype", ("f16" if in_f16 else "bf16") if dtype is None else dtype, ("bf16", "f16"))

    if scales is None:
        require_floats("weight", weight)
        return _from_floats(weight.detach().float(), kind, wide, group_size, zero_points, importance)
    codes = _given_codes(weight, kind)
    if kind == "int4":
        return _from_int4_codes(codes, scales.detach(), zeros, group_size, wide)
    if DTYPES[kind].scale:
        prepared = _fp4_weight(codes, scales, tensor_scale, kind, wide)
        if (wide.name, kind) == ("f16", "mxfp4"):
            _require_f16_range(_mxfp4_scales(codes, scales), kind)
        return prepared
    return _assembled(f"{wide.name}x{kind}", codes, None, _factors("scales", scales, len(codes)))


def _stack(
    weight: torch.Tensor, kind: str, options: dict[str, Any], tables: dict[str, torch.Tensor | None]
) -> QuantizedWeight:
    """A few experts at a time, so that little is ever held in f32."""
    given: dict[str, Any] = {name: table for name, table in tables.items() if table is not None}
    count, rows = weight.shape[:2]
    if not count:
        raise ValueError(f"weight is {list(weight.shape)}, which has no experts")
    for name, table in given.items():
        if table.ndim and len(table) != count:
            raise ValueError(f"{name} has shape {list(table.shape)}, and must start with the {count} experts")
    # Experts are prepared as one matrix where that gives the same bytes, which saves thousands of small launches. The
    # first is alone, so that an error speaks of its shape.
    is_by_row = all(x.ndim == 3 and x.shape[1] == rows for x in given.values()) and (kind != "nvfp4" or bool(given))
    together = max(1, _MOST_VALUES // max(1, weight[0].numel())) if is_by_row and rows % _BLOCKED_ROWS == 0 else 1
    bounds = [0, *range(1, count, together), count]

    def part(x: torch.Tensor, start: int, stop: int) -> Any:
        return x[start:stop].flatten(0, 1) if stop > start + 1 else x[start] if x.ndim else x

    spans = list(itertools.pairwise(bounds))
    runs = [
        prepare_weight(part(weight, *span), kind, **options, **{name: part(x, *span) for name, x in given.items()})
        for span in spans
    ]
    if len({each.format for each in runs}) > 1:  # some f16 scales needed the room that zero points give
        return _stack(weight, kind, options, {**tables, "zeros": torch.full_like(given["scales"], MIDDLE_CODE)})
    first, scales = runs[0], [each.scales.view(torch.uint8) for each in runs if each.scales is not None]
    factors = [
        each.factors.view(stop - start, -1, 1) if each.factors.ndim else each.factors.expand(stop - start, 1, 1)
        for each, (start, stop) in zip(runs, spans, strict=True)
        if each.factors is not None
    ]
    return QuantizedWeight(
        first.format,
        (count, *first.shape),
        torch.cat([each.data for each in runs]).unflatten(0, (count, rows)),
        None if first.scales is None else torch.cat(scales).view(first.scales.dtype),
        torch.cat(factors) if factors else None,
    )


def decode_weight(entry: Format, data: torch.Tensor, scales: torch.Tensor | None, k: int) -> torch.Tensor:
    """The values in float64, less `QuantizedWeight.factors`."""
    if data.ndim == 3:
        by_matrix = [None] * len(data) if scales is None else scales.view(len(data), -1)
        return torch.stack([decode_weight(entry, codes, each, k) for codes, each in zip(data, by_matrix, strict=True)])
    stored = data.view(torch.uint8)
    if has_spread_bits(entry):
        stored = _moved_bits(stored, [_SPREAD.index(bit) for bit in range(16)])
    codes = _transposed_chunks(_nibbles(stored) if entry.b.is_packed else stored, (4, 2, 4), (3, 1, 2))
    if entry.scale is None or scales is None:
        return decode(codes, entry.b)[:, :k]
    plain, wide = from_blocked(scales, len(data), entry.scale_columns(k)), entry.torch_dtype
    if entry.b.name == "e2m1":
        unit, top = prescaled_bits(entry)
        steps = (plain.int() * unit + top).short().view(wide).double() * 2.0 ** (1 - _EXPONENT_BIAS[entry.a.name])
        return (
            (decode(_bytes(codes), entry.b)[:, :k] * steps.repeat_interleave(entry.block, 1)[:, :k]).to(wide).double()
        )
    pairs = plain.contiguous().view(wide).unflatten(1, (plain.shape[1] // 4, 2)).double()
    steps, offsets = pairs.repeat_interleave(entry.block, 1)[:, :k].unbind(2)
    tiny = codes[:, :k].double() * _least_subnormal(entry.a)
    if entry.b.name == "int4":
        return (tiny * steps + offsets).to(wide).double()
    return ((tiny * 2.0 ** _EXPONENT_BIAS[entry.a.name] + offsets).to(wide).double() * steps).to(wide).double()


def has_spread_bits(entry: Format) -> bool:
    return entry.is_weight_only and (entry.a.name, entry.b.name) == ("bf16", "e2m1")


def prescaled_bits(entry: Format) -> tuple[int, int]:
    """A prepared fp4 scale, times the first of these and plus the second, is the bits of a 16-bit float."""
    return (1 << 4, 0x7000) if entry.name == "bf16xnvfp4" else (1 << 7, 0)


def random_weight(entry: Format, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Data and scales in exactly this format, for checking kernels. See `stored_size` for their magnitude."""
    if x.ndim == 3:
        datas, tables = zip(*(random_weight(entry, each) for each in x), strict=True)
        flat = None if entry.scale is None else torch.cat([each.view(torch.uint8) for each in tables])
        return torch.stack(datas), None if flat is None else flat.view(tables[0].dtype)
    kind = entry.name.removeprefix(f"{entry.a.name}x")
    if entry.scale is None:
        weight = _assembled(entry.name, quantize(x, kind).view(torch.uint8), None, None)
    elif kind in DTYPES:
        weight = _from_floats(x, kind, entry.a, None, False)
    else:
        codes, scales, zeros = _int4_codes(x, entry.block, entry.a, zero_points=entry.b.name == "int4z")
        weight = _int4_weight(codes, scales, zeros, entry.block, entry.a)
    return weight.data, weight.scales


def stored_size(entry: Format) -> float:
    """About how large the greatest values of a prepared weight are, before its factors."""
    if entry.scale is None:
        return 1.0
    if entry.b.name == "e2m1":
        return 16.0
    return 8 * 2.0 ** (1 - entry.a.mantissa_bits) * (_TOP_STEP if entry.b.name == "int4z" else 1)


def _least_subnormal(wide: Element) -> float:
    return float(2.0 ** (1 - _EXPONENT_BIAS[wide.name] - wide.mantissa_bits))


def _check_importance(importance: torch.Tensor, k: int, is_fitted: bool) -> None:
    if not is_fitted:
        raise ValueError("importance is for rounding a weight of floats to int4")
    require_floats("importance", importance)
    if importance.shape != (k,):
        raise ValueError(f"importance has shape {list(importance.shape)}, and must be [{k}]: one for each column")
    refuse_if(~(importance.isfinite() & (importance >= 0)).all(), "importance must be finite, and not negative")


def _int4_codes(
    x: torch.Tensor, group: int, wide: Element, zero_points: bool, importance: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The codes, the scales, and the zero points if there are any."""
    rows, k = x.shape
    groups = pad(x, (0, -k % group)).view(rows, -(-k // group), group)
    if importance is not None:
        steps, zeros = fitted_grids(groups, importance.detach())
        codes = (groups / steps[..., None]).nan_to_num_(0).add_(zeros[..., None]).round_().clamp_(0, 15)
        return codes.flatten(1)[:, :k].byte(), steps, zeros
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    exact = (high - low if zero_points else 2 * torch.maximum(high, -low)) / 15
    tops = _row_tops(exact)  # scales are stored relative to these, so they need not lie in f16's range
    steps = ((exact / tops).to(wide.dtype) * tops).float()
    zeros = (-low / steps).nan_to_num(0).round().clamp(0, 15) if zero_points else torch.full_like(low, MIDDLE_CODE)
    codes = ((groups / steps[..., None]).nan_to_num(0).round() + zeros[..., None]).clamp(0, 15)
    return codes.flatten(1)[:, :k].byte(), steps, zeros if zero_points else None


def _from_floats(
    x: torch.Tensor,
    kind: str,
    wide: Element,
    group_size: int | None,
    zero_points: bool,
    importance: torch.Tensor | None = None,
) -> QuantizedWeight:
    k = x.shape[1]
    if kind == "int4":
        group = _group_size(group_size, k, None)
        codes, scales, zeros = _int4_codes(x, group, wide, zero_points, importance)
        return _int4_weight(codes, scales, zeros, group, wide, folds_zeros=not zero_points)
    if DTYPES[kind].scale:
        padded = pad(x, (0, -k % DTYPES[kind].block))
        data, scales, *factor = quantize(padded, kind, scale="tensor" if kind == "nvfp4" else None)
        return _fp4_weight(_nibbles(data.view(torch.uint8))[:, :k], scales, factor[0] if factor else None, kind, wide)
    data, factors = quantize(x, kind, scale="row")
    return _assembled(f"{wide.name}x{kind}", data.view(torch.uint8), None, factors)


def _from_int4_codes(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, group_size: int | None, wide: Element
) -> QuantizedWeight:
    group = _group_size(group_size, codes.shape[1], scales.shape[-1] if scales.ndim else 1)
    require_floats("scales", scales)
    for name, table in (("scales", scales), ("zeros", scales if zeros is None else zeros)):
        _require_shape(name, table, len(codes), codes.shape[1], group)
    if zeros is not None and not zeros.is_floating_point() and not zeros.is_meta and ((zeros < 0) | (zeros > 16)).any():
        raise ValueError("whole zeros must be from 0 to 16, one to an element; pass others as floats")
    if wide.name == "f16":
        _require_f16_range(scales, "int4z")
        if zeros is None and _exceeds_f16_range(scales, "int4"):
            zeros = torch.full_like(scales, MIDDLE_CODE)
    return _int4_weight(codes, scales, zeros, group, wide)


def _exceeds_f16_range(scales: torch.Tensor, kind: str) -> bool:
    """Whether a kernel would drop bits of the values that these scales give."""
    if scales.is_meta or is_captured(scales):
        return False
    sizes = scales.double().abs()
    floors = _row_tops(sizes) * 2.0 ** -_F16_OCTAVES[kind]
    if kind != "mxfp4":  # whose values are exact, where int4's are rounded to f16
        floors = floors * (floors > torch.finfo(torch.float16).tiny)
    return bool(((sizes > 0) & (sizes < floors)).any())


def _require_f16_range(scales: torch.Tensor, kind: str) -> None:
    if _exceeds_f16_range(scales, kind):
        raise ValueError(
            f"a row has scales more than 2^{_F16_OCTAVES[kind]} apart, and with f16 activations its smaller values "
            "would lose bits; prepare the weight with dtype='bf16'"
        )


def _mxfp4_scales(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Their values, with 0 for a block of zeros, whose scale may be anything."""
    entry = DTYPES["mxfp4"]
    blocks = pad(codes & 7, (0, -codes.shape[1] % entry.block)).unflatten(1, (scales.shape[1], entry.block))
    return decode(scales.detach(), entry.scale or entry.a) * blocks.bool().any(2)


def _row_tops(scales: torch.Tensor) -> torch.Tensor:
    """The greatest power of two that each row's scales reach."""
    peaks = pad(scales.double().abs(), (0, 1), value=2.0**-120).amax(1, keepdim=True)
    return peaks / (2 * peaks.frexp().mantissa)


def _given_codes(weight: torch.Tensor, kind: str) -> torch.Tensor:
    """One code a byte."""
    if weight.dtype != torch.uint8 and (kind == "int4" or weight.dtype != DTYPES[kind].torch_dtype):
        expected = f"{DTYPES[kind].torch_dtype} or uint8" if kind in DTYPES else "uint8, with two codes a byte"
        raise TypeError(f"weight is {weight.dtype}, but with scales it holds {kind} codes, as {expected}")
    codes = weight.detach().view(torch.uint8)
    return _nibbles(codes) if kind == "int4" or DTYPES[kind].scale else codes


def _group_size(given: int | None, k: int, groups: int | None) -> int:
    if given is None:
        given = k // groups if groups and k and k % groups == 0 else DEFAULT_GROUP
        if usual := [size for size in _USUAL_GROUPS if size != given and size < k and -(-k // size) == groups]:
            raise ValueError(
                f"{groups} scales for a row of {k} may be for groups of {usual[0]}, the last one short, "
                "or for groups of another size; pass group_size"
            )
    if not isinstance(given, numbers.Real) or given % 1 or given < 2 or (given % 2 and given < k):
        raise ValueError(f"group_size must be a positive even integer, or K; got {given!r}")
    return int(given)


def _int4_weight(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    group: int,
    wide: Element,
    folds_zeros: bool = False,
) -> QuantizedWeight:
    """With `folds_zeros`, zero * scale is rounded, and becomes the offset that the quicker kernel adds anyway."""
    k = codes.shape[1]
    # A kernel takes a code's bits for a subnormal 16-bit float, which is tiny. So each row's scales are moved, by a
    # power of two, to where their products are not. The row's factor undoes the move.
    tops = _row_tops(scales)
    rounded = (scales.double() / tops).to(wide.dtype).double() * tops
    tops = _row_tops(rounded)  # rounding may have reached the next power of two
    relative, largest_power = rounded / tops, 2.0 ** _EXPONENT_BIAS[wide.name]
    unit = largest_power * _least_subnormal(wide)
    if zeros is None or folds_zeros:
        centres = MIDDLE_CODE if zeros is None else zeros
        name, steps, offsets = "int4", relative * largest_power, relative * unit * -centres
    else:
        name, steps, offsets = "int4z", relative * _TOP_STEP, zeros.detach().double() * -unit
    factors = tops / (unit if name == "int4" else unit * _TOP_STEP)
    block = math.gcd(group, _LARGEST_BLOCK)
    if group >= k and block != group:  # one group has the whole row
        block = _LARGEST_BLOCK
    group_of_block = torch.arange(0, k, block, device=codes.device) // group
    pairs = torch.stack([steps, offsets], 2).to(wide.dtype)[:, group_of_block]
    return _assembled(f"{wide.name}x{name}_g{block}", codes, pairs.flatten(1).view(torch.uint8), factors.float())


def _fp4_weight(
    codes: torch.Tensor, scales: torch.Tensor, tensor_scale: torch.Tensor | None, kind: str, wide: Element
) -> QuantizedWeight:
    entry = DTYPES[kind]
    if scales.dtype not in (entry.sf_dtype, torch.uint8):
        raise TypeError(f"scales is {scales.dtype}, but {kind} scales are {entry.sf_dtype}")
    _require_shape("scales", scales, len(codes), codes.shape[1], entry.block)
    values, name = decode(scales.detach(), entry.scale or entry.a), f"{wide.name}x{kind}"
    # A kernel puts a code's bits into a 16-bit float without changing its exponent bias, which makes it tiny. So the
    # scales are moved to the top of that float's range, and one multiplication serves both. Factors undo the move.
    if kind == "nvfp4":
        tops = values.new_full((), _NVFP4_TOP)
        factors = tops / 2 * (1 if tensor_scale is None else _factors("tensor_scale", tensor_scale, 1))
    else:
        tops = pad(values, (0, 1), value=2.0**-127).amax(1, keepdim=True)  # NaN in a row makes its factor NaN
        factors = tops / 2
    unit, top = prescaled_bits(format_named(name))
    bits = (values.abs() / tops * 2.0 ** _EXPONENT_BIAS[wide.name]).to(wide.dtype).view(torch.int16)
    stored = ((bits - top) // unit).clamp(min=0).byte().masked_fill(values.isnan(), 0xFF)
    is_zero = (values == 0).repeat_interleave(entry.block, 1)[:, : codes.shape[1]]  # which a stored scale cannot say
    return _assembled(name, codes.masked_fill(is_zero, 0), stored, factors.float())


def _require_shape(name: str, table: torch.Tensor, rows: int, k: int, group: int) -> None:
    if table.shape != (rows, -(-k // group)):
        raise ValueError(
            f"{name} has shape {list(table.shape)}, but a [{rows}, {k}] weight in groups of {group} "
            f"needs [{rows}, {-(-k // group)}], not transposed or blocked"
        )


def _factors(name: str, given: torch.Tensor, rows: int) -> torch.Tensor:
    require_floats(name, given.reshape(-1))
    if given.numel() != 1 and given.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"{name} has shape {list(given.shape)}, and must be one value{f' or [{rows}, 1]' * (rows > 1)}"
        )
    return given.detach().to(torch.float32, copy=True).reshape(() if given.numel() == 1 else (rows, 1))


def _assembled(
    name: str, codes: torch.Tensor, scales: torch.Tensor | None, factors: torch.Tensor | None
) -> QuantizedWeight:
    """A kernel gives lane t the codes 8t to 8t + 7 of a chunk, and pairs its code i with i + 4. The tensor cores take
    that pair for values 8i + 2t and the next, so this is where those values go."""
    entry, (rows, k) = format_named(name), codes.shape
    shuffled = _transposed_chunks(pad(codes, (0, -k % CHUNK)), (4, 4, 2), (2, 3, 1))
    packed = _bytes(shuffled) if entry.b.is_packed else shuffled
    data = (_moved_bits(packed, _SPREAD) if has_spread_bits(entry) else packed).contiguous().view(torch.int8)
    blocked = None if scales is None or entry.scale is None else to_blocked(scales).view(entry.scale.dtype)
    return QuantizedWeight(name, (rows, k), data, blocked, factors)


def _transposed_chunks(codes: torch.Tensor, shape: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
    return codes.reshape(codes.numel() // CHUNK, *shape).permute(0, *order).reshape(codes.shape)


def _moved_bits(data: torch.Tensor, places: Sequence[int]) -> torch.Tensor:
    """Bit i of each two bytes goes to `places[i]`."""
    pairs, moved = (data[:, 0::2], data[:, 1::2]), torch.zeros_like(data)
    for bit, place in enumerate(places):
        moved[:, place // 8 :: 2] |= (pairs[bit // 8] >> bit % 8 & 1) << place % 8
    return moved


def _nibbles(data: torch.Tensor) -> torch.Tensor:
    return torch.stack([data & 15, data >> 4], 2).flatten(1)


def _bytes(codes: torch.Tensor) -> torch.Tensor:
    return codes[:, 0::2] | codes[:, 1::2] << 4
