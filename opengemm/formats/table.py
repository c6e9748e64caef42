"""GEMM formats: a type for each operand and, for block-scaled formats, a type and a block for the scales."""

import functools
import math
import re
from dataclasses import dataclass

import torch

from opengemm.formats.elements import ELEMENTS, Element, canonical_name

# Tensor cores multiply any two types of one family.
_FAMILIES = (("bf16",), ("f16",), ("tf32",), ("s8", "u8"), ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1"))
_OPERAND_TYPES = tuple(name for family in _FAMILIES for name in family)
_WEIGHT_ONLY = re.compile(r"(bf16|f16)x(?:(nvfp4|mxfp4|e4m3|e5m2)|(int4z?)(?:_g(2|4|8|16|32|64|128|256))?)")
CHUNK = 32  # values along K that a kernel decodes together


@dataclass(frozen=True)
class Format:
    name: str
    a: Element
    b: Element
    scale: Element | None = None
    block: int = 1  # values along K that share a scale

    @property
    def impl(self) -> str:
        """The prefix of emitted entry points: "mm", or "smm" when scaled."""
        return "smm" if self.scale else "mm"

    @property
    def bits(self) -> int:
        return self.a.bits

    @property
    def is_weight_only(self) -> bool:
        """Whether b is a prepared weight, narrower than the 16-bit activations."""
        return self.a.bits == 16 and self.b.bits < 16

    @property
    def is_fp8(self) -> bool:
        return self.scale is None and {self.a.name, self.b.name} <= {"e4m3", "e5m2"}

    @property
    def scaled_operands(self) -> tuple[str, ...]:
        return () if self.scale is None else ("b",) if self.is_weight_only else ("a", "b")

    @property
    def out(self) -> Element:
        """The result's type unless another is asked for."""
        if self.is_weight_only:
            return self.a
        return ELEMENTS["bf16" if self.scale else "s32" if self.a.is_integer else "f32"]

    @property
    def out_dtype(self) -> torch.dtype:
        return self.out.dtype

    @property
    def torch_dtype(self) -> torch.dtype:
        return self._dtype_of(self.a)

    @property
    def torch_dtype_b(self) -> torch.dtype:
        # No plain codes come as int8, so a weight that was not prepared is noticed.
        return torch.int8 if self.is_weight_only else self._dtype_of(self.b)

    @property
    def sf_dtype(self) -> torch.dtype | None:
        return self.scale.dtype if self.scale else None

    def k_extent(self, k: int) -> int:
        """The columns of `a` that hold `k` values."""
        return self.a.columns(k)

    def k_values(self, extent: int) -> int:
        return self.a.values(extent)

    def element(self, operand: str) -> Element:
        return self.a if operand == "a" else self.b

    def columns(self, operand: str, k: int) -> int:
        """The columns of "a" or "b" that hold `k` values. A prepared weight has whole chunks."""
        padded = -(-k // CHUNK) * CHUNK if operand == "b" and self.is_weight_only else k
        return self.element(operand).columns(padded)

    def scale_columns(self, k: int) -> int:
        """The bytes of scales that a row has."""
        return -(-k // self.block) * self.scale.bits // 8 if self.scale else 0

    def tolerance(self, k: int) -> tuple[float, float]:
        """(rtol, atol) of the default result against an exact product, for inputs uniform in [-1, 1)."""
        if self.name == "f32":
            return 1e-5, max(k, 16) * 2**-22
        rounded = self.scale or self.is_weight_only
        rtol, atol = (2**-6, 2**-5) if rounded else (0.0, 0.0) if self.a.is_integer else (1e-3, 2e-2)
        growth = max(1.0, math.sqrt(k / 4096))
        return rtol * growth, atol * growth

    def _dtype_of(self, element: Element) -> torch.dtype:
        # Torch's own block-scaled GEMM takes fp4 under this dtype.
        return torch.float4_e2m1fn_x2 if self.scale and element.name == "e2m1" else element.dtype


def _dense(a: str, b: str) -> Format:
    return Format(a if a == b else f"{a}x{b}", ELEMENTS[a], ELEMENTS[b])


def _scaled(name: str, element: str, scale: str, block: int) -> Format:
    return Format(name, ELEMENTS[element], ELEMENTS[element], ELEMENTS[scale], block)


DTYPES: dict[str, Format] = {
    entry.name: entry
    for entry in (
        *(_dense(name, name) for name in _OPERAND_TYPES),
        _dense("e4m3", "e5m2"),
        _scaled("nvfp4", "e2m1", "ue4m3", 16),
        _scaled("mxfp8", "e4m3", "ue8m0", 32),
        _scaled("mxfp4", "e2m1", "ue8m0", 32),
    )
}


def parse_format(argument: str, spelling: object) -> Format:
    """A format from its name, a pair such as "s8xu8", a torch dtype or a DTYPES entry."""
    if isinstance(spelling, Format):
        return spelling
    name = canonical_name(argument, spelling)
    if name in DTYPES:
        return DTYPES[name]
    if name == "f32":
        # The name of the tensors' dtype says no more than the tensors do.
        return DTYPES["tf32"] if spelling is torch.float32 or spelling == "float32" else _dense("f32", "f32")
    if match := _WEIGHT_ONLY.fullmatch(name):
        return _weight_only(match[1], match[2] or match[3], int(match[4] or 128))
    pair = [canonical_name(argument, half) for half in name.split("x")]
    if len(pair) == 2 and set(pair) <= set(_OPERAND_TYPES):
        return _combine(pair[0], pair[1], None)
    raise ValueError(
        f"{argument}={spelling!r} is not a format; choose from {', '.join(DTYPES)}, f32, "
        "a pair like s8xu8, or a weight-only one like bf16xint4"
    )


def _weight_only(activations: str, weights: str, group: int) -> Format:
    if weights in DTYPES:
        like = DTYPES[weights]
        scale = like.scale and ELEMENTS["prescaled"]
        return Format(f"{activations}x{weights}", ELEMENTS[activations], like.b, scale, like.block)
    name = f"{activations}x{weights}_g{group}"
    return Format(name, ELEMENTS[activations], ELEMENTS[weights], ELEMENTS["affine"], group)


@functools.cache
def format_named(name: str) -> Format:
    return parse_format("dtype", name)


def resolve_format(
    a: torch.dtype | None,
    b: torch.dtype | None,
    sfa: torch.dtype | None,
    atype: object = None,
    btype: object = None,
    sftype: object = None,
) -> Format:
    """The format that the operands' dtypes and the caller's names agree on. None stands for what was not given."""
    named_a = None if atype is None else parse_format("atype", atype)
    named_b = None if btype is None else parse_format("btype", btype)
    if named_a and named_a.is_weight_only:
        return _checked_weight_only(named_a, a, b, btype or sftype)
    if named_b and named_b.is_weight_only:
        raise TypeError(f"btype={btype!r} names both operands; pass b as og.prepare_weight returns it, and no btype")
    element_a = _operand_type("a", a, named_a.a if named_a else None)
    if named_b is None and named_a and (b is None or b == a or named_a.a != named_a.b or named_a.scale):
        named_b = named_a
    element_b = element_a if b is None and named_b is None else _operand_type("b", b, named_b.b if named_b else None)
    if named_a and named_a.a != named_a.b and named_a.b != element_b:
        raise ValueError(f"atype={atype!r} makes b {named_a.b.name}, but btype={btype!r}")

    scales = {entry.scale.name for entry in (named_a, named_b) if entry and entry.scale}
    if sftype is not None:
        scales.add(_scale_type("sftype", sftype))
    if sfa is not None and (sfa != torch.uint8 or not scales):
        scales.add(_scale_type("sfa's dtype", sfa))
    if len(scales) > 1:
        raise TypeError("the format's name, sftype and sfa's dtype disagree: the scales are ue4m3 or ue8m0, not both")
    for name, dtype, named in (("a", a, named_a), ("b", b, named_b)):
        if dtype == torch.float4_e2m1fn_x2 and not scales and named is None:
            raise TypeError(f"{name} is {dtype}, which comes with scales: give sfa and sfb, or say {name}type='e2m1'")
    return _combine(element_a.name, element_b.name, scales.pop() if scales else None)


def dtype_name(
    a: torch.Tensor | None = None,
    b: torch.Tensor | None = None,
    sfa: torch.Tensor | None = None,
    atype: object = None,
    btype: object = None,
    sftype: object = None,
) -> str:
    """The `DTYPES` key of these operands or type names; `<a>x<b>` for a mixed pair."""
    for name, tensor in (("a", a), ("b", b), ("sfa", sfa)):
        if tensor is not None and not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}; type names go in atype")
    dtype_a, dtype_b, dtype_sfa = (None if tensor is None else tensor.dtype for tensor in (a, b, sfa))
    return resolve_format(dtype_a, dtype_b, dtype_sfa, atype, btype, sftype).name


def _checked_weight_only(entry: Format, a: torch.dtype | None, b: torch.dtype | None, more_names: object) -> Format:
    if more_names is not None:
        raise TypeError(f"{entry.name} names both operands and the scales, so drop btype and sftype")
    if b not in (None, entry.torch_dtype_b):
        raise TypeError(f"b is {b}, but {entry.name} takes a weight as og.prepare_weight returns it")
    if a not in (None, entry.torch_dtype):
        raise TypeError(f"a is {a}, but the weight was prepared for {entry.torch_dtype}; convert a, or prepare it anew")
    return entry


def _operand_type(operand: str, dtype: torch.dtype | None, named: Element | None) -> Element:
    if dtype is None:
        if named is None:
            raise ValueError(f"give the tensor {operand}, or name its format with {operand}type")
        return named
    if dtype == torch.uint8:
        if named is None or named.bits > 8 or named.name == "s8":
            raise TypeError(
                f"{operand} is uint8, which may hold u8, e4m3, e5m2, e3m2, e2m3 or e2m1: say which with {operand}type="
            )
        return named
    if dtype == torch.float32 and named and named.name == "f32":
        return named
    name = "tf32" if dtype == torch.float32 else canonical_name(operand, dtype)
    if name not in _OPERAND_TYPES:
        raise TypeError(f"{operand} is {dtype}, which tensor cores do not take; convert it, e.g. {operand}.bfloat16()")
    if named and named.name != name:
        raise TypeError(f"{operand} is {dtype}, but its format was named as {named.name}; convert it with og.quantize")
    return ELEMENTS[name]


def _scale_type(argument: str, spelling: object) -> str:
    name = canonical_name(argument, spelling)
    if name not in ("e4m3", "ue4m3", "ue8m0"):
        raise TypeError(f"{argument} must be ue4m3 (float8_e4m3fn) or ue8m0 (float8_e8m0fnu), got {spelling!r}")
    return "ue8m0" if name == "ue8m0" else "ue4m3"


def _combine(a: str, b: str, scale: str | None) -> Format:
    if scale is None:
        if a != b and not any(a in family and b in family for family in _FAMILIES):
            raise TypeError(
                f"a is {a} and b is {b}, which tensor cores cannot multiply; convert one to the other's type, "
                "or make b a weight-only operand with og.prepare_weight"
            )
        dense = _dense(a, b)
        return DTYPES.get(dense.name, dense)
    for entry in DTYPES.values():
        if entry.scale and (entry.a.name, entry.b.name, entry.scale.name) == (a, b, scale):
            return entry
    raise TypeError(
        f"no block-scaled format has a in {a}, b in {b} and scales (sfa, sfb) in {scale}; "
        "there are nvfp4 (e2m1, ue4m3), mxfp8 (e4m3, ue8m0) and mxfp4 (e2m1, ue8m0)"
    )
