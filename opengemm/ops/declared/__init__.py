"""Operators that are a list of tensors and options, a torch formula and a template. All but GEMM are of this kind."""

from opengemm.ops.declared.kernels import MapKernel, Operand, PlainKernel, RowKernel
from opengemm.ops.declared.operator import Operator
from opengemm.ops.declared.parameters import (
    BUCKETED,
    FLAG,
    POSITIVE,
    SIZE,
    TYPE,
    Choice,
    Extra,
    Input,
    Option,
    Output,
    Real,
    Updated,
    Values,
    Whole,
    require,
)
from opengemm.ops.declared.samples import Draw
from opengemm.ops.declared.types import FLOATS, FP8, INDICES, STORED

__all__ = [
    "BUCKETED",
    "FLAG",
    "FLOATS",
    "FP8",
    "INDICES",
    "POSITIVE",
    "SIZE",
    "STORED",
    "TYPE",
    "Choice",
    "Draw",
    "Extra",
    "Input",
    "MapKernel",
    "Operand",
    "Operator",
    "Option",
    "Output",
    "PlainKernel",
    "Real",
    "RowKernel",
    "Updated",
    "Values",
    "Whole",
    "require",
]
