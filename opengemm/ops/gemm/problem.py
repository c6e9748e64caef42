"""What a GEMM kernel is specialised for."""

import functools
from dataclasses import dataclass

from opengemm.formats.elements import ELEMENTS, Element
from opengemm.formats.table import DTYPES, Format, format_named
from opengemm.ops.gemm.epilogue import Traced
from opengemm.spec.gpu import SM120_ARCHS
from opengemm.spec.problem import Problem

LARGEST_SIZE = 2**30  # keeps every coordinate within the int that TMA takes
LARGEST_BATCH = 2**24
OUT_TYPES = ("f32", "s32", "bf16", "f16")
OUT_ORDERS = ("row", "col", "any")
FLOAT_TYPES = ("f32", "bf16", "f16")
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}  # and the function of the gate
ACTIVATIONS = ("relu", "relu2", "gelu", "gelu_tanh", "silu", *GATED)
GATE_LAYOUTS = ("interleaved", "halves")
DYNAMIC_K_FORMATS = ("bf16", "f16", "tf32", "f32", "e4m3", "e5m2xe4m3")
BLACKWELL_ARCHS = ("sm_100a", "sm_103a")
_MOST_ROWS_FOR_MMA_SYNC = 16  # up to here decoding takes most of the time, and tcgen05 would save little
_SCALINGS = ("none", "tensor", "row", "block")
_CHOICES = {
    "out": OUT_TYPES,
    "out_order": OUT_ORDERS,
    "c": ("none", *FLOAT_TYPES),
    "bias": ("none", *FLOAT_TYPES),
    "activation": ("none", *ACTIVATIONS),
    "scale_a": _SCALINGS,
    "scale_b": _SCALINGS,
}


@dataclass(frozen=True)
class GemmProblem(Problem):
    out: str  # one of OUT_TYPES
    m: int  # the bucket of one matrix's rows, or of a group's average; the true M is a run-time value
    n: int
    k: int  # with `dynamic_k`, the bucket of K, or of a group's average
    fast_accum: bool = False
    # Whether the kernel cannot read the operand where it lies.
    repack_a: bool = False
    repack_b: bool = False
    # "row": rows that TMA can write. "col": contiguous columns, aligned or not. "any": any other strides.
    out_order: str = "row"
    # Whether the operand is read where it lies, although its columns are contiguous rather than its rows.
    transposed_a: bool = False
    transposed_b: bool = False

    batch: int = 0  # the bucket of the number of products or groups; 0 for a single product
    # Whether one matrix serves the whole batch.
    shared_a: bool = False
    shared_b: bool = False
    grouped: bool = False  # each product takes a range of the rows of one A and one C
    grouped_k: bool = False  # each product takes a range of the K of one A and one B
    dynamic_k: bool = False  # K is a run-time value
    gathers: bool = False  # a list says which of A's rows the groups take; or of its columns, if they lie along K

    alpha: bool = False
    c: str = "none"  # its type
    bias: str = "none"  # its type
    activation: str = "none"
    halves: bool = False  # B holds all the gates and then all the ups
    gate_constants: bool = False  # swiglu has limits, a scale and an offset
    pre_activation: bool = False  # what the activation was applied to is stored too
    scale_a: str = "none"  # what one factor covers
    scale_b: str = "none"
    strided_along_n: bool = False  # c, bias or scale_b is not contiguous that way

    batch_invariant: bool = False
    portable: bool = False  # the caller asked for the portable kernel

    @property
    def traced(self) -> Traced | None:
        """The steps after the product, if they were traced from a function. They store their own results."""
        return None

    @property
    def takes_halves(self) -> bool:
        """Whether the rows of B's two halves are taken in turn, so that neighbouring sums pair their columns."""
        return self.halves

    def __post_init__(self) -> None:
        if self.format.name != self.dtype:
            raise ValueError(f"dtype={self.dtype} should be {self.format.name}")
        if self.dynamic_k and (self.dtype not in DYNAMIC_K_FORMATS or self.grouped):
            raise ValueError(f"dynamic_k is for plain products in {', '.join(DYNAMIC_K_FORMATS)}")
        if self.halves and (self.transposed_b or not self.is_gated):
            raise ValueError("halves is for a gated activation, and a b that is not read transposed")
        if self.gathers and not ((self.grouped or self.grouped_k) and self.format.a.bits == 16):
            raise ValueError("gathers is for groups, and an a of bf16 or f16")
        if (self.gate_constants and self.activation != "swiglu") or (self.pre_activation and not self.grouped):
            raise ValueError("gate_constants is for swiglu, and pre_activation for groups of rows")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name}={getattr(self, name)} is not one of {', '.join(choices)}")

    @functools.cached_property
    def format(self) -> Format:
        return format_named(self.dtype)

    @functools.cached_property
    def out_element(self) -> Element:
        return ELEMENTS[self.out]

    @functools.cached_property
    def is_gated(self) -> bool:
        return self.activation in GATED

    @functools.cached_property
    def multiplies_sums(self) -> bool:
        """Whether a result grows as the square of the sums."""
        return self.is_gated or self.activation == "relu2"

    @functools.cached_property
    def out_cols(self) -> int:
        return self.n // 2 if self.is_gated else self.n

    @functools.cached_property
    def has_block_factors(self) -> bool:
        """Whether sums are scaled after every 128 of K."""
        return "block" in (self.scale_a, self.scale_b)

    @functools.cached_property
    def factor_sets(self) -> int:
        """The blocks of B that a tile touches in one step."""
        return 2 if self.halves and self.scale_b == "block" else 1

    @functools.cached_property
    def has_epilogue(self) -> bool:
        """Whether finished sums need more than rounding."""
        parts = {self.c, self.bias, self.activation, self.scale_a, self.scale_b}
        return self.alpha or self.traced is not None or not parts <= {"none", "block"}

    @functools.cached_property
    def family(self) -> str:
        """The kernel that serves it: "sm90", "sm100", "sm120" or "portable"."""
        entry = self.format
        if self.portable or entry.name == "f32" or self.k == 0:
            return "portable"
        if self.arch in SM120_ARCHS and not entry.is_weight_only and (entry.scale or entry.is_fp8):
            return "sm120"
        if self.arch not in BLACKWELL_ARCHS:
            return "sm90" if self.arch == "sm_90a" else "portable"
        lacks_instruction = self.arch == "sm_103a" and entry.a.is_integer
        few_rows = entry.is_weight_only and (self.m <= _MOST_ROWS_FOR_MMA_SYNC or self.batch_invariant)
        return "portable" if lacks_instruction or few_rows else "sm100"

    @functools.cached_property
    def decoded(self) -> tuple[str, ...]:
        """The operands that this kernel's tensor cores cannot take, and that become 16-bit floats first."""
        entry, family = self.format, self.family
        if self.k == 0 or family == "sm120":
            return ()
        if entry.is_weight_only:
            return ("b",)
        is_narrow = entry.scale or entry.a.is_packed or entry.b.is_packed
        return ("a", "b") if (is_narrow and family != "sm100") or (entry.is_fp8 and family == "portable") else ()

    @functools.cached_property
    def mma_format(self) -> Format:
        """What the tensor cores multiply."""
        if self.k and not self.decoded:
            return self.format
        return DTYPES[self.format.a.name if self.format.is_weight_only else "bf16"]

    def matrices(self, operand: str) -> int:
        """How many of "a" or "b" a typical call reads."""
        is_shared = getattr(self, f"shared_{operand}") and not (self.grouped or self.grouped_k)
        return 1 if is_shared else max(self.batch, 1)


def k_bucket(k: int) -> int:
    """The K at which a config is tuned. There are few, since each costs a tuning, and a long K changes little."""
    return 0 if k == 0 else 256 if k <= 256 else 1024 if k <= 1024 else 4096
